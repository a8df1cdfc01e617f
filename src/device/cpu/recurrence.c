/* Gated DeltaNet, one token after another, so that no result depends on where a prompt was cut.
 *
 * A state is a matrix for each value head, [value_heads][key_size][value_size], and then the inputs that the
 * convolution has still to see, [channels][taps - 1], the oldest first. The records of drafts
 * are the layer's inputs: [STEP_MAX_ROUND_ROWS][channels], and then as many rows of rates. */
#include <string.h>

#include "device/cpu/internal.h"

#define UNIT_LENGTH_EPSILON 1e-6 /* fixed in transformers, whatever the model's own is */

enum {
    CHANNELS_IN_TASK = 256
};

typedef struct RecurrenceWork {
    const Cpu *cpu;
    const Recurrence *layer;
    const StepSequence *sequences;
    int sequence_count;
    Tensor out; /* without data where only the states are wanted */
    Tensor in;
    Tensor rates;
} RecurrenceWork;

static size_t matrix_floats(const Recurrence *layer) {
    return (size_t)layer->key_size * layer->value_size;
}

/* Brings a part of the state that the sequence reads into the one that it writes, and returns it there. If it
 * writes none, `spare` stands in. */
static float *take_up(const Recurrence *layer, const StepSequence *sequence, size_t first, size_t count,
                      float *spare) {
    size_t stride = layer->state_stride / sizeof(float);
    float *part =
        sequence->state_after == NO_STATE ? spare : layer->states + sequence->state_after * stride + first;
    if (sequence->state_before == NO_STATE)
        memset(part, 0, count * sizeof(float));
    else if (sequence->state_before != sequence->state_after)
        memcpy(part, layer->states + sequence->state_before * stride + first, count * sizeof(float));
    return part;
}

/* ---- The causal convolution, in place */

/* One channel of one token. `earlier` is [taps - 1], and moves on by this input. */
static float convolve(const float *weights, int taps, float *earlier, float input) {
    float sum = 0;
    for (int tap = 0; tap < taps - 1; tap++) {
        sum += weights[tap] * earlier[tap];
        earlier[tap] = tap + 1 < taps - 1 ? earlier[tap + 1] : input;
    }
    sum += weights[taps - 1] * input;
    return sum * sigmoid(sum);
}

static int convolution_tasks(const Recurrence *layer) {
    return (int)divide_up(recurrence_channels(layer), CHANNELS_IN_TASK);
}

static void convolve_channels(void *context, int index, int thread) {
    const RecurrenceWork *work = context;
    const Recurrence *layer = work->layer;
    const StepSequence *sequence = &work->sequences[index / convolution_tasks(layer)];
    size_t first = (size_t)(index % convolution_tasks(layer)) * CHANNELS_IN_TASK;
    size_t count = MIN(recurrence_channels(layer) - first, (size_t)CHANNELS_IN_TASK), kept = layer->taps - 1;
    const float *weights = layer->convolution + first * layer->taps;
    float *earlier = take_up(layer, sequence, layer->value_heads * matrix_floats(layer) + first * kept,
                             count * kept, cpu_scratch(work->cpu, thread));

    for (int row = sequence->first_row; row < sequence->first_row + sequence->row_count; row++) {
        float *channels = row_of(work->in, row) + first;
        for (size_t i = 0; i < count; i++)
            channels[i] = convolve(weights + i * layer->taps, layer->taps, earlier + i * kept, channels[i]);
    }
}

/* ---- The delta rule */

