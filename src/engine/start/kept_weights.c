/* Gets a rank's weights onto its device: from the process before, or else from the checkpoint.
 *
 * Kept weights sit in systemd's store under the name weights-RANK-KEY-CHECKSUM. The key covers all that
 * decides what the buffer should hold, and the checksum shows that it still does. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "engine/start/stages.h"

static bool keeps_weights(const Rank *rank) {
    const EngineOptions *options = &rank->pool->options;
    return options->store && options->config->restart.keep_weights && rank->device->can_keep &&
           supervisor_under_systemd();
}

static size_t weights_bytes(const Rank *rank, const RankStartup *own) {
    return model_memory(rank->model).weights + own->tower_bytes;
}

static size_t tower_bytes(const Rank *rank, const Startup *startup) {
    return rank->number == 0 && startup->tower ? tower_memory(startup->tower).weights : 0;
}

static uint64_t layout_key(const Rank *rank, const RankStartup *own) {
    /* Another build of the program may lay the buffer out differently. */
    struct stat program = {0};
    (void)stat("/proc/self/exe", &program);
    const uint64_t facts[] = {
        checkpoint_fingerprint(rank->pool->options.checkpoint),
        rank_pool_group_size(rank->pool),
        rank->device->identity,
        rank->device->packing,
        rank->device->weight_type,
        weights_bytes(rank, own),
        program.st_size,
        program.st_mtim.tv_sec,
        program.st_mtim.tv_nsec,
    };
    return XXH3_64bits(facts, sizeof facts);
}

static char *name_prefix(const Rank *rank, const RankStartup *own) {
    return string_format(WEIGHTS_PREFIX "%d-%016" PRIx64 "-", rank->number, layout_key(rank, own));
}

/* Makes the buffer read-only, and names it for what it holds. */
static char *seal(Rank *rank, const RankStartup *own) {
    uint64_t checksum = 0;
    AUTO_FREE char *prefix = name_prefix(rank, own);
    if (!rank->device->ops->keep_seal(rank->device, &checksum))
        return NULL;
    return string_format("%s%016" PRIx64, prefix, checksum);
}

static int claim(const Rank *rank, const RankStartup *own, Buffer *stored_name) {
    AUTO_FREE char *prefix = name_prefix(rank, own);
    return store_claim(rank->pool->options.store, prefix, stored_name);
}

static void release(Rank *rank, RankStartup *own) {
    own->weights = NULL;
    own->weights_adopted = false;
    own->weights_refused = true;
    rank->device->ops->keep_release(rank->device, KEPT_WEIGHTS);
    store_remove(rank->pool->options.store, own->weights_name.data);
}

bool weights_adopt(Rank *rank, void *context, Error *error) {
    RankStartup *own = &((Startup *)context)->ranks[rank->index];
    const EngineOptions *options = &rank->pool->options;
    if (!keeps_weights(rank) || supervisor_previous_ending(options->supervisor) == ENDING_DEVICE_FAULT)
        return true;
    own->tower_bytes = tower_bytes(rank, context);
    AUTO_CLOSE int descriptor = claim(rank, own, &own->weights_name);
    if (descriptor < 0 && own->tower_bytes > 0) {
        own->tower_bytes = 0; /* the last process may have had no tower */
        descriptor = claim(rank, own, &own->weights_name);
    }
    if (descriptor < 0)
        return true;

    Device *device = rank->device;
    void *weights = device->ops->keep_adopt(device, KEPT_WEIGHTS, weights_bytes(rank, own), descriptor);
    AUTO_FREE char *name = weights ? seal(rank, own) : NULL;
    own->weights_adopted = name && strcmp(name, own->weights_name.data) == 0;
    if (own->weights_adopted) {
        own->weights = weights;
    } else {
        log_warning("the weights kept for rank %d failed their check; loading them afresh", rank->number);
        release(rank, own);
    }
    return rank_device_ok(rank, error);
}

bool weights_give_up(Rank *rank, void *context, Error *error) {
    RankStartup *own = &((Startup *)context)->ranks[rank->index];
    if (own->weights_adopted)
        release(rank, own);
    return rank_device_ok(rank, error);
}

bool weights_allocate(Rank *rank, void *context, Error *error) {
    RankStartup *own = &((Startup *)context)->ranks[rank->index];
    Device *device = rank->device;
    if (!own->weights)
        own->tower_bytes = tower_bytes(rank, context);
    size_t bytes = weights_bytes(rank, own);
    if (!own->weights && keeps_weights(rank)) {
        own->weights = device->ops->keep_new(device, KEPT_WEIGHTS, bytes, &own->weights_descriptor);
        if (!own->weights)
            log_warning("%s cannot export memory, so a restart will load the weights again",
                        device->description);
    }
    if (!own->weights)
        own->weights = device->ops->allocate(device, bytes);
    return rank_device_ok(rank, error);
}

typedef struct Loading {
    Rank *rank;
    int percent;
} Loading;

static bool observe_load(void *context, size_t loaded_bytes) {
    Loading *loading = context;
    Rank *rank = loading->rank;
    int percent = (int)(100 * loaded_bytes / model_memory(rank->model).weights);
    if (rank->index == 0 && percent != loading->percent)
        supervisor_set_status(rank->pool->options.supervisor, "Loading weights: %d%%", percent);
    loading->percent = percent;
    return !atomic_load(&rank->pool->stopping) && !fault_is_raised(rank->pool->fault);
}

bool weights_load(Rank *rank, void *context, Error *error) {
    RankStartup *own = &((Startup *)context)->ranks[rank->index];
    AUTO_CLOSE int descriptor = own->weights_descriptor;
    own->weights_descriptor = -1;
    bool has_tower = own->weights_adopted && own->tower_bytes > 0;
    if (rank->tower && !has_tower &&
        !tower_load(rank->tower, rank->pool->options.checkpoint, rank->progress, error))
        return false;
    if (own->weights_adopted)
        return rank_device_ok(rank, error);
    if (!model_load(rank->model, rank->progress, observe_load, &(Loading){.rank = rank}, error)) {
        if (atomic_load(&rank->pool->stopping))
            error->kind = ERROR_UNAVAILABLE; /* being asked to stop is no fault */
        return false;
    }
    AUTO_FREE char *name = descriptor >= 0 ? seal(rank, own) : NULL;
    if (name && !store_put(rank->pool->options.store, name, descriptor))
        log_warning("systemd's descriptor store has no room, so a restart will load the weights again");
    return rank_device_ok(rank, error);
}
