/* The scheduler against a simulated device whose every token depends on all that the step's pages hold, so
 * any mistake with a page, a slot or a position changes the text. */
#include <stdlib.h>

#include "tpd/sched.h"
#include "unit.h"

enum {
    MAX_JOBS = 60,
    MAX_LENGTH = 150,
    MAX_PAGES = 256,
    VOCABULARY = 50
};
static const int32_t END_TOKEN = 7;
static const Penalties PENALTIES = {.presence = 0.5f, .frequency = 0.25f, .repetition = 2};
static const LogitBias BIAS = {3, 8};

/* Allows one token, which depends on how many were generated. */
typedef struct Counter {
    Constraint constraint;
    int count;
} Counter;

static void count_token(Constraint *constraint, int32_t token) {
    ((Counter *)constraint)->count++;
}

static void allow_the_count(Constraint *constraint, uint32_t *allowed) {
    allowed[0] = 1u << ((Counter *)constraint)->count % 32;
}

static Constraint *counter_new(void) {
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
} Client;

typedef struct World {
    SchedulerLimits limits;
    Scheduler *scheduler;
    Step *step; /* the last one planned */
    Step *steps[STEPS_IN_FLIGHT];
    uint64_t sampled_ids[STEPS_IN_FLIGHT][STEP_MAX_SEQUENCES];
    Steering *steering;
    uint64_t ids[STEP_MAX_SEQUENCES];
    int32_t cache[MAX_PAGES * PAGE_TOKENS];
    int32_t last_tokens[STEP_MAX_SEQUENCES];
    Sampled results[STEPS_IN_FLIGHT][STEP_MAX_SEQUENCES];
    int planned, finished;
    Client clients[MAX_JOBS];
    int client_count;
    unsigned seed;
} World;

static int choose(World *world, int low, int high) {
    return low + rand_r(&world->seed) % (high - low + 1);
}

static int32_t token_after(const int32_t *tokens, int count) {
    uint32_t hash = 1;
    for (int i = 0; i < count; i++)
        hash = (hash ^ tokens[i]) * 16777619 + (hash >> 13);
    return (int32_t)(hash % VOCABULARY);
}

static World *world_new(SchedulerLimits limits, unsigned seed) {
    World *world = allocate(1, sizeof *world);
    world->limits = limits;
    world->scheduler = scheduler_new(limits);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        world->steps[i] = allocate(1, step_size((size_t)MAX_JOBS * MAX_LENGTH));
    world->steering = allocate(1, steering_size(limits.steering_words));
    world->seed = seed;
    return world;
}

static void world_free(World *world) {
    scheduler_free(world->scheduler);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        free(world->steps[i]);
    free(world->steering);
    free(world);
}

