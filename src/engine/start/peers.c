/* Decides at start-up whether small sums go through the GPUs' peer memory or stay with NCCL. */
#include "engine/start/stages.h"

static bool link_peers(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    Device *all[MAX_RANKS];
    for (int i = 0; i < rank->pool->devices.count; i++)
        all[i] = rank->pool->ranks[i].device;
    startup->ranks[rank->index].reaches_peers = rank->device->ops->link_peers(rank->device, all);
    return rank_device_ok(rank, error);
}

static bool try_peers(Rank *rank, void *context, Error *error) {
    Startup *startup = context;
    startup->ranks[rank->index].peer_trial = rank->device->ops->try_peers(rank->device);
    return rank_device_ok(rank, error);
}

static bool decline(const char *reason) {
    log_warning("peer_all_reduce is not used: %s", reason);
    return true;
}

bool peers_choose(Startup *startup, Error *error) {
    RankPool *pool = startup->pool;
    if (pool->options.config->peer_all_reduce != SWITCH_ON)
        return true;
    if (!pool->ranks[0].device->can_use_peers)
        return decline("it takes two or more GPU ranks");
    if (!rank_pool_call(pool, link_peers, startup, NULL, error))
        return false;
    for (int i = 0; i < pool->rank_count; i++)
        if (!startup->ranks[i].reaches_peers)
            return decline("the GPUs cannot reach each other's memory");
    if (!rank_pool_call(pool, try_peers, startup, NULL, error))
        return false;
    for (int i = 0; i < pool->rank_count; i++)
        if (!startup->ranks[i].peer_trial.right)
            return decline("its test gave wrong sums or none; check ACS and IOMMU settings");

    PeerTrial trial = startup->ranks[0].peer_trial;
    log_info("a small sum takes %.1f us through peer memory and %.1f us through NCCL",
             trial.peer_seconds * 1e6, trial.comm_seconds * 1e6);
    if (trial.peer_seconds >= trial.comm_seconds)
        return decline("it is no faster");
    for (int i = 0; i < pool->rank_count; i++)
        pool->ranks[i].device->uses_peers = true;
    return true;
}
