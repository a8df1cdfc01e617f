#include "cache.h"

#include <string.h>

void cache_open(Cache *cache, const SchedulerLimits *limits) {
    *cache = (Cache){
        .layout = limits->layout,
        .step_tokens = limits->tokens,
        .has_drafter = limits->drafts.has_weights,
        .enabled = limits->prefix_cache,
        .pool = pool_new(&limits->layout, limits->blocks, limits->idle_blocks),
        .hasher = prefix_hasher_new(),
    };
    if (limits->layout.has_states)
        cache->states = states_new(cache->pool, cache->hasher, limits);
}

void cache_close(Cache *cache) {
    states_free(cache->states);
    prefix_hasher_free(cache->hasher);
    pool_free(cache->pool);
}

/* What the group has under the key of the sequence's first `pages` pages, or NO_UNIT. */
static int32_t find(const Cache *cache, int group, Sequence *sequence, int pages) {
    PrefixKey key = prefix_key(cache->hasher, sequence, pages);
    return pool_find(cache->pool, group, &key);
}

/* ---- Taking */

/* A row whose logits are wanted must run. */
static int pages_to_share(const Cache *cache, const Sequence *sequence) {
    bool scoring = sequence->next_score < sequence->job.token_count;
    int first_sampled_row = (scoring ? sequence->next_score : sequence_goal(sequence)) - 1;
    int known = MIN(first_sampled_row, (int)sequence->tokens.count);
    return cache->enabled && !sequence->shuns_cache ? known / PAGE_TOKENS : 0;
}

Hit cache_look_up(const Cache *cache, Sequence *sequence) {
    Hit hit = {0};
    int run_start[MAX_PAGE_GROUPS] = {0}; /* each group has all pages from here on */
    for (int pages = 1, limit = pages_to_share(cache, sequence); pages <= limit; pages++) {
        bool is_served = true;
        for (int group = 0; group < cache->layout.page_group_count; group++) {
            PageGroup rule = cache->layout.page_groups[group];
            if (find(cache, group, sequence, pages) == NO_UNIT)
                run_start[group] = pages;
            if (run_start[group] == 0)
                hit.fork = pages * PAGE_TOKENS;
            if (run_start[group] > first_page_seen(rule, limit * PAGE_TOKENS))
                return hit;
            is_served &= run_start[group] <= first_page_seen(rule, pages * PAGE_TOKENS);
        }
        if (is_served)
            hit.pages_end = pages * PAGE_TOKENS;
        if (is_served && (!cache->states || find(cache, STATE_GROUP, sequence, pages) != NO_UNIT))
            hit.position = pages * PAGE_TOKENS;
    }
    return hit;
}

bool cache_will_extend(const Cache *cache, Sequence *running, Sequence *waiting, Hit hit) {
    int pages = hit.pages_end / PAGE_TOKENS + 1;
    if (pages > pages_to_share(cache, waiting) || pages <= running->published ||
        (size_t)pages > running->tokens.count / PAGE_TOKENS)
        return false;
    PrefixKey own = prefix_key(cache->hasher, waiting, pages),
              other = prefix_key(cache->hasher, running, pages);
    return memcmp(&own, &other, sizeof own) == 0;
}

bool cache_share(const Cache *cache, Sequence *sequence, Hit hit) {
    if (cache->states && !states_share(cache->states, sequence, hit.position, hit.pages_end))
        return false;
    sequence->computed = sequence->hit_position = hit.position;
    sequence->fork = hit.fork;
    sequence->settled[0] = sequence->settled[1] = hit.position;
    sequence->published = hit.position / PAGE_TOKENS;
    for (int group = 0; group < cache->layout.page_group_count; group++) {
        PageTable *table = &sequence->tables[group];
        table->first = table->kept_from = first_page_seen(cache->layout.page_groups[group], hit.position);
        for (int page = 0; page < sequence->published; page++) {
            int32_t number = page < table->first ? NO_UNIT : find(cache, group, sequence, page + 1);
            if (number != NO_UNIT)
                pool_hold(cache->pool, group, number);
            token_list_append(&table->pages, number);
        }
    }
    return true;
}

Demand cache_demand(const Cache *cache, const Sequence *sequence) {
    Demand demand = {0};
    int goal = sequence_goal(sequence) + sequence_overhang(sequence);
    for (int group = 0; group < cache->layout.page_group_count; group++) {
        const PageTable *table = &sequence->tables[group];
        int wanted = most_pages_held(cache->layout.page_groups[group], goal - table->first * PAGE_TOKENS,
                                     cache->step_tokens);
        demand.units[group] = MAX(table->first + wanted - (int)table->pages.count, 0);
    }
    demand.units[STATE_GROUP] = cache->states && states_lacks_one(cache->states, sequence);
    return demand;
}

void cache_supply(const Cache *cache, Sequence *sequence, Demand demand) {
    if (demand.units[STATE_GROUP] > 0)
        sequence->cursor.next = pool_take(cache->pool, STATE_GROUP, &demand);
    for (int group = 0; group < cache->layout.page_group_count; group++)
        while (demand.units[group] > 0)
            token_list_append(&sequence->tables[group].pages, pool_take(cache->pool, group, &demand));
}

bool cache_begin_chunk(const Cache *cache, Sequence *sequence, bool may_undo, Chunk *chunk) {
    return !cache->states || states_begin_chunk(cache->states, sequence, may_undo, chunk);
}

/* ---- Leaving */

/* What is published must not change. But a drafter's last entry does, if a draw comes before its mask. */
static int full_pages(const Cache *cache, const Sequence *sequence) {
    bool may_change = cache->has_drafter && logit_processor_is_constrained(sequence->processor);
    return MIN(sequence->computed, (int)sequence->tokens.count - may_change) / PAGE_TOKENS;
}

