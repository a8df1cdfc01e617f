/* What comes before and after the delta rule: the convolution and the gated norm, which take all rows at
 * once. The grid is (rows, heads / ROW_WARPS), and a lane has every WARP-th element. */
#include "delta_net.h"
#include "device/cuda/kernels/math/activation.cuh"

namespace {

constexpr int ROW_WARPS = 8;
constexpr int ROW_THREADS = ROW_WARPS * WARP;
constexpr int OWN = GPU_MAX_RECURRENT_SIZE / WARP;

/* A row and what came before it. Sequences lie in the order of their rows. */
template <typename T> struct History {
    const Delta &delta;
    StepSequence sequence;
    int index; /* of that */

    __device__ History(const Delta &operands, const Step *step) : delta(operands) {
        index = min((int)blockIdx.x, step->decode_count);
        while (index + 1 < step->sequence_count && step->sequences[index + 1].first_row <= (int)blockIdx.x)
            index++;
        sequence = step->sequences[min(index, STEP_MAX_SEQUENCES - 1)];
    }

    /* The row's, or -1 unless it is of a round with drafts. */
    __device__ int record(const Step *step) const {
        for (int i = 0; sequence.state_after == NO_STATE && i < step->round_count; i++)
            if (step->rounds[i].sequence == index)
                return step->rounds[i].first_record + blockIdx.x - sequence.first_row;
        return -1;
    }

    __device__ float *kept(int state, int place) const {
        return kept_inputs(&delta, state, place);
    }

    /* A channel's input, `age` tokens before this block's row; less than `taps`. */
    __device__ float input(int age, int channel) const {
        int row = blockIdx.x - age, missing = sequence.first_row - row;
        if (missing <= 0)
            return float(static_cast<const T *>(delta.in.data)[(size_t)row * delta.in.columns + channel]);
        return sequence.state_before == NO_STATE
                   ? 0
                   : kept(sequence.state_before, delta.layer.taps - 1 - missing)[channel];
    }
};

__device__ DeltaRates rates_of(const Delta &delta, int head) {
    const Recurrence &layer = delta.layer;
    const float *rates =
        static_cast<const float *>(delta.rates.data) + (size_t)blockIdx.x * delta.rates.columns;
    float rate = rates[layer.value_heads + head] + layer.decay_biases[head];
    float softplus = rate > 20 ? rate : log1pf(expf(rate));
    return {expf(-expf(layer.decay_logs[head]) * softplus), sigmoid(rates[head])};
}

/* Each lane copies what it has just read and written. */
template <typename T>
__device__ void keep_record(const History<T> &history, int record, int first, int size, int value_head) {
    const Delta &delta = history.delta;
    DeltaRecords records = delta_records(delta.layer.records, delta.channels);
    int lane = threadIdx.x % WARP, heads = delta.layer.value_heads;
    for (int channel = first + lane; channel < first + size; channel += WARP) {
        static_cast<T *>(records.inputs)[record * delta.channels + channel] = T(history.input(0, channel));
        static_cast<T *>(records.mixed)[record * delta.channels + channel] =
            static_cast<const T *>(delta.mixed)[(size_t)blockIdx.x * delta.channels + channel];
    }
    if (value_head >= 0 && lane == 0)
        records.token_rates[record * heads + value_head] = delta.token_rates[blockIdx.x * heads + value_head];
}

/* A warp takes one query, key or value. Queries and keys leave it normalised. */
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS)
    convolve(const __grid_constant__ Delta delta, const Step *step) {
    let_next_start();
    const Recurrence &layer = delta.layer;
    int head = blockIdx.y * ROW_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int value_head = head - 2 * layer.key_heads, size = value_head < 0 ? layer.key_size : layer.value_size;
    int first = value_head < 0 ? head * size : 2 * layer.key_heads * layer.key_size + value_head * size;
    if ((int)blockIdx.x >= step->token_count || value_head >= layer.value_heads)
        return wait_for_previous();
    History<T> history(delta, step);
    float weights[OWN][GPU_MAX_TAPS]; /* by age */
#pragma unroll
    for (int i = 0; i < OWN * GPU_MAX_TAPS; i++) {
        int index = i / GPU_MAX_TAPS * WARP + lane, tap = layer.taps - 1 - i % GPU_MAX_TAPS;
        weights[i / GPU_MAX_TAPS][i % GPU_MAX_TAPS] =
            index < size && tap >= 0 ? layer.convolution[(first + index) * layer.taps + tap] : 0;
    }
    wait_for_previous();

    float values[OWN] = {}, squares = 0;
#pragma unroll
    for (int age = GPU_MAX_TAPS - 1; age >= 0; age--)
#pragma unroll
        for (int own = 0; own < OWN; own++)
            values[own] =
                fmaf(weights[own][age],
                     history.input(min(age, layer.taps - 1), first + min(own * WARP + lane, size - 1)),
                     values[own]);
    for (float &value : values) {
        value = silu(value);
        squares += value * value;
    }
    float scale = value_head < 0 ? rsqrtf(warp_sum(squares) + 1e-6f) : 1;
#pragma unroll
    for (int own = 0; own < OWN; own++)
        if (int index = own * WARP + lane; index < size)
            static_cast<T *>(delta.mixed)[(size_t)blockIdx.x * delta.channels + first + index] =
                T(values[own] * scale);
    if (value_head >= 0 && lane == 0)
        delta.token_rates[blockIdx.x * layer.value_heads + value_head] = rates_of(delta, value_head);
    if (int record = history.record(step); record >= 0)
        keep_record(history, record, first, size, value_head);
}

