/* Reads config.json and generation_config.json as transformers does, and refuses what would run wrongly. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "checkpoint/description.h"

/* Bounds that keep every product of sizes within its type. */
enum {
    MAX_WIDTH = 1 << 20,
    MAX_HEADS = 1 << 10,
    MAX_VOCABULARY = 1 << 22,
    MAX_POSITIONS = 1 << 30,
};

typedef enum BiasRule {
    BIAS_NONE,
    BIAS_QKV,
    BIAS_CONFIGURED, /* attention_bias puts one on all four projections */
} BiasRule;

typedef enum WindowRule {
    WINDOW_NONE,
    WINDOW_EVERYWHERE,
    WINDOW_SWITCHED, /* by use_sliding_window, from layer max_window_layers on */
} WindowRule;

typedef struct Family {
    const char *model_type;
    BiasRule bias;
    WindowRule window;
    bool normalizes_heads;
    /* Defaults for absent keys. Where 0, the value follows from the heads and the hidden size. */
    int feed_forward;
    int vocabulary;
    int max_positions;
    int kv_heads;
    int head_size;
} Family;

static const Family families[] = {
    {"llama", BIAS_CONFIGURED, WINDOW_NONE, false, 11008, 32000, 2048, 0, 0},
    {"mistral", BIAS_NONE, WINDOW_EVERYWHERE, false, 14336, 32000, 131072, 8, 0},
    {"qwen2", BIAS_QKV, WINDOW_SWITCHED, false, 22016, 151936, 32768, 32, 0},
    {"qwen3", BIAS_CONFIGURED, WINDOW_SWITCHED, true, 22016, 151936, 32768, 32, 128},
};

/* ---- Values. Each reader leaves `*value` alone when the key is absent or null. */

static bool read_integer(const json_t *object, const char *key, int least, int most, int *value,
                         Error *error) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    double number = json_number_value(member);
    if (!json_is_number(member) || number != floor(number) || number < least || number > most)
        return fail(error, ERROR_INVALID, "%s must be an integer from %d to %d", key, least, most);
    *value = (int)number;
    return true;
}

static bool read_real(const json_t *object, const char *key, double least, double most, float *value,
                      Error *error) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    double number = json_number_value(member);
    if (!json_is_number(member) || number < least || number > most)
        return fail(error, ERROR_INVALID, "%s must be a number from %g to %g", key, least, most);
    *value = (float)number;
    return true;
}

static bool read_flag(const json_t *object, const char *key, bool *value, Error *error) {
    const json_t *member = json_member(object, key);
    if (!member)
        return true;
    if (!json_is_boolean(member))
        return fail(error, ERROR_INVALID, "%s must be true or false", key);
    *value = json_is_true(member);
    return true;
}

/* For the keys where null means "none" and absence means the family's default. */
static int default_unless_null(const json_t *object, const char *key, int value) {
    return json_is_null(json_object_get(object, key)) ? 0 : value;
}

/* ---- What is refused */

static const Family *find_family(const json_t *config, Error *error) {
    const char *type = json_member_string(config, "model_type");
    const char *class = json_string_value(json_array_get(json_member(config, "architectures"), 0));
    if (!type) {
        error_set(error, ERROR_INVALID, "model_type is missing; this is not a transformers model");
        return NULL;
    }
    AUTO_BUFFER known = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (strcmp(families[i].model_type, type) == 0 && (!class || strstr(class, "ForCausalLM")))
            return &families[i];
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", families[i].model_type);
    }
    error_set(error, ERROR_INVALID,
              "the architecture %s (model_type %s) is not supported; tpd runs causal language models of "
              "these types: %s",
              class ? class : type, type, known.data);
    return NULL;
}

