/* The loader holds one picture at a time. The asking thread sets `picture` while the loader is idle; the
 * loader sets `tiles`, and is idle again. */
#include <stdlib.h>
#include <string.h>

#include "tpd/image.h"

struct PictureLoader {
    void (*wake)(void *context);
    void *context;
    _Atomic uint64_t *at_work;
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool is_stopping;
    Picture *picture;
    uint8_t *tiles;
};

static bool is_busy(const PictureLoader *loader) {
    return loader->picture && !loader->tiles;
}

static void *run_loader(void *argument) {
    PictureLoader *loader = argument;
    pthread_mutex_lock(&loader->mutex);
    while (!loader->is_stopping) {
        if (!is_busy(loader)) {
            pthread_cond_wait(&loader->changed, &loader->mutex);
            continue;
        }
        pthread_mutex_unlock(&loader->mutex);
        Error error;
        uint8_t *tiles = picture_make_tiles(loader->picture, &error);
        if (!tiles) {
            /* It has decoded before, so the library is out of memory. */
            log_error("an image can no longer be decoded: %s", error.message);
            abort();
        }
        pthread_mutex_lock(&loader->mutex);
        atomic_store(loader->at_work, 0);
        loader->tiles = tiles;
        loader->wake(loader->context);
    }
    pthread_mutex_unlock(&loader->mutex);
    return NULL;
}

PictureLoader *picture_loader_new(void (*wake)(void *context), void *context, _Atomic uint64_t *at_work,
                                  Error *error) {
    PictureLoader *loader = allocate(1, sizeof *loader);
    *loader = (PictureLoader){.wake = wake, .context = context, .at_work = at_work};
    pthread_mutex_init(&loader->mutex, NULL);
    condition_init(&loader->changed);
    if (thread_start(&loader->thread, "pictures", run_loader, loader, error))
        return loader;
    free(loader);
    return NULL;
}

void picture_loader_free(PictureLoader *loader) {
    if (!loader)
        return;
    pthread_mutex_lock(&loader->mutex);
    loader->is_stopping = true;
    pthread_cond_signal(&loader->changed);
    pthread_mutex_unlock(&loader->mutex);
    pthread_join(loader->thread, NULL);
    atomic_store(loader->at_work, 0);
    picture_release(loader->picture);
    free(loader->tiles);
    free(loader);
}

const uint8_t *picture_loader_tiles(PictureLoader *loader, Picture *picture, uint64_t job) {
    if (picture->tiles)
        return picture->tiles;
    pthread_mutex_lock(&loader->mutex);
    bool has_it =
        loader->picture && memcmp(&loader->picture->digest, &picture->digest, sizeof picture->digest) == 0;
    if (!has_it && !is_busy(loader)) {
        picture_release(loader->picture);
        free(loader->tiles);
        loader->tiles = NULL;
        loader->picture = picture_retain(picture);
        atomic_store(loader->at_work, job);
        pthread_cond_signal(&loader->changed);
    }
    const uint8_t *tiles = has_it ? loader->tiles : NULL;
    pthread_mutex_unlock(&loader->mutex);
    return tiles;
}
