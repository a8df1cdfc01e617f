/* A scheduler with clients, a simulated device, and masks that take their time. */
#pragma once

#include <stdlib.h>

#include "device/rounds.h"
#include "sched/simulated_cache.h"

enum {
    MAX_JOBS = 60,
    MAX_LENGTH = 600,
    VOCABULARY = 50,
    OVERFLOWING = VOCABULARY - 1, /* a token that is never drawn; it spoils all of its chunk */
};
static const int32_t END_TOKEN = 7;
static const Penalties PENALTIES = {.presence = 0.5f, .frequency = 0.25f, .repetition = 2};
static const LogitBias BIAS = {3, 8};

/* Allows one token, which depends on how many were generated. */
struct Masker {
    struct World *world;
    int count;
    uint32_t masks[1 + MAX_DRAFTS][2];
    int ready_at;
};

typedef struct Client {
    Job job;
    int cached;
    int32_t tokens[MAX_LENGTH];
    int length;
    int scored;
    bool over;
    bool failed;
    bool repeats; /* its text mostly goes round in a circle */
} Client;

typedef struct World {
    MaskMaker masks;
    int clock;                       /* counts calls of plan() */
    int shortest_mask, longest_mask; /* by that clock */
    int drafts_in_tick;              /* if not 0, the masks of so many drafts take one more */
    int last_mask_at;
    int late_masks;
    SchedulerLimits limits;
    Scheduler *scheduler;
    Step *step; /* the last one planned */
    Step *steps[STEPS_IN_FLIGHT];
    uint64_t sampled_ids[STEPS_IN_FLIGHT][STEP_MAX_SEQUENCES];
    LogitEdits *edits;
    uint64_t ids[STEP_MAX_SEQUENCES];
    SimulatedCache cache;
    int32_t last_tokens[STEP_MAX_SEQUENCES];
    DraftCursor cursors[STEP_MAX_SEQUENCES];
    int slips; /* rounds that began before where they were planned */
    Sampled results[STEPS_IN_FLIGHT][STEP_MAX_SEQUENCES];
    int planned, edited, finished;
    Client clients[MAX_JOBS];
    int client_count;
    unsigned seed;
} World;

static inline int choose(World *world, int low, int high) {
    return low + rand_r(&world->seed) % (high - low + 1);
}

/* A salt changes the text here, so that sharing across salts would show. */
static inline uint32_t first_hash(const Client *client) {
    return 1 + client->job.cache_salt.bytes[31];
}

static inline int32_t draw_at(const Client *client, int position, uint32_t hash) {
    return client->repeats && hash % 13 > 0 ? 10 + position % 5 : (int32_t)(hash % OVERFLOWING);
}

static inline int32_t token_after(const Client *client, int count) {
    uint32_t hash = first_hash(client);
    for (int i = 0; i < count; i++)
        hash = hash_on(hash, client->tokens[i]);
    return draw_at(client, count, hash);
}

static inline const uint32_t *mask_of(Masker *masker) {
    return masker->world->clock >= masker->ready_at ? masker->masks[0] : NULL;
}

static inline void start_mask(Masker *masker, int drafts) {
    World *world = masker->world;
    for (int i = 0; i <= MAX_DRAFTS; i++)
        masker->masks[i][0] = i <= drafts ? 1u << (masker->count + i) % 32 : 0;
    masker->ready_at = world->clock + choose(world, world->shortest_mask, world->longest_mask);
    masker->ready_at += world->drafts_in_tick ? drafts / world->drafts_in_tick : 0;
    world->last_mask_at = MAX(world->last_mask_at, masker->ready_at);
}

static inline void count_tokens(Masker *masker, const int32_t *tokens, int drawn, int drafts) {
    assert_non_null(mask_of(masker));
    masker->count += drawn;
    start_mask(masker, drafts);
}

static inline Masker *open_masker(MaskMaker *maker, Constraint *constraint, const int32_t *tokens,
                                  int count) {
    Masker masker = {.world = (World *)maker, .count = count};
    start_mask(&masker, 0);
    return duplicate(&masker, 1, sizeof masker);
}

static inline void close_masker(Masker *masker) {
    free(masker);
}

static inline World *world_new(SchedulerLimits limits, unsigned seed) {
    World *world = allocate(1, sizeof *world);
    world->limits = world->cache.limits = limits;
    world->masks = (MaskMaker){open_masker, mask_of, count_tokens, close_masker};
    world->scheduler = scheduler_new(limits, &world->masks);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        world->steps[i] = allocate(1, step_size((size_t)MAX_JOBS * MAX_LENGTH));
    world->edits = allocate(1, logit_edits_size(limits.edit_words));
    world->seed = seed;
    return world;
}

