/* The exit deadline. Its thread is made in advance and shares no lock with any other, so it ends the process
 * whatever the others are stuck in. */
#include "supervise/deadline.h"

#include <math.h>
#include <unistd.h>

static void *keep_deadline(void *argument) {
    Deadline *deadline = argument;
    while (sem_wait(&deadline->wake) < 0)
        continue;
    while (!atomic_load(&deadline->is_cancelled)) {
        if (clock_seconds() >= atomic_load(&deadline->time))
            deadline_exit(deadline);
        sleep_seconds(0.005);
    }
    return NULL;
}

bool deadline_start(Deadline *deadline, Error *error) {
    sem_init(&deadline->wake, 0, 0);
    atomic_store(&deadline->time, INFINITY);
    return thread_start(&deadline->thread, "deadline", keep_deadline, deadline, error);
}

void deadline_cancel(Deadline *deadline) {
    atomic_store(&deadline->is_cancelled, true);
    sem_post(&deadline->wake);
    pthread_join(deadline->thread, NULL);
    sem_destroy(&deadline->wake);
}

void deadline_arm(Deadline *deadline, double seconds, int exit_code) {
    atomic_compare_exchange_strong(&deadline->exit_code, &(int){0}, exit_code);
    double wanted = clock_seconds() + seconds;
    double current = atomic_load(&deadline->time);
    while (wanted < current && !atomic_compare_exchange_weak(&deadline->time, &current, wanted))
        continue;
    sem_post(&deadline->wake);
}

void deadline_exit(Deadline *deadline) {
    _exit(atomic_load(&deadline->exit_code));
}
