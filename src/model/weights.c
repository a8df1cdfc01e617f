/* The table of weights: which stored matrices make up each, and the slices that follow from it. */
#include <string.h>

#include "model/layout.h"

typedef enum Presence {
    ALWAYS,
    IF_UNTIED,
    IF_ATTENDS,
    IF_QKV_BIAS,
    IF_OUTPUT_BIAS,
    IF_HEAD_NORMS,
    IF_RECURS,
    IF_DENSE,
    IF_EXPERTS,
    IF_SHARED_EXPERT,
    IF_STACKED_EXPERTS,
    FOR_EACH_EXPERT, /* where they are not stacked; its number and a dot come before the sources' names */
} Presence;

typedef enum Form {
    MATRIX, /* stays quantised, if all its sources are quantised alike */
    PLAIN,  /* never quantised */
    SCORES, /* likewise, with its rows padded to SCORE_MULTIPLE */
    FLOATS, /* f32 */
    VECTOR, /* f32; its sources are single rows */
    NORM,   /* a vector that a family may store less one */
} Form;

enum {
    MAX_SOURCES = 4
};

typedef struct Source {
    const char *name;
    Axis axis; /* the rows of a matrix, or the length of a vector */
} Source;

/* The sources are stacked, in this order. */
typedef struct Recipe {
    Weight weight;
    Presence presence;
    Form form;
    Axis columns;
    const char *prefix;
    Source sources[MAX_SOURCES];
} Recipe;

/* clang-format off */
static const Recipe layer_recipes[] = {
    {WEIGHT_ATTENTION_NORM, ALWAYS, NORM, AXIS_ONE, "", {{"input_layernorm.weight", AXIS_HIDDEN}}},

    {WEIGHT_QKV, IF_ATTENDS, MATRIX, AXIS_HIDDEN, "self_attn.",
     {{"q_proj.weight", AXIS_QUERIES}, {"k_proj.weight", AXIS_KEYS}, {"v_proj.weight", AXIS_KEYS},
      {"q_proj.weight", AXIS_GATES}}},
    {WEIGHT_QKV_BIAS, IF_QKV_BIAS, VECTOR, AXIS_ONE, "self_attn.",
     {{"q_proj.bias", AXIS_QUERIES}, {"k_proj.bias", AXIS_KEYS}, {"v_proj.bias", AXIS_KEYS},
      {"q_proj.bias", AXIS_GATES}}},
    {WEIGHT_QUERY_NORM, IF_HEAD_NORMS, NORM, AXIS_ONE, "self_attn.", {{"q_norm.weight", AXIS_HEAD}}},
    {WEIGHT_KEY_NORM, IF_HEAD_NORMS, NORM, AXIS_ONE, "self_attn.", {{"k_norm.weight", AXIS_HEAD}}},
    {WEIGHT_OUTPUT, IF_ATTENDS, MATRIX, AXIS_ATTENDED, "self_attn.", {{"o_proj.weight", AXIS_HIDDEN}}},
    {WEIGHT_OUTPUT_BIAS, IF_OUTPUT_BIAS, VECTOR, AXIS_ONE, "self_attn.", {{"o_proj.bias", AXIS_HIDDEN}}},

    {WEIGHT_CHANNELS, IF_RECURS, MATRIX, AXIS_HIDDEN, "linear_attn.",
     {{"in_proj_qkv.weight", AXIS_QUERY_CHANNELS}, {"in_proj_qkv.weight", AXIS_KEY_CHANNELS},
      {"in_proj_qkv.weight", AXIS_VALUE_CHANNELS}, {"in_proj_z.weight", AXIS_VALUES}}},
    {WEIGHT_RATES, IF_RECURS, SCORES, AXIS_HIDDEN, "linear_attn.",
     {{"in_proj_b.weight", AXIS_VALUE_HEADS}, {"in_proj_a.weight", AXIS_VALUE_HEADS}}},
    {WEIGHT_CONVOLUTION, IF_RECURS, FLOATS, AXIS_TAPS, "linear_attn.",
     {{"conv1d.weight", AXIS_QUERY_CHANNELS}, {"conv1d.weight", AXIS_KEY_CHANNELS},
      {"conv1d.weight", AXIS_VALUE_CHANNELS}}},
    {WEIGHT_DECAY_LOGS, IF_RECURS, VECTOR, AXIS_ONE, "linear_attn.", {{"A_log", AXIS_VALUE_HEADS}}},
    {WEIGHT_DECAY_BIASES, IF_RECURS, VECTOR, AXIS_ONE, "linear_attn.", {{"dt_bias", AXIS_VALUE_HEADS}}},
    {WEIGHT_VALUE_NORM, IF_RECURS, VECTOR, AXIS_ONE, "linear_attn.", {{"norm.weight", AXIS_VALUE_HEAD}}},
    {WEIGHT_OUTPUT, IF_RECURS, MATRIX, AXIS_VALUES, "linear_attn.", {{"out_proj.weight", AXIS_HIDDEN}}},

    {WEIGHT_FEED_FORWARD_NORM, ALWAYS, NORM, AXIS_ONE, "",
     {{"post_attention_layernorm.weight", AXIS_HIDDEN}}},

    {WEIGHT_GATE_UP, IF_DENSE, MATRIX, AXIS_HIDDEN, "mlp.",
     {{"gate_proj.weight", AXIS_FEED_FORWARD}, {"up_proj.weight", AXIS_FEED_FORWARD}}},
    {WEIGHT_DOWN, IF_DENSE, MATRIX, AXIS_FEED_FORWARD, "mlp.", {{"down_proj.weight", AXIS_HIDDEN}}},

    {WEIGHT_ROUTER, IF_EXPERTS, SCORES, AXIS_HIDDEN, "mlp.",
     {{"gate.weight", AXIS_EXPERTS}, {"shared_expert_gate.weight", AXIS_SHARED_EXPERT}}},
    {WEIGHT_GATE_UP, IF_SHARED_EXPERT, MATRIX, AXIS_HIDDEN, "mlp.shared_expert.",
     {{"gate_proj.weight", AXIS_FEED_FORWARD}, {"up_proj.weight", AXIS_FEED_FORWARD}}},
    {WEIGHT_DOWN, IF_SHARED_EXPERT, MATRIX, AXIS_FEED_FORWARD, "mlp.shared_expert.",
     {{"down_proj.weight", AXIS_HIDDEN}}},
    {WEIGHT_EXPERTS_GATE_UP, IF_STACKED_EXPERTS, MATRIX, AXIS_HIDDEN, "mlp.experts.",
     {{"gate_up_proj", AXIS_ALL_GATES_AND_UPS}}},
    {WEIGHT_EXPERTS_DOWN, IF_STACKED_EXPERTS, MATRIX, AXIS_EXPERT_WIDTH, "mlp.experts.",
     {{"down_proj", AXIS_ALL_DOWNS}}},
    {WEIGHT_EXPERTS_GATE_UP, FOR_EACH_EXPERT, MATRIX, AXIS_HIDDEN, "mlp.experts.",
     {{"gate_proj.weight", AXIS_EXPERT_WIDTH}, {"up_proj.weight", AXIS_EXPERT_WIDTH}}},
    {WEIGHT_EXPERTS_DOWN, FOR_EACH_EXPERT, MATRIX, AXIS_EXPERT_WIDTH, "mlp.experts.",
     {{"down_proj.weight", AXIS_HIDDEN}}},
};
/* clang-format on */

