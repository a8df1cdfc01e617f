/* The families' vision towers: each is a reader of vision_config and of the image processor's settings. */
#include <math.h>
#include <string.h>

#include "checkpoint/bounds.h"
#include "checkpoint/hf_config.h"
#include "checkpoint/matrix.h"
#include "checkpoint/tower_names.h"

enum {
    MAX_WIDTH = 1 << 14,
    MAX_PATCH_SIDE = 64,
    MAX_MERGE = 8,
    MAX_SQUARES = 6, /* along a side: SmolVLM has labels for no more */
};

typedef struct Settings {
    const json_t *config;
    const json_t *vision;
    const json_t *processor;
    int max_tokens; /* for one image */
} Settings;

static bool check_activation(const json_t *vision, const char *key, Error *error) {
    const char *name = json_member_string(vision, key) ?: "gelu_pytorch_tanh";
    return strcmp(name, "gelu_pytorch_tanh") == 0 ||
           fail(error, ERROR_INVALID, "the activation %s is not supported; only gelu_pytorch_tanh is", name);
}

static bool read_rope_base(const json_t *vision, float usual, TowerSpec *tower, Error *error) {
    tower->rope_base = usual;
    return json_read_number(json_member(vision, "rope_parameters"), "rope_theta", 1, 1e30, &tower->rope_base,
                            error) &&
           (tower->head_size % 4 == 0 ||
            fail(error, ERROR_INVALID, "a head of %d elements is no multiple of 4", tower->head_size));
}

static bool divide_heads(TowerSpec *tower, Error *error) {
    tower->head_size = tower->hidden / tower->heads;
    tower->score_scale = 1 / sqrtf((float)tower->head_size);
    return (tower->hidden % tower->heads == 0 && tower->head_size <= MODEL_MAX_HEAD_SIZE) ||
           fail(error, ERROR_INVALID, "a width of %d does not make %d heads", tower->hidden, tower->heads);
}

/* ---- The image processor */

static double channel_of(const json_t *processor, const char *key, int channel) {
    const json_t *given = json_member(processor, key);
    given = json_array_get(given, channel) ?: given;
    return json_is_number(given) ? json_number_value(given) : 0.5;
}

static bool read_pixels(const json_t *processor, Filter usual, TowerSpec *tower, Error *error) {
    static const Filter pillow_filters[] = {[1] = FILTER_LANCZOS, FILTER_BILINEAR, FILTER_BICUBIC};
    int resample = 0;
    float rescale = 1 / 255.0f;
    if (!json_read_integer(processor, "resample", 1, 3, &resample, error) ||
        !json_read_number(processor, "rescale_factor", 1e-9, 1, &rescale, error))
        return false;
    tower->rules.filter = resample ? pillow_filters[resample] : usual;
    tower->rules.token_side = tower->patches.side * tower->patches.merge;
    for (int channel = 0; channel < IMAGE_CHANNELS; channel++) {
        double deviation = channel_of(processor, "image_std", channel);
        if (deviation < 1e-6)
            return fail(error, ERROR_INVALID, "image_std must be above 0");
        tower->patches.scales[channel] = (float)(rescale / deviation);
        tower->patches.shifts[channel] = (float)(-channel_of(processor, "image_mean", channel) / deviation);
    }
    return true;
}

/* ---- The families */

static bool read_qwen_area(Settings settings, ImageRules *rules, Error *error) {
    const json_t *size = json_member(settings.processor, "size");
    int least = 1 << 16, most = 1 << 24; /* as all published models have them */
    if (!json_read_integer(size, "shortest_edge", 1, INT32_MAX, &least, error) ||
        !json_read_integer(size, "longest_edge", 1, INT32_MAX, &most, error) ||
        !json_read_integer(settings.processor, "min_pixels", 1, INT32_MAX, &least, error) ||
        !json_read_integer(settings.processor, "max_pixels", 1, INT32_MAX, &most, error))
        return false;
    int token_area = rules->token_side * rules->token_side;
    rules->max_tokens = MAX(MIN(most / token_area, settings.max_tokens), 1);
    rules->min_pixels = (int)MIN(least, (int64_t)rules->max_tokens * token_area);
    return true;
}

