/* Chooses the drafter, and estimates what its drafts cost from the weights that each pass reads. */
#include "engine/start/speculation.h"

#include <stdlib.h>
#include <string.h>

#include "tpd/engine.h"

/* Settling a round, and the kernels for several rows of a sequence. */
static const float ROUND_COST = 0.04f;
static const double LEAST_CONTEXT_KEPT = 0.8;

/* ---- The drafter */

static bool add_folder(const char *name, Checkpoint *checkpoint, Error *error) {
    AUTO_FREE char *folder = checkpoint_locate(name, error);
    return (folder && checkpoint_add_drafter(checkpoint, folder, error)) ||
           fail_in(error, "speculation.model");
}

/* The model was served before anyone asked for its head, so a head that is not whole must not stop it. */
static void add_head_if_whole(Checkpoint *checkpoint) {
    DeviceLimits limits = {.tokens = 1, .sequences = 1, .samples = 1, .context = 1};
    ModelMemory memory;
    Error error;
    model_limits(checkpoint_architecture(checkpoint), 1, &limits);
    if (!model_estimate(checkpoint, TYPE_F32, 0, 1, &limits, &memory, &error))
        return; /* the start reports that */
    checkpoint_add_mtp(checkpoint);
    if (model_estimate(checkpoint, TYPE_F32, 0, 1, &limits, &memory, &error))
        return;
    log_warning("drafting by lookup, since the model's own head cannot be used: %s", error.message);
    checkpoint_drop_mtp(checkpoint);
}

bool engine_add_drafter(const Config *config, Checkpoint *checkpoint, Error *error) {
    const char *model = config->speculation.model;
    switch (config->speculation.method) {
    case SPECULATION_AUTO:
        /* Hosts agree on the drafter before they know whether their devices have room for a head. */
        if (!model && config->cluster.hosts == 1 && checkpoint_has_mtp(checkpoint))
            add_head_if_whole(checkpoint);
        return !model || add_folder(model, checkpoint, error);
    case SPECULATION_MTP:
        if (!checkpoint_has_mtp(checkpoint))
            return fail(
                error, ERROR_INVALID,
                "speculation.method is \"mtp\", but %s has no head for multi-token prediction; use \"auto\"",
                checkpoint_folder(checkpoint));
        checkpoint_add_mtp(checkpoint);
        break;
    case SPECULATION_DRAFT:
        return model ? add_folder(model, checkpoint, error)
                     : fail(error, ERROR_INVALID,
                            "speculation.method is \"draft\", which needs speculation.model");
    case SPECULATION_OFF:
    case SPECULATION_LOOKUP:
        break;
    }
    return true;
}

/* ---- Memory */

static const Checkpoint *least_of(const Config *config, const Checkpoint *checkpoint) {
    return config->speculation.method == SPECULATION_AUTO ? checkpoint_without_mtp(checkpoint) : checkpoint;
}

/* 0 if it does not fit. */
static int context_with(HostSizes host, const Checkpoint *checkpoint) {
    const Architecture *architecture = checkpoint_architecture(checkpoint);
    MemoryPlan plan;
    Error ignored;
    bool fits =
        plan_limits(host.config, architecture, host.rank_count, GPU_STEP_TOKENS, &host.limits, &ignored);
    for (RankSizes *rank = host.ranks; fits && rank < host.ranks + host.rank_count; rank++) {
        rank->memory = plan_idle_gpu(rank->memory.total);
        fits = model_estimate(checkpoint, gpu_type_for(architecture->stored_type), rank->number,
                              host.rank_count, &host.limits, &rank->needs, &ignored);
    }
    return fits && plan_memory(&host, &plan, &(bool){false}, &ignored) ? plan.context : 0;
}

const Checkpoint *speculation_fit(HostSizes host, const Checkpoint *checkpoint) {
    const Checkpoint *least = least_of(host.config, checkpoint);
    if (least == checkpoint || host.ranks[0].device.kind != DEVICE_CUDA)
        return checkpoint;
    int with = context_with(host, checkpoint), without = context_with(host, least);
    if (with > 0 && with >= LEAST_CONTEXT_KEPT * without)
        return checkpoint;
    if (with > 0)
        log_info(
            "drafting by lookup: the model's own head would leave a context of %d tokens instead of %d; to "
            "use it anyway, set speculation.method to \"mtp\"",
            with, without);
    else if (without > 0)
        log_info("drafting by lookup: there is no room for the model's own head");
    return least;
}

