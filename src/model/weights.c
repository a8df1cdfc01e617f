/* Follows the recipes: finds each weight's stored matrices, and lays out the slices that a rank loads. */
#include <string.h>

#include "model/recipes.h"

/* The layer whose weights are being placed. */
typedef struct Site {
    const Checkpoint *checkpoint;
    int layer;
    const char *prefix;
    bool stacks_experts;
} Site;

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
    Share along = model_share(model, site->layer, source->axis);
    Share across = model_share(model, site->layer, recipe->columns);
    IndexRange held = model_experts(model, site->layer).held;
    bool is_elsewhere =
        recipe->presence == FOR_EACH_EXPERT && (turn < held.first || turn >= held.first + held.count);
    if (along.runs == 0 || is_elsewhere)
        return true;
    AUTO_FREE char *name = recipe->presence == FOR_EACH_EXPERT
                               ? string_format("%s%s%d.%s", site->prefix, recipe->prefix, turn, source->name)
                               : string_format("%s%s%s", site->prefix, recipe->prefix, source->name);
    const Share *rows = is_vector(recipe->form) ? &across : &along;
    const Share *columns = is_vector(recipe->form) ? &along : &across;
    int stacked =
        recipe->presence == IF_STACKED_EXPERTS ? model->architecture->layers[site->layer].experts.count : 1;
    StoredMatrix matrix;
    bool is_turned = recipe->presence == IF_STACKED_EXPERTS && model->architecture->naming == NAMING_GPT_OSS;
    MatrixShape shape = {
        .rows = rows->total,
        .columns = columns->total,
        .stacked = stacked,
        .interleaved = is_turned && source->axis == AXIS_ALL_GATES_AND_UPS,
        .transposed = is_turned && !is_vector(recipe->form),
    };
    if (!checkpoint_matrix(site->checkpoint, name, shape, &matrix, error))
        return false;

    for (int run = 0; run < along.runs; run++, along.own.first += along.stride)
        add_slice(model, (Slice){
                             .matrix = matrix,
                             .stored = {rows->own, columns->own},
                             .rows = rows->padded,
                             .columns = columns->padded,
                             .adds_one = recipe->form == NORM &&
                                         checkpoint_architecture(site->checkpoint)->zero_centred_norms,
                         });
    return true;
}

/* The largest group that lies within one stored block on every rank, given that each rank's columns begin at
 * a multiple of their number. */
static int choose_group(const Slice *slices, size_t count, Share columns) {
    if (type_is_fp4(slices[0].type))
        return fp4_group(slices[0].type);
    int group = columns.padded;
    for (size_t i = 0; i < count; i++)
        if (slices[i].matrix.block_columns < columns.total)
            group = (int)greatest_common_divisor(group, slices[i].matrix.block_columns);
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
    if (!type_is_quantised(format->type) || !matrix->has_order)
        return true;

    AUTO_FREE int32_t *blocks = checkpoint_read_order(matrix, error);
    if (!blocks)
        return false;
    bool alike = true;
    for (size_t i = 1; i < count; i++) {
        AUTO_FREE int32_t *other = checkpoint_read_order(&slices[i].matrix, error);
        if (!other)
            return false;
        alike &= memcmp(blocks, other, matrix->shape.columns * sizeof *blocks) == 0;
    }
    if (alike && is_sorted(blocks, matrix->shape.columns))
        return true;
    if (recipe->weight == WEIGHT_EXPERTS_GATE_UP || recipe->weight == WEIGHT_EXPERTS_DOWN)
        return fail(error, ERROR_INVALID,
                    "%s: activation order (desc_act, actorder) is not supported in experts; use an AWQ "
                    "checkpoint, or one quantised without it",
                    checkpoint_folder(site->checkpoint));

    IndexRange own = slices[0].stored.columns;
    if (!alike || recipe->weight == WEIGHT_HEAD) /* whose input is never reordered */
        format->type = model->device->activation_type;
    else if (own.count > 0)
        format->order = order_new(matrix, blocks + own.first, own.count);
    return true;
}

static size_t place_order(Model *model, const ColumnOrder *order) {
    size_t offset = place(&model->memory.weights, TYPE_F32, 1, order->width).offset; /* as large as int32_t */
    add_slice(model, (Slice){.stored = {{0, 1}, {0, order->width}},
                             .rows = 1,
                             .columns = order->width,
                             .type = TYPE_F32,
                             .order = order,
                             .content = SLICE_ORDER,
                             .offset = offset});
    return offset;
}

/* Adds a slice of scales for each of the weight's slices of elements. */
static size_t place_scales(Model *model, IndexRange stack, Placement weight, SliceContent content) {
    int words = content == SLICE_ROW_SCALES ? 1 : (int)divide_up(weight.columns, weight.group);
    size_t start = place(&model->memory.weights, TYPE_F32, weight.rows, words).offset, offset = start;
    for (int i = 0; i < stack.count; i++) {
        Slice scales = model->slices[stack.first + i];
        scales.content = content;
        scales.scale_group = weight.group;
        if (content == SLICE_ROW_SCALES) {
            scales.type = TYPE_F32;
            scales.columns = 1;
            scales.stored.columns = (IndexRange){0, 1};
        }
        scales.offset = offset;
        offset += scales.rows * slice_row_bytes(&scales);
        add_slice(model, scales);
    }
    return start;
}

