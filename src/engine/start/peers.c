/* Decides at start-up which sums go through the GPUs' peer memory. Both paths give the same bits, so it does
 * no harm that timing decides. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/start/stages.h"

/* Writes that a PCIe switch drops never arrive, so a trial must not wait for them for ever. */
static const double PATIENCE_S = 2;

static bool is_set(const char *variable) {
    const char *value = getenv(variable);
    return value && strcmp(value, "1") == 0;
}

/* For tests, which must not depend on speed: nothing is timed. */
static bool is_forced(void) {
    return is_set("TPD_FORCE_PEERS");
}

const char *peers_obstacle(const Startup *startup) {
    const RankPool *pool = startup->pool;
    const Config *config = pool->options.config;
    if (config->peer_all_reduce == SWITCH_OFF)
        return "it is switched off";
    if (!startup->backend->reaches || pool->devices.count < 2 || config->cluster.hosts > 1)
        return "it takes two or more GPU ranks on one host";
    if (config->peer_all_reduce == SWITCH_AUTO && is_set("NCCL_P2P_DISABLE"))
        return "NCCL_P2P_DISABLE is set";
    for (int i = 0; i < pool->devices.count; i++)
        for (int j = 0; j < pool->devices.count; j++)
            if (!startup->backend->reaches(pool->devices.names[i].index, pool->devices.names[j].index))
                return "the GPUs cannot reach each other's memory";
    return NULL;
}

static bool link_peers(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    Device *all[MAX_RANKS];
    for (int i = 0; i < rank->pool->devices.count; i++)
        all[i] = rank->pool->ranks[i].device;
    startup->ranks[rank->index].peer_capacity = rank->device->ops->link_peers(rank->device, all);
    return rank_device_ok(rank, error);
}

bool peers_link(Startup *startup, int *capacity, const char **obstacle, Error *error) {
    RankPool *pool = startup->pool;
    *capacity = 0;
    *obstacle = peers_obstacle(startup);
    if (*obstacle)
        return true;
    if (!rank_pool_call(pool, link_peers, startup, NULL, error))
        return false;
    *capacity = pool->limits.tokens;
    for (int i = 0; i < pool->rank_count; i++)
        *capacity = MIN(*capacity, startup->ranks[i].peer_capacity);
    if (*capacity == 0)
        *obstacle = "the driver would not map the GPUs' memory into each other";
    return true;
}

static bool capture_sum(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    startup->ranks[rank->index].sum_graph = known_sum_capture(rank, startup->tried);
    return rank_device_ok(rank, error);
}

static bool try_sum(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    RankStartup *own = &startup->ranks[rank->index];
    own->sum_trial.outcome = known_sum_check(rank, startup->tried).outcome;
    own->sum_trial.seconds = is_forced() ? 0 : known_sum_time(rank, startup->tried, own->sum_graph);
    if (isinf(own->sum_trial.seconds))
        own->sum_trial.outcome = MAX(own->sum_trial.outcome, SUM_LOST);
    return rank_device_ok(rank, error);
}

bool peers_try_sum(Startup *startup, int rows, SumPath path, SumTrial *worst, Error *error) {
    RankPool *pool = startup->pool;
    startup->tried = (KnownSum){rows, path, is_forced() ? INFINITY : PATIENCE_S};
    if (!rank_pool_call(pool, capture_sum, startup, NULL, error) ||
        !rank_pool_call(pool, try_sum, startup, NULL, error))
        return false;
    *worst = (SumTrial){0};
    for (int i = 0; i < pool->rank_count; i++) {
        worst->outcome = MAX(worst->outcome, startup->ranks[i].sum_trial.outcome);
        worst->seconds = fmax(worst->seconds, startup->ranks[i].sum_trial.seconds);
    }
    return true;
}

static bool decline(const Startup *startup, const char *reason) {
    const RankPool *pool = startup->pool;
    Switch wanted = pool->options.config->peer_all_reduce;
    if (wanted == SWITCH_ON || (wanted == SWITCH_AUTO && startup->backend->reaches && pool->rank_count > 1))
        log_write(wanted == SWITCH_ON ? LEVEL_WARNING : LEVEL_INFO, "peer_all_reduce is not used: %s",
                  reason);
    return true;
}

bool peers_choose(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    int capacity = 0, peer_rows = 0;
    const char *obstacle = NULL;
    if (!peers_link(startup, &capacity, &obstacle, error))
        return false;
    if (obstacle)
        return decline(startup, obstacle);

    for (int rows = 1; rows > 0; rows = next_sum_size(rows, TRIAL_SIZE_FACTOR, capacity)) {
        SumTrial peers, comm;
        if (!peers_try_sum(startup, rows, PATH_PEERS, &peers, error))
            return false;
        if (peers.outcome != SUM_RIGHT) {
            log_warning("peer_all_reduce is not used: a test sum of %d row%s %s; %s", rows,
                        rows == 1 ? "" : "s", peers.outcome == SUM_WRONG ? "was wrong" : "never arrived",
                        cards_advise_on_peers(pool->cards, pool->rank_count, ""));
            return true;
        }
        if (!peers_try_sum(startup, rows, PATH_COMM, &comm, error))
            return false;
        if (rows == 1 && !is_forced())
            log_info("a small sum takes %.1f us through peer memory and %.1f us through %s",
                     peers.seconds * 1e6, comm.seconds * 1e6, comm_group_version(pool->group));
        if (peers.seconds >= comm.seconds && !is_forced())
            break;
        peer_rows = rows;
    }
    if (peer_rows == 0)
        return decline(startup, "it is no faster");
    log_info("sums of up to %d rows go through peer memory", peer_rows);
    for (int i = 0; i < pool->rank_count; i++)
        pool->ranks[i].device->peer_rows = peer_rows;
    return true;
}
