/* The CPU backend's Gated DeltaNet against its definition in double precision. */
#include "device/rig.h"

enum {
    LENGTH = 21,
    STATES = 4,
    LARGEST_KEY = 32,
    LARGEST_VALUE = 72,
};

/* A layer, and one sequence's inputs to it. */
typedef struct Text {
    Recurrence layer;
    Tensor in;
    Tensor rates;
} Text;

static const Recurrence WIDE = {
    .key_heads = 2, .value_heads = 6, .key_size = 32, .value_size = 72, .taps = 4};

static Text text_new(Rig *rig, Recurrence layer) {
    int channels = recurrence_channels(&layer), state_floats = (int)recurrence_state_floats(&layer);
    layer.convolution = rig_tensor(rig, TYPE_F32, channels, layer.taps).data;
    layer.decay_logs = rig_tensor(rig, TYPE_F32, 1, layer.value_heads).data;
    layer.decay_biases = rig_tensor(rig, TYPE_F32, 1, layer.value_heads).data;
    layer.norm = (Norm){rig_tensor(rig, TYPE_F32, 1, layer.value_size).data, 1e-4f};
    layer.states = rig_tensor(rig, TYPE_F32, STATES, state_floats).data;
    layer.state_stride = sizeof(float) * state_floats;
    memset(layer.states, 0xFF, sizeof(float) * STATES * state_floats); /* NaN */
    Text text = {layer, rig_tensor(rig, TYPE_F32, LENGTH, channels + layer.value_heads * layer.value_size),
                 rig_tensor(rig, TYPE_F32, LENGTH, 2 * layer.value_heads + 3)};
    ((float *)text.rates.data)[9 * text.rates.columns + layer.value_heads] =
        100; /* its exponential overflows */
    return text;
}

static void copy_rows(Tensor to, int to_row, Tensor from, int from_row, int count) {
    memcpy((float *)to.data + (size_t)to_row * to.columns, (float *)from.data + (size_t)from_row * to.columns,
           sizeof(float) * count * to.columns);
}

/* Runs one step, of sequences that each bring the rows of the text that end at their `length`. */
static Tensor run(Rig *rig, const Text *text, const StepSequence *sequences, int count) {
    int rows = sequences[count - 1].first_row + sequences[count - 1].row_count;
    Tensor in = rig_tensor(rig, TYPE_F32, rows, text->in.columns);
    Tensor rates = rig_tensor(rig, TYPE_F32, rows, text->rates.columns);
    Tensor out = rig_tensor(rig, TYPE_F32, rows, text->layer.value_heads * text->layer.value_size);
    for (int i = 0; i < count; i++) {
        StepSequence sequence = rig->step->sequences[i] = sequences[i];
        copy_rows(in, sequence.first_row, text->in, sequence.length - sequence.row_count, sequence.row_count);
        copy_rows(rates, sequence.first_row, text->rates, sequence.length - sequence.row_count,
                  sequence.row_count);
    }
    rig->step->token_count = rows;
    rig->step->sequence_count = count;
    rig->ops->begin_step(rig->device, rig->step);
    rig->ops->delta_net(rig->device, out, in, rates, &text->layer, STEP_MIXED);
    rig->ops->end_step(rig->device);
    assert_int_equal(rig->ops->poll_step(rig->device, NULL), STEP_DONE);
    return out;
}

static Tensor run_whole(Rig *rig, const Text *text) {
    StepSequence whole = {.row_count = LENGTH, .length = LENGTH, .state_before = NO_STATE, .state_after = 1};
    return run(rig, text, &whole, 1);
}

/* Some channels after the convolution and SiLU. Returns the sum of their squares. */
static double convolve(double *out, const Text *text, int row, int first, int count) {
    int taps = text->layer.taps;
    double squares = 0;
    for (int i = 0; i < count; i++) {
        double sum = 0;
        for (int back = 0; back < taps && back <= row; back++)
            sum += text->layer.convolution[(first + i + 1) * taps - 1 - back] *
                   element(text->in, row - back, first + i);
        out[i] = sum * logistic(sum);
        squares += out[i] * out[i];
    }
    return squares;
}

