/* Decides at start-up whether small sums go through the GPUs' peer memory or stay with NCCL. */
#include "team.h"

static bool link_peers(Rank *rank, Error *error) {
    Device *all[MAX_RANKS];
    for (int i = 0; i < rank->team->devices.count; i++)
        all[i] = rank->team->ranks[i].device;
    rank->reaches_peers = rank->device->ops->link_peers(rank->device, all);
    return rank_device_ok(rank, error);
}

static bool try_peers(Rank *rank, Error *error) {
    rank->peer_trial = rank->device->ops->try_peers(rank->device);
    return rank_device_ok(rank, error);
}

static bool decline(const char *reason) {
    log_warning("peer_all_reduce is not used: %s", reason);
    return true;
}

bool peers_choose(Team *team, Error *error) {
    if (!team->options.config->peer_all_reduce)
        return true;
    if (!team->ranks[0].device->can_use_peers)
        return decline("it takes two or more GPU ranks");
    if (!team_do(team, link_peers, NULL, error))
        return false;
    for (int i = 0; i < team->rank_count; i++)
        if (!team->ranks[i].reaches_peers)
            return decline("the GPUs cannot reach each other's memory");
    if (!team_do(team, try_peers, NULL, error))
        return false;
    for (int i = 0; i < team->rank_count; i++)
        if (!team->ranks[i].peer_trial.right)
            return decline("its test gave wrong sums or none; check ACS and IOMMU settings");

    PeerTrial trial = team->ranks[0].peer_trial;
    log_info("a small sum takes %.1f us through peer memory and %.1f us through NCCL",
             trial.peer_seconds * 1e6, trial.comm_seconds * 1e6);
    if (trial.peer_seconds >= trial.comm_seconds)
        return decline("it is no faster");
    for (int i = 0; i < team->rank_count; i++)
        team->ranks[i].device->uses_peers = true;
    return true;
}
