/* How the leader's engine gives tasks to the ranks of other hosts, once they serve. */
#pragma once

#include "engine/rank_pool.h"

void relay_task(RankPool *pool, const Task *task);
void relay_edits(RankPool *pool, uint64_t number);
/* Of a finished step. Raises a fault if another host drew other tokens. */
bool relay_agrees(RankPool *pool, uint64_t number);
/* Without a fault: the first rank of a host whose results of that task differ, or NO_RANK. */
int relay_dissenter(RankPool *pool, uint64_t number);
/* A follower's engine thread: does as the leader says until it is stopped, or a fault. */
void relay_follow(RankPool *pool);
