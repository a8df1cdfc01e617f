/* A tower's memory: where each weight lies, and its way there from the checkpoint. */
#include <math.h>
#include <stdlib.h>

#include "model/layout.h"
#include "model/tower.h"

enum {
    WIDTH_MULTIPLE = 64 /* of the widths that are padded for the GEMMs */
};

/* ---- The layout */

static size_t reserve(size_t *buffer_bytes, size_t bytes) {
    size_t offset = *buffer_bytes;
    *buffer_bytes += round_up((int64_t)bytes, TENSOR_ALIGNMENT);
    return offset;
}

static int count_names(const char *const *names) {
    int count = 0;
    while (count < MAX_PART_TENSORS && names[count])
        count++;
    return count;
}

static TowerWeight matrix_of(const Tower *tower, int rows, int columns) {
    return (TowerWeight){.type = tower->device->weight_type,
                         .rows = rows,
                         .padded_rows = rows,
                         .columns = columns,
                         .padded_columns = columns};
}

static TowerWeight floats_of(int rows, int columns) {
    return (TowerWeight){
        .type = TYPE_F32, .rows = rows, .padded_rows = rows, .columns = columns, .padded_columns = columns};
}

/* Of each of the part's tensors. */
static TowerWeight shape_of(const Tower *tower, TowerPart part) {
    const TowerSpec *spec = tower->spec;
    int hidden = spec->hidden, attended = spec->heads * spec->head_size, side = spec->position_side;
    int joined = spec->merger == MERGER_POOL ? hidden : tower_patches(spec, 1) * hidden;
    TowerWeight shape;
    switch (part) {
    case PART_ATTENTION_NORM:
    case PART_OUTPUT_NORM:
    case PART_MLP_NORM:
    case PART_DOWN_NORM:
    case PART_MERGER_NORM:
        return floats_of(1, hidden);
    case PART_QUERY_NORM:
    case PART_KEY_NORM:
        return floats_of(1, spec->head_size);
    case PART_QKV:
        return matrix_of(tower, spec->names[part].weights[1] ? attended : 3 * attended, hidden);
    case PART_OUTPUT:
        return matrix_of(tower, hidden, attended);
    case PART_UP:
        shape = matrix_of(tower, spec->feed_forward, hidden);
        shape.padded_rows = (int)round_up(shape.rows, WIDTH_MULTIPLE);
        return shape;
    case PART_DOWN:
    case PART_PATCHES:
        shape =
            matrix_of(tower, hidden, part == PART_DOWN ? spec->feed_forward : patch_elements(&spec->patches));
        shape.padded_columns = (int)round_up(shape.columns, WIDTH_MULTIPLE);
        return shape;
    case PART_POSITIONS:
        return floats_of(spec->positions == POSITIONS_AXES ? 2 * side : side * side, hidden);
    case PART_MERGER_INNER:
        return matrix_of(tower, joined, joined);
    case PART_MERGER_OUTPUT:
        return matrix_of(tower, spec->features, joined);
    case PART_COUNT:
        break;
    }
    abort();
}

static size_t tensor_bytes(TowerWeight weight) {
    return elements_size(weight.type, (size_t)weight.padded_rows * weight.padded_columns);
}

static TowerWeight place_stack(Tower *tower, TowerWeight shape, const char *const *names) {
    shape.tensors = count_names(names);
    shape.offset = reserve(&tower->memory.weights, shape.tensors * tensor_bytes(shape));
    return shape;
}

static int parts_in(int block) {
    return block == 0 ? PART_COUNT : PART_PATCHES;
}

static void place_parts(Tower *tower) {
    const TowerSpec *spec = tower->spec;
    tower->frequencies = reserve(&tower->memory.weights, spec->head_size / 4 * sizeof(float));
    for (int block = 0; block < spec->blocks; block++) {
        for (int part = 0; part < parts_in(block); part++) {
            if (part == PART_MERGER_NORM && spec->merger == MERGER_POOL && !spec->standardises)
                continue;
            TowerWeight weight = shape_of(tower, part), bias = weight;
            if (weight.rows > 1) {
                bias = floats_of(1, weight.rows);
                bias.padded_columns = weight.padded_rows;
            }
            tower->parts[block][part].weight = place_stack(tower, weight, spec->names[part].weights);
            tower->parts[block][part].bias = place_stack(tower, bias, spec->names[part].biases);
        }
    }
}

