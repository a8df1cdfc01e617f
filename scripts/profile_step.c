/* Shows where a step's time goes on the first GPU: it times the step whole, and then with each operation left
 * out. Kernels overlap, so that difference, not a kernel's own duration, is what an operation costs.
 *
 * usage: profile-step [OPTION...] MODEL SEQUENCESxROWS@LENGTH...        such as 64x1@1024 1x2048@4096
 *
 * Only the model's shapes are read, so config.json is enough; its weights are noise. With --one-of, the GPU
 * has the first rank's share, and plays that rank's peers too: the real kernels sum and sample through its
 * own mailbox, so they do all their work but never wait for a link. --whole times only whole
 * steps; --fp8-activations and --fp8-cache stand for those settings. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device/sampling.h"
#include "tpd/model.h"

enum {
    MOST_TOKENS = 1 << 18,
    RECURRENT_SEQUENCES = 64, /* their states are large */
};

static struct { int ranks, only_whole, fp8_activations, fp8_cache; } chosen = {.ranks = 1};

static const struct {
    const char *name;
    size_t offset;
} operations[] = {
    {"norm+matmul", offsetof(DeviceOps, norm_matmul)},
    {"attend", offsetof(DeviceOps, attend)},
    {"norm+glu", offsetof(DeviceOps, norm_glu)},
    {"delta_net", offsetof(DeviceOps, delta_net)},
    {"moe", offsetof(DeviceOps, moe)},
    {"matmul", offsetof(DeviceOps, matmul)},
    {"sample", offsetof(DeviceOps, sample)},
};

static bool is_used(size_t offset, const DeviceLimits *limits) {
    if (offset == offsetof(DeviceOps, delta_net))
        return limits->recurrence.value_heads > 0;
    return offset != offsetof(DeviceOps, moe) || limits->experts > 0;
}

static void skip(void) {
}

/* The staging buffers are few, and keep what they were given. */
static void *allocate_noise(Device *device, size_t bytes) {
    enum {
        FILLED_PIECES = 4
    };
    char *memory = device->ops->allocate(device, bytes);
    for (size_t at = 0; memory && at < bytes; at += UPLOAD_MAX_BYTES) {
        size_t piece = MIN(bytes - at, (size_t)UPLOAD_MAX_BYTES);
        uint16_t *noise = device->ops->upload_begin(device, memory + at, piece);
        for (size_t i = 0; at / UPLOAD_MAX_BYTES < FILLED_PIECES && i < piece / sizeof *noise; i++)
            noise[i] = (sampling_mix(at + i) & 0x80FF) | 0x3C00; /* bf16 of about 1/64, either sign */
        device->ops->upload_end(device);
    }
    return memory;
}

static int first_state, cache_tokens;

static void write_step(Step *step, int sequences, int rows, int length) {
    step->token_count = step->page_count = 0;
    step->sequence_count = step->sample_count = sequences;
    step->decode_count = rows == 1 ? sequences : 0;
    for (int i = 0; i < sequences; i++) {
        step->sequences[i] = (StepSequence){step->token_count, rows,           length, {step->page_count},
                                            first_state + i,   first_state + i};
        for (int at = length - rows; at < length; at++)
            step->tokens[step->token_count++] =
                (StepToken){.id = (at + 97 * i) % 32768,
                            .slot = i,
                            .position = at,
                            .kv_index = {step->page_count * PAGE_TOKENS + at}};
        for (int at = 0; at < length; at += PAGE_TOKENS, step->page_count++)
            step->pages[step->page_count] = step->page_count;
        step->samples[i] = (StepSample){.row = step->token_count - 1, .slot = i, .given = NO_TOKEN};
    }
}

/* The best of a few rounds, in microseconds. */
static double time_step(Device *device, Model *model, const Step *step) {
    enum {
        ROUNDS = 3,
        REPLAYS = 4
    };
    static Sampled results[STEP_MAX_SEQUENCES];
    device->ops->capture_begin(device);
    model_run_layers(model, step->token_count, step->decode_count ? STEP_DECODE : STEP_MIXED);
    model_run_head(model, step->sample_count);
    model_run_sampler(model, step->sample_count);
    int graph = device->ops->capture_end(device);

    double best = 1e9;
    for (int round = 0; round < ROUNDS; round++) {
        double start = clock_seconds();
        device->ops->begin_step(device, step);
        for (int i = 0; i < REPLAYS; i++)
            device->ops->replay(device, graph);
        device->ops->end_step(device);
        while (device->ops->poll_step(device, results) == STEP_RUNNING)
            continue;
        double each = (clock_seconds() - start) / REPLAYS;
        best = MIN(best, each);
    }
    return best * 1e6;
}

