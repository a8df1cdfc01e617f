/* A round leaves the bits that plain steps would: in recurrent states, and in attention after its rows slip.
 */
#include <math.h>
#include <stdlib.h>

#include "operands.h"

enum {
    ROWS = 6, /* of a round */
    VOCABULARY = 64,
};

static const DeviceLimits usual = {.tokens = 16,
                                   .sequences = 2,
                                   .samples = 16,
                                   .context = 4096,
                                   .drafts = MAX_DRAFTS,
                                   .page_groups = 1,
                                   .hidden = 64,
                                   .heads = 4,
                                   .kv_heads = 1,
                                   .head_size = 64,
                                   .vocabulary_rows = VOCABULARY};

static Step *write_rows(Twins *twins, int rows, int length) {
    twins->step->round_count = 0;
    write_step(twins->step, &(Extent){rows, length}, 1, 0);
    return twins->step;
}

/* Makes a round of the step's one sequence. Its samples are given, so that this many drafts stand. */
static void make_round(Step *step, int accepted) {
    step->rounds[0] = (StepRound){.draft_count = step->token_count - 1,
                                  .state_after = step->sequences[0].state_after,
                                  .first_record = 3};
    step->round_count = 1;
    step->sequences[0].state_after = NO_STATE;
    for (int row = 0; row < step->token_count; row++)
        step->samples[step->sample_count++] = (StepSample){.row = row, .given = row < accepted ? 0 : 1};
}

static void settle_round(Twins *twins) {
    Pair logits = pair_random(twins, ROLE_F32, twins->step->sample_count, VOCABULARY, 1);
    ON_BOTH(twins, sample, logits.on[side], VOCABULARY);
    EACH_SIDE (side)
        twins->devices[side]->ops->accept_drafts(twins->devices[side]);
}

static void assert_same_bits(Twins *twins, Pair a, int row_of_a, Pair b, int row_of_b) {
    size_t columns = a.on[SIDE_CPU].columns;
    EACH_SIDE (side) {
        AUTO_FREE float *first = pair_download(twins, a, side);
        AUTO_FREE float *second = pair_download(twins, b, side);
        assert_memory_equal(first + row_of_a * columns, second + row_of_b * columns, columns * sizeof(float));
    }
}

/* Operations may spoil their inputs. */
static Pair copy_of(Twins *twins, Pair pair) {
    AUTO_FREE float *values = pair_download(twins, pair, SIDE_CPU);
    return pair_from(twins, ROLE_ACTIVATION, pair.on[SIDE_CPU].rows, pair.on[SIDE_CPU].columns, values);
}

static void a_state_takes_only_the_rows_that_stand(void **state) {
    DeviceLimits limits = usual;
    Recurrence sizes = limits.recurrence =
        (Recurrence){.key_heads = 1, .value_heads = 2, .key_size = 128, .value_size = 64, .taps = 4};
    Twins *twins = twins_open(TYPE_BF16, limits);
    int channels = recurrence_channels(&sizes), values = sizes.value_heads * sizes.value_size;
    Pair weights = pair_random(twins, ROLE_F32, channels, sizes.taps, 1);
    Pair states = pair_random(twins, ROLE_F32, 3, (int)recurrence_state_floats(&sizes), 1);
    Pair records = pair_random(twins, ROLE_F32, 1, (int)recurrence_record_floats(&sizes), NAN);
    Pair in = pair_random(twins, ROLE_ACTIVATION, ROWS, channels + values, 2);
    Pair rates = pair_random(twins, ROLE_F32, ROWS, 16, 2);
    Pair out = pair_random(twins, ROLE_ACTIVATION, ROWS, values, NAN);
    Recurrence layers[SIDE_COUNT];
    EACH_SIDE (side) {
        sizes.convolution = sizes.decay_logs = sizes.decay_biases = sizes.norm.weight = weights.on[side].data;
        sizes.states = states.on[side].data;
        sizes.state_stride = recurrence_state_floats(&sizes) * sizeof(float);
        sizes.records = records.on[side].data;
        layers[side] = sizes;
    }

    /* State 1 comes from a plain chunk, and state 2 from a round. */
    for (int accepted = 0; accepted < ROWS; accepted++) {
        for (int after = 1; after <= 2; after++) {
            int rows = after == 1 ? accepted + 1 : ROWS;
            Step *step = write_rows(twins, rows, 20 + rows);
            step->sequences[0].state_before = 0;
            step->sequences[0].state_after = after;
            if (after == 2)
                make_round(step, accepted);
            Pair spoilt = copy_of(twins, in);
            twins_begin_step(twins);
            ON_BOTH(twins, delta_net, out.on[side], spoilt.on[side], rates.on[side], &layers[side],
                    STEP_MIXED);
            if (after == 2) {
                settle_round(twins);
                ON_BOTH(twins, delta_commit, &layers[side]);
            }
            twins_finish_step(twins);
        }
        assert_same_bits(twins, states, 1, states, 2);
    }
    twins_close(twins);
}

static Pair attend(Twins *twins, const Attentions *made, Pair qkv) {
    Pair spoilt = copy_of(twins, qkv),
         out = pair_random(twins, ROLE_ACTIVATION, ROWS, made->query_columns, NAN);
    twins_begin_step(twins);
    ON_BOTH(twins, attend, out.on[side], spoilt.on[side], &made->on[side], STEP_MIXED);
    twins_finish_step(twins);
    return out;
}

/* The planned rows lie in a later segment and a later page than the real ones. */
static void rows_that_slip_attend_from_where_they_are(void **state) {
    enum {
        LENGTH = 2040
    };
    Attention attention = {.heads = 4, .kv_heads = 1, .head_size = 64, .rotary = 32, .amplitude = 1};
    attention.window = (int)(size_t)*state;
    Twins *twins = twins_open(TYPE_BF16, limits_for(usual, attention));
    Attentions made = make_attentions(twins, attention, &(Extent){ROWS, LENGTH + MAX_DRAFTS}, 1, 0, 0);
    Pair qkv = pair_random(twins, ROLE_ACTIVATION, ROWS, made.qkv_columns, 3);

    Step *step = write_rows(twins, MAX_DRAFTS + 1, LENGTH - ROWS + MAX_DRAFTS);
    make_round(step, 0);
    twins_begin_step(twins);
    settle_round(twins);
    twins_finish_step(twins);

    make_round(write_rows(twins, ROWS, LENGTH + MAX_DRAFTS), 0);
    step->rounds[0].may_slip = true;
    Pair slipped = attend(twins, &made, qkv);

    step->round_count = 0;
    step->sequences[0].length = LENGTH;
    for (int row = 0, at = LENGTH - ROWS; row < ROWS; row++, at++)
        step->tokens[row] = (StepToken){
            .position = at, .kv_index = {step->pages[at / PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS}};
    Pair plain = attend(twins, &made, qkv);
    for (int row = 0; row < ROWS; row++)
        assert_same_bits(twins, slipped, row, plain, row);
    assert_twins_agree(twins, slipped, ROWS, 16);
    twins_close(twins);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_state_takes_only_the_rows_that_stand),
        CASE(rows_that_slip_attend_from_where_they_are, 0),
        CASE(rows_that_slip_attend_from_where_they_are, 1530),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
