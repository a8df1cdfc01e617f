/* The CPU sampler: what it keeps, how often it draws each token, and what it reports. Seeds are fixed, so the
 * statistical tests give the same verdict on every run. */
#include "device/rig.h"
#include "device/sampling.h"

enum {
    VOCABULARY = 8,
    PADDED = 64,
    DRAWS = 20000,
};

static const double probabilities[VOCABULARY] = {0.05, 0.3, 0.02, 0.2, 0.15, 0.1, 0.17, 0.01};

static int open_rig(void **rig) {
    *rig = rig_open("", 1);
    return 0;
}

static int close_rig(void **rig) {
    rig_close(*rig);
    return 0;
}

/* The padding would win every draw, and is not finite either. */
static Tensor known_logits(Rig *rig) {
    Tensor logits = rig_tensor(rig, TYPE_F32, 1, PADDED);
    for (int id = 0; id < PADDED; id++)
        ((float *)logits.data)[id] = id < VOCABULARY ? (float)log(probabilities[id]) + 7 : INFINITY;
    return logits;
}

static void begin_sampling(Rig *rig, Tensor logits, int vocabulary, StepSample request) {
    rig->step->sample_count = 1;
    rig->step->samples[0] = request;
    rig->ops->begin_step(rig->device, rig->step);
    rig->ops->sample(rig->device, logits, vocabulary);
    rig->ops->end_step(rig->device);
}

static Sampled finish_sampling(Rig *rig) {
    Sampled result;
    assert_int_equal(rig->ops->poll_step(rig->device, &result), STEP_DONE);
    return result;
}

static Sampled sample(Rig *rig, Tensor logits, StepSample request) {
    begin_sampling(rig, logits, VOCABULARY, request);
    return finish_sampling(rig);
}

/* `kept` has a digit for each token that may be drawn. */
static void check_distribution(Rig *rig, Sampling sampling, const char *kept) {
    Tensor logits = known_logits(rig);
    int counts[PADDED] = {0};
    int draws = sampling.top_k > 0 || sampling.top_p < 1 ? DRAWS / 10 : DRAWS; /* histograms take longer */
    for (int i = 0; i < draws; i++) {
        sampling.seed = i % 100;
        counts[sample(rig, logits, (StepSample){sampling, .position = i / 100, .given = NO_TOKEN})
                   .token.id]++;
    }
    double shares[PADDED] = {0}, total = 0;
    for (const char *digit = kept; *digit; digit++)
        total += shares[*digit - '0'] = pow(probabilities[*digit - '0'], 1.0 / sampling.temperature);
    for (int id = 0; id < PADDED; id++) {
        double share = shares[id] / total, deviation = sqrt(draws * share * (1 - share));
        assert_near(counts[id], draws * share, 4 * deviation);
    }
}

static void tokens_are_drawn_in_proportion_at_each_temperature(void **rig) {
    check_distribution(*rig, (Sampling){.temperature = 1, .top_p = 1}, "01234567");
    check_distribution(*rig, (Sampling){.temperature = 0.6f, .top_p = 1}, "01234567");
    check_distribution(*rig, (Sampling){.temperature = 3, .top_p = 1}, "01234567");
}

static void truncation_keeps_the_likeliest_tokens(void **rig) {
    check_distribution(*rig, (Sampling){.temperature = 1, .top_p = 1, .top_k = 3}, "136");
    check_distribution(*rig, (Sampling){.temperature = 1, .top_p = 1, .top_k = 1000}, "01234567");
    check_distribution(*rig, (Sampling){.temperature = 1, .top_p = 0.7f}, "1364");
    check_distribution(*rig, (Sampling){.temperature = 1, .top_p = 0}, "1");
    check_distribution(*rig, (Sampling){.temperature = 1, .top_p = 1, .min_p = 0.3f}, "13645");
    /* top_p is a share of what top_k has left, and both come after the temperature. */
    check_distribution(*rig, (Sampling){.temperature = 1, .top_p = 0.7f, .top_k = 3}, "13");
    check_distribution(*rig, (Sampling){.temperature = 0.5f, .top_p = 0.6f}, "13");
}

static void top_k_separates_logits_that_are_close_together(void **state) {
    Rig *rig = *state;
    Tensor logits = rig_tensor(rig, TYPE_F32, 1, PADDED);
    for (int id = 0; id < PADDED; id++)
        ((float *)logits.data)[id] = (float)id * -1e-4f;
    int highest = 0;
    for (int position = 0; position < 200; position++) {
        StepSample request = {
            {.temperature = 1, .top_p = 1, .top_k = 5}, .position = position, .given = NO_TOKEN};
        begin_sampling(rig, logits, PADDED, request);
        int drawn = finish_sampling(rig).token.id;
        highest = MAX(highest, drawn);
    }
    assert_int_equal(highest, 4);
}