bool speculation_yield(const Config *config, const Checkpoint **checkpoint, int group_size,
                       DeviceLimits *limits) {
    if (config->speculation.method != SPECULATION_AUTO || config->speculation.model || limits->drafts == 0)
        return false;
    if (least_of(config, *checkpoint) == *checkpoint) {
        limits->drafts = 0;
        return true;
    }
    *checkpoint = least_of(config, *checkpoint);
    return plan_limits(config, checkpoint_architecture(*checkpoint), group_size, limits->tokens, limits,
                       &(Error){0});
}

static bool measure_needs(DraftingPlan *plan, Device *like, int group_size, Error *error) {
    HostSizes *host = &plan->host;
    for (RankSizes *rank = host->ranks; rank < host->ranks + host->rank_count; rank++) {
        Model *model = model_new(plan->checkpoint, like, rank->number, group_size, &host->limits, error);
        if (!model)
            return false;
        rank->needs = model_memory(model);
        model_free(model);
    }
    return true;
}

bool speculation_plan(DraftingPlan *plan, Device *like, Error *error) {
    HostSizes *host = &plan->host;
    int group_size = host->rank_count * host->config->cluster.hosts;
    for (plan->yields = 0; measure_needs(plan, like, group_size, error); plan->yields++) {
        if (plan_required(host, &plan->memory, &plan->occupied, error))
            return true;
        if (!speculation_yield(host->config, &plan->checkpoint, group_size, &host->limits))
            break;
    }
    return false;
}

void speculation_warn_of_yield(const DeviceLimits *limits, const char *reason) {
    log_warning("%s: %s",
                limits->drafts > 0 ? "drafting by lookup, without the model's own head"
                                   : "speculation is off",
                reason);
}

void speculation_describe(const Architecture *architecture, int max_tokens, Buffer *report) {
    static const char *const names[] = {[DRAFTER_NONE] = "lookup",
                                        [DRAFTER_MTP] = "mtp",
                                        [DRAFTER_DFLASH] = "dflash",
                                        [DRAFTER_ASSISTANT] = "assistant"};
    if (max_tokens > 0)
        buffer_printf(report, "speculation: up to %d drafts by %s\n", max_tokens,
                      names[architecture->drafter.kind]);
}

/* ---- Costs */

/* The bits of weights that one row meets, and those of them that the next row does not share. */
typedef struct Reads {
    double all;
    double own;
} Reads;

static double narrowest_bits(unsigned quantised_types) {
    size_t bits = type_bits(TYPE_BF16);
    for (DataType type = 0; quantised_types >> type; type++)
        if (quantised_types >> type & 1)
            bits = MIN(bits, type_bits(type));
    return (double)bits;
}

/* Of some layers, and of the head, which is seldom quantised. */
static Reads reads_of(const Architecture *architecture, int first_layer, int end_layer,
                      unsigned quantised_types) {
    int hidden = hidden_of_layer(architecture, first_layer);
    double row = hidden * narrowest_bits(quantised_types);
    Reads reads = {.all = hidden * narrowest_bits(0) * architecture->vocabulary};
    for (int i = first_layer; i < end_layer; i++) {
        const LayerSpec *layer = &architecture->layers[i];
        reads.all += layer_weight_rows(layer) * row;
        reads.own += expert_weight_rows(layer) * row;
    }
    return reads;
}

DraftPolicy speculation_policy(const Architecture *architecture, int max_tokens, const Backend *backend) {
    const DrafterSpec *drafter = &architecture->drafter;
    Reads model = reads_of(architecture, 0, own_layer_count(architecture), architecture->quantisation.types);
    double pass = reads_of(architecture, own_layer_count(architecture), architecture->layer_count,
                           drafter->quantised_types)
                      .all /
                  model.all;
    DraftPolicy policy = {
        .max_tokens = max_tokens,
        .has_weights = drafter->kind != DRAFTER_NONE,
        .block = drafter->block,
        .is_forced = strcmp(getenv("TPD_SPECULATION") ?: "", "always") == 0,
        .row_cost = MAX(backend->row_cost, (float)(model.own / model.all / 2)), /* rows share some experts */
        .round_cost = ROUND_COST,
    };
    switch (drafter->kind) {
    case DRAFTER_MTP:
    case DRAFTER_ASSISTANT:
        policy.proposal_cost = (float)pass;
        break;
    case DRAFTER_DFLASH:
        policy.round_cost += (float)pass * (1 + backend->row_cost * (float)(drafter->block - 1));
        break;
    case DRAFTER_NONE:
        break;
    }
    return policy;
}
