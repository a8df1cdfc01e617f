/* What comes before and after the delta rule: the convolution and the gated norm, which take all rows at
 * once. The grid is (rows or runs of them, heads / ROW_WARPS), and a lane has OWN neighbouring elements. */
#include "delta_net.h"
#include "device/cuda/kernels/math/activation.cuh"

namespace {

constexpr int ROW_WARPS = 8;
constexpr int ROW_THREADS = ROW_WARPS * WARP;
constexpr int OWN = GPU_MAX_RECURRENT_SIZE / WARP;

constexpr int RUN = 8,
              LEAST_ROWS_IN_RUNS = 256; /* a block of many rows keeps its weights for a run of them */

template <typename Number> struct alignas(OWN * sizeof(Number)) Own { Number at[OWN]; };

template <typename Number> __device__ Own<float> load_own(const Number *first) {
    const Own<Number> stored = *reinterpret_cast<const Own<Number> *>(first);
    Own<float> values;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        values.at[i] = float(stored.at[i]);
    return values;
}

template <typename T>
__device__ void store_own(void *matrix, size_t index, const Own<float> &values, float scale = 1) {
    Own<T> stored;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        stored.at[i] = T(values.at[i] * scale);
    *reinterpret_cast<Own<T> *>(static_cast<T *>(matrix) + index) = stored;
}

/* A row and what came before it. Sequences lie in the order of their rows. */
template <typename T> struct History {
    const Delta &delta;
    StepSequence sequence;
    int index; /* of that */
    int row;

    __device__ History(const Delta &operands, const Step *step, int first) : delta(operands), index(-1) {
        move_to(step, first);
    }

    /* Only forwards. */
    __device__ void move_to(const Step *step, int later) {
        row = later;
        if (index >= 0 && row < sequence.first_row + sequence.row_count)
            return;
        index = max(index, min(row, step->decode_count));
        while (index + 1 < step->sequence_count && step->sequences[index + 1].first_row <= row)
            index++;
        sequence = step->sequences[index];
    }

    /* The row's, or -1 unless it is of a round with drafts. */
    __device__ int record(const Step *step) const {
        for (int i = 0; sequence.state_after == NO_STATE && i < step->round_count; i++)
            if (step->rounds[i].sequence == index)
                return step->rounds[i].first_record + row - sequence.first_row;
        return -1;
    }

    __device__ float *kept(int state, int place) const {
        return kept_inputs(&delta, state, place);
    }

    /* The inputs from `channel` on, `age` tokens before the row; less than `taps`. */
    __device__ Own<float> inputs(int age, int channel) const {
        int missing = sequence.first_row - (row - age);
        if (missing <= 0)
            return load_own(static_cast<const T *>(delta.in.data) + (size_t)(row - age) * delta.in.columns +
                            channel);
        if (sequence.state_before == NO_STATE)
            return {};
        return load_own(kept(sequence.state_before, delta.layer.taps - 1 - missing) + channel);
    }
};

__device__ DeltaRates rates_of(const Delta &delta, int row, int head) {
    const Recurrence &layer = delta.layer;
    const float *rates = static_cast<const float *>(delta.rates.data) + (size_t)row * delta.rates.columns;
    float rate = rates[layer.value_heads + head] + layer.decay_biases[head];
    float softplus = rate > 20 ? rate : log1pf(expf(rate));
    return {expf(-expf(layer.decay_logs[head]) * softplus), sigmoid(rates[head])};
}

/* A lane takes a row, so that their long sums run side by side. */
template <typename T> __device__ void write_rates(History<T> history, const Step *step, int end, int head) {
    const Delta &delta = history.delta;
    int row = history.row + threadIdx.x % WARP, heads = delta.layer.value_heads;
    if (row >= end)
        return;
    history.move_to(step, row);
    DeltaRates rates = delta.token_rates[row * heads + head] = rates_of(delta, row, head);
    if (int record = history.record(step); record >= 0)
        delta_records(delta.layer.records, delta.channels).token_rates[record * heads + head] = rates;
}

/* A warp takes one query, key or value. Queries and keys leave it normalised. */
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS)
    convolve(const __grid_constant__ Delta delta, const Step *step, int run) {
    let_next_start();
    const Recurrence &layer = delta.layer;
    const int head = blockIdx.y * ROW_WARPS + warp_index(), own = threadIdx.x % WARP * OWN;
    const int value_head = head - 2 * layer.key_heads,
              size = value_head < 0 ? layer.key_size : layer.value_size;
    const int first = value_head < 0 ? head * size : 2 * layer.key_heads * layer.key_size + value_head * size;
    const int channel = first + min(own, size - OWN), first_row = blockIdx.x * run;
    const int end = min(first_row + run, step->token_count);
    if (first_row >= end || value_head >= layer.value_heads)
        return wait_for_previous();
    History<T> history(delta, step, first_row);
    float weights[OWN][GPU_MAX_TAPS]; /* by age */
#pragma unroll
    for (int i = 0; i < OWN * GPU_MAX_TAPS; i++) {
        int tap = layer.taps - 1 - i % GPU_MAX_TAPS;
        weights[i / GPU_MAX_TAPS][i % GPU_MAX_TAPS] =
            own < size && tap >= 0 ? layer.convolution[(channel + i / GPU_MAX_TAPS) * layer.taps + tap] : 0;
    }
    wait_for_previous();

    const History<T> at_first = history;
#pragma unroll 1
    for (int row = first_row; row < end; row++) {
        history.move_to(step, row);
        Own<float> inputs[GPU_MAX_TAPS], values = {};
#pragma unroll
        for (int age = 0; age < GPU_MAX_TAPS; age++)
            inputs[age] = history.inputs(min(age, layer.taps - 1), channel);
        float squares = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
#pragma unroll
            for (int age = GPU_MAX_TAPS - 1; age >= 0; age--)
                values.at[i] = fmaf(weights[i][age], inputs[age].at[i], values.at[i]);
            values.at[i] = silu(values.at[i]);
            squares += values.at[i] * values.at[i];
        }
        float scale = value_head < 0 ? rsqrtf(warp_sum(squares) + 1e-6f) : 1;
        if (own < size)
            store_own<T>(delta.mixed, (size_t)row * delta.channels + channel, values, scale);
        if (int record = history.record(step); record >= 0 && own < size) {
            DeltaRecords records = delta_records(layer.records, delta.channels);
            store_own<T>(records.inputs, record * delta.channels + channel, inputs[0]);
            store_own<T>(records.mixed, record * delta.channels + channel, values, scale);
        }
    }
    if (value_head >= 0)
        write_rates(at_first, step, end, value_head);
}