static void the_draw_is_the_winner_of_the_shared_rule_although_most_noise_is_skipped(void **state) {
    Rig *rig = *state;
    Tensor logits = rig_tensor(rig, TYPE_F32, 1, 4096);
    float *values = logits.data, largest = values[0] = 1;
    for (int position = 0; position < 200; position++) {
        Sampling sampling = {.temperature = position % 2 ? 1 : 0.125f, .top_p = 1, .seed = 5};
        uint64_t stream = sampling_stream(sampling.seed, position);
        int winner = 0;
        float best = -INFINITY;
        for (int id = 0; id < logits.columns; id++) {
            float distance = sampling_distance(values[id], largest, 1 / sampling.temperature);
            float score = sampling_noise(stream, id) - distance;
            if (score > best) {
                best = score;
                winner = id;
            }
        }
        begin_sampling(rig, logits, logits.columns,
                       (StepSample){sampling, .position = position, .given = NO_TOKEN});
        assert_int_equal(finish_sampling(rig).token.id, winner);
    }
}

static void a_tiny_temperature_is_greedy_and_does_not_overflow(void **rig) {
    const float temperatures[] = {0, 1e-38f, 2e-6f};
    for (size_t i = 0; i < COUNT_OF(temperatures); i++) {
        Sampling sampling = {.temperature = temperatures[i], .top_p = 0.9f};
        Sampled result = sample(*rig, known_logits(*rig), (StepSample){sampling, .given = NO_TOKEN});
        assert_int_equal(result.token.id, 1);
        assert_near(result.token.logprob, log(0.3), 1e-6);
    }
}

static void scores_are_the_models_own_and_ties_go_to_the_lower_id(void **rig) {
    Tensor logits = known_logits(*rig);
    StepSample request = {{.temperature = 0.1f, .top_k = 2}, .given = 7, .top_count = MAX_TOP_LOGPROBS};
    Sampled result = sample(*rig, logits, request);
    assert_int_equal(result.token.id, 7);
    assert_near(result.token.logprob, log(0.01), 1e-6);
    assert_int_equal(result.top_count, VOCABULARY);
    for (int i = 0; i < VOCABULARY; i++) {
        assert_int_equal(result.top[i].id, "13645027"[i] - '0');
        assert_near(result.top[i].logprob, log(probabilities[result.top[i].id]), 1e-6);
    }

    float *values = logits.data;
    values[2] = values[5] = values[6] = 20;
    result = sample(*rig, logits, (StepSample){.given = NO_TOKEN, .top_count = 2});
    assert_int_equal(result.token.id, 2);
    assert_int_equal(result.top[0].id, 2);
    assert_int_equal(result.top[1].id, 5);
}

/* The id that a row without one continues from, found by looking it up in a table. */
static int remembered_token(Rig *rig, int slot) {
    float ids[VOCABULARY] = {0, 1, 2, 3, 4, 5, 6, 7}, found = -1;
    rig->step->token_count = 1;
    rig->step->tokens[0] = (StepToken){.id = NO_TOKEN, .slot = slot};
    rig->ops->begin_step(rig->device, rig->step);
    rig->ops->embed(rig->device, tensor_of(&found, TYPE_F32, 1, 1), tensor_of(ids, TYPE_F32, VOCABULARY, 1),
                    0, 1);
    rig->ops->end_step(rig->device);
    assert_int_equal(rig->ops->poll_step(rig->device, NULL), STEP_DONE);
    return (int)found;
}

static void only_drawn_tokens_are_remembered_and_bad_logits_draw_none(void **rig) {
    const float bad[] = {NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        Tensor logits = known_logits(*rig);
        sample(*rig, logits, (StepSample){.slot = 9, .given = NO_TOKEN});
        sample(*rig, logits, (StepSample){.slot = 9, .given = 4});
        assert_int_equal(remembered_token(*rig, 9), 1);
        ((float *)logits.data)[VOCABULARY - 1] = bad[i];
        assert_int_equal(sample(*rig, logits, (StepSample){.slot = 9, .given = NO_TOKEN}).token.id, NO_TOKEN);
        assert_int_equal(remembered_token(*rig, 9), 0);
    }
}

static void steps_in_flight_keep_their_own_results(void **rig) {
    Tensor logits = known_logits(*rig);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        begin_sampling(*rig, logits, VOCABULARY, (StepSample){.given = 3 + i});
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        assert_int_equal(finish_sampling(*rig).token.id, 3 + i);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_are_drawn_in_proportion_at_each_temperature),
        cmocka_unit_test(truncation_keeps_the_likeliest_tokens),
        cmocka_unit_test(top_k_separates_logits_that_are_close_together),
        cmocka_unit_test(the_draw_is_the_winner_of_the_shared_rule_although_most_noise_is_skipped),
        cmocka_unit_test(a_tiny_temperature_is_greedy_and_does_not_overflow),
        cmocka_unit_test(scores_are_the_models_own_and_ties_go_to_the_lower_id),
        cmocka_unit_test(only_drawn_tokens_are_remembered_and_bad_logits_draw_none),
        cmocka_unit_test(steps_in_flight_keep_their_own_results),
    };
    return cmocka_run_group_tests(tests, open_rig, close_rig);
}
