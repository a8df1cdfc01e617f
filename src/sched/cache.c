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
#include "cache.h"

enum {
    /* The next turn's template may drop the last tokens of a prompt, such as those that open reasoning. */
    PROMPT_MARGIN = PAGE_TOKENS,
    /* A next turn finds up to a page more than that snapshot covers, which is no sign of a fork. */
    SHORTEST_FORK = PROMPT_MARGIN + PAGE_TOKENS,
    FIRST_MILESTONE = 4 * PAGE_TOKENS,
};

static int page_start(int position) {
    return position - position % PAGE_TOKENS;
}

static int prompt_length(const Sequence *sequence) {
    return sequence->job.token_count - sequence->job.generated_count;
}

/* ---- Taking */

static bool share_page(const Cache *cache, Sequence *sequence) {
    int32_t page = pages_share(cache->pages, &sequence->prefix, sequence->tokens.ids + sequence->computed);
    if (page == NO_PAGE)
        return false;
    token_list_append(&sequence->pages, page);
    sequence->published++;
    sequence->computed += PAGE_TOKENS;
    return true;
}

/* Last first, so that the cache forgets a prefix from its end. */
static void go_back(const Cache *cache, Sequence *sequence, int position, Prefix prefix) {
    sequence->computed = position;
    sequence->published = position / PAGE_TOKENS;
    sequence->prefix = prefix;
    while ((int)sequence->pages.count > sequence->published)
        pages_release(cache->pages, sequence->pages.ids[--sequence->pages.count]);
}

static bool share_up_to_a_snapshot(const Cache *cache, Sequence *sequence, int limit) {
    Trail *trail = &sequence->trail;
    Prefix deepest = EMPTY_PREFIX;
    while (sequence->computed < limit && share_page(cache, sequence)) {
        if (states_find(cache->states, sequence->prefix) != SNAPSHOT_ABSENT) {
            deepest = sequence->prefix;
            trail->last_snapshot = sequence->computed;
        }
    }
    if (sequence->computed - trail->last_snapshot >= SHORTEST_FORK)
        trail->fork = sequence->computed;
    go_back(cache, sequence, trail->last_snapshot, deepest);

    SnapshotStatus status = states_find(cache->states, deepest);
    if (status == SNAPSHOT_READY)
        trail->state = states_share(cache->states, deepest);
    return status != SNAPSHOT_PENDING;
}

bool cache_share(const Cache *cache, Sequence *sequence) {
    bool scoring = sequence->next_score < sequence->job.token_count;
    int first_sampled_row = (scoring ? sequence->next_score : sequence_goal(sequence)) - 1;
    int limit = sequence->shuns_cache ? 0 : page_start(first_sampled_row);
    if (cache->states)
        return share_up_to_a_snapshot(cache, sequence, limit);
    while (sequence->computed < limit && share_page(cache, sequence))
        continue;
    return true;
}

void cache_release(const Cache *cache, Sequence *sequence) {
    go_back(cache, sequence, 0, EMPTY_PREFIX);
    if (sequence->trail.state != NO_STATE) {
        states_make_lasting(cache->states, sequence->trail.answer);
        states_release(cache->states, sequence->trail.state);
    }
    sequence->trail = (Trail){.state = NO_STATE};
}

/* ---- Leaving */

/* Where a snapshot is wanted within the next `room` rows, or 0. */
static int next_snapshot(const Sequence *sequence, int room) {
    const Trail *trail = &sequence->trail;
    int start = sequence->computed, reach = start + room;
    int prompt_end = page_start(prompt_length(sequence) - PROMPT_MARGIN);
    int wanted = start < trail->fork && trail->fork < prompt_end ? trail->fork : prompt_end;
    if (start < wanted && wanted <= reach)
        return wanted;
    int milestone = page_start(reach);
    bool is_due = milestone >= MAX(2 * trail->last_snapshot, FIRST_MILESTONE);
    return is_due && start < milestone && reach < sequence_goal(sequence) ? milestone : 0;
}

bool cache_begin_chunk(const Cache *cache, Sequence *sequence, int room, Chunk *chunk) {
    *chunk = (Chunk){.end = sequence_goal(sequence)};
    if (!cache->states)
        return true;
    /* If the last step filled a page with a token that only the device knew, the page can be named by now. */
    cache_publish(cache, sequence);

    Trail *trail = &sequence->trail;
    chunk->state_before = trail->state;
    chunk->state_after = states_advance(cache->states, trail->state);
    if (chunk->state_after == NO_STATE)
        return false;
    trail->state = chunk->state_after;
    trail->next_snapshot = cache->enabled ? next_snapshot(sequence, room) : 0;
    chunk->end = trail->next_snapshot ?: chunk->end;
    return true;
}

/* The sequence's state is that at the end of its published pages. */
static void offer_state(States *states, Sequence *sequence) {
    Trail *trail = &sequence->trail;
    if (sequence->computed == trail->next_snapshot) {
        states_publish(states, trail->state, sequence->prefix, SNAPSHOT_LASTING);
    } else if (sequence->computed > prompt_length(sequence)) {
        states_withdraw_passing(states, trail->answer);
        states_publish(states, trail->state, sequence->prefix, SNAPSHOT_PASSING);
        trail->answer = sequence->prefix;
    } else {
        return;
    }
    trail->last_snapshot = sequence->computed;
}

void cache_publish(const Cache *cache, Sequence *sequence) {
    if (!cache->enabled)
        return;
    int full = MIN(sequence->computed, (int)sequence->tokens.count) / PAGE_TOKENS;
    for (; sequence->published < full; sequence->published++)
        pages_publish(cache->pages, sequence->pages.ids[sequence->published], &sequence->prefix,
                      sequence->tokens.ids + (size_t)sequence->published * PAGE_TOKENS);
    if (cache->states && sequence->computed == full * PAGE_TOKENS &&
        sequence->computed > sequence->trail.last_snapshot)
        offer_state(cache->states, sequence);
}

void cache_withdraw(const Cache *cache, const Sequence *sequence) {
    Prefix prefix = EMPTY_PREFIX;
    for (size_t at = 0; at + PAGE_TOKENS <= sequence->tokens.count; at += PAGE_TOKENS) {
        int32_t page = pages_share(cache->pages, &prefix, sequence->tokens.ids + at);
        if (page == NO_PAGE)
            return;
        pages_withdraw(cache->pages, page);
        pages_release(cache->pages, page);
        if (cache->states)
            states_withdraw(cache->states, prefix);
    }
}
