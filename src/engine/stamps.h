/* The engine's and the ranks' parts in keeping the KV cache: tpd/page_log.h has the protocol. */
#pragma once

#include "engine/rank_pool.h"
#include "tpd/page_log.h"

/* ---- On the engine's thread, with no task in flight */

/* Has every rank check what the log names, and enters in the prefix cache what all found intact. */
void stamps_restore(RankPool *pool, PageLog *log);
/* Logs what no step has taken along, such as the last page of an answer. False if nothing was due. */
bool stamps_flush(RankPool *pool, PageLog *log);

/* ---- On a rank's thread */

/* Enqueues the stamping of those units, unless this host keeps no cache. */
void stamps_write(Rank *rank, const UnitList *list);
/* The context of these two is their Task. */
RankCall stamps_write_now;
RankCall stamps_check;

/* Of a finished stamps_check(): the same on two hosts if they found the same units intact. */
uint64_t stamps_digest(const RankPool *pool, const Task *task);
