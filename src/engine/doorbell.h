/* Wakes one thread. A ring is remembered until that thread next waits. */
#pragma once

#include "tpd/base.h"

typedef struct Doorbell {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    bool rung;
} Doorbell;

void doorbell_init(Doorbell *doorbell);
void doorbell_ring(Doorbell *doorbell);
void doorbell_wait(Doorbell *doorbell, double seconds);
