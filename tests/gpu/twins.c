#include "twins.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

Twins *twins_open(DataType type, DeviceLimits limits) {
    static const DeviceKind kinds[] = {[SIDE_CPU] = DEVICE_CPU, [SIDE_GPU] = DEVICE_CUDA};
    Twins *twins = allocate(1, sizeof *twins);
    twins->type = type;
    limits.attentions[limits.attention_count++] =
        (AttentionShape){limits.heads, limits.kv_heads, limits.head_size, limits.attentions[0].window};
    limits.quantised_types = ~0u;
    twins->limits = limits;
    twins->step = allocate(1, step_size(limits.sequences * divide_up(limits.context, PAGE_TOKENS)));
    EACH_SIDE (side) {
        Error error;
        const Backend *backend = backend_load(kinds[side], &error);
        assert_succeeds(backend && backend->count(&error) > 0, error);
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a failed assertion does not return */
        assert_succeeds(twins->groups[side] = backend->new_group(NULL, 1, &limits, &error), error);
        twins->comms[side] = comm_new(twins->groups[side], 0, &twins->fault);
        twins->progress[side] =
            memset(aligned_alloc(PROGRESS_ALIGNMENT, PROGRESS_ALIGNMENT), 0, PROGRESS_ALIGNMENT);
        DeviceOptions options = {
            .name = {kinds[side]},
            .stored_type = type,
            .limits = limits,
            .threads = 4,
            .comm = twins->comms[side],
            .progress = twins->progress[side],
            .fault = &twins->fault,
        };
        assert_succeeds(twins->devices[side] = backend->open(&options, &error), error);
        assert_succeeds(comm_connect(twins->comms[side], &error), error);
    }
    return twins;
}

void twins_close(Twins *twins) {
    EACH_SIDE (side) {
        Device *device = twins->devices[side];
        assert_succeeds(!device->failed, device->error);
        comm_disconnect(twins->comms[side]);
        device->ops->close(device);
        comm_free(twins->comms[side]);
        comm_group_free(twins->groups[side]);
        free(twins->progress[side]);
    }
    int disagreements = twins->disagreements;
    free(twins->step);
    free(twins);
    assert_int_equal(disagreements, 0);
}

void skip_without_fp8_units(void) {
    const DeviceLimits least = {.tokens = 1,
                                .sequences = 1,
                                .samples = 1,
                                .context = 1,
                                .hidden = 8,
                                .heads = 1,
                                .kv_heads = 1,
                                .head_size = 64,
                                .vocabulary_rows = 8};
    Twins *twins = twins_open(TYPE_BF16, least);
    bool has_them = twins->devices[SIDE_GPU]->has_fp8_activations;
    twins_close(twins);
    if (!has_them) {
        print_message("only Hopper's kernels take FP8 activations\n");
        skip();
    }
}

bool is_left_out(int rows, int outputs, int depth) {
    const char *limit = getenv("TPD_TEST_LARGEST_PRODUCT");
    if (!limit || (double)rows * outputs * depth <= strtod(limit, NULL))
        return false;
    print_message("%d x %d x %d is beyond TPD_TEST_LARGEST_PRODUCT\n", rows, outputs, depth);
    return true;
}

float random_value(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (float)(state >> 40) * 0x1p-23f - 1;
}

/* Both sides start from what the GPU's type can hold. */
static void pair_upload(Twins *twins, Pair pair, const float *values) {
    size_t count = (size_t)pair.on[SIDE_GPU].rows * pair.on[SIDE_GPU].columns;
    DataType narrow = pair.on[SIDE_GPU].type;
    AUTO_FREE void *rounded = allocate(count, sizeof(float));
    AUTO_FREE void *converted = allocate(count, sizeof(float));
    convert_elements(rounded, narrow, values, TYPE_F32, count);
    EACH_SIDE (side) {
        convert_elements(converted, pair.on[side].type, rounded, narrow, count);
        device_upload(twins->devices[side], pair.on[side].data, converted,
                      count * type_size(pair.on[side].type));
    }
}

static Pair pair_new(Twins *twins, Role role, int rows, int columns) {
    Pair pair;
    EACH_SIDE (side) {
        Device *device = twins->devices[side];
        DataType type = role == ROLE_ACTIVATION ? device->activation_type
                        : role == ROLE_F32      ? TYPE_F32
                                                : twins->type;
        pair.on[side] = tensor_of(device->ops->allocate(device, (size_t)rows * columns * type_size(type)),
                                  type, rows, columns);
    }
    return pair;
}

void pair_pack(Twins *twins, Pair weight) {
    twins->devices[SIDE_GPU]->ops->pack(twins->devices[SIDE_GPU], weight.on[SIDE_GPU]);
}

