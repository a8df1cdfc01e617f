/* A scheduler with clients, and a simulated device. Its every token depends on all that the step's pages
 * hold, so any mistake with a page, a slot or a position changes the text. Its states are the tokens that
 * they have seen, and must match the pages. */
#pragma once

#include <stdlib.h>

#include "tpd/sched.h"
#include "unit.h"

enum {
    MAX_JOBS = 60,
    MAX_LENGTH = 600,
    MAX_STATES = 32,
    MAX_PAGES = 256,
    VOCABULARY = 50,
    OVERFLOWING = VOCABULARY - 1, /* a token that is never drawn; it spoils all of its chunk */
    SPOILT = -2,                  /* a NaN in a page or a state */
};
static const int32_t END_TOKEN = 7;
static const Penalties PENALTIES = {.presence = 0.5f, .frequency = 0.25f, .repetition = 2};
static const LogitBias BIAS = {3, 8};

/* Allows one token, which depends on how many were generated. */
typedef struct Counter {
    Constraint constraint;
    int count;
} Counter;

static inline void count_token(Constraint *constraint, int32_t token) {
    ((Counter *)constraint)->count++;
}

static inline void allow_the_count(Constraint *constraint, uint32_t *allowed) {
    allowed[0] = 1u << ((Counter *)constraint)->count % 32;
}

static inline Constraint *counter_new(void) {
    Counter counter = {{count_token, allow_the_count, (void (*)(Constraint *))free}, 0};
    return duplicate(&counter, 1, sizeof counter);
}

typedef struct Client {
    Job job;
    int cached;
    int32_t tokens[MAX_LENGTH];
    int length;
    int scored;
    bool over;
    bool failed;
} Client;

typedef struct SimulatedState {
    int length;
    int32_t seen[MAX_LENGTH];
} SimulatedState;

typedef struct World {
    SchedulerLimits limits;
    Scheduler *scheduler;
    Step *step; /* the last one planned */
    Step *steps[STEPS_IN_FLIGHT];
    uint64_t sampled_ids[STEPS_IN_FLIGHT][STEP_MAX_SEQUENCES];
    LogitEdits *edits;
    uint64_t ids[STEP_MAX_SEQUENCES];
    int32_t cache[MAX_PAGES * PAGE_TOKENS];
    int32_t last_tokens[STEP_MAX_SEQUENCES];
    Sampled results[STEPS_IN_FLIGHT][STEP_MAX_SEQUENCES];
    SimulatedState states[MAX_STATES];
    int planned, finished;
    Client clients[MAX_JOBS];
    int client_count;
    unsigned seed;
} World;

static inline int choose(World *world, int low, int high) {
    return low + rand_r(&world->seed) % (high - low + 1);
}

static inline int32_t token_after(const int32_t *tokens, int count) {
    uint32_t hash = 1;
    for (int i = 0; i < count; i++)
        hash = (hash ^ tokens[i]) * 16777619 + (hash >> 13);
    return (int32_t)(hash % OVERFLOWING);
}

static inline World *world_new(SchedulerLimits limits, unsigned seed) {
    World *world = allocate(1, sizeof *world);
    world->limits = limits;
    world->scheduler = scheduler_new(limits);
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
        job.constraint = counter_new();
    }
    job.id = world->client_count++;
    job.tokens = client->tokens;
    job.end_tokens = &END_TOKEN;
    job.score_from = job.score_from ?: job.token_count;
    client->job = job;
    client->length = job.token_count;
    client->scored = job.score_from;
    scheduler_add(world->scheduler, job_copy(&job));
    return client;
}

static inline int32_t *cached_at(World *world, const StepSequence *sequence, int position) {
    int32_t page = world->step->pages[sequence->first_page[0] + position / PAGE_TOKENS];
    return &world->cache[page * PAGE_TOKENS + position % PAGE_TOKENS];
}