static bool profile(Device *device, Model *model, const DeviceLimits *limits, const char *shape,
                    Error *error) {
    int sequences, rows, length;
    /* NOLINTNEXTLINE: the ranges are checked */
    if (sscanf(shape, "%4dx%4d@%6d", &sequences, &rows, &length) != 3 || sequences < 1 || rows < 1 ||
        length < rows || sequences > (rows == 1 ? limits->sequences : STEP_MAX_PREFILLS) ||
        sequences * rows > (device->peer_rows ?: limits->tokens) || length > limits->context ||
        sequences * round_up(length, PAGE_TOKENS) > cache_tokens)
        return fail(error, ERROR_USAGE, "%s is not a step that fits, such as 64x1@1024", shape);
    AUTO_FREE Step *step = allocate(1, step_size(cache_tokens / PAGE_TOKENS));
    write_step(step, sequences, rows, length);

    const DeviceOps *real = device->ops;
    double whole = time_step(device, model, step);
    printf("%-13s %7.0f us:", shape, whole);
    for (size_t i = 0; !chosen.only_whole && i < COUNT_OF(operations); i++) {
        if (!is_used(operations[i].offset, limits))
            continue;
        DeviceOps reduced = *real;
        memcpy((char *)&reduced + operations[i].offset, &(void (*)(void)){skip}, sizeof &skip);
        device->ops = &reduced;
        printf(" %s %.0f", operations[i].name, whole - time_step(device, model, step));
        device->ops = real;
    }
    putchar('\n');
    fflush(stdout);
    *error = device->error;
    return !device->failed;
}

static bool play_peers(Device *device, int ranks, Error *error) {
    Device *all[MAX_RANKS];
    for (int i = 0; i < ranks; i++)
        all[i] = device;
    device->peer_rows = device->ops->link_peers(device, all);
    return device->peer_rows > 0 || fail(error, ERROR_UNAVAILABLE, "the driver would not map a mailbox");
}

static bool run(const char *folder, int ranks, char **shapes, Error *error) {
    static _Alignas(PROGRESS_ALIGNMENT) union {
        Progress progress;
        char page[PROGRESS_ALIGNMENT];
    } counters;
    static Fault fault;
    const Checkpoint *checkpoint = checkpoint_open_for_planning(folder, error);
    const Backend *backend = checkpoint ? backend_load(DEVICE_CUDA, error) : NULL;
    if (!backend || backend->count(error) == 0 ||
        !model_can_split(checkpoint_architecture(checkpoint), ranks, error))
        return false;
    DeviceOptions options = {
        .name = {DEVICE_CUDA, 0},
        .stored_type = TYPE_BF16,
        .limits = {.tokens = 4096, .sequences = 256, .samples = 256, .context = 1 << 16},
        .comm = comm_new(comm_group_shared_memory(ranks, 0, error), 0, &fault), /* which stays unconnected */
        .peer_all_reduce = ranks > 1,
        .progress = &counters.progress,
        .fault = &fault,
    };
    model_limits(checkpoint_architecture(checkpoint), ranks, &options.limits);
    options.limits.fp8_activations = chosen.fp8_activations ? SWITCH_ON : SWITCH_OFF;
    options.limits.has_fp8_cache = chosen.fp8_cache;
    if (options.limits.recurrence.value_heads > 0)
        options.limits.sequences = options.limits.samples = RECURRENT_SEQUENCES;
    Device *device = backend->open(&options, error);
    Model *model = device ? model_new(checkpoint, device, 0, ranks, &options.limits, error) : NULL;
    if (!model || (ranks > 1 && !play_peers(device, ranks, error)))
        return false;

    ModelMemory needs = model_memory(model);
    /* The states come after the pages. */
    int each = needs.layout.page_groups[0].pages_per_block;
    size_t room = (device->ops->memory(device).free - needs.weights) / 2;
    first_state = (int)MIN(divide_up(MOST_TOKENS / PAGE_TOKENS, each), (int64_t)(room / needs.block));
    cache_tokens = first_state * each * PAGE_TOKENS;
    int blocks = first_state + (needs.layout.has_states ? options.limits.sequences : 0);
    ModelBuffers buffers = {
        .weights = allocate_noise(device, needs.weights),
        .activations = device->ops->allocate(device, needs.activations),
        .cache = device->ops->allocate(device, needs.block * blocks),
        .block_count = blocks,
    };
    model_place(model, buffers);
    model_pack(model);
    for (; *shapes; shapes++)
        if (!profile(device, model, &options.limits, *shapes, error))
            return false;
    return true;
}

static bool read_options(int argc, char **argv) {
    const struct option known[] = {{"one-of", required_argument, NULL, 'r'},
                                   {"whole", no_argument, &chosen.only_whole, true},
                                   {"fp8-activations", no_argument, &chosen.fp8_activations, true},
                                   {"fp8-cache", no_argument, &chosen.fp8_cache, true},
                                   {0}};
    for (int found; (found = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (found == '?')
            return false;
        if (found == 'r')
            chosen.ranks = (int)strtol(optarg, NULL, 10);
    }
    return argc > optind + 1;
}

int main(int argc, char **argv) {
    Error error = {ERROR_USAGE, "usage: profile-step [--one-of RANKS] [--whole] [--fp8-activations] "
                                "[--fp8-cache] MODEL SEQUENCESxROWS@LENGTH..."};
    if (read_options(argc, argv) && run(argv[optind], chosen.ranks, argv + optind + 1, &error))
        return 0;
    log_error("%s", error.message);
    return error_exit_code(&error);
}
