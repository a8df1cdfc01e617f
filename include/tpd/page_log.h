/* The page log: which finished pages and snapshots the prefix cache has, written in memory that outlives the
 * process. Part of `sched`, and like the scheduler it belongs to the engine thread.
 *
 * A unit that is published becomes due. The ranks stamp it at the end of the next step (tpd/stamp.h), and it
 * is logged once they have all finished that step before any fault. It is struck out as it is withdrawn,
 * which is before any step that reuses it is posted. Nothing in the log is believed without its stamps. */
#pragma once

#include "tpd/sched.h"
#include "tpd/stamp.h"

typedef struct PageLog PageLog;

/* Of the log's memory, in which all zeroes is an empty log. */
size_t page_log_size(const CacheLayout *layout, int blocks);
/* These two are for any thread. A log that is doubted stays so. */
void page_log_doubt(void *memory);
bool page_log_is_doubted(const void *memory);

/* Before the scheduler has any job. The log is freed after it. */
PageLog *page_log_open(Scheduler *scheduler, void *memory);
void page_log_free(PageLog *log);

/* ---- What the last process left */

/* The units that the log names, the longest unused first. The caller frees them. */
KeyedUnit *page_log_read(PageLog *log, size_t *count);
/* Once for each of those, in that order: enters it in the prefix cache, or else strikes it out. Returns
 * whether it was entered. */
bool page_log_restore(PageLog *log, KeyedUnit unit, bool is_intact);

/* ---- Serving */

/* Lists what is due, for the step that was just planned or for when no step is in flight. */
void page_log_take_due(PageLog *log, UnitList *list);
/* Every rank has stamped that list, which was the oldest. */
void page_log_confirm(PageLog *log, const UnitList *list);