static const Recipe model_recipes[] = {
    {WEIGHT_EMBEDDING, ALWAYS, PLAIN, AXIS_HIDDEN, "", {{EMBEDDING_TENSOR, AXIS_VOCABULARY}}},
    {WEIGHT_FINAL_NORM, ALWAYS, NORM, AXIS_ONE, "", {{"model.norm.weight", AXIS_HIDDEN}}},
    {WEIGHT_HEAD, IF_UNTIED, PLAIN, AXIS_HIDDEN, "", {{HEAD_TENSOR, AXIS_VOCABULARY}}},
};

/* The layer whose weights are being placed. */
typedef struct Site {
    const Checkpoint *checkpoint;
    int layer;
    const char *prefix;
    bool stacks_experts;
} Site;

/* How many times a recipe's sources are taken. */
static int count_turns(const Architecture *architecture, const Site *site, Presence presence) {
    bool attends = !architecture->recurs[site->layer], has_experts = architecture->has_experts[site->layer];
    const int turns[] = {
        [ALWAYS] = 1,
        [IF_UNTIED] = !architecture->tied,
        [IF_ATTENDS] = attends,
        [IF_QKV_BIAS] = attends && architecture->qkv_bias,
        [IF_OUTPUT_BIAS] = attends && architecture->output_bias,
        [IF_HEAD_NORMS] = attends && architecture->normalizes_heads,
        [IF_RECURS] = !attends,
        [IF_DENSE] = !has_experts,
        [IF_EXPERTS] = has_experts,
        [IF_SHARED_EXPERT] = has_experts && architecture->experts.has_shared,
        [IF_STACKED_EXPERTS] = has_experts && site->stacks_experts,
        [FOR_EACH_EXPERT] = has_experts && !site->stacks_experts ? architecture->experts.count : 0,
    };
    return turns[presence];
}