static void check_token(const Text *text, Tensor out, int row, int head, double matrix[][LARGEST_KEY]) {
    const Recurrence *layer = &text->layer;
    int keys = layer->key_size, values = layer->value_size,
        key_head = head * layer->key_heads / layer->value_heads;
    double query[LARGEST_KEY], key[LARGEST_KEY], value[LARGEST_VALUE], read[LARGEST_VALUE] = {0}, squares = 0;
    double query_length = sqrt(convolve(query, text, row, key_head * keys, keys) + 1e-6);
    double key_length = sqrt(convolve(key, text, row, (layer->key_heads + key_head) * keys, keys) + 1e-6);
    convolve(value, text, row, 2 * layer->key_heads * keys + head * values, values);
    double a = element(text->rates, row, layer->value_heads + head) + layer->decay_biases[head];
    double decay = pow(1 + exp(a), -exp((double)layer->decay_logs[head]));

    for (int j = 0; j < values; j++) {
        double error = value[j];
        for (int i = 0; i < keys; i++) {
            matrix[j][i] *= decay;
            error -= matrix[j][i] * key[i] / key_length;
        }
        for (int i = 0; i < keys; i++) {
            matrix[j][i] += logistic(element(text->rates, row, head)) * error * key[i] / key_length;
            read[j] += matrix[j][i] * query[i] / query_length / sqrt(keys);
        }
        squares += read[j] * read[j];
    }
    for (int j = 0; j < values; j++) {
        double gate = element(text->in, row, recurrence_channels(layer) + head * values + j);
        double normed = read[j] / sqrt(squares / values + layer->norm.epsilon) * layer->norm.weight[j];
        assert_near(element(out, row, head * values + j), normed * gate * logistic(gate), 5e-6);
    }
}

static void check_layer(Rig *rig, Recurrence sizes) {
    Text text = text_new(rig, sizes);
    Tensor out = run_whole(rig, &text);
    for (int head = 0; head < sizes.value_heads; head++) {
        double matrix[LARGEST_VALUE][LARGEST_KEY] = {0};
        for (int row = 0; row < LENGTH; row++)
            check_token(&text, out, row, head, matrix);
    }
}

static void a_layer_follows_the_gated_delta_rule(void **kernels) {
    Rig *rig = rig_open(*kernels, 3);
    check_layer(rig, WIDE);
    check_layer(rig,
                (Recurrence){.key_heads = 1, .value_heads = 1, .key_size = 6, .value_size = 10, .taps = 2});
    check_layer(rig,
                (Recurrence){.key_heads = 3, .value_heads = 3, .key_size = 16, .value_size = 8, .taps = 1});
    assert_true(rig->progress.ticks >= 10);
    rig_close(rig);
}

static void results_do_not_depend_on_chunks_and_a_state_that_is_only_read_stays(void **kernels) {
    /* first_row, row_count, length, first_page, state_before, state_after. State 0 is a snapshot at 2. */
    const StepSequence steps[][2] = {
        {{0, 1, 1, {0}, NO_STATE, 3}, {1, 2, 2, {0}, NO_STATE, 0}},
        {{0, 1, 2, {0}, 3, 3}, {1, 9, 11, {0}, 0, 2}},
        {{0, 1, 12, {0}, 2, 2}, {1, 19, 21, {0}, 3, 1}},
        {{0, 1, 3, {0}, 0, 1}, {1, 7, 9, {0}, 0, 3}},
        {{0, 2, 5, {0}, 1, 1}, {2, 9, 21, {0}, 2, 0}},
    };
    Rig *rig = rig_open(*kernels, 3);
    Text text = text_new(rig, WIDE);
    Tensor whole = run_whole(rig, &text);
    size_t row_bytes = whole.columns * sizeof(float);
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        Tensor out = run(rig, &text, steps[i], 2);
        for (const StepSequence *sequence = steps[i]; sequence < steps[i] + 2; sequence++)
            assert_memory_equal((char *)out.data + sequence->first_row * row_bytes,
                                (char *)whole.data + (sequence->length - sequence->row_count) * row_bytes,
                                sequence->row_count * row_bytes);
    }
    rig_close(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_BOTH_KERNELS(a_layer_follows_the_gated_delta_rule),
        WITH_BOTH_KERNELS(results_do_not_depend_on_chunks_and_a_state_that_is_only_read_stays),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