static inline void world_free(World *world) {
    scheduler_free(world->scheduler);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        free(world->steps[i]);
    free(world->edits);
    free(world);
}

/* Prompts often begin alike, as real ones do. */
static inline Client *submit(World *world, Job job) {
    assert_in_range(world->client_count, 0, MAX_JOBS - 1);
    Client *client = &world->clients[world->client_count];
    int common = job.tokens ? job.token_count : choose(world, 0, job.token_count);
    for (int i = 0; i < job.token_count; i++)
        client->tokens[i] = job.tokens   ? job.tokens[i]
                            : i < common ? i % OVERFLOWING
                                         : choose(world, 0, OVERFLOWING - 1);
    if (job.bias_count > 0) {
        job.biases = &BIAS;
        job.penalties = PENALTIES;
        static Constraint unused;
        job.constraint = &unused;
    }
    job.id = world->client_count++;
    job.tokens = client->tokens;
    job.end_tokens = &END_TOKEN;
    job.score_from = job.score_from ?: job.token_count;
    client->job = job;
    client->repeats = world->limits.drafts.max_tokens > 0;
    client->length = job.token_count;
    client->scored = job.score_from;
    scheduler_add(world->scheduler, job_copy(&job));
    return client;
}

static inline bool holds(const int32_t *tokens, int count, int32_t token) {
    for (int i = 0; i < count; i++)
        if (tokens[i] == token)
            return true;
    return false;
}

static inline void run_rows(World *world, const StepSequence *sequence, const Client *client) {
    int32_t ids[MAX_LENGTH] = {0};
    for (int row = 0; row < sequence->row_count; row++) {
        const StepToken *token = &world->step->tokens[sequence->first_row + row];
        ids[row] = token->id == NO_TOKEN ? world->last_tokens[token->slot] : token->id;
    }
    store_rows(&world->cache, world->step, sequence, ids, first_hash(client),
               holds(ids, sequence->row_count, OVERFLOWING));
}

static inline Sampled run_sample(World *world, int index, const bool *spoilt_states) {
    const StepSample *sample = &world->step->samples[index];
    const Step *step = world->step;
    const StepSequence *sequence = step->sequences;
    while (sample->row >= sequence->first_row + sequence->row_count)
        sequence++;
    world->sampled_ids[world->planned % STEPS_IN_FLIGHT][index] = world->ids[sequence - step->sequences];
    assert_int_equal(step->tokens[sample->row].position + 1, sample->position);
    assert_in_range(sample->position, 1, sequence->length);
    Entry seen = attend(&world->cache, step, sequence, sample->position - 1);
    bool spoilt = seen.is_spoilt || spoilt_states[sequence - step->sequences];
    int32_t drawn = spoilt ? 0
                           : draw_at(&world->clients[world->ids[sequence - step->sequences]],
                                     sample->position, seen.hash);
    if (sample->given == NO_TOKEN)
        world->last_tokens[sample->slot] = drawn;
    if (spoilt)
        return (Sampled){.token.id = NO_TOKEN};
    return (Sampled){.token = {sample->given == NO_TOKEN ? drawn : sample->given, (float)drawn}};
}

/* As a drafter with weights: it writes beyond the accepted rows, and is right four times in five. */
static inline Sampled propose(World *world, const StepRound *round) {
    const StepSequence *sequence = &world->step->sequences[round->sequence];
    int slot = world->step->tokens[sequence->first_row].slot, first = world->cursors[slot].position;
    int groups = world->limits.layout.page_group_count;
    for (int i = 0; round->proposal_count > 0 && i < MAX(round->proposal_count, world->limits.drafts.block);
         i++) {
        StepToken token;
        round_place_row(world->step, sequence, groups, first + i, &token);
        for (int group = 0; group < groups; group++) {
            check(sequence->first_page[group] + token.position / PAGE_TOKENS < world->step->page_count);
            *entry_at(&world->cache, group, token.kv_index[group], true) = (Entry){0};
        }
    }
    Sampled proposals = {0};
    uint32_t hash = read_position(&world->cache, world->step, sequence, 0, first - 1).hash;
    for (int i = 0, id = world->last_tokens[slot]; i < round->proposal_count; i++) {
        hash = hash_on(hash, id);
        id = choose(world, 0, 4) ? draw_at(&world->clients[world->ids[round->sequence]], first + i + 1, hash)
                                 : choose(world, 0, OVERFLOWING);
        world->cursors[slot].proposals[i] = proposals.top[i].id = id;
    }
    return proposals;
}

