/* Pages serve any prefix, but recurrent layers can go on only from a snapshot. A snapshot takes a whole
 * state, and a chunk that ends on a page boundary, so a sequence leaves them only where another is likely to
 * start:
 *
 *   the prompt's end  for the same prompt again, and for a conversation's next turn. It costs a step.
 *   the fork          where the prompt left the cached pages, as after a shared system prompt. So does this.
 *   milestones        in a long prompt, whenever its length has doubled and a step is full anyway. They serve
 *                     the first request that forks from it.
 *   the answer's end  for a next turn that repeats the answer, and after a preemption. Nobody knows where an
 *                     answer will end, so each of its page boundaries replaces the one before. */
#include "states.h"

#include <stdlib.h>

enum {
    /* The next turn's template may drop the last tokens of a prompt, such as those that open reasoning. */
    PROMPT_MARGIN = PAGE_TOKENS,
    /* A next turn finds up to a page more than that snapshot covers, which is no sign of a fork. */
    SHORTEST_FORK = PROMPT_MARGIN + PAGE_TOKENS,
    FIRST_MILESTONE = 4 * PAGE_TOKENS,
    /* By the time that a sequence is preempted, every snapshot that nobody holds is gone. So a sequence holds
     * on to one that stands for this many blocks of pages. */
    BLOCKS_WORTH_A_PIN = 2,
};

typedef struct StateRecord {
    uint64_t written_in; /* the number of a step; 0 by an earlier process */
    bool is_passing;     /* a snapshot of an answer, which nobody but its author has used */
} StateRecord;

struct States {
    Pool *pool;
    PrefixHasher *hasher;
    bool takes_snapshots;
    int pins_from;        /* a position */
    StateRecord *records; /* one for each state */
    uint64_t step;        /* the number of the one being planned */
    int passing_count;    /* sequences that keep a snapshot of their answer */
};

States *states_new(Pool *pool, PrefixHasher *hasher, const SchedulerLimits *limits) {
    const States states = {
        .pool = pool,
        .hasher = hasher,
        .takes_snapshots = limits->prefix_cache,
        .pins_from = BLOCKS_WORTH_A_PIN * limits->layout.page_groups[0].pages_per_block * PAGE_TOKENS,
        .records = allocate(limits->blocks, sizeof(StateRecord)),
        .step = 1,
    };
    return duplicate(&states, 1, sizeof states);
}

void states_free(States *states) {
    if (states)
        free(states->records);
    free(states);
}

void states_end_step(States *states) {
    states->step++;
}

static int page_start(int position) {
    return position - position % PAGE_TOKENS;
}

static int prompt_length(const Sequence *sequence) {
    return sequence->job.token_count - sequence->job.generated_count;
}

static int last_snapshot(const Sequence *sequence) {
    return MAX(sequence->cursor.lasting, sequence->cursor.passing);
}

static int32_t snapshot_at(const States *states, Sequence *sequence, int position) {
    if (position == 0)
        return NO_STATE;
    PrefixKey key = prefix_key(states->hasher, sequence, position / PAGE_TOKENS);
    return pool_find(states->pool, STATE_GROUP, &key);
}

static void let_go(const States *states, int32_t *state) {
    if (*state != NO_STATE)
        pool_release(states->pool, STATE_GROUP, *state);
    *state = NO_STATE;
}

/* ---- Reading and writing */

bool states_share(States *states, Sequence *sequence, int position, int pages_end) {
    int32_t snapshot = snapshot_at(states, sequence, position);
    if (snapshot != NO_STATE) {
        if (states->records[snapshot].written_in == states->step)
            return false;
        states->records[snapshot].is_passing = false;
        pool_hold(states->pool, STATE_GROUP, snapshot);
    }
    sequence->cursor.current = snapshot;
    sequence->cursor.lasting = position;
    sequence->cursor.fork = pages_end - position >= SHORTEST_FORK ? pages_end : 0;
    return true;
}

bool states_lacks_one(const States *states, const Sequence *sequence) {
    const StateCursor *cursor = &sequence->cursor;
    return cursor->next == NO_STATE &&
           (cursor->current == NO_STATE || pool_holders(states->pool, STATE_GROUP, cursor->current) > 1);
}

/* Where a snapshot is wanted in a chunk that would end at `reach`, or 0. */
static int next_snapshot(const Sequence *sequence, int reach) {
    int start = sequence->computed, fork = sequence->cursor.fork;
    int prompt_end = page_start(prompt_length(sequence) - PROMPT_MARGIN);
    int wanted = start < fork && fork < prompt_end ? fork : prompt_end;
    if (start < wanted && wanted <= reach)
        return wanted;
    int milestone = page_start(reach);
    bool is_due = milestone >= FIRST_MILESTONE && milestone / 2 >= last_snapshot(sequence);
    return is_due && start < milestone && reach < sequence_goal(sequence) ? milestone : 0;
}

