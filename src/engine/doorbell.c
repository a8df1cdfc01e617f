#include "engine/doorbell.h"

void doorbell_init(Doorbell *doorbell) {
    pthread_mutex_init(&doorbell->mutex, NULL);
    condition_init(&doorbell->condition);
}

void doorbell_ring(Doorbell *doorbell) {
    pthread_mutex_lock(&doorbell->mutex);
    doorbell->rung = true;
    pthread_mutex_unlock(&doorbell->mutex);
    pthread_cond_signal(&doorbell->condition);
}

void doorbell_wait(Doorbell *doorbell, double seconds) {
    pthread_mutex_lock(&doorbell->mutex);
    if (!doorbell->rung)
        condition_wait(&doorbell->condition, &doorbell->mutex, seconds);
    doorbell->rung = false;
    pthread_mutex_unlock(&doorbell->mutex);
}