static inline void settle_round(World *world, int index, Sampled *results) {
    Step *step = world->step;
    const StepRound *round = &step->rounds[index];
    round_accept(step, index, results, world->cursors, world->last_tokens);
    if (round->draft_count > 0 && world->limits.layout.has_states) {
        StepSequence kept = round_to_commit(step, index);
        kept.length -= round->draft_count - round->accepted;
        assert_in_range(kept.first_row + round->draft_count, 1, STEP_MAX_ROUND_ROWS - 1);
        kept.first_row = step->sequences[round->sequence].first_row;
        advance_state(&world->cache, step, &kept);
    }
    results[step->sample_count + index] = propose(world, round);
}

static inline void run_step(World *world) {
    Step *step = world->step;
    bool spoilt_states[MAX_JOBS] = {0};
    for (int i = 0; i < step->round_count; i++) {
        int planned = step->sequences[step->rounds[i].sequence].length;
        round_resolve(step, i, world->cursors, world->limits.layout.page_group_count);
        assert_in_range(step->sequences[step->rounds[i].sequence].length, 1, planned);
        world->slips += step->sequences[step->rounds[i].sequence].length < planned;
    }
    for (int i = 0; i < step->sequence_count; i++)
        run_rows(world, &step->sequences[i], &world->clients[world->ids[i]]);
    for (int i = 0; i < step->sequence_count && world->limits.layout.has_states; i++)
        spoilt_states[i] = advance_state(&world->cache, step, &step->sequences[i]);
    for (int i = step->decode_count; i < step->sequence_count; i++) /* the others have samples */
        attend(&world->cache, step, &step->sequences[i], step->tokens[step->sequences[i].first_row].position);
    for (int i = 0; i < step->sample_count; i++)
        world->results[world->planned % STEPS_IN_FLIGHT][i] = run_sample(world, i, spoilt_states);
    for (int i = 0; i < step->round_count; i++)
        settle_round(world, i, world->results[world->planned % STEPS_IN_FLIGHT]);
}

/* Works out from the client's tokens, and the drafts before the draw, what must happen to each logit. */
static inline void check_edits(const Client *client, const StepToken *drafts, int draft_count,
                               const LogitEdits *edits, LogitEditRow row) {
    int prompt = client->job.token_count - client->job.generated_count;
    assert_int_equal(edits->words[row.mask], 1u << (client->length + draft_count - prompt) % 32);
    LogitChange actual[VOCABULARY] = {0};
    for (int i = 0; i < row.change_count; i++) {
        LogitChange change;
        memcpy(&change, &edits->words[row.changes + i * CHANGE_WORDS], sizeof change);
        assert_true(actual[change.id].divisor == 0);
        actual[change.id] = change;
    }
    int seen[VOCABULARY] = {0}, generated[VOCABULARY] = {0};
    for (int at = 0; at < client->length + draft_count; at++) {
        int32_t id = at < client->length ? client->tokens[at] : drafts[at - client->length].id;
        seen[id]++;
        generated[id] += at >= prompt;
    }
    for (int id = 0; id < VOCABULARY; id++) {
        float shift = (id == BIAS.id ? BIAS.bias : 0) - (float)generated[id] * PENALTIES.frequency -
                      (generated[id] ? PENALTIES.presence : 0);
        assert_true(actual[id].shift == shift);
        assert_true((actual[id].divisor ?: 1) == (seen[id] ? PENALTIES.repetition : 1));
    }
}

/* For the oldest step, once. A constrained draw without its mask gives rubbish. */
static inline void edit_logits(World *world) {
    if (world->edited > world->finished || world->finished == world->planned)
        return;
    int turn = world->edited++ % STEPS_IN_FLIGHT;
    const Step *step = world->steps[turn];
    scheduler_edit_logits(world->scheduler, step, world->edits);
    assert_in_range(world->edits->word_count, 0, world->limits.edit_words);
    for (int i = 0; i < step->sample_count; i++) {
        const Client *client = &world->clients[world->sampled_ids[turn][i]];
        bool is_constrained = client->job.bias_count && step->samples[i].given == NO_TOKEN;
        assert_true(step->samples[i].edited == is_constrained || client->job.min_tokens > 0);
        if (!is_constrained || client->over)
            continue;
        if (world->edits->rows[i].mask == NO_MASK) {
            world->results[turn][i].token.id = world->last_tokens[step->samples[i].slot] = OVERFLOWING;
            world->late_masks++;
        } else if (client->job.min_tokens == 0) {
            int drafts = step->samples[i].position - client->length;
            check_edits(client, &step->tokens[step->samples[i].row + 1 - drafts], drafts, world->edits,
                        world->edits->rows[i]);
        }
    }
}

