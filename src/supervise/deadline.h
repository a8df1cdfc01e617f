/* The exit deadline: a thread that does nothing but call _exit() when the time has come. */
#pragma once

#include <semaphore.h>

#include "tpd/base.h"

typedef struct Deadline {
    pthread_t thread;
    sem_t wake;
    _Atomic double time; /* infinite until it is armed */
    atomic_int exit_code;
    atomic_bool is_cancelled;
} Deadline;

bool deadline_start(Deadline *deadline, Error *error);
void deadline_cancel(Deadline *deadline);
/* Takes no lock and allocates nothing. The earliest time holds, and the first code that is not 0. */
void deadline_arm(Deadline *deadline, double seconds, int exit_code);
/* Exits now, with the code that it was armed with. */
_Noreturn void deadline_exit(Deadline *deadline);