static void place_buffers(Tower *tower) {
    const TowerSpec *spec = tower->spec;
    size_t tokens = spec->rules.max_tokens, patches = tower_patches(spec, spec->rules.max_tokens);
    size_t element = type_size(tower->device->activation_type),
           attended = (size_t)spec->heads * spec->head_size;
    size_t narrow = MAX(attended, (size_t)spec->hidden);
    size_t wide = MAX(shape_of(tower, PART_UP).padded_rows, shape_of(tower, PART_PATCHES).padded_columns);
    const size_t sizes[BUFFER_COUNT] = {
        [BUFFER_PIXELS] = tower_pixel_bytes(spec),
        [BUFFER_RESIDUAL] = patches * spec->hidden * sizeof(float),
        [BUFFER_NORMED] = patches * spec->hidden * element,
        [BUFFER_WIDE] = patches * MAX(wide, 3 * narrow) * element,
        [BUFFER_NARROW] = patches * narrow * element,
        [BUFFER_FEATURES] = tokens * spec->features * element,
    };
    for (int i = 0; i < BUFFER_COUNT; i++)
        tower->buffers[i] = reserve(&tower->memory.activations, sizes[i]);
}

Tower *tower_new(const TowerSpec *spec, Device *device, int step_tokens) {
    Tower *tower = allocate(1, sizeof *tower);
    *tower = (Tower){.spec = spec,
                     .device = device,
                     .step_tokens = step_tokens,
                     .parts = allocate(spec->blocks, sizeof *tower->parts)};
    place_parts(tower);
    place_buffers(tower);
    return tower;
}

void tower_free(Tower *tower) {
    if (tower)
        free(tower->parts);
    free(tower);
}

TowerMemory tower_memory(const Tower *tower) {
    return tower->memory;
}

void tower_place(Tower *tower, void *weights, void *activations) {
    tower->weights = weights;
    tower->activations = activations;
}

/* ---- Loading */

static bool load_tensor(const Tower *tower, const StoredTensor *tensor, TowerWeight weight, int index,
                        Error *error) {
    DataType type = checkpoint_tensor_type(tensor);
    size_t count = (size_t)weight.padded_rows * weight.padded_columns;
    AUTO_FREE void *stored = allocate(count, type_size(type));
    if (!checkpoint_read_as(tensor, weight.columns, (IndexRange){0, weight.rows},
                            (IndexRange){0, weight.columns}, stored, weight.padded_columns, error))
        return false;
    AUTO_FREE void *converted = type == weight.type ? NULL : allocate(1, tensor_bytes(weight));
    if (converted)
        convert_elements(converted, weight.type, stored, type, count);
    device_upload(tower->device, tower->weights + weight.offset + index * tensor_bytes(weight),
                  converted ?: stored, tensor_bytes(weight));
    return true;
}

typedef struct Visit {
    const Tower *tower;
    const Checkpoint *checkpoint;
    Progress *progress; /* NULL only finds the tensors */
} Visit;

static bool visit_stack(Visit visit, const char *prefix, const char *const *names, TowerWeight weight,
                        Error *error) {
    for (int i = 0; i < weight.tensors; i++) {
        AUTO_FREE char *name = string_format("%s%s", prefix, names[i]);
        const StoredTensor *tensor =
            checkpoint_floats(visit.checkpoint, name, (int64_t)weight.rows * weight.columns, error);
        if (!tensor || (visit.progress && !load_tensor(visit.tower, tensor, weight, i, error)))
            return false;
        if (visit.progress)
            progress_tick(visit.progress);
    }
    Device *device = visit.tower->device;
    if (visit.progress && device->ops->pack && weight.tensors > 0 && weight.type != TYPE_F32)
        device->ops->pack(device, tower_matrix(visit.tower, weight));
    return true;
}

static bool visit_parts(Visit visit, Error *error) {
    const TowerSpec *spec = visit.tower->spec;
    for (int block = 0; block < spec->blocks; block++) {
        AUTO_FREE char *own = string_format("%s%d.", spec->block_prefix, block);
        for (int part = 0; part < parts_in(block); part++) {
            const char *prefix = part < PART_PATCHES ? own : "";
            const TowerPartWeights *placed = &visit.tower->parts[block][part];
            if (!visit_stack(visit, prefix, spec->names[part].weights, placed->weight, error) ||
                !visit_stack(visit, prefix, spec->names[part].biases, placed->bias, error))
                return false;
        }
    }
    return true;
}

bool tower_check(const Tower *tower, const Checkpoint *checkpoint, Error *error) {
    return visit_parts((Visit){tower, checkpoint, NULL}, error);
}

bool tower_load(Tower *tower, const Checkpoint *checkpoint, Progress *progress, Error *error) {
    int count = tower->spec->rope == TOWER_ROPE_NONE ? 0 : tower->spec->head_size / 4;
    float frequencies[MODEL_MAX_HEAD_SIZE / 4];
    for (int i = 0; i < count; i++)
        frequencies[i] = 1 / powf(tower->spec->rope_base, (float)i / (float)count);
    device_upload(tower->device, tower->weights + tower->frequencies, frequencies, count * sizeof(float));
    return visit_parts((Visit){tower, checkpoint, progress}, error);
}