static inline bool plan(World *world) {
    Step *step = world->steps[world->planned % STEPS_IN_FLIGHT];
    edit_logits(world);
    world->clock++;
    if (world->planned - world->finished == STEPS_IN_FLIGHT ||
        !scheduler_plan(world->scheduler, step, world->ids))
        return false;
    world->step = step;
    assert_in_range(step->token_count, 1, world->limits.tokens);
    assert_in_range(step->sample_count, 0, world->limits.samples);
    assert_in_range(step->sequence_count, 1, world->limits.sequences);
    assert_in_range(step->sequence_count - step->decode_count, 0, STEP_MAX_PREFILLS);
    assert_in_range(step->round_count, 0, STEP_MAX_ROUNDS);
    for (int i = 0; i < step->sequence_count; i++)
        assert_in_range(step->sequences[i].row_count, 1, i < step->decode_count ? 1 : world->limits.tokens);
    run_step(world);
    world->planned++;
    return true;
}

static inline void hear(Client *client, const Event *event) {
    assert_false(client->over);
    client->cached = event->cached_tokens;
    if (event->finish == FINISH_NOT_FINITE) {
        assert_true(holds(client->tokens, client->length, OVERFLOWING));
        client->over = client->failed = true;
        return;
    }
    int position = event->kind == EVENT_SCORE ? client->scored++ : client->length++;
    assert_int_equal((int)event->sampled.token.logprob, token_after(client, position));
    if (event->kind == EVENT_TOKEN)
        client->tokens[position] = token_after(client, position);
    assert_int_equal(event->sampled.token.id, client->tokens[position]);

    bool ended =
        event->kind == EVENT_TOKEN && client->job.end_token_count && client->tokens[position] == END_TOKEN;
    bool full = position + 1 == client->job.max_length;
    assert_int_equal(event->finish, ended ? FINISH_END_TOKEN : full ? FINISH_LENGTH : FINISH_NONE);
    assert_true(event->kind == EVENT_SCORE || client->scored == client->job.token_count);
    client->over = ended || full;
}

static inline bool finish(World *world) {
    if (world->finished == world->planned)
        return false;
    edit_logits(world);
    EventList list = {0};
    scheduler_finish(world->scheduler, world->results[world->finished++ % STEPS_IN_FLIGHT], &list);
    for (size_t i = 0; i < list.count; i++)
        hear(&world->clients[list.events[i].id], &list.events[i]);
    free(list.events);
    return true;
}

static inline void run_to_the_end(World *world) {
    while (plan(world) || finish(world) || world->clock < world->last_mask_at)
        assert_in_range(world->planned, 0, 100000);
    for (int i = 0; i < world->client_count; i++)
        assert_true(world->clients[i].over);
    SchedulerLoad load = scheduler_load(world->scheduler);
    assert_true(load.running + load.waiting == 0 && load.blocks_used == 0);
}

static const SchedulerLimits roomy = {
    .tokens = 16,
    .samples = 8,
    .sequences = 8,
    .layout = {.page_group_count = 1, .page_groups = {{.pages_per_block = 1}}},
    .blocks = MAX_BLOCKS,
    .idle_blocks = 12,
    .prefix_cache = true,
    .vocabulary = VOCABULARY,
    .edit_words = 2000};

static inline int cached_of(World *world, const int32_t *tokens, int count) {
    Client *client = submit(world, (Job){.tokens = tokens, .token_count = count, .max_length = count + 20});
    run_to_the_end(world);
    return client->cached;
}

/* Plans a step, and finishes it. */
static inline void take_step(World *world) {
    assert_true(plan(world) && finish(world));
}

/* In the step last planned. */
static inline int rows_of(const World *world, const Client *client) {
    for (int i = 0; i < world->step->sequence_count; i++)
        if (world->ids[i] == client->job.id)
            return world->step->sequences[i].row_count;
    return 0;
}

/* A prompt of `count` tokens that leaves `earlier` after exactly `common` of them. */
static inline Client *submit_after(World *world, const Client *earlier, int common, int count, int answer) {
    int32_t tokens[MAX_LENGTH];
    for (int i = 0; i < count; i++)
        tokens[i] = i < common ? earlier->tokens[i] : choose(world, 0, OVERFLOWING - 1);
    if (earlier && common < count)
        tokens[common] = (earlier->tokens[common] + world->client_count) % OVERFLOWING;
    return submit(world, (Job){.tokens = tokens, .token_count = count, .max_length = count + answer});
}

/* Runs everything, and returns the steps that it took. */
static inline int steps_taken(World *world) {
    int before = world->planned;
    run_to_the_end(world);
    return world->planned - before;
}
