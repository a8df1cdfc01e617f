/* A device's cache, simulated. Like keys and values, each entry depends on all the tokens before it, so any
 * mistake with a page, a state or a position breaks a chain of hashes. Writing to a block as one group
 * destroys what another had there. */
#pragma once

#include "tpd/sched.h"
#include "unit.h"

enum {
    MAX_BLOCKS = 256,
    MAX_PAGES_IN_BLOCK = 8,
    STATES = MAX_PAGE_GROUPS, /* as a block's owner */
};

/* For the inner loops, where calls into cmocka would be most of the run. */
#define check(condition) ((condition) ? (void)0 : _assert_true(false, #condition, __FILE__, __LINE__))

/* What a page holds for one position, or a state for all so far. */
typedef struct Entry {
    int length; /* the position plus one; 0 is rubbish */
    int32_t id;
    uint32_t hash;
    bool is_spoilt; /* by a NaN */
} Entry;

typedef struct SimulatedCache {
    SchedulerLimits limits;
    int owners[MAX_BLOCKS];
    Entry entries[MAX_BLOCKS][MAX_PAGES_IN_BLOCK * PAGE_TOKENS];
} SimulatedCache;

static inline uint32_t hash_on(uint32_t hash, int32_t id) {
    return (hash ^ id) * 16777619 + (hash >> 13);
}

/* `index` is a kv_index, or a state's number. */
static inline Entry *entry_at(SimulatedCache *cache, int group, int32_t index, bool writes) {
    int in_block =
        group == STATES ? 1 : cache->limits.layout.page_groups[group].pages_per_block * PAGE_TOKENS;
    check(index >= 0 && index < cache->limits.blocks * in_block);
    int block = index / in_block;
    if (cache->owners[block] != group) {
        assert_true(writes);
        memset(cache->entries[block], 0, sizeof cache->entries[block]);
        cache->owners[block] = group;
    }
    return &cache->entries[block][index % in_block];
}

static inline Entry read_position(SimulatedCache *cache, const Step *step, const StepSequence *sequence,
                                  int group, int position) {
    int index = sequence->first_page[group] + position / PAGE_TOKENS;
    check(index >= 0 && index < step->page_count);
    Entry entry = *entry_at(cache, group, step->pages[index] * PAGE_TOKENS + position % PAGE_TOKENS, false);
    check(entry.length == position + 1);
    return entry;
}

/* Checks all that the row at `position` sees, and returns its own entry, spoilt if any of that is. */
static inline Entry attend(SimulatedCache *cache, const Step *step, const StepSequence *sequence,
                           int position) {
    Entry own = read_position(cache, step, sequence, 0, position);
    for (int group = 0; group < cache->limits.layout.page_group_count; group++) {
        int window = cache->limits.layout.page_groups[group].window;
        int first = window > 0 ? MAX(position + 1 - window, 0) : 0;
        uint32_t hash = read_position(cache, step, sequence, group, first).hash;
        for (int at = first; at <= position; at++) {
            Entry entry = read_position(cache, step, sequence, group, at);
            hash = at > first ? hash_on(hash, entry.id) : hash;
            check(entry.hash == hash);
            own.is_spoilt |= entry.is_spoilt;
        }
        assert_int_equal(hash, own.hash);
    }
    return own;
}

/* `ids` are the sequence's rows', and `hash` is that of no tokens. Every window is at least 2. */
static inline void store_rows(SimulatedCache *cache, const Step *step, const StepSequence *sequence,
                              const int32_t *ids, uint32_t hash, bool overflows) {
    const StepToken *tokens = step->tokens + sequence->first_row;
    if (tokens[0].position > 0)
        hash = read_position(cache, step, sequence, 0, tokens[0].position - 1).hash;
    for (int row = 0; row < sequence->row_count; row++) {
        hash = hash_on(hash, ids[row]);
        for (int group = 0; group < cache->limits.layout.page_group_count; group++)
            *entry_at(cache, group, tokens[row].kv_index[group], true) =
                (Entry){tokens[row].position + 1, ids[row], hash, overflows};
    }
}

/* After the rows are stored. Returns whether the new state is spoilt. */
static inline bool advance_state(SimulatedCache *cache, const Step *step, const StepSequence *sequence) {
    for (const StepSequence *other = step->sequences; other < step->sequences + step->sequence_count; other++)
        assert_true(
            other->first_row == sequence->first_row || sequence->state_after == NO_STATE ||
            (other->state_before != sequence->state_after && other->state_after != sequence->state_after));
    Entry before = {0};
    if (sequence->state_before != NO_STATE)
        before = *entry_at(cache, STATES, sequence->state_before, false);
    assert_int_equal(before.length, sequence->length - sequence->row_count);
    if (before.length > 0)
        assert_int_equal(before.hash, read_position(cache, step, sequence, 0, before.length - 1).hash);
    Entry after = read_position(cache, step, sequence, 0, sequence->length - 1);
    after.is_spoilt |= before.is_spoilt;
    if (sequence->state_after != NO_STATE)
        *entry_at(cache, STATES, sequence->state_after, true) = after;
    return after.is_spoilt;
}
