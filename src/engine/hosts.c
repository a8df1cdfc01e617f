/* Start-up on several hosts: what they must have in common, and where they wait for each other. */
#include <inttypes.h>

#include "team.h"

/* All that decides what a rank holds or which collectives it calls. The keys are for people. Nothing here
 * depends on where the model's files are, or when they were copied. */
static json_t *describe_terms(const Team *team, Error *error) {
    const Checkpoint *checkpoint = team->options.checkpoint;
    AUTO_FREE char *path = string_format("%s/config.json", checkpoint_folder(checkpoint));
    json_auto_t *description = json_parse_file(path, error);
    uint64_t digest = 0;
    if (!description ||
        !checkpoint_digest(checkpoint, supervisor_engine_progress(team->options.supervisor), &digest, error))
        return NULL;
    AUTO_FREE char *weights = string_format("%016" PRIx64, digest);
    return json_pack("{sO ss ss si si si}", "config.json", description, "the digest of the weights", weights,
                     "the transport", comm_group_version(team->group), "max_context", team->limits.context,
                     "max_sequences", team->limits.sequences, "max_step_tokens", team->limits.tokens);
}

bool hosts_form(Team *team, DeviceList *all, Error *error) {
    if (team->options.config->cluster.hosts == 1)
        return comm_group_found(team->group, NULL, error);
    if (!team->options.cluster) {
        /* A check imagines that the others are like this one. */
        for (; all->count < team_group_size(team); all->count++)
            all->names[all->count] = all->names[all->count - team->devices.count];
        return true;
    }
    json_auto_t *terms = describe_terms(team, error);
    double start = clock_seconds();
    if (!terms || !cluster_form(team->options.cluster, terms, all, &team->stopping, error))
        return false;
    team->formed_at = clock_seconds();
    team->forming_s = team->formed_at - start;
    return true;
}

static bool do_nothing(Rank *rank, Error *error) {
    (void)rank, (void)error;
    return true;
}

static bool meet(Team *team, CommId *id, Error *error) {
    Agreement agreed = {*id, team->posted, team->page_count, team->state_count, team->context};
    supervisor_set_status(team->options.supervisor, "Waiting for the other hosts to catch up");
    if (!cluster_meet(team->options.cluster, &agreed, &team->stopping, error))
        return false;
    if (agreed.pages < team->page_count)
        log_info("another host has room for a KV cache of only %d tokens", agreed.pages * PAGE_TOKENS);
    *id = agreed.id;
    team->page_count = agreed.pages;
    team->state_count = agreed.states;
    team->context = agreed.context;
    /* A host that waited for a GPU has done more tasks. Probes and confirmations go by their numbers. */
    while (team->posted < agreed.tasks)
        if (!team_do(team, do_nothing, NULL, error))
            return false;
    return true;
}

bool hosts_meet(Team *team, Error *error) {
    return !team->options.cluster || meet(team, &(CommId){0}, error);
}

bool hosts_introduce(Team *team, Error *error) {
    if (!team->options.cluster)
        return true;
    CommId id = {0};
    if (team->options.config->cluster.host == 0)
        return hosts_meet(team, error) && comm_group_found(team->group, &id, error) && meet(team, &id, error);
    return hosts_meet(team, error) && meet(team, &id, error) && comm_group_join(team->group, &id, error);
}

/* This host's exit restarts them all. If it failed the same way every second, the sound hosts would soon
 * reach their start limits too, and systemd would drop their requests and weights. So it keeps them waiting
 * instead. */
void hosts_linger(Team *team, const Error *error) {
    if (team->formed_at == 0 || error->kind != ERROR_UNAVAILABLE || !supervisor_under_systemd() ||
        atomic_load(&team->stopping))
        return;
    double wait_s = team->options.config->device_wait_s;
    log_warning("%s; trying again within %g s", error->message, wait_s);
    supervisor_set_status(team->options.supervisor, "Cannot start: %s", error->message);
    while (clock_seconds() < team->formed_at + wait_s && !atomic_load(&team->stopping) &&
           !fault_is_raised(team->fault)) {
        progress_tick(supervisor_engine_progress(team->options.supervisor));
        sleep_seconds(0.05);
    }
}