static bool check_features(const json_t *config, Error *error) {
    const json_t *quantization = json_member(config, "quantization_config");
    if (!quantization)
        quantization = json_member(config, "quantization");
    if (quantization) {
        const char *method = json_member_string(quantization, "quant_method");
        return fail(error, ERROR_INVALID,
                    "quantisation (%s) is not supported; use the model's bf16, f16 or f32 checkpoint",
                    method ? method : "of an unnamed method");
    }
    const char *activation = json_member_string(config, "hidden_act");
    if (activation && strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return fail(error, ERROR_INVALID, "the activation %s is not supported; only silu is", activation);
    if (json_is_true(json_member(config, "mlp_bias")))
        return fail(error, ERROR_INVALID, "mlp_bias is not supported");
    return true;
}

/* ---- The architecture */

static bool read_sizes(const json_t *config, const Family *family, Architecture *model, Error *error) {
    model->layers = 32;
    model->hidden = 4096;
    model->heads = 32;
    model->feed_forward = family->feed_forward;
    model->vocabulary = family->vocabulary;
    model->max_positions = family->max_positions;
    model->kv_heads = default_unless_null(config, "num_key_value_heads", family->kv_heads);
    model->head_size = default_unless_null(config, "head_dim", family->head_size);
    const struct {
        const char *key;
        int *value;
        int most;
    } sizes[] = {
        {"num_hidden_layers", &model->layers, MAX_LAYERS},
        {"hidden_size", &model->hidden, MAX_WIDTH},
        {"intermediate_size", &model->feed_forward, MAX_WIDTH},
        {"num_attention_heads", &model->heads, MAX_HEADS},
        {"num_key_value_heads", &model->kv_heads, MAX_HEADS},
        {"head_dim", &model->head_size, MAX_HEAD_SIZE},
        {"vocab_size", &model->vocabulary, MAX_VOCABULARY},
        {"max_position_embeddings", &model->max_positions, MAX_POSITIONS},
    };
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (!read_integer(config, sizes[i].key, 1, sizes[i].most, sizes[i].value, error))
            return false;

    if (model->kv_heads == 0)
        model->kv_heads = model->heads;
    if (model->head_size == 0)
        model->head_size = model->hidden / model->heads;
    if (model->heads % model->kv_heads != 0)
        return fail(error, ERROR_INVALID,
                    "num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)", model->heads,
                    model->kv_heads);
    if (model->head_size < 2 || model->head_size > MAX_HEAD_SIZE || model->head_size % 2 != 0)
        return fail(error, ERROR_INVALID, "the head size (%d) must be even and from 2 to %d",
                    model->head_size, MAX_HEAD_SIZE);
    return true;
}

static bool apply_layer_types(const json_t *types, int window, Architecture *model, Error *error) {
    if (json_array_size(types) != (size_t)model->layers)
        return fail(error, ERROR_INVALID, "layer_types must list %d layers", model->layers);
    for (int layer = 0; layer < model->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        bool slides = type && strcmp(type, "sliding_attention") == 0;
        if (!slides && !(type && strcmp(type, "full_attention") == 0))
            return fail(error, ERROR_INVALID, "the layer type %s is not supported",
                        type ? type : "(no name)");
        model->windows[layer] = slides ? window : 0;
    }
    return true;
}

static bool read_windows(const json_t *config, WindowRule rule, Architecture *model, Error *error) {
    if (rule == WINDOW_NONE)
        return true;
    bool enabled = rule == WINDOW_EVERYWHERE;
    int first_layer = rule == WINDOW_EVERYWHERE ? 0 : 28;
    if (rule == WINDOW_SWITCHED &&
        !(read_flag(config, "use_sliding_window", &enabled, error) &&
          read_integer(config, "max_window_layers", 0, INT_MAX, &first_layer, error)))
        return false;
    int window = enabled ? default_unless_null(config, "sliding_window", 4096) : 0;
    if (enabled && !read_integer(config, "sliding_window", 1, MAX_POSITIONS, &window, error))
        return false;

    const json_t *types = json_member(config, "layer_types");
    if (types)
        return apply_layer_types(types, window, model, error);
    for (int layer = first_layer; layer < model->layers; layer++)
        model->windows[layer] = window;
    return true;
}

/* ---- RoPE */

static bool read_factor(const json_t *rope, const char *key, float *value, Error *error) {
    if (!json_member(rope, key))
        return fail(error, ERROR_INVALID, "RoPE scaling lacks %s", key);
    return read_real(rope, key, 1e-6, 1e9, value, error);
}

static bool scale_linearly(const json_t *rope, Architecture *model, Error *error) {
    float factor = 1;
    if (!read_factor(rope, "factor", &factor, error))
        return false;
    for (int i = 0; i < model->head_size / 2; i++)
        model->frequencies[i] /= factor;
    return true;
}

/* Pairs that turned fewer than `low` times over the original context are slowed by the whole factor, those
 * that turned more than `high` times not at all, and those between in proportion. */
static bool scale_as_llama3(const json_t *rope, Architecture *model, Error *error) {
    float factor = 1, low = 0, high = 0;
    int original = model->max_positions;
    if (!read_factor(rope, "factor", &factor, error) || !read_factor(rope, "low_freq_factor", &low, error) ||
        !read_factor(rope, "high_freq_factor", &high, error) ||
        !read_integer(rope, "original_max_position_embeddings", 1, MAX_POSITIONS, &original, error))
        return false;
    for (int i = 0; i < model->head_size / 2; i++) {
        double frequency = model->frequencies[i];
        double turns = original * frequency / (2 * M_PI);
        double kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
        model->frequencies[i] = (float)(frequency * (kept + (1 - kept) / factor));
    }
    return true;
}

static bool read_rope(const json_t *config, Architecture *model, Error *error) {
    const json_t *rope = json_member(config, "rope_scaling");
    if (!rope || (json_is_object(rope) && json_object_size(rope) == 0))
        rope = json_member(config, "rope_parameters");
    if (rope && !json_is_object(rope))
        return fail(error, ERROR_INVALID, "rope_scaling and rope_parameters must be objects");
    if (json_member(rope, "full_attention") || json_member(rope, "sliding_attention"))
        return fail(error, ERROR_INVALID, "rope_parameters for each layer type are not supported");

    float base = 10000, rotated_share = 1;
    const json_t *places[] = {config, rope}; /* the later one wins */
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (!read_real(places[i], "rope_theta", 1, 1e30, &base, error) ||
            !read_real(places[i], "partial_rotary_factor", 0, 1, &rotated_share, error))
            return false;
    if (rotated_share != 1)
        return fail(error, ERROR_INVALID, "partial_rotary_factor is not supported");
    /* In single precision, as the models were trained: far positions magnify the last bit. */
    for (int i = 0; i < model->head_size / 2; i++)
        model->frequencies[i] = 1 / powf(base, (float)(2 * i) / (float)model->head_size);

    const json_t *named = json_member(rope, json_member(rope, "rope_type") ? "rope_type" : "type");
    const char *type = json_is_string(named) ? json_string_value(named) : "(no name)";
    if (!named || strcmp(type, "default") == 0)
        return true;
    if (strcmp(type, "linear") == 0)
        return scale_linearly(rope, model, error);
    if (strcmp(type, "llama3") == 0)
        return scale_as_llama3(rope, model, error);
    return fail(error, ERROR_INVALID, "the RoPE type %s is not supported; default, linear and llama3 are",
                type);
}

bool description_architecture(const json_t *config, Architecture *architecture, Error *error) {
    const Family *family = find_family(config, error);
    bool attention_bias = false;
    if (!family || !check_features(config, error) ||
        !read_flag(config, "attention_bias", &attention_bias, error))
        return false;
    attention_bias = attention_bias && family->bias == BIAS_CONFIGURED;
    *architecture = (Architecture){
        .family = family->model_type,
        .epsilon = 1e-6f,
        .qkv_bias = attention_bias || family->bias == BIAS_QKV,
        .output_bias = attention_bias,
        .normalizes_heads = family->normalizes_heads,
    };
    return read_sizes(config, family, architecture, error) &&
           read_real(config, "rms_norm_eps", 0, 1, &architecture->epsilon, error) &&
           read_flag(config, "tie_word_embeddings", &architecture->tied, error) &&
           read_windows(config, family->window, architecture, error) &&
           read_rope(config, architecture, error);
}

/* ---- Generation */

static bool add_end_token(const json_t *value, int vocabulary, GenerationDefaults *defaults, Error *error) {
    if (!json_is_integer(value))
        return fail(error, ERROR_INVALID, "eos_token_id must be an integer or a list of integers");
    json_int_t id = json_integer_value(value);
    bool needed = id >= 0 && id < vocabulary; /* any other is never drawn */
    for (int i = 0; i < defaults->end_token_count; i++)
        needed = needed && defaults->end_tokens[i] != id;
    if (!needed)
        return true;
    if (defaults->end_token_count == MAX_END_TOKENS)
        return fail(error, ERROR_INVALID, "eos_token_id lists more than %d tokens", MAX_END_TOKENS);
    defaults->end_tokens[defaults->end_token_count++] = (int32_t)id;
    return true;
}

static bool add_end_tokens(const json_t *file, int vocabulary, GenerationDefaults *defaults, Error *error) {
    const json_t *ids = json_member(file, "eos_token_id");
    if (!json_is_array(ids))
        return !ids || add_end_token(ids, vocabulary, defaults, error);
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (!add_end_token(json_array_get(ids, i), vocabulary, defaults, error))
            return false;
    return true;
}

bool description_generation(const json_t *config, const json_t *generation, int vocabulary,
                            GenerationDefaults *defaults, Error *error) {
    *defaults = (GenerationDefaults){.sampling = {.temperature = 1, .top_p = 1}, .repetition_penalty = 1};
    Sampling *sampling = &defaults->sampling;
    int top_k = 0;
    bool valid =
        read_real(generation, "temperature", 0, 1e6, &sampling->temperature, error) &&
        read_real(generation, "top_p", 0, 1, &sampling->top_p, error) &&
        read_real(generation, "min_p", 0, 1, &sampling->min_p, error) &&
        read_real(generation, "repetition_penalty", 0.01, 100, &defaults->repetition_penalty, error) &&
        read_integer(generation, "top_k", -1, INT_MAX, &top_k, error) &&
        add_end_tokens(generation, vocabulary, defaults, error);
    if (!valid)
        return fail_in(error, "generation_config.json");
    sampling->top_k = MAX(top_k, 0);
    if (json_is_false(json_member(generation, "do_sample")))
        sampling->temperature = 0;
    return add_end_tokens(config, vocabulary, defaults, error) || fail_in(error, "config.json");
}
