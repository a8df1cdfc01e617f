/* Whether rank 0 gets a vision tower. With `images` on auto, whatever stands in its way only leaves it out,
 * and text is served as if the model had none. */
#include <stdlib.h>

#include "engine/start/stages.h"

/* Of the work of a full step, what a step may spend on the tower besides. */
static const double ENCODING_SHARE = 0.5;

static const Config *config_of(const Startup *startup) {
    return startup->pool->options.config;
}

/* For the cause in `no_tower`. Fails if images were asked for. */
static bool go_without(Startup *startup, Error *error) {
    tower_free(startup->tower);
    startup->tower = NULL;
    startup->tower_spec.blocks = 0;
    if (config_of(startup)->images == SWITCH_ON) {
        *error = startup->no_tower;
        return fail_in(error, "\"images\" is true, but they cannot be read");
    }
    log_warning("images are off: %s", startup->no_tower.message);
    return true;
}

bool tower_describe(Startup *startup, int *step_tokens, Error *error) {
    const Config *config = config_of(startup);
    TowerSpec *spec = &startup->tower_spec;
    bool is_read = checkpoint_tower(startup->pool->options.checkpoint, config->max_image_tokens, spec,
                                    &startup->no_tower);
    if (is_read && spec->blocks == 0)
        return config->images != SWITCH_ON || fail(error, ERROR_INVALID, NO_TOWER_MESSAGE);
    if (config->images == SWITCH_OFF) {
        spec->blocks = 0;
        error_set(&startup->no_tower, ERROR_INVALID, "\"images\" is false");
        return true;
    }
    if (!is_read)
        return go_without(startup, error);
    if (spec->rules.rows != ROWS_SEE_AHEAD)
        return true;

    /* An image must find room in a step beside every running stream. */
    int tokens = spec->rules.max_tokens;
    *step_tokens = MAX(*step_tokens, MIN(tokens + config->max_sequences, STEP_MAX_TOKENS));
    if (tokens <= (config->max_step_tokens ?: *step_tokens))
        return true;
    error_set(&startup->no_tower, ERROR_INVALID,
              "a step must hold an image's %d tokens; raise max_step_tokens or lower max_image_tokens",
              tokens);
    return go_without(startup, error);
}

bool tower_lay_out(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    const TowerSpec *spec = &startup->tower_spec;
    if (rank->number > 0 || spec->blocks == 0)
        return true;
    const TowerOps *ops = rank->device->ops->tower;
    const char *obstacle = ops ? ops->refuse(rank->device, spec->hidden, spec->head_size)
                               : "this kind of device has no vision tower";
    if (obstacle) {
        error_set(&startup->no_tower, ERROR_INVALID, "%s", obstacle);
        return rank_device_ok(rank, error) && go_without(startup, error);
    }
    startup->tower = tower_new(spec, rank->device, rank->pool->limits.tokens);
    return tower_check(startup->tower, rank->pool->options.checkpoint, &startup->no_tower) ||
           go_without(startup, error);
}

size_t tower_to_allocate(const Startup *startup, bool has_weights) {
    TowerMemory needs = startup->tower ? tower_memory(startup->tower) : (TowerMemory){0};
    return needs.activations + (has_weights && startup->ranks[0].tower_bytes ? 0 : needs.weights);
}

bool tower_fit(Startup *startup, Error *error) {
    if (!startup->tower)
        return true;
    HostSizes host = startup_sizes(startup);
    return plan_with_tower(&host, startup->has_cache, &startup->plan, &startup->no_tower) ||
           go_without(startup, error);
}

bool tower_allocate(Rank *rank, Startup *startup, Error *error) {
    Device *device = rank->device;
    const RankStartup *own = &startup->ranks[rank->index];
    rank->tower = rank->number == 0 ? startup->tower : NULL;
    if (!rank->tower) {
        /* A follower does not know what the leader has decided. */
        if (startup->tower || (config_of(startup)->cluster.host > 0 && device->ops->tower))
            model_use_features(rank->model, NULL);
        return true;
    }
    TowerMemory needs = tower_memory(rank->tower);
    void *weights = own->tower_bytes ? (char *)own->weights + model_memory(rank->model).weights
                                     : device->ops->allocate(device, needs.weights);
    tower_place(rank->tower, weights, device->ops->allocate(device, needs.activations));
    model_use_features(rank->model, tower_features(rank->tower));
    return rank_device_ok(rank, error);
}

/* The multiplications that one rank makes for a row, roughly. */
static double work_of_row(const Architecture *architecture, int rank_count) {
    double hidden = architecture->hidden, work = 0;
    for (const LayerSpec *layer = architecture->layers;
         layer < architecture->layers + own_layer_count(architecture); layer++)
        work += hidden * layer_weight_rows(layer);
    return work / rank_count;
}

void tower_offer(Startup *startup, Capacity *capacity) {
    RankPool *pool = startup->pool;
    capacity->why_no_tower = startup->no_tower.message;
    if (!startup->tower)
        return;
    double row = work_of_row(checkpoint_architecture(pool->options.checkpoint), rank_pool_group_size(pool));
    capacity->scheduler.encoder =
        (EncoderLimits){.tower = &startup->tower_spec, .work = ENCODING_SHARE * row * pool->limits.tokens};
    for (Task *task = pool->tasks; task < pool->tasks + TASK_SLOTS; task++) {
        free(task->step);
        task->step =
            allocate(1, step_size(max_step_pages(&pool->limits)) + tower_pixel_bytes(&startup->tower_spec));
    }
}