/* Stacks the slices from `first` on into one weight. Its scales and its order follow it, with slices of their
 * own. */
static Placement stack_slices(Model *model, int layer, const Recipe *recipe, size_t first, Format format) {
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

    weight.group = format.order ? format.order->group
                                : choose_group(slices, count, model_share(model, layer, recipe->columns));
    IndexRange stack = {(int)first, (int)count};
    weight.scales_offset = place_scales(model, stack, weight, SLICE_SCALES);
    if (format.type == TYPE_NVFP4)
        weight.row_scales_offset = place_scales(model, stack, weight, SLICE_ROW_SCALES);
    weight.order = format.order;
    weight.order_offset = format.order ? place_order(model, format.order) : 0;
    return weight;
}

static bool follow_recipes(Model *model, const Site *site, RecipeList list, Error *error) {
    for (const Recipe *recipe = list.recipes; recipe < list.recipes + list.count; recipe++) {
        size_t first = model->slice_count;
        int turns = recipe_turns(recipe, model->architecture, site->layer, site->stacks_experts);
        for (int turn = 0; turn < turns; turn++)
            for (int i = 0; i < MAX_SOURCES && recipe->sources[i].name; i++)
                if (!add_source(model, site, recipe, &recipe->sources[i], turn, error))
                    return false;
        if (turns == 0)
            continue;
        Format format;
        if (!choose_format(model, site, recipe, first, &format, error))
            return false;
        model->weights[site->layer][recipe->weight] = stack_slices(model, site->layer, recipe, first, format);
    }
    return true;
}

static bool place_layer(Model *model, const Checkpoint *checkpoint, int layer, const char *prefix,
                        Error *error) {
    const Site site = {checkpoint, layer, prefix, recipes_stack_experts(checkpoint, prefix)};
    return follow_recipes(model, &site, mixer_recipes, error) &&
           follow_recipes(model, &site, feed_forward_recipes(checkpoint_architecture(checkpoint)->naming),
                          error) &&
           (layer < own_layer_count(model->architecture) ||
            follow_recipes(model, &site, convolution_recipes, error));
}

/* Each draft reads the whole head, and only has to be a good guess. So a drafter that has no head gets a copy
 * of the model's in 8 bits, where that adds little to the weights and is too large for the caches. */
static void place_coarse_head(Model *model) {
    enum {
        LEAST_ELEMENTS = 1 << 20,
        MOST_SHARE = 20, /* one in so many */
    };
    const Placement head = model->weights[0][WEIGHT_HEAD];
    size_t elements = (size_t)head.rows * head.columns, first = model->slice_count;
    const Slice *stored = model->slices;
    while (stored->offset != head.offset)
        stored++;
    if (type_is_quantised(stored->matrix.type) || head.columns % ROUNDED_GROUP != 0 ||
        elements < LEAST_ELEMENTS || elements > model->memory.weights / MOST_SHARE)
        return;

    Placement *copy = &model->weights[own_layer_count(model->architecture)][WEIGHT_HEAD];
    *copy = place(&model->memory.weights, TYPE_INT8, head.rows, head.columns);
    copy->group = ROUNDED_GROUP;
    add_slice(model, *stored);
    model->slices[first].type = copy->type;
    model->slices[first].offset = copy->offset;
    copy->scales_offset = place_scales(model, (IndexRange){(int)first, 1}, *copy, SLICE_SCALES);
}

static bool place_drafter(Model *model, const Checkpoint *checkpoint, Error *error) {
    const DrafterSpec *drafter = &model->architecture->drafter;
    const Site site = {.checkpoint = checkpoint,
                       .layer = own_layer_count(model->architecture),
                       .prefix = drafter->kind == DRAFTER_MTP ? "mtp." : ""};
    for (int i = 0; i < drafter->layer_count; i++) {
        AUTO_FREE char *prefix = string_format("%slayers.%d.", site.prefix, i);
        if (!place_layer(model, checkpoint, site.layer + i, prefix, error))
            return false;
    }
    if (!follow_recipes(model, &site, drafter_recipes(drafter->kind), error))
        return false;
    if (drafter->kind == DRAFTER_MTP || drafter->kind == DRAFTER_DFLASH)
        place_coarse_head(model);
    return true;
}

bool place_weights(Model *model, const Checkpoint *checkpoint, Error *error) {
    const Architecture *architecture = model->architecture;
    Placement *own = model->weights[0];
    for (int i = 0; i < architecture->rope_count; i++)
        model->ropes[i] = place(&model->memory.weights, TYPE_F32, 1, architecture->ropes[i].rotary / 2);
    Site site = {.checkpoint = checkpoint, .prefix = ""};
    if (!follow_recipes(model, &site, model_recipes, error))
        return false;
    if (architecture->tied)
        own[WEIGHT_HEAD] = own[WEIGHT_EMBEDDING];

    for (int layer = 0; layer < own_layer_count(architecture); layer++) {
        AUTO_FREE char *prefix = string_format("model.layers.%d.", layer);
        if (!place_layer(model, checkpoint, layer, prefix, error))
            return false;
    }
    if (!place_drafter(model, checkpoint_of_drafter(checkpoint), error))
        return false;
    model->memory.weights = round_up((int64_t)model->memory.weights, TENSOR_ALIGNMENT);
    return true;
}