static bool is_vector(Form form) {
    return form == VECTOR || form == NORM;
}

static void add_slice(Model *model, Slice slice) {
    model->slices =
        array_reserve(model->slices, &model->slice_capacity, model->slice_count + 1, sizeof slice);
    model->slices[model->slice_count++] = slice;
}

/* Adds a slice for each run of the source, as yet without a type or an offset. */
static bool add_source(Model *model, const Site *site, const Recipe *recipe, const Source *source, int turn,
                       Error *error) {
    Share along = model->shares[source->axis], across = model->shares[recipe->columns];
    if (along.runs == 0)
        return true;
    AUTO_FREE char *name = recipe->presence == FOR_EACH_EXPERT
                               ? string_format("%s%s%d.%s", site->prefix, recipe->prefix, turn, source->name)
                               : string_format("%s%s%s", site->prefix, recipe->prefix, source->name);
    const Share *rows = is_vector(recipe->form) ? &across : &along;
    const Share *columns = is_vector(recipe->form) ? &along : &across;
    int stacked = recipe->presence == IF_STACKED_EXPERTS ? model->architecture->experts.count : 1;
    StoredMatrix matrix;
    if (!checkpoint_matrix(site->checkpoint, name, (MatrixShape){rows->total, columns->total, stacked},
                           &matrix, error))
        return false;

    for (int run = 0; run < along.runs; run++, along.own.first += along.stride)
        add_slice(model, (Slice){
                             .matrix = matrix,
                             .stored = {rows->own, columns->own},
                             .rows = rows->padded,
                             .columns = columns->padded,
                             .adds_one = recipe->form == NORM && model->architecture->zero_centred_norms,
                         });
    return true;
}

/* The largest group that lies within one stored block on every rank, given that each rank's columns begin at
 * a multiple of their number. */
static int choose_group(const Slice *slices, size_t count, Share columns) {
    int group = columns.padded;
    for (size_t i = 0; i < count; i++)
        if (slices[i].matrix.block_columns < columns.total)
            group = greatest_common_divisor(group, slices[i].matrix.block_columns);
    return group;
}

/* What cannot stay quantised is multiplied out into the most precise type that the device has. */
static DataType choose_type(const Model *model, const Recipe *recipe, const Slice *slices, size_t count) {
    if (recipe->form == FLOATS || is_vector(recipe->form))
        return TYPE_F32;
    bool any_quantised = false, alike = true;
    for (size_t i = 0; i < count; i++) {
        any_quantised |= type_is_quantised(slices[i].matrix.type);
        alike &= slices[i].matrix.type == slices[0].matrix.type;
    }
    if (!any_quantised)
        return model->device->weight_type;
    if (recipe->form == MATRIX && alike && slices[0].columns % GROUP_MULTIPLE == 0)
        return slices[0].matrix.type;
    return model->device->activation_type;
}

/* What a stack of slices becomes on the device. */
typedef struct Format {
    DataType type;
    ColumnOrder *order; /* may be NULL */
} Format;

static bool is_sorted(const int32_t *blocks, int count) {
    for (int i = 1; i < count; i++)
        if (blocks[i] < blocks[i - 1])
            return false;
    return true;
}

/* A product has one input, so the matrices of a stack need the same order. Quantisers give them that, since
 * they take it from the input; matrices that differ are multiplied out. But each expert sees other tokens. */
static bool choose_format(const Model *model, const Site *site, const Recipe *recipe, size_t first,
                          Format *format, Error *error) {
    size_t count = model->slice_count - first;
    const Slice *slices = model->slices + first;
    const StoredMatrix *matrix = &slices[0].matrix;
    *format = (Format){.type = choose_type(model, recipe, slices, count)};
    if (format->type != TYPE_INT4 || !matrix->has_order)
        return true;

    AUTO_FREE int32_t *blocks = checkpoint_read_order(matrix, error);
    if (!blocks)
        return false;
    bool alike = true;
    for (size_t i = 1; i < count; i++) {
        AUTO_FREE int32_t *other = checkpoint_read_order(&slices[i].matrix, error);
        if (!other)
            return false;
        alike &= memcmp(blocks, other, matrix->columns * sizeof *blocks) == 0;
    }
    if (alike && is_sorted(blocks, matrix->columns))
        return true;
    if (recipe->weight == WEIGHT_EXPERTS_GATE_UP || recipe->weight == WEIGHT_EXPERTS_DOWN)
        return fail(error, ERROR_INVALID,
                    "%s: activation order (desc_act, actorder) is not supported in experts; use an AWQ "
                    "checkpoint, or one quantised without it",
                    checkpoint_folder(site->checkpoint));

    IndexRange own = slices[0].stored.columns;
    if (!alike)
        format->type = model->device->activation_type;
    else if (own.count > 0)
        format->order = order_new(matrix, blocks + own.first, own.count);
    return true;
}