static bool read_qwen(Settings settings, TowerSpec *tower, Error *error) {
    *tower = (TowerSpec){
        .blocks = 27,
        .hidden = 1152,
        .heads = 16,
        .feed_forward = 4304,
        .patches = {.side = 16, .merge = 2, .frames = 2},
        .rules = {.rows = ROWS_ON_AXES, .rule = SIZE_AREA_WITHIN},
        .words = {"<|image_pad|>", "<|vision_start|>", "<|vision_end|>", .is_templated = true},
        .norm = NORM_LAYER,
        .epsilon = 1e-6f,
        .positions = POSITIONS_SQUARE,
        .rope = TOWER_ROPE_SPLIT,
        .merger = MERGER_MLP,
        .block_prefix = "model.visual.blocks.",
        .names = qwen_tower_names,
    };
    int positions = 2304;
    const SizeKey keys[] = {
        {"depth", &tower->blocks, MODEL_MAX_LAYERS},
        {"hidden_size", &tower->hidden, MAX_WIDTH},
        {"num_heads", &tower->heads, MODEL_MAX_HEADS},
        {"intermediate_size", &tower->feed_forward, MODEL_MAX_WIDTH},
        {"patch_size", &tower->patches.side, MAX_PATCH_SIDE},
        {"spatial_merge_size", &tower->patches.merge, MAX_MERGE},
        {"temporal_patch_size", &tower->patches.frames, MAX_MERGE},
        {"num_position_embeddings", &positions, MODEL_MAX_WIDTH},
    };
    if (!hf_config_sizes(settings.vision, keys, COUNT_OF(keys), error))
        return false;
    tower->position_side = (int)sqrt(positions);
    return check_activation(settings.vision, "hidden_act", error) && divide_heads(tower, error) &&
           read_rope_base(settings.vision, 10000, tower, error) &&
           read_pixels(settings.processor, FILTER_BICUBIC, tower, error) &&
           read_qwen_area(settings, &tower->rules, error);
}

static bool read_gemma(Settings settings, TowerSpec *tower, Error *error) {
    const char *both_ways =
        json_member_string(hf_config_text(settings.config), "use_bidirectional_attention");
    *tower = (TowerSpec){
        .blocks = 16,
        .hidden = 768,
        .heads = 12,
        .head_size = 64,
        .feed_forward = 3072,
        .position_side = 10240,
        .rules = {.rows = both_ways && strcmp(both_ways, "vision") == 0 ? ROWS_SEE_AHEAD : ROWS_AS_TEXT,
                  .rule = SIZE_FILL_AREA},
        .words = {"<|image|>", "<|image>", "<image|>", .is_templated = false},
        .patches = {.side = 16, .merge = 3, .frames = 1, .channels_last = true},
        .norm = NORM_RMS,
        .epsilon = 1e-6f,
        .positions = POSITIONS_AXES,
        .rope = TOWER_ROPE_HALVES,
        .score_scale = 1,
        .is_gated = true,
        .merger = MERGER_POOL,
        .block_prefix = "model.vision_tower.encoder.layers.",
        .names = gemma_tower_names,
    };
    const SizeKey keys[] = {
        {"num_hidden_layers", &tower->blocks, MODEL_MAX_LAYERS},
        {"hidden_size", &tower->hidden, MAX_WIDTH},
        {"num_attention_heads", &tower->heads, MODEL_MAX_HEADS},
        {"head_dim", &tower->head_size, MODEL_MAX_HEAD_SIZE},
        {"intermediate_size", &tower->feed_forward, MODEL_MAX_WIDTH},
        {"patch_size", &tower->patches.side, MAX_PATCH_SIDE},
        {"pooling_kernel_size", &tower->patches.merge, MAX_MERGE},
        {"position_embedding_size", &tower->position_side, MODEL_MAX_WIDTH},
    };
    int tokens = 280;
    if (!hf_config_sizes(settings.vision, keys, COUNT_OF(keys), error) ||
        !json_read_integer(settings.processor, "max_soft_tokens", 1, INT32_MAX, &tokens, error))
        return false;
    if (json_is_true(json_member(settings.vision, "use_clipped_linears")))
        return fail(error, ERROR_INVALID, "use_clipped_linears is not supported");
    tower->rules.max_tokens = MIN(tokens, settings.max_tokens);
    if (tower->rules.max_tokens * tower->patches.merge > tower->position_side)
        return fail(error, ERROR_INVALID, "position_embedding_size is too small for an image of %d tokens",
                    tower->rules.max_tokens);
    /* The tower itself spreads its pixels from -1 to 1, so the processor's mean and deviation do not count.
     */
    return check_activation(settings.vision, "hidden_activation", error) &&
           json_read_number(settings.vision, "rms_norm_eps", 0, 1, &tower->epsilon, error) &&
           json_read_boolean(settings.vision, "standardize", &tower->standardises, error) &&
           read_rope_base(settings.vision, 100, tower, error) &&
           read_pixels(NULL, FILTER_BICUBIC, tower, error);
}

static bool read_squares(Settings settings, TowerSpec *tower, Error *error) {
    ImageRules *rules = &tower->rules;
    if (rules->square % rules->token_side != 0)
        return fail(error, ERROR_INVALID, "image_size is no multiple of patch_size times scale_factor");
    tower->position_side = rules->square / tower->patches.side;
    rules->max_tokens = (rules->square / rules->token_side) * (rules->square / rules->token_side);
    if (rules->max_tokens > INT16_MAX)
        return fail(error, ERROR_INVALID, "image_size is too large");
    rules->longest = 4 * rules->square;
    if (!json_read_integer(json_member(settings.processor, "size"), "longest_edge", 1, IMAGE_MAX_SIDE,
                           &rules->longest, error))
        return false;
    int squares = json_is_false(json_member(settings.processor, "do_image_splitting")) ? 1 : MAX_SQUARES;
    while (squares > 1 && (squares * squares + 1) * rules->max_tokens > settings.max_tokens)
        squares--;
    rules->longest = MIN(rules->longest, squares * rules->square);
    return true;
}