static inline bool holds(const int32_t *tokens, int count, int32_t token) {
    for (int i = 0; i < count; i++)
        if (tokens[i] == token)
            return true;
    return false;
}

static inline void store_rows(World *world, const StepSequence *sequence) {
    const StepToken *tokens = world->step->tokens + sequence->first_row;
    bool overflows = false;
    for (int row = 0; row < sequence->row_count; row++)
        overflows |= tokens[row].id == OVERFLOWING;
    for (const StepToken *token = tokens; token < tokens + sequence->row_count; token++) {
        assert_in_range(token->kv_index[0], 0, world->limits.pages * PAGE_TOKENS - 1);
        int32_t id = token->id == NO_TOKEN ? world->last_tokens[token->slot] : token->id;
        world->cache[token->kv_index[0]] = overflows ? SPOILT : id;
    }
}

static inline void advance_state(World *world, const StepSequence *sequence) {
    const Step *step = world->step;
    assert_in_range(sequence->state_after, 0, world->limits.states - 1);
    for (const StepSequence *other = step->sequences; other < step->sequences + step->sequence_count; other++)
        assert_true(other == sequence || (other->state_before != sequence->state_after &&
                                          other->state_after != sequence->state_after));

    SimulatedState state = {0};
    if (sequence->state_before != NO_STATE)
        state = world->states[sequence->state_before];
    assert_int_equal(state.length, sequence->length - sequence->row_count);
    for (int at = 0; at < state.length; at++) {
        int32_t cached = *cached_at(world, sequence, at);
        assert_true(state.seen[at] == cached || state.seen[at] == SPOILT || cached == SPOILT);
    }
    for (; state.length < sequence->length; state.length++)
        state.seen[state.length] = *cached_at(world, sequence, state.length);
    world->states[sequence->state_after] = state;
}

static inline Sampled run_sample(World *world, int index) {
    const StepSample *sample = &world->step->samples[index];
    const Step *step = world->step;
    const StepSequence *sequence = step->sequences;
    while (sample->row >= sequence->first_row + sequence->row_count)
        sequence++;
    world->sampled_ids[world->planned % STEPS_IN_FLIGHT][index] = world->ids[sequence - step->sequences];
    assert_int_equal(step->tokens[sample->row].position + 1, sample->position);
    assert_in_range(sample->position, 1, sequence->length);
    int32_t seen[MAX_LENGTH];
    for (int at = 0; at < sample->position; at++)
        seen[at] = *cached_at(world, sequence, at);
    bool spoilt = holds(seen, sample->position, SPOILT) ||
                  (world->limits.states > 0 &&
                   holds(world->states[sequence->state_after].seen, sample->position, SPOILT));
    int32_t drawn = spoilt ? 0 : token_after(seen, sample->position);
    if (sample->given == NO_TOKEN)
        world->last_tokens[sample->slot] = drawn;
    if (spoilt)
        return (Sampled){.token.id = NO_TOKEN};
    return (Sampled){.token = {sample->given == NO_TOKEN ? drawn : sample->given, (float)drawn}};
}

