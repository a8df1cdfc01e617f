/* Gets a rank's weights onto its device: from the process before, or else from the checkpoint.
 *
 * Kept weights sit in systemd's store under the name weights-RANK-KEY-CHECKSUM. The key covers all that
 * decides what the block should hold, and the checksum shows that it still does. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "team.h"

static bool keeps_weights(const Rank *rank) {
    const EngineOptions *options = &rank->team->options;
    return options->store && options->config->restart.keep_weights && rank->device->can_keep &&
           supervisor_under_systemd();
}

static uint64_t layout_key(const Rank *rank) {
    /* Another build of the program may lay the block out differently. */
    struct stat program = {0};
    (void)stat("/proc/self/exe", &program);
    const uint64_t facts[] = {
        checkpoint_fingerprint(rank->team->options.checkpoint),
        team_group_size(rank->team),
        rank->device->identity,
        rank->device->weight_type,
        model_memory(rank->model).weights,
        program.st_size,
        program.st_mtim.tv_sec,
        program.st_mtim.tv_nsec,
    };
    return XXH3_64bits(facts, sizeof facts);
}

static char *name_prefix(const Rank *rank) {
    return string_format("weights-%d-%016" PRIx64 "-", rank->number, layout_key(rank));
}

/* Makes the block read-only, and names it for what it holds. */
static char *seal(Rank *rank) {
    uint64_t checksum = 0;
    AUTO_FREE char *prefix = name_prefix(rank);
    if (!rank->device->ops->keep_seal(rank->device, &checksum))
        return NULL;
    return string_format("%s%016" PRIx64, prefix, checksum);
}

bool weights_adopt(Rank *rank, Error *error) {
    const EngineOptions *options = &rank->team->options;
    if (!keeps_weights(rank) || supervisor_previous_ending(options->supervisor) == ENDING_DEVICE_FAULT)
        return true;
    AUTO_FREE char *prefix = name_prefix(rank);
    AUTO_BUFFER stored_name = {0};
    AUTO_CLOSE int descriptor = store_claim(options->store, prefix, &stored_name);
    if (descriptor < 0)
        return true;

    Device *device = rank->device;
    void *weights = device->ops->keep_adopt(device, model_memory(rank->model).weights, descriptor);
    AUTO_FREE char *name = weights ? seal(rank) : NULL;
    rank->weights_adopted = name && strcmp(name, stored_name.data) == 0;
    if (rank->weights_adopted) {
        rank->weights = weights;
    } else {
        log_warning("the weights kept for rank %d failed their check; loading them afresh", rank->number);
        rank->weights_refused = true;
        device->ops->keep_release(device);
        store_remove(options->store, stored_name.data);
    }
    return rank_device_ok(rank, error);
}

bool weights_allocate(Rank *rank, Error *error) {
    Device *device = rank->device;
    size_t bytes = model_memory(rank->model).weights;
    if (!rank->weights && keeps_weights(rank)) {
        rank->weights = device->ops->keep_new(device, bytes, &rank->weights_descriptor);
        if (!rank->weights)
            log_warning("%s cannot export memory, so a restart will load the weights again",
                        device->description);
    }
    if (!rank->weights)
        rank->weights = device->ops->allocate(device, bytes);
    return rank_device_ok(rank, error);
}

static bool observe_load(void *context, size_t loaded_bytes) {
    Rank *rank = context;
    int percent = (int)(100 * loaded_bytes / model_memory(rank->model).weights);
    if (rank->index == 0 && percent != rank->loaded_percent)
        supervisor_set_status(rank->team->options.supervisor, "Loading weights: %d%%", percent);
    rank->loaded_percent = percent;
    return !atomic_load(&rank->team->stopping) && !fault_is_raised(rank->team->fault);
}

bool weights_load(Rank *rank, Error *error) {
    AUTO_CLOSE int descriptor = rank->weights_descriptor;
    rank->weights_descriptor = -1;
    if (rank->weights_adopted)
        return true;
    if (!model_load(rank->model, rank->progress, observe_load, rank, error)) {
        if (atomic_load(&rank->team->stopping))
            error->kind = ERROR_UNAVAILABLE; /* being asked to stop is no fault */
        return false;
    }
    AUTO_FREE char *name = descriptor >= 0 ? seal(rank) : NULL;
    if (name && !store_put(rank->team->options.store, name, descriptor))
        log_warning("systemd's descriptor store has no room, so a restart will load the weights again");
    return rank_device_ok(rank, error);
}
