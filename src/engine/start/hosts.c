/* Start-up on several hosts: what they must have in common, and where they wait for each other. */
#include <inttypes.h>

#include "engine/start/stages.h"

/* All that decides what a rank holds or which collectives it calls. The keys are for people. Nothing here
 * depends on where the model's files are, or when they were copied. */
static json_t *describe_compatibility(const RankPool *pool, Error *error) {
    const Checkpoint *checkpoint = pool->options.checkpoint;
    AUTO_FREE char *path = string_format("%s/config.json", checkpoint_folder(checkpoint));
    json_auto_t *config = json_parse_file(path, error);
    uint64_t digest = 0, drafter_digest = 0;
    Progress *progress = supervisor_engine_progress(pool->options.supervisor);
    const Checkpoint *drafter = checkpoint_of_drafter(checkpoint);
    if (!config || !checkpoint_digest(checkpoint, progress, &digest, error) ||
        (drafter != checkpoint && !checkpoint_digest(drafter, progress, &drafter_digest, error)))
        return NULL;
    AUTO_FREE char *weights = string_format("%016" PRIx64, digest);
    json_t *terms =
        json_pack("{sO ss ss si si si sb si}", "config.json", config, "the digest of the weights", weights,
                  "the transport", comm_group_version(pool->group), "max_context", pool->limits.context,
                  "max_sequences", pool->limits.sequences, "max_step_tokens", pool->limits.tokens,
                  "whether kv_cache_type is fp8", pool->limits.has_fp8_cache, "quantised_activations",
                  pool->limits.fp8_activations);
    json_object_set_new(terms, "speculation",
                        json_pack("{si si so}", "max_tokens", pool->limits.drafts, "the drafter's layers",
                                  checkpoint_architecture(checkpoint)->drafter.layer_count,
                                  "the drafter's digest", json_sprintf("%016" PRIx64, drafter_digest)));
    return terms;
}

bool hosts_form(Startup *startup, DeviceList *all, Error *error) {
    RankPool *pool = startup->pool;
    if (pool->options.config->cluster.hosts == 1)
        return comm_group_found(pool->group, NULL, error);
    if (!pool->options.cluster) {
        /* A check imagines that the others are like this one. */
        for (; all->count < rank_pool_group_size(pool); all->count++)
            all->names[all->count] = all->names[all->count - pool->devices.count];
        return true;
    }
    json_auto_t *compatibility = describe_compatibility(pool, error);
    double start = clock_seconds();
    if (!compatibility || !cluster_form(pool->options.cluster, compatibility, all, &pool->stopping, error))
        return false;
    startup->formed_at = clock_seconds();
    startup->forming_s = startup->formed_at - start;
    return true;
}

static bool do_nothing(Rank *rank, void *context, Error *error) {
    (void)rank, (void)context, (void)error;
    return true;
}

static bool meet(Startup *startup, CommId *id, Error *error) {
    RankPool *pool = startup->pool;
    Agreement agreed = {*id,
                        pool->posted,
                        startup->plan.blocks,
                        startup->plan.context,
                        pool->limits.drafts,
                        startup->has_cache,
                        startup->capability};
    supervisor_set_status(pool->options.supervisor, "Waiting for the other hosts to catch up");
    if (!cluster_meet(pool->options.cluster, &agreed, &pool->stopping, error))
        return false;
    if (agreed.blocks < startup->plan.blocks) {
        ModelMemory needs = model_memory(pool->ranks[0].model);
        log_info("another host has room for a KV cache of only %zu tokens",
                 plan_cache_tokens(&needs, agreed.blocks));
    }
    /* Not before the plan: a host must find its own shortage, or its restarts would not remember it. */
    if (startup->plan.blocks > 0 && agreed.drafts < pool->limits.drafts) {
        log_warning("speculation is off: another host has too little memory free for it");
        pool->limits.drafts = (int)agreed.drafts;
    }
    if (agreed.capability != startup->capability)
        log_warning("the GPUs are unlike those of another host, so all take the kernels that every card has");
    startup->capability = agreed.capability;
    *id = agreed.id;
    startup->has_cache = agreed.has_cache;
    startup->plan = (MemoryPlan){.blocks = agreed.blocks, .context = agreed.context};
    /* A host that waited for a GPU has done more tasks. Probes and confirmations go by their numbers. */
    while (pool->posted < agreed.tasks)
        if (!rank_pool_call(pool, do_nothing, NULL, NULL, error))
            return false;
    return true;
}

bool hosts_meet(Startup *startup, Error *error) {
    return !startup->pool->options.cluster || meet(startup, &(CommId){0}, error);
}

bool hosts_compare_cards(Startup *startup, Error *error) {
    return !startup->backend->describe || hosts_meet(startup, error);
}

bool hosts_introduce(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    if (!pool->options.cluster)
        return true;
    CommId id = {0};
    if (pool->options.config->cluster.host == 0)
        return hosts_meet(startup, error) && comm_group_found(pool->group, &id, error) &&
               meet(startup, &id, error);
    return hosts_meet(startup, error) && meet(startup, &id, error) &&
           comm_group_join(pool->group, &id, error);
}

/* This host's exit restarts them all. If it failed the same way every second, the sound hosts would soon
 * reach their start limits too, and systemd would drop their requests and weights. So it keeps them waiting
 * instead. */
void startup_linger(Startup *startup, const Error *error) {
    RankPool *pool = startup->pool;
    if (startup->formed_at == 0 || error->kind != ERROR_UNAVAILABLE || !supervisor_under_systemd() ||
        atomic_load(&pool->stopping))
        return;
    double wait_s = pool->options.config->device_wait_s;
    log_warning("%s; trying again within %g s", error->message, wait_s);
    supervisor_set_status(pool->options.supervisor, "Cannot start: %s", error->message);
    while (clock_seconds() < startup->formed_at + wait_s && !atomic_load(&pool->stopping) &&
           !fault_is_raised(pool->fault)) {
        progress_tick(supervisor_engine_progress(pool->options.supervisor));
        sleep_seconds(0.05);
    }
}