static void scale_to_length(float *out, const float *in, int count, double length) {
    double squares = 0;
    for (int i = 0; i < count; i++)
        squares += (double)in[i] * in[i];
    float scale = (float)(length / sqrt(squares + UNIT_LENGTH_EPSILON));
    for (int i = 0; i < count; i++)
        out[i] = in[i] * scale;
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

/* out = vector * matrix. */
static void recall(const RecurrenceWork *work, float *out, const float *vector, const float *matrix) {
    memset(out, 0, work->layer->value_size * sizeof(float));
    work->cpu->kernels->accumulate(out, vector, matrix, work->layer->key_size, work->layer->value_size);
}

/* One token of one value head. The matrix decays, what it recalls for the key moves toward the value, and the
 * query reads the outcome. */
static void advance_head(const RecurrenceWork *work, int row, int head, float *matrix, float *scratch) {
    const Recurrence *layer = work->layer;
    const Kernels *kernels = work->cpu->kernels;
    int key_size = layer->key_size, value_size = layer->value_size;
    size_t key_head = head / (layer->value_heads / layer->key_heads), key_heads = layer->key_heads;
    const float *in = row_of(work->in, row), *rates = row_of(work->rates, row);
    const float *value = in + 2 * key_heads * key_size + (size_t)head * value_size;
    float *query = scratch, *key = query + key_size, *correction = key + key_size;

    scale_to_length(key, in + (key_heads + key_head) * key_size, key_size, 1);
    float strength = sigmoid(rates[head]);
    float interval = softplus(rates[layer->value_heads + head] + layer->decay_biases[head]);
    float decay = expf(-expf(layer->decay_logs[head]) * interval);

    recall(work, correction, key, matrix);
    for (int i = 0; i < value_size; i++)
        correction[i] = (value[i] - decay * correction[i]) * strength;
    kernels->decay_and_add(matrix, decay, key, correction, key_size, value_size);
    if (!work->out.data)
        return;

    const float *gates = in + recurrence_channels(layer) + (size_t)head * value_size;
    float *out = row_of(work->out, row) + (size_t)head * value_size;
    scale_to_length(query, in + key_head * key_size, key_size, 1 / sqrt(key_size));
    recall(work, out, query, matrix);
    cpu_normalize(out, out, value_size, layer->norm);
    kernels->gate(out, gates, out, value_size);
}

static void run_head(void *context, int index, int thread) {
    const RecurrenceWork *work = context;
    const Recurrence *layer = work->layer;
    const StepSequence *sequence = &work->sequences[index / layer->value_heads];
    int head = index % layer->value_heads;
    float *spare = cpu_scratch(work->cpu, thread);
    float *matrix = take_up(layer, sequence, head * matrix_floats(layer), matrix_floats(layer), spare);
    for (int row = sequence->first_row; row < sequence->first_row + sequence->row_count; row++)
        advance_head(work, row, head, matrix, spare + matrix_floats(layer));
}

/* ---- The layer */

size_t cpu_recurrence_scratch_floats(const Recurrence *layer) {
    size_t head = matrix_floats(layer) + 2 * (size_t)layer->key_size + layer->value_size;
    return MAX(head, (size_t)CHANNELS_IN_TASK * layer->taps);
}

static void run_sequences(Cpu *cpu, RecurrenceWork *work) {
    cpu_run(cpu, convolve_channels, work, work->sequence_count * convolution_tasks(work->layer));
    cpu_run(cpu, run_head, work, work->sequence_count * work->layer->value_heads);
}

static RecurrenceWork records_of(const Cpu *cpu, const Recurrence *layer) {
    Tensor in = tensor_of(layer->records, TYPE_F32, STEP_MAX_ROUND_ROWS, recurrence_channels(layer));
    Tensor rates = tensor_of(row_of(in, in.rows), TYPE_F32, in.rows, 2 * layer->value_heads);
    return (RecurrenceWork){.cpu = cpu, .layer = layer, .in = in, .rates = rates};
}

static void record_round(const RecurrenceWork *work, const StepRound *round) {
    RecurrenceWork records = records_of(work->cpu, work->layer);
    for (int i = 0; i <= round->draft_count; i++) {
        int row = work->sequences[round->sequence].first_row + i, record = round->first_record + i;
        memcpy(row_of(records.in, record), row_of(work->in, row), records.in.columns * sizeof(float));
        memcpy(row_of(records.rates, record), row_of(work->rates, row),
               records.rates.columns * sizeof(float));
    }
}

void cpu_delta_net(Device *device, Tensor out, Tensor in, Tensor rates, const Recurrence *layer,
                   StepKind kind) {
    (void)kind;
    Cpu *cpu = cpu_of(device);
    const Step *step = cpu->step;
    RecurrenceWork work = {cpu, layer, step->sequences, step->sequence_count, out, in, rates};
    for (int i = 0; i < step->round_count; i++)
        if (step->rounds[i].draft_count > 0)
            record_round(&work, &step->rounds[i]);
    run_sequences(cpu, &work);
}

void cpu_delta_commit(Device *device, const Recurrence *layer) {
    Cpu *cpu = cpu_of(device);
    StepSequence sequences[STEP_MAX_ROUNDS];
    RecurrenceWork work = records_of(cpu, layer);
    work.sequences = sequences;
    for (int i = 0; i < cpu->step->round_count; i++)
        if (cpu->step->rounds[i].draft_count > 0)
            sequences[work.sequence_count++] = round_to_commit(cpu->step, i);
    run_sequences(cpu, &work);
}