/* Prompts often begin alike, as real ones do. */
static Client *submit(World *world, Job job) {
    Client *client = &world->clients[world->client_count];
    int common = job.tokens ? job.token_count : choose(world, 0, job.token_count);
    for (int i = 0; i < job.token_count; i++)
        client->tokens[i] = job.tokens   ? job.tokens[i]
                            : i < common ? i % VOCABULARY
                                         : choose(world, 0, VOCABULARY - 1);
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

static Sampled run_sample(World *world, int index) {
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
        seen[at] = world->cache[step->pages[sequence->first_page + at / PAGE_TOKENS] * PAGE_TOKENS +
                                at % PAGE_TOKENS];
    int32_t drawn = token_after(seen, sample->position);
    if (sample->given == NO_TOKEN)
        world->last_tokens[sample->slot] = drawn;
    return (Sampled){.token = {sample->given == NO_TOKEN ? drawn : sample->given, (float)drawn}};
}

static bool plan(World *world) {
    Step *step = world->steps[world->planned % STEPS_IN_FLIGHT];
    if (world->planned - world->finished == STEPS_IN_FLIGHT ||
        !scheduler_plan(world->scheduler, step, world->ids))
        return false;
    world->step = step;
    assert_in_range(step->token_count, 1, world->limits.tokens);
    assert_in_range(step->sample_count, 0, world->limits.samples);
    assert_in_range(step->sequence_count, 1, world->limits.sequences);
    assert_in_range(step->sequence_count - step->single_count, 0, STEP_MAX_CHUNKS);
    for (int i = 0; i < step->sequence_count; i++)
        assert_in_range(step->sequences[i].row_count, 1, i < step->single_count ? 1 : world->limits.tokens);
    for (const StepToken *token = step->tokens; token < step->tokens + step->token_count; token++) {
        assert_in_range(token->kv_index, 0, world->limits.pages * PAGE_TOKENS - 1);
        world->cache[token->kv_index] = token->id == NO_TOKEN ? world->last_tokens[token->slot] : token->id;
    }
    for (int i = 0; i < step->sample_count; i++)
        world->results[world->planned % STEPS_IN_FLIGHT][i] = run_sample(world, i);
    world->planned++;
    return true;
}

static void hear(Client *client, const Event *event) {
    assert_false(client->over);
    client->cached = event->cached_tokens;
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
static void check_steering(const Client *client, const Steering *steering, SteeringRow row) {
    int prompt = client->job.token_count - client->job.generated_count;
    assert_int_equal(steering->words[row.mask], 1u << (client->length - prompt) % 32);
    LogitChange actual[VOCABULARY] = {0};
    for (int i = 0; i < row.change_count; i++) {
        LogitChange change;
        memcpy(&change, &steering->words[row.changes + i * CHANGE_WORDS], sizeof change);
        assert_true(actual[change.id].divisor == 0);
        actual[change.id] = change;
    }
    for (int id = 0; id < VOCABULARY; id++) {
        int seen = 0, generated = 0;
        for (int at = 0; at < client->length; at++) {
            seen += client->tokens[at] == id;
            generated += client->tokens[at] == id && at >= prompt;
        }
        float shift = (id == BIAS.id ? BIAS.bias : 0) - (float)generated * PENALTIES.frequency -
                      (generated ? PENALTIES.presence : 0);
        assert_true(actual[id].shift == shift);
        assert_true((actual[id].divisor ?: 1) == (seen ? PENALTIES.repetition : 1));
    }
}

static void steer(World *world) {
    const Step *step = world->steps[world->finished % STEPS_IN_FLIGHT];
    scheduler_steer(world->scheduler, step, world->steering, &(Progress){0});
    assert_in_range(world->steering->word_count, 0, world->limits.steering_words);
    for (int i = 0; i < step->sample_count; i++) {
        const Client *client = &world->clients[world->sampled_ids[world->finished % STEPS_IN_FLIGHT][i]];
        assert_int_equal(step->samples[i].steered,
                         client->job.bias_count && step->samples[i].given == NO_TOKEN);
        if (step->samples[i].steered && !client->over)
            check_steering(client, world->steering, world->steering->rows[i]);
    }
}

static bool finish(World *world) {
    if (world->finished == world->planned)
        return false;
    steer(world);
    EventList list = {0};
    scheduler_finish(world->scheduler, world->results[world->finished++ % STEPS_IN_FLIGHT], &list);
    for (size_t i = 0; i < list.count; i++)
        hear(&world->clients[list.events[i].id], &list.events[i]);
    free(list.events);
    return true;
}

static void run_to_the_end(World *world) {
    while (plan(world) || finish(world))
        assert_in_range(world->planned, 0, 100000);
    for (int i = 0; i < world->client_count; i++)
        assert_true(world->clients[i].over);
    SchedulerLoad load = scheduler_load(world->scheduler);
    assert_int_equal(load.running + load.waiting + load.pages_used, 0);
}

static void act_at_random(World *world) {
    int action = choose(world, 0, 29);
    if (action < 3) {
        int count = choose(world, 1, MAX_LENGTH - 1);
        int score_from = choose(world, 0, 3) ? count : choose(world, 1, count);
        submit(world, (Job){.token_count = count,
                            .max_length = choose(world, score_from < count ? count : count + 1, MAX_LENGTH),
                            .score_from = score_from,
                            .generated_count = choose(world, 0, count - 1) / 2,
                            .bias_count = choose(world, 0, 1),
                            .end_token_count = choose(world, 0, 1),
                            .alone = choose(world, 0, 9) == 0});
    } else if (action == 3 && world->client_count > 0) {
        Client *client = &world->clients[choose(world, 0, world->client_count - 1)];
        scheduler_cancel(world->scheduler, client->job.id);
        client->over = true;
    } else if (action % 2) {
        plan(world);
    } else {
        finish(world);
    }
}

static void every_job_gets_its_own_text_under_any_pressure(void **state) {
    uint64_t preemptions = 0, hits = 0;
    for (unsigned seed = 0; seed < 200; seed++) {
        int sequences = 1 + (int)seed % 23, samples = sequences + (int)seed % 5;
        SchedulerLimits limits = {samples + (int)seed % 7 * 20,
                                  samples,
                                  sequences,
                                  10 + (int)(seed % 4) * 13,
                                  (int)seed % 30,
                                  0,
                                  seed % 3 > 0,
                                  VOCABULARY,
                                  160 + seed % 5 * 200};
        World *world = world_new(limits, seed);
        while (world->client_count < MAX_JOBS)
            act_at_random(world);
        run_to_the_end(world);
        preemptions += scheduler_load(world->scheduler).preemptions;
        hits += scheduler_load(world->scheduler).prefix_hits;
        world_free(world);
    }
    assert_true(preemptions > 200 && hits > 20000);
}

static const SchedulerLimits roomy = {.tokens = 16,
                                      .samples = 8,
                                      .sequences = 8,
                                      .pages = MAX_PAGES,
                                      .idle_pages = 12,
                                      .prefix_cache = true,
                                      .vocabulary = VOCABULARY,
                                      .steering_words = 2000};

static void a_long_prompt_goes_in_chunks_beside_the_streams(void **state) {
    World *world = world_new(roomy, 1);
    Client *stream = submit(world, (Job){.token_count = 1, .max_length = 100});
    assert_true(plan(world) && finish(world));
    Client *prompt = submit(world, (Job){.token_count = 140, .max_length = 141});
    while (!prompt->over) {
        int before = stream->length;
        assert_true(plan(world) && finish(world));
        assert_int_equal(stream->length, before + 1);
    }
    assert_int_equal(world->planned, 1 + divide_up(140, roomy.tokens - 1));
    world_free(world);
}

static void the_next_step_is_planned_before_its_token_is_known(void **state) {
    World *world = world_new(roomy, 1);
    submit(world, (Job){.token_count = 3, .max_length = 10});
    assert_true(plan(world) && plan(world));
    assert_int_equal(world->step->tokens[0].id, NO_TOKEN);
    world_free(world);
}

static void a_suspect_shares_no_step_until_it_has_drawn_a_token(void **state) {
    World *world = world_new(roomy, 1);
    submit(world, (Job){.token_count = 5, .max_length = 50});
    Client *suspect = submit(world, (Job){.token_count = 40, .max_length = 50, .alone = true});
    while (suspect->length == 40) {
        while (plan(world)) {
            assert_int_equal(world->step->sequence_count, 1);
            assert_int_equal(world->ids[0], suspect->job.id);
        }
        assert_true(finish(world));
    }
    assert_true(plan(world));
    assert_int_equal(world->step->sequence_count, 2);
    run_to_the_end(world);
    world_free(world);
}

static int cached_of(World *world, const int32_t *tokens, int count) {
    Client *client = submit(world, (Job){.tokens = tokens, .token_count = count, .max_length = count + 20});
    run_to_the_end(world);
    return client->cached;
}

static void whole_pages_of_an_earlier_conversation_are_reused(void **state) {
    World *world = world_new(roomy, 1);
    int32_t prompt[MAX_LENGTH] = {1, 2, 3};
    assert_int_equal(cached_of(world, prompt, 64), 0);
    assert_int_equal(cached_of(world, prompt, 64), 48); /* the last row must run, for its logits */
    assert_int_equal(cached_of(world, world->clients[0].tokens, 84), 80);
    prompt[20] = 9;
    assert_int_equal(cached_of(world, prompt, 64), 16);
    for (prompt[0] = 10; prompt[0] < 14; prompt[0]++)
        assert_int_equal(cached_of(world, prompt, 100), 0);
    assert_int_equal(cached_of(world, world->clients[0].tokens, 84), 0); /* pushed out by now */
    world_free(world);
}

static void pages_that_gave_a_nan_are_not_reused(void **state) {
    World *world = world_new(roomy, 1);
    int32_t prompt[MAX_LENGTH] = {1, 2, 3};
    Client *broken = submit(world, (Job){.tokens = prompt, .token_count = 40, .max_length = 41});
    while (plan(world) && world->step->sample_count == 0)
        finish(world);
    EventList list = {0};
    scheduler_finish(world->scheduler, &(Sampled){.token.id = NO_TOKEN}, &list);
    assert_int_equal(list.events[0].finish, FINISH_NOT_FINITE);
    free(list.events);
    world->finished++;
    broken->over = true;
    assert_int_equal(cached_of(world, prompt, 40), 0);
    world_free(world);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_job_gets_its_own_text_under_any_pressure),
        cmocka_unit_test(a_long_prompt_goes_in_chunks_beside_the_streams),
        cmocka_unit_test(the_next_step_is_planned_before_its_token_is_known),
        cmocka_unit_test(a_suspect_shares_no_step_until_it_has_drawn_a_token),
        cmocka_unit_test(whole_pages_of_an_earlier_conversation_are_reused),
        cmocka_unit_test(pages_that_gave_a_nan_are_not_reused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