static inline bool plan(World *world) {
    Step *step = world->steps[world->planned % STEPS_IN_FLIGHT];
    if (world->planned - world->finished == STEPS_IN_FLIGHT ||
        !scheduler_plan(world->scheduler, step, world->ids))
        return false;
    world->step = step;
    assert_in_range(step->token_count, 1, world->limits.tokens);
    assert_in_range(step->sample_count, 0, world->limits.samples);
    assert_in_range(step->sequence_count, 1, world->limits.sequences);
    assert_in_range(step->sequence_count - step->decode_count, 0, STEP_MAX_PREFILLS);
    for (int i = 0; i < step->sequence_count; i++)
        assert_in_range(step->sequences[i].row_count, 1, i < step->decode_count ? 1 : world->limits.tokens);
    for (int i = 0; i < step->sequence_count; i++)
        store_rows(world, &step->sequences[i]);
    for (int i = 0; i < step->sequence_count && world->limits.states > 0; i++)
        advance_state(world, &step->sequences[i]);
    for (int i = 0; i < step->sample_count; i++)
        world->results[world->planned % STEPS_IN_FLIGHT][i] = run_sample(world, i);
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
    assert_int_equal((int)event->sampled.token.logprob, token_after(client->tokens, position));
    if (event->kind == EVENT_TOKEN)
        client->tokens[position] = token_after(client->tokens, position);
    assert_int_equal(event->sampled.token.id, client->tokens[position]);

    bool ended =
        event->kind == EVENT_TOKEN && client->job.end_token_count && client->tokens[position] == END_TOKEN;
    bool full = position + 1 == client->job.max_length;
    assert_int_equal(event->finish, ended ? FINISH_END_TOKEN : full ? FINISH_LENGTH : FINISH_NONE);
    assert_true(event->kind == EVENT_SCORE || client->scored == client->job.token_count);
    client->over = ended || full;
}

/* Works out from the client's tokens what must happen to each logit. */
static inline void check_edits(const Client *client, const LogitEdits *edits, LogitEditRow row) {
    int prompt = client->job.token_count - client->job.generated_count;
    assert_int_equal(edits->words[row.mask], 1u << (client->length - prompt) % 32);
    LogitChange actual[VOCABULARY] = {0};
    for (int i = 0; i < row.change_count; i++) {
        LogitChange change;
        memcpy(&change, &edits->words[row.changes + i * CHANGE_WORDS], sizeof change);
        assert_true(actual[change.id].divisor == 0);
        actual[change.id] = change;
    }
    int seen[VOCABULARY] = {0}, generated[VOCABULARY] = {0};
    for (int at = 0; at < client->length; at++) {
        seen[client->tokens[at]]++;
        generated[client->tokens[at]] += at >= prompt;
    }
    for (int id = 0; id < VOCABULARY; id++) {
        float shift = (id == BIAS.id ? BIAS.bias : 0) - (float)generated[id] * PENALTIES.frequency -
                      (generated[id] ? PENALTIES.presence : 0);
        assert_true(actual[id].shift == shift);
        assert_true((actual[id].divisor ?: 1) == (seen[id] ? PENALTIES.repetition : 1));
    }
}

static inline void edit_logits(World *world) {
    const Step *step = world->steps[world->finished % STEPS_IN_FLIGHT];
    scheduler_edit_logits(world->scheduler, step, world->edits, &(Progress){0});
    assert_in_range(world->edits->word_count, 0, world->limits.edit_words);
    for (int i = 0; i < step->sample_count; i++) {
        const Client *client = &world->clients[world->sampled_ids[world->finished % STEPS_IN_FLIGHT][i]];
        assert_int_equal(step->samples[i].edited,
                         client->job.bias_count && step->samples[i].given == NO_TOKEN);
        if (step->samples[i].edited && !client->over)
            check_edits(client, world->edits, world->edits->rows[i]);
    }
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
    while (plan(world) || finish(world))
        assert_in_range(world->planned, 0, 100000);
    for (int i = 0; i < world->client_count; i++)
        assert_true(world->clients[i].over);
    SchedulerLoad load = scheduler_load(world->scheduler);
    assert_int_equal(load.running + load.waiting + load.pages_used, 0);
}

static const SchedulerLimits roomy = {.tokens = 16,
                                      .samples = 8,
                                      .sequences = 8,
                                      .pages = MAX_PAGES,
                                      .idle_pages = 12,
                                      .prefix_cache = true,
                                      .vocabulary = VOCABULARY,
                                      .edit_words = 2000};

static inline int cached_of(World *world, const int32_t *tokens, int count) {
    Client *client = submit(world, (Job){.tokens = tokens, .token_count = count, .max_length = count + 20});
    run_to_the_end(world);
    return client->cached;
}