Pair pair_from(Twins *twins, Role role, int rows, int columns, const float *values) {
    Pair pair = pair_new(twins, role, rows, columns);
    pair_upload(twins, pair, values);
    if (role == ROLE_WEIGHT)
        pair_pack(twins, pair);
    return pair;
}

void pair_refill(Twins *twins, Pair pair, int rows, float scale) {
    size_t columns = pair.on[SIDE_GPU].columns, count = pair.on[SIDE_GPU].rows * columns;
    AUTO_FREE float *values = allocate(count, sizeof(float));
    for (size_t i = 0; i < count; i++)
        values[i] = i < rows * columns ? random_value() * scale : NAN;
    pair_upload(twins, pair, values);
}

Pair pair_random(Twins *twins, Role role, int rows, int columns, float scale) {
    Pair pair = pair_new(twins, role, rows, columns);
    pair_refill(twins, pair, rows, scale);
    if (role == ROLE_WEIGHT)
        pair_pack(twins, pair);
    return pair;
}

float *pair_download(Twins *twins, Pair pair, Side side) {
    Device *device = twins->devices[side];
    Tensor tensor = pair.on[side];
    size_t count = (size_t)tensor.rows * tensor.columns;
    AUTO_FREE void *raw = allocate(count, sizeof(float));
    assert_succeeds(device->ops->download(device, raw, tensor.data, count * type_size(tensor.type)),
                    device->error);
    float *values = allocate(count, sizeof(float));
    convert_elements(values, TYPE_F32, raw, tensor.type, count);
    return values;
}

void twins_begin_step(Twins *twins) {
    EACH_SIDE (side)
        twins->devices[side]->ops->begin_step(twins->devices[side], twins->step);
}

void twins_finish_step(Twins *twins) {
    EACH_SIDE (side) {
        Device *device = twins->devices[side];
        device->ops->end_step(device);
        StepState state;
        for (unsigned attempts = 0;
             (state = device->ops->poll_step(device, twins->results[side])) == STEP_RUNNING;)
            back_off(&attempts);
        assert_succeeds(state == STEP_DONE, device->error);
    }
}

typedef struct Difference {
    float roundings; /* infinite for a NaN */
    char place[160];
} Difference;

static float rounding_unit(DataType type) {
    switch (type) {
    case TYPE_F32:
        return 0x1p-16f; /* it is the order of a long sum that differs, not one rounding */
    case TYPE_F16:
        return 0x1p-11f;
    case TYPE_BF16:
        return 0x1p-8f;
    case QUANTISED_TYPES:
        break;
    }
    wrong_type();
}

static Difference largest_difference(Twins *twins, Pair pair, int rows, int columns) {
    float unit = rounding_unit(pair.on[SIDE_GPU].type);
    AUTO_FREE float *expected = pair_download(twins, pair, SIDE_CPU);
    AUTO_FREE float *actual = pair_download(twins, pair, SIDE_GPU);
    Difference worst = {0};
    for (int row = 0; row < rows; row++) {
        size_t first = (size_t)row * pair.on[SIDE_GPU].columns;
        float largest = 0;
        for (size_t i = first; i < first + columns; i++)
            largest = fmaxf(largest, fabsf(expected[i]));
        for (size_t i = first; i < first + columns; i++) {
            float error = fabsf(actual[i] - expected[i]) / (unit * largest);
            error = actual[i] == expected[i] ? 0 : isnan(error) ? INFINITY : error;
            if (error <= worst.roundings)
                continue;
            worst.roundings = error;
            snprintf(worst.place, sizeof worst.place,
                     "row %d of %d, column %zu of %d: the GPU has %g, the CPU %g (largest %g)", row, rows,
                     i - first, columns, actual[i], expected[i], largest);
        }
    }
    return worst;
}

void assert_twins_agree(Twins *twins, Pair pair, int rows, float roundings) {
    Difference worst = largest_difference(twins, pair, rows, pair.on[SIDE_GPU].columns);
    if (worst.roundings > roundings)
        fail_msg("%s", worst.place);
}

void expect_twins_agree(Twins *twins, Pair pair, int rows, int columns, float roundings, const char *name,
                        ...) {
    Difference worst = largest_difference(twins, pair, rows, columns);
    bool agrees = worst.roundings <= roundings;
    twins->disagreements += !agrees;
    printf("%s %5.2f of %.2f roundings: %s ", agrees ? "ok   " : "WRONG", worst.roundings, roundings,
           twins->type == TYPE_F16 ? "f16" : "bf16");
    va_list arguments;
    va_start(arguments, name);
    vprintf(name, arguments);
    va_end(arguments);
    printf("%s%s\n", agrees ? "" : "; ", agrees ? "" : worst.place);
    fflush(stdout);
}
