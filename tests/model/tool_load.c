/* tool_load FOLDER RANK RANK_COUNT TYPE [OUTPUT]: loads one rank's share as TYPE (f32, f16 or bf16) into
 * memory that held rubbish, and writes the weights' block to OUTPUT. Prints JSON: what the load read, as the
 * kernel counted it, the memory plan, and where some weights of layer 0 are. Without OUTPUT it only plans. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device/cpu/cpu.h"
#include "model/layout.h"

typedef struct Reads {
    long long bytes; /* -1 if the kernel does not count */
    long long calls;
    long long own_bytes; /* which the next count will include */
} Reads;

static Reads count_reads(void) {
    AUTO_BUFFER text = {0};
    Error ignored;
    if (!file_read("/proc/self/io", 4096, &text, &ignored))
        return (Reads){.bytes = -1};
    const char *bytes = strstr(text.data, "rchar:"), *calls = strstr(text.data, "syscr:");
    if (!bytes || !calls)
        return (Reads){.bytes = -1};
    return (Reads){strtoll(bytes + 6, NULL, 10), strtoll(calls + 6, NULL, 10), (long long)text.length};
}

static bool note_progress(void *last, size_t loaded_bytes) {
    bool advanced = loaded_bytes > *(size_t *)last;
    *(size_t *)last = loaded_bytes;
    return advanced;
}

static void print_plan(const Model *model) {
    static const char *const names[WEIGHT_COUNT] = {
        [WEIGHT_QKV] = "qkv",
        [WEIGHT_QKV_BIAS] = "qkv_bias",
        [WEIGHT_OUTPUT] = "output",
        [WEIGHT_GATE_UP] = "gate_up",
        [WEIGHT_DOWN] = "down",
        [WEIGHT_ROUTER] = "router",
        [WEIGHT_EXPERTS_GATE_UP] = "experts_gate_up",
        [WEIGHT_EXPERTS_DOWN] = "experts_down",
        [WEIGHT_CHANNELS] = "channels",
        [WEIGHT_RATES] = "rates",
        [WEIGHT_EMBEDDING] = "embedding",
        [WEIGHT_HEAD] = "head",
    };
    json_t *weights = json_object(), *orders = json_object(), *row_scales = json_object();
    for (Weight i = 0; i < WEIGHT_COUNT; i++) {
        Placement placed = model->weights[0][i];
        if (placed.order)
            json_object_set_new(orders, names[i], json_integer((json_int_t)placed.order_offset));
        if (names[i] && placed.type == TYPE_NVFP4)
            json_object_set_new(row_scales, names[i], json_integer((json_int_t)placed.row_scales_offset));
        if (names[i])
            json_object_set_new(weights, names[i],
                                json_pack("[I, i, i, s, i, I]", (json_int_t)placed.offset, placed.rows,
                                          placed.columns, type_name(placed.type), placed.group,
                                          (json_int_t)placed.scales_offset));
    }
    ModelMemory memory = model_memory(model);
    json_auto_t *plan = json_pack("{s:I, s:I, s:I, s:o, s:o, s:i}", "bytes", (json_int_t)memory.weights,
                                  "page", (json_int_t)memory.page, "block", (json_int_t)memory.block,
                                  "weights", weights, "orders", orders, "reordered", model->limits.reordered);
    json_object_set_new(plan, "row_scales", row_scales);
    json_object_set_new(plan, "fp8_activations",
                        json_boolean(model->architecture->quantisation.has_fp8_activations));
    json_dumpf(plan, stdout, 0);
    putchar('\n');
}

static bool load(Model *model, const char *output, Error *error) {
    size_t bytes = model_memory(model).weights, loaded = 0;
    AUTO_FREE char *block = memset(allocate(bytes, 1), 0xFF, bytes);
    model_place(model, (ModelBuffers){.weights = (char *)block});
    Reads before = count_reads();
    if (!model_load(model, &(Progress){0}, note_progress, &loaded, error))
        return false;
    Reads after = count_reads();

    printf("{\"read_bytes\": %lld, \"read_calls\": %lld, \"loaded\": %zu}\n",
           before.bytes < 0 ? -1 : after.bytes - before.bytes - before.own_bytes, after.calls - before.calls,
           loaded);
    FILE *file = fopen(output, "we");
    bool written = file && fwrite(block, 1, bytes, file) == bytes;
    return (file && fclose(file) == 0 && written) || fail(error, ERROR_FAULT, "cannot write %s: %m", output);
}

static bool open_and_load(const Checkpoint *checkpoint, int rank, int rank_count, DataType type,
                          const char *output, Error *error) {
    static Progress progress;
    static Fault fault;
    if (!model_can_split(checkpoint_architecture(checkpoint), rank_count, error))
        return false;
    DeviceOptions options = {
        .stored_type = type,
        .limits = {.tokens = 1, .sequences = 1, .samples = 1, .context = 1},
        .progress = &progress,
        .fault = &fault,
    };
    model_limits(checkpoint_architecture(checkpoint), rank_count, &options.limits);
    CommGroup *group = cpu_backend.new_group(NULL, rank_count, &options.limits, error);
    if (!group)
        return false;
    options.comm = comm_new(group, rank, &fault);
    Device *device = cpu_backend.open(&options, error);
    Model *model = device ? model_new(checkpoint, device, rank, rank_count, &options.limits, error) : NULL;
    bool loaded = model && (!output || load(model, output, error));
    if (loaded)
        print_plan(model);

    model_free(model);
    if (device)
        device->ops->close(device);
    comm_free(options.comm);
    comm_group_free(group);
    return loaded;
}

int main(int argc, char **argv) {
    if (argc != 5 && argc != 6)
        return EXIT_FAILURE;
    int rank = (int)strtol(argv[2], NULL, 10), rank_count = (int)strtol(argv[3], NULL, 10);
    DataType type = strcmp(argv[4], "f32") == 0   ? TYPE_F32
                    : strcmp(argv[4], "f16") == 0 ? TYPE_F16
                                                  : TYPE_BF16;
    Error error;
    Checkpoint *checkpoint = (argv[5] ? checkpoint_open : checkpoint_open_for_planning)(argv[1], &error);
    bool loaded = checkpoint && open_and_load(checkpoint, rank, rank_count, type, argv[5], &error);
    checkpoint_close(checkpoint);
    if (!loaded)
        fputs(error.message, stderr);
    return loaded ? 0 : error_exit_code(&error);
}