static bool read_idefics(Settings settings, TowerSpec *tower, Error *error) {
    *tower = (TowerSpec){
        .blocks = 12,
        .hidden = 1152,
        .heads = 16,
        .feed_forward = 3072,
        .rules = {.rows = ROWS_AS_TEXT, .rule = SIZE_SQUARES, .square = 224},
        .words = {"<image>", "<fake_token_around_image>", "<fake_token_around_image>", .labels_tiles = true},
        .patches = {.side = 32, .merge = 2, .frames = 1},
        .norm = NORM_LAYER,
        .epsilon = 1e-6f,
        .positions = POSITIONS_SQUARE,
        .merger = MERGER_LINEAR,
        .block_prefix = "model.vision_model.encoder.layers.",
        .names = idefics_tower_names,
    };
    const SizeKey keys[] = {
        {"num_hidden_layers", &tower->blocks, MODEL_MAX_LAYERS},
        {"hidden_size", &tower->hidden, MAX_WIDTH},
        {"num_attention_heads", &tower->heads, MODEL_MAX_HEADS},
        {"intermediate_size", &tower->feed_forward, MODEL_MAX_WIDTH},
        {"patch_size", &tower->patches.side, MAX_PATCH_SIDE},
        {"image_size", &tower->rules.square, 1 << 10},
    };
    return hf_config_sizes(settings.vision, keys, COUNT_OF(keys), error) &&
           json_read_integer(settings.config, "scale_factor", 1, MAX_MERGE, &tower->patches.merge, error) &&
           json_read_number(settings.vision, "layer_norm_eps", 0, 1, &tower->epsilon, error) &&
           check_activation(settings.vision, "hidden_act", error) && divide_heads(tower, error) &&
           read_pixels(settings.processor, FILTER_LANCZOS, tower, error) &&
           read_squares(settings, tower, error);
}

static const struct {
    const char *family;
    bool (*read)(Settings settings, TowerSpec *tower, Error *error);
} towers[] = {
    {"qwen3_5", read_qwen},
    {"qwen3_5_moe", read_qwen},
    {"gemma4", read_gemma},
    {"idefics3", read_idefics},
};

/* ---- The files */

/* An empty object if there is no such file. */
static json_t *read_optional(const Checkpoint *checkpoint, const char *name, Error *error) {
    AUTO_FREE char *path = string_format("%s/%s", checkpoint_folder(checkpoint), name);
    return file_exists(path) ? json_parse_file(path, error) : json_object();
}

static json_t *read_processor(const Checkpoint *checkpoint, Error *error) {
    json_auto_t *all = read_optional(checkpoint, "processor_config.json", error);
    if (!all)
        return NULL;
    return json_incref(json_member(all, "image_processor"))
               ?: read_optional(checkpoint, "preprocessor_config.json", error);
}

bool checkpoint_tower(const Checkpoint *checkpoint, int max_tokens, TowerSpec *tower, Error *error) {
    const Architecture *architecture = checkpoint_architecture(checkpoint);
    json_auto_t *config = read_optional(checkpoint, "config.json", error);
    *tower = (TowerSpec){0};
    if (!json_member(config, "vision_config"))
        return config != NULL;
    json_auto_t *processor = read_processor(checkpoint, error);
    if (!processor)
        return false;
    Settings settings = {config, json_member(config, "vision_config"), processor, max_tokens};
    for (size_t i = 0; i < COUNT_OF(towers); i++) {
        if (strcmp(towers[i].family, architecture->family) != 0)
            continue;
        if (!towers[i].read(settings, tower, error))
            return fail_in(error, "the vision tower's settings");
        tower->features = architecture->hidden;
        return true;
    }
    return fail(error, ERROR_INVALID, "the vision tower of %s is not supported", architecture->family);
}

const StoredTensor *checkpoint_floats(const Checkpoint *checkpoint, const char *name, int64_t count,
                                      Error *error) {
    const StoredTensor *tensor = checkpoint_find(checkpoint, name);
    if (!tensor)
        error_set(error, ERROR_INVALID, "the checkpoint has no tensor %s, or has it quantised", name);
    else if (!tensor->is_float)
        error_set(error, ERROR_INVALID, "tensor %s is %s, and not BF16, F16 or F32", name, tensor->type_name);
    else if (tensor->rows * tensor->columns != count)
        error_set(error, ERROR_INVALID, "tensor %s has %lld elements, but config.json implies %lld", name,
                  (long long)(tensor->rows * tensor->columns), (long long)count);
    else
        return tensor;
    return NULL;
}