/* The blocks of a sequence's last row keep its last inputs. While the convolution ran, other rows still
 * needed the old ones. */
template <typename T> __device__ void keep_inputs(const History<T> &history) {
    const StepSequence &sequence = history.sequence;
    if ((int)blockIdx.x != sequence.first_row + sequence.row_count - 1 || sequence.state_after == NO_STATE)
        return;
    int count = history.delta.layer.taps - 1;
    for (int channel = blockIdx.y * ROW_THREADS + threadIdx.x; channel < history.delta.channels;
         channel += gridDim.y * ROW_THREADS) {
        float inputs[GPU_MAX_TAPS - 1];
#pragma unroll
        for (int age = 0; age < GPU_MAX_TAPS - 1; age++)
            inputs[age] = history.input(min(age, count), channel);
#pragma unroll
        for (int age = 0; age < GPU_MAX_TAPS - 1; age++)
            if (age < count)
                history.kept(sequence.state_after, count - 1 - age)[channel] = inputs[age];
    }
}

/* A warp takes one value head; there are more warps than that, for keep_inputs(). */
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS)
    gate_norm(const __grid_constant__ Delta delta, const Step *step) {
    let_next_start();
    if ((int)blockIdx.x >= step->token_count)
        return wait_for_previous();
    History<T> history(delta, step);
    wait_for_previous();
    keep_inputs(history);
    const Recurrence &layer = delta.layer;
    int head = blockIdx.y * ROW_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (head >= layer.value_heads)
        return;

    size_t row = blockIdx.x, first = head * layer.value_size;
    const T *results = static_cast<const T *>(delta.mixed) + row * delta.channels +
                       2 * layer.key_heads * layer.key_size + first;
    const T *gates = static_cast<const T *>(delta.in.data) + row * delta.in.columns + delta.channels + first;
    float query_scale = rsqrtf((float)layer.key_size); /* so late, lest f16 results be too small */
    float gated[OWN], squares = 0;
#pragma unroll
    for (int own = 0; own < OWN; own++) {
        int index = min(own * WARP + lane, layer.value_size - 1);
        float value = own * WARP + lane < layer.value_size ? float(results[index]) * query_scale : 0;
        squares += value * value;
        gated[own] = value * layer.norm.weight[index] * silu(float(gates[index]));
    }
    float scale = inverse_rms(warp_sum(squares), layer.value_size, layer.norm.epsilon);
#pragma unroll
    for (int own = 0; own < OWN; own++)
        if (int index = own * WARP + lane; index < layer.value_size)
            static_cast<T *>(delta.out.data)[row * delta.out.columns + first + index] = T(gated[own] * scale);
}

Shape warp_for_each_head(const Delta &delta) {
    return {dim3(delta.out.rows, blocks_for(2 * delta.layer.key_heads + delta.layer.value_heads, ROW_WARPS)),
            ROW_THREADS};
}

} // namespace

cudaError_t launch_convolve(Launch launch, Delta delta) {
    return with_type(delta.in.type, [&](auto element) {
        return enqueue(launch, warp_for_each_head(delta), convolve<decltype(element)>, delta, launch.step);
    });
}

cudaError_t launch_gate_norm(Launch launch, Delta delta) {
    return with_type(delta.in.type, [&](auto element) {
        return enqueue(launch, warp_for_each_head(delta), gate_norm<decltype(element)>, delta, launch.step);
    });
}