static void publish_pages(const Cache *cache, Sequence *sequence) {
    for (; cache->enabled && sequence->published < full_pages(cache, sequence); sequence->published++) {
        PrefixKey key = prefix_key(cache->hasher, sequence, sequence->published + 1);
        for (int group = 0; group < cache->layout.page_group_count; group++) {
            const PageTable *table = &sequence->tables[group];
            if (sequence->published >= table->first)
                pool_publish(cache->pool, group, table->pages.ids[sequence->published], &key);
        }
    }
}

void cache_publish(const Cache *cache, Sequence *sequence) {
    publish_pages(cache, sequence);
    bool has_key = sequence->computed % PAGE_TOKENS == 0 && sequence->computed <= (int)sequence->tokens.count;
    if (cache->enabled && cache->states && has_key && sequence_slack(sequence) == 0)
        states_offer(cache->states, sequence);
}

void cache_accept_draft(const Cache *cache, Sequence *sequence) {
    sequence->computed++;
    sequence->cursor.chunk_start += sequence->undelivered > 0; /* that chunk begins where this round ends */
    publish_pages(cache, sequence);
}

/* Those who share the pages will find the same keys and values there. But a drafter's depend on the draw, so
 * the pages are published anew, with new stamps. */
void cache_undo(const Cache *cache, Sequence *sequence) {
    sequence->computed = cache->states ? states_undo(cache->states, sequence) : sequence->computed - 1;
    for (; sequence->published > sequence->computed / PAGE_TOKENS; sequence->published--)
        for (int group = 0; group < cache->layout.page_group_count; group++)
            pool_withdraw(cache->pool, group, sequence->tables[group].pages.ids[sequence->published - 1]);
}

/* A hit needs only the window before it, so a long text's other pages would push out much that is worth more:
 * in Gemma 4, ten times as many tokens. Others are likely to start where this sequence did, where it left the
 * cached text, and at the end of its prompt, less what a next turn's template may drop. */
static bool is_likely_wanted(const Sequence *sequence, PageGroup rule, int page) {
    int prompt = sequence->job.token_count - sequence->job.generated_count;
    const int starts[] = {sequence->hit_position, sequence->fork, prompt};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (page >= first_page_seen(rule, starts[i] - 2 * PAGE_TOKENS) && page < starts[i] / PAGE_TOKENS)
            return true;
    return false;
}

/* A restart goes on from the last page that was logged, and needs the window before that. The step with the
 * sequence's latest chunk may not have finished, and a generated page is logged a few rounds after it is
 * full. */
static void spare_passed_pages(const Cache *cache, Sequence *sequence, int group) {
    PageTable *table = &sequence->tables[group];
    PageGroup rule = cache->layout.page_groups[group];
    int logged =
        MIN(sequence->settled[0], sequence->computed) - PAGE_TOKENS - STEPS_IN_FLIGHT * (MAX_DRAFTS + 1);
    for (; cache->enabled && table->kept_from < first_page_seen(rule, logged); table->kept_from++) {
        int32_t number = find(cache, group, sequence, table->kept_from + 1);
        if (number == NO_UNIT || is_likely_wanted(sequence, rule, table->kept_from))
            continue;
        pool_hold(cache->pool, group, number);
        pool_release_spare(cache->pool, group, number);
    }
}

void cache_settle(const Cache *cache, Sequence *sequence) {
    /* If the last step filled a page with a token that only the device knew, the page has a key by now. */
    cache_publish(cache, sequence);
    if (cache->states)
        states_settle(cache->states, sequence);
    if (sequence->computed != sequence->settled[1]) {
        sequence->settled[0] = sequence->settled[1];
        sequence->settled[1] = sequence->computed;
    }
    for (int group = 0; group < cache->layout.page_group_count; group++) {
        PageTable *table = &sequence->tables[group];
        while (table->first < first_page_seen(cache->layout.page_groups[group], sequence->computed))
            pool_release(cache->pool, group, table->pages.ids[table->first++]);
        spare_passed_pages(cache, sequence, group);
    }
}

void cache_release(const Cache *cache, Sequence *sequence) {
    int end = 0;
    for (int group = 0; group < cache->layout.page_group_count; group++)
        end = MAX(end, (int)sequence->tables[group].pages.count);
    /* Last first, so that the cache forgets a prefix from its end. */
    for (int page = end; page >= 0; page--) {
        if (cache->states)
            states_release_beyond(cache->states, sequence, page * PAGE_TOKENS);
        for (int group = 0; group < cache->layout.page_group_count; group++) {
            const PageTable *table = &sequence->tables[group];
            if (table->first <= page && page < (int)table->pages.count)
                pool_release(cache->pool, group, table->pages.ids[page]);
        }
    }
    for (PageTable *table = sequence->tables; table < sequence->tables + MAX_PAGE_GROUPS; table++)
        table->pages.count = table->first = 0;
    sequence->cursor = NO_STATE_CURSOR;
    sequence->computed = sequence->published = 0;
}

void cache_withdraw(const Cache *cache, Sequence *sequence) {
    for (int pages = 1; cache->enabled && (size_t)pages <= sequence->tokens.count / PAGE_TOKENS; pages++) {
        for (int group = 0; group < cache->layout.page_group_count; group++)
            pool_withdraw(cache->pool, group, find(cache, group, sequence, pages));
        if (cache->states)
            pool_withdraw(cache->pool, STATE_GROUP, find(cache, STATE_GROUP, sequence, pages));
    }
}
