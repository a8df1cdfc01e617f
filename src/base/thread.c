/* Threads, the clock, and bounded ways to wait. */
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tpd/base.h"

double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static struct timespec deadline_after(double seconds) {
    double deadline = clock_seconds() + seconds;
    time_t whole = (time_t)deadline;
    return (struct timespec){.tv_sec = whole, .tv_nsec = (long)((deadline - (double)whole) * 1e9)};
}

void sleep_seconds(double seconds) {
    struct timespec deadline = deadline_after(seconds);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &deadline, NULL) == EINTR)
        continue;
}

typedef struct ThreadEntry {
    void *(*run)(void *);
    void *argument;
} ThreadEntry;

/* Sets aside the top of the thread's stack for signal handlers, so that one can run when the rest overflows.
 */
static void *enter_thread(void *memory) {
    ThreadEntry entry = *(ThreadEntry *)memory;
    free(memory);
    char handler_stack[1 << 16];
    stack_t previous;
    sigaltstack(&(stack_t){.ss_sp = handler_stack, .ss_size = sizeof handler_stack}, &previous);
    void *result = entry.run(entry.argument);
    sigaltstack(&previous, NULL);
    return result;
}

bool thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument, Error *error) {
    static const int synchronous[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGSYS};
    sigset_t blocked, previous;
    sigfillset(&blocked);
    for (size_t i = 0; i < COUNT_OF(synchronous); i++)
        sigdelset(&blocked, synchronous[i]);

    ThreadEntry *entry = duplicate(&(ThreadEntry){run, argument}, 1, sizeof *entry);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    int status = pthread_create(thread, NULL, enter_thread, entry);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (status != 0) {
        free(entry);
        return fail(error, ERROR_UNAVAILABLE, "cannot start the %s thread: %s", name, strerror(status));
    }
    pthread_setname_np(*thread, name);
    return true;
}

void condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double seconds) {
    struct timespec deadline = deadline_after(seconds);
    pthread_cond_timedwait(condition, mutex, &deadline);
}

void back_off(unsigned *attempts) {
    enum {
        SPINS = 64,
        YIELDS = 512
    };
    if (*attempts >= SPINS + YIELDS) {
        sleep_seconds(20e-6);
        return;
    }
    if (++*attempts > SPINS)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}
