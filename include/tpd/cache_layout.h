/* How a model's cache groups divide the cache's memory: what the model, the memory plan and the scheduler
 * must agree on. Part of `base`.
 *
 * Layers that keep the same positions form a group: attention over all of them, attention over a window, or
 * recurrence. The memory is a row of equal blocks. At any time a block holds either pages of one group or one
 * state, so the groups share the memory by demand. Page p of a group lies in block p / pages_per_block, and
 * state s is block s. */
#pragma once

#include "tpd/base.h"
#include "tpd/step.h"

enum {
    STATE_GROUP = MAX_PAGE_GROUPS, /* the groups before it hold pages */
    GROUP_COUNT,
};

typedef struct PageGroup {
    int window; /* a token sees this many positions, its own included; 0 is all */
    int pages_per_block;
} PageGroup;

typedef struct CacheLayout {
    int page_group_count; /* one at least */
    PageGroup page_groups[MAX_PAGE_GROUPS];
    bool has_states;
} CacheLayout;

/* A unit is a page or a state. 0 where the model lacks the group. */
static inline int units_per_block(const CacheLayout *layout, int group) {
    if (group == STATE_GROUP)
        return layout->has_states;
    return group < layout->page_group_count ? layout->page_groups[group].pages_per_block : 0;
}

/* Where a group's units begin, when those of all groups are counted in a row. GROUP_COUNT gives their total.
 */
static inline size_t units_before(const CacheLayout *layout, int blocks, int group) {
    size_t units = 0;
    for (int earlier = 0; earlier < group; earlier++)
        units += (size_t)blocks * units_per_block(layout, earlier);
    return units;
}

/* The first of a sequence's pages that the row at `position` reads. */
static inline int first_page_seen(PageGroup group, int position) {
    return group.window > 0 ? MAX(position + 1 - group.window, 0) / PAGE_TOKENS : 0;
}

/* The most pages that a sequence of `length` holds, where steps have up to `step_tokens` rows. */
static inline int most_pages_held(PageGroup group, int length, int step_tokens) {
    int64_t all = divide_up(length, PAGE_TOKENS);
    int64_t seen = divide_up((int64_t)group.window + step_tokens - 2, PAGE_TOKENS) + 1;
    return (int)(group.window > 0 ? MIN(all, seen) : all);
}