static size_t place_order(Model *model, const ColumnOrder *order) {
    size_t offset = place(&model->memory.weights, TYPE_F32, 1, order->width).offset; /* as large as int32_t */
    add_slice(model, (Slice){.rows = 1,
                             .columns = order->width,
                             .type = TYPE_F32,
                             .order = order,
                             .is_order = true,
                             .offset = offset});
    return offset;
}

/* Stacks the slices from `first` on into one weight. Its scales and its order follow it, with slices of their
 * own. */
static Placement stack_slices(Model *model, const Recipe *recipe, size_t first, Format format) {
    size_t count = model->slice_count - first;
    Slice *slices = model->slices + first;
    int rows = 0, columns = 0;
    for (size_t i = 0; i < count; i++) {
        slices[i].type = format.type;
        slices[i].order = format.order;
        if (format.order)
            slices[i].columns = format.order->width;
        rows = is_vector(recipe->form) ? 1 : rows + slices[i].rows;
        columns = slices[i].columns + (is_vector(recipe->form) ? columns : 0);
    }
    if (recipe->form == SCORES)
        rows = (int)round_up(rows, SCORE_MULTIPLE);

    Placement weight = place(&model->memory.weights, format.type, rows, columns);
    size_t offset = weight.offset;
    for (size_t i = 0; i < count; i++) {
        slices[i].offset = offset;
        offset += slices[i].rows * slice_row_bytes(&slices[i]);
    }
    if (!type_is_quantised(format.type))
        return weight;

    weight.group =
        format.order ? format.order->group : choose_group(slices, count, model->shares[recipe->columns]);
    offset = weight.scales_offset =
        place(&model->memory.weights, TYPE_F32, rows, columns / weight.group).offset;
    for (size_t i = 0; i < count; i++) {
        Slice scales = model->slices[first + i];
        scales.scale_group = weight.group;
        scales.offset = offset;
        offset += scales.rows * slice_row_bytes(&scales);
        add_slice(model, scales);
    }
    weight.order = format.order;
    weight.order_offset = format.order ? place_order(model, format.order) : 0;
    return weight;
}

static bool follow_recipes(Model *model, const Site *site, const Recipe *recipes, size_t count,
                           Error *error) {
    for (const Recipe *recipe = recipes; recipe < recipes + count; recipe++) {
        size_t first = model->slice_count;
        int turns = count_turns(model->architecture, site, recipe->presence);
        for (int turn = 0; turn < turns; turn++)
            for (int i = 0; i < MAX_SOURCES && recipe->sources[i].name; i++)
                if (!add_source(model, site, recipe, &recipe->sources[i], turn, error))
                    return false;
        if (turns == 0)
            continue;
        Format format;
        if (!choose_format(model, site, recipe, first, &format, error))
            return false;
        model->weights[site->layer][recipe->weight] = stack_slices(model, recipe, first, format);
    }
    return true;
}

bool place_weights(Model *model, const Checkpoint *checkpoint, Error *error) {
    const Architecture *architecture = model->architecture;
    Placement *own = model->weights[0];
    own[WEIGHT_FREQUENCIES] = place(&model->memory.weights, TYPE_F32, 1, architecture->rotary / 2);
    Site site = {.checkpoint = checkpoint, .prefix = ""};
    if (!follow_recipes(model, &site, model_recipes, COUNT_OF(model_recipes), error))
        return false;
    if (architecture->tied)
        own[WEIGHT_HEAD] = own[WEIGHT_EMBEDDING];

    for (int layer = 0; layer < architecture->layers; layer++) {
        AUTO_FREE char *prefix = string_format("model.layers.%d.", layer);
        AUTO_FREE char *stack = string_format("%smlp.experts.gate_up_proj", prefix);
        site = (Site){checkpoint, layer, prefix, checkpoint_has_matrix(checkpoint, stack)};
        if (!follow_recipes(model, &site, layer_recipes, COUNT_OF(layer_recipes), error))
            return false;
    }
    model->memory.weights = round_up((int64_t)model->memory.weights, TENSOR_ALIGNMENT);
    return true;
}