bool states_begin_chunk(States *states, Sequence *sequence, bool may_undo, Chunk *chunk) {
    StateCursor *cursor = &sequence->cursor;
    bool must_move = may_undo || states_lacks_one(states, sequence);
    Demand one = {.units[STATE_GROUP] = 1};
    /* A snapshot is written over only when there is nothing else to write. */
    if (cursor->next == NO_STATE && pool_fits(states->pool, &one) &&
        (must_move || pool_is_published(states->pool, STATE_GROUP, cursor->current)))
        cursor->next = pool_take(states->pool, STATE_GROUP, &one);
    if (cursor->next == NO_STATE && must_move)
        return false;

    chunk->state_before = cursor->current;
    if (cursor->next != NO_STATE) {
        cursor->previous = cursor->current;
        cursor->current = cursor->next;
        cursor->next = NO_STATE;
    }
    chunk->state_after = cursor->current;
    pool_withdraw(states->pool, STATE_GROUP, cursor->current);
    states->records[cursor->current].written_in = states->step;

    cursor->chunk_start = sequence->computed;
    cursor->next_snapshot = states->takes_snapshots ? next_snapshot(sequence, chunk->end) : 0;
    chunk->end = cursor->next_snapshot ?: chunk->end;
    return true;
}

/* Makes the snapshot at `position` a lasting one that was used just now. */
static void touch(States *states, Sequence *sequence, int position) {
    int32_t snapshot = snapshot_at(states, sequence, position);
    if (snapshot == NO_STATE)
        return;
    states->records[snapshot].is_passing = false;
    pool_hold(states->pool, STATE_GROUP, snapshot);
    pool_release(states->pool, STATE_GROUP, snapshot);
}

/* Unless somebody else has gone on from it. */
static void withdraw_passing(States *states, Sequence *sequence, int *position) {
    int32_t state = snapshot_at(states, sequence, *position);
    if (state != NO_STATE && states->records[state].is_passing)
        pool_withdraw(states->pool, STATE_GROUP, state);
    *position = 0;
}

void states_settle(States *states, Sequence *sequence) {
    StateCursor *cursor = &sequence->cursor;
    /* The step that stamps its successor has finished by now, so the page log has that one. */
    if (states->step >= cursor->replaced_in + STEPS_IN_FLIGHT)
        withdraw_passing(states, sequence, &cursor->replaced);
    if (cursor->pinned == NO_STATE && cursor->chunk_start == cursor->lasting &&
        cursor->lasting >= states->pins_from) {
        cursor->pinned = cursor->previous;
        cursor->previous = NO_STATE;
    }
    let_go(states, &cursor->previous);
    /* The sequence's pages are of no use without it, so it is in use for as long as they are. */
    touch(states, sequence, cursor->lasting);
}

/* ---- Leaving snapshots */

static void publish(States *states, Sequence *sequence, bool is_passing) {
    PrefixKey key = prefix_key(states->hasher, sequence, sequence->computed / PAGE_TOKENS);
    int32_t state = sequence->cursor.current;
    /* A sequence that repeats another's text must not replace a lasting snapshot with a passing one. */
    if (pool_find(states->pool, STATE_GROUP, &key) == NO_STATE &&
        pool_publish(states->pool, STATE_GROUP, state, &key))
        states->records[state].is_passing = is_passing;
}

static void drop_passing(States *states, Sequence *sequence) {
    states->passing_count -= sequence->cursor.passing > 0;
    withdraw_passing(states, sequence, &sequence->cursor.passing);
}

static void replace_passing(States *states, Sequence *sequence) {
    StateCursor *cursor = &sequence->cursor;
    withdraw_passing(states, sequence, &cursor->replaced);
    cursor->replaced = cursor->passing;
    cursor->replaced_in = states->step;
    states->passing_count -= cursor->passing > 0;
    cursor->passing = 0;
}

void states_offer(States *states, Sequence *sequence) {
    StateCursor *cursor = &sequence->cursor;
    if (sequence->computed <= last_snapshot(sequence))
        return;
    if (sequence->computed == cursor->next_snapshot) {
        publish(states, sequence, false);
        let_go(states, &cursor->pinned);
        cursor->lasting = sequence->computed;
    } else if (sequence->computed > prompt_length(sequence)) {
        replace_passing(states, sequence);
        /* Every sequence that generates wants one, so they get at most half of the blocks that nobody holds.
         */
        if (states->passing_count >= pool_unheld_blocks(states->pool) / 2)
            return;
        publish(states, sequence, true);
        cursor->passing = sequence->computed;
        states->passing_count++;
    }
}

int states_undo(States *states, Sequence *sequence) {
    StateCursor *cursor = &sequence->cursor;
    if (cursor->passing > cursor->chunk_start)
        drop_passing(states, sequence);
    pool_withdraw(states->pool, STATE_GROUP, cursor->current);
    cursor->next = cursor->current;
    cursor->current = cursor->previous;
    cursor->previous = NO_STATE;
    return cursor->chunk_start;
}

void states_release_beyond(States *states, Sequence *sequence, int position) {
    StateCursor *cursor = &sequence->cursor;
    let_go(states, &cursor->previous);
    let_go(states, &cursor->current);
    let_go(states, &cursor->next);
    withdraw_passing(states, sequence, &cursor->replaced);
    if (cursor->passing > position) {
        touch(states, sequence, cursor->passing);
        states->passing_count--;
        cursor->passing = 0;
    }
    if (cursor->lasting > position) {
        let_go(states, &cursor->pinned);
        touch(states, sequence, cursor->lasting);
        cursor->lasting = 0;
    }
}
