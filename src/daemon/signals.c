/* What each signal means. None but a request to stop may leave the service down. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/server.h"

static void on_stop(struct ev_loop *loop, ev_signal *watcher, int events) {
    (void)loop, (void)events;
    server_stop(watcher->data);
}

static void on_reload(struct ev_loop *loop, ev_signal *watcher, int events) {
    (void)loop, (void)events;
    Server *server = watcher->data;
    reloader_reload(server->reloader);
}

/* systemd.kill(5): the signal with which the manager ends a process is always followed by SIGCONT. */
static bool systemd_is_restarting(void) {
    const struct timespec patience = {.tv_nsec = 100000000};
    sigset_t only_continue;
    sigemptyset(&only_continue);
    sigaddset(&only_continue, SIGCONT);
    siginfo_t details;
    return sigtimedwait(&only_continue, &details, &patience) == SIGCONT && details.si_pid == getppid();
}

/* After exit 0, only a restart that is under way starts another process. To doubt one does no harm. */
static void on_hand_over(struct ev_loop *loop, ev_signal *watcher, int events) {
    (void)loop, (void)events;
    bool must_ask = supervisor_under_systemd() && !systemd_is_restarting();
    server_hand_over(watcher->data, must_ask ? EXIT_HANDED_OVER : EXIT_SUCCESS);
}

static const struct {
    int number;
    void (*handle)(struct ev_loop *loop, ev_signal *watcher, int events);
} handled[HANDLED_SIGNALS] = {
    {SIGTERM, on_stop},
    {SIGINT, on_stop},
    {SIGHUP, on_reload},
    {SIGUSR2, on_hand_over},
};

static void mask_handled(int how) {
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < COUNT_OF(handled); i++)
        sigaddset(&set, handled[i].number);
    pthread_sigmask(how, &set, NULL);
}

/* A profiler may have a handler already. */
static void ignore(int number) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_DFL)
        signal(number, SIG_IGN);
}

void daemon_hold_signals(void) {
    static const int meaningless[] = {SIGUSR1, SIGALRM, SIGVTALRM, SIGPROF,
                                      SIGIO,   SIGPWR,  SIGSTKFLT, SIGXFSZ};
    for (size_t i = 0; i < COUNT_OF(meaningless); i++)
        ignore(meaningless[i]);
    for (int number = SIGRTMIN; number <= SIGRTMAX; number++)
        ignore(number);

    sigset_t held;
    sigemptyset(&held);
    sigaddset(&held, SIGHUP);
    sigaddset(&held, SIGUSR2);
    sigaddset(&held, SIGCONT); /* for good; it still continues the process */
    pthread_sigmask(SIG_BLOCK, &held, NULL);
}

void signals_start(Server *server) {
    for (size_t i = 0; i < COUNT_OF(handled); i++) {
        ev_signal_init(&server->signals[i], handled[i].handle, handled[i].number);
        server->signals[i].data = server;
        ev_signal_start(server->loop, &server->signals[i]);
    }
    mask_handled(SIG_UNBLOCK);
}

void signals_stop(Server *server) {
    /* Stopping a watcher restores the signal's default action, which would turn a clean stop into a kill. */
    mask_handled(SIG_BLOCK);
    for (size_t i = 0; i < COUNT_OF(handled); i++)
        ev_signal_stop(server->loop, &server->signals[i]);
}