/* The blocks of a sequence's last row keep its last inputs. While the convolution ran, other rows still
 * needed the old ones. */
template <typename T> __device__ void keep_inputs(const History<T> &history) {
    const StepSequence &sequence = history.sequence;
    if (history.row != sequence.first_row + sequence.row_count - 1 || sequence.state_after == NO_STATE)
        return;
    int count = history.delta.layer.taps - 1;
    for (int channel = (blockIdx.y * ROW_THREADS + threadIdx.x) * OWN; channel < history.delta.channels;
         channel += gridDim.y * ROW_THREADS * OWN) {
        Own<float> inputs[GPU_MAX_TAPS - 1];
#pragma unroll
        for (int age = 0; age < GPU_MAX_TAPS - 1; age++)
            inputs[age] = history.inputs(min(age, count), channel);
#pragma unroll
        for (int age = 0; age < GPU_MAX_TAPS - 1; age++)
            if (age < count)
                store_own<float>(history.kept(sequence.state_after, count - 1 - age), channel, inputs[age]);
    }
}

/* A warp takes one value head. */
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS)
    gate_norm(const __grid_constant__ Delta delta, const Step *step) {
    let_next_start();
    if ((int)blockIdx.x >= step->token_count)
        return wait_for_previous();
    History<T> history(delta, step, blockIdx.x);
    wait_for_previous();
    keep_inputs(history);
    const Recurrence &layer = delta.layer;
    int head = blockIdx.y * ROW_WARPS + warp_index(), own = threadIdx.x % WARP * OWN;
    if (head >= layer.value_heads)
        return;

    size_t row = blockIdx.x, index = min(own, layer.value_size - OWN),
           first = head * layer.value_size + index;
    const Own<float> results = load_own(static_cast<const T *>(delta.mixed) + row * delta.channels +
                                        2 * layer.key_heads * layer.key_size + first);
    const Own<float> gates =
        load_own(static_cast<const T *>(delta.in.data) + row * delta.in.columns + delta.channels + first);
    float query_scale = rsqrtf((float)layer.key_size); /* so late, lest f16 results be too small */
    Own<float> gated = load_own(layer.norm.weight + index);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        float value = own < layer.value_size ? results.at[i] * query_scale : 0;
        squares += value * value;
        gated.at[i] = value * gated.at[i] * silu(gates.at[i]);
    }
    float scale = inverse_rms(warp_sum(squares), layer.value_size, layer.norm.epsilon);
    if (own < layer.value_size)
        store_own<T>(delta.out.data, row * delta.out.columns + first, gated, scale);
}

} // namespace

cudaError_t launch_convolve(Launch launch, Delta delta) {
    int run = delta.out.rows < LEAST_ROWS_IN_RUNS ? 1 : RUN,
        heads = 2 * delta.layer.key_heads + delta.layer.value_heads;
    Shape shape = {dim3(blocks_for(delta.out.rows, run), blocks_for(heads, ROW_WARPS)), ROW_THREADS};
    return with_type(delta.in.type, [&](auto element) {
        return enqueue(launch, shape, convolve<decltype(element)>, delta, launch.step, run);
    });
}

cudaError_t launch_gate_norm(Launch launch, Delta delta) {
    Shape shape = {dim3(delta.out.rows, blocks_for(delta.layer.value_heads, ROW_WARPS)), ROW_THREADS};
    return with_type(delta.in.type, [&](auto element) {
        return enqueue(launch, shape, gate_norm<decltype(element)>, delta, launch.step);
    });
}
