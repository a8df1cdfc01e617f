/* Reads config.json and generation_config.json as transformers does, and refuses what would run wrongly. */
#include <limits.h>
#include <string.h>

#include "checkpoint/bounds.h"
#include "checkpoint/description.h"

typedef enum BiasRule {
    BIAS_NONE,
    BIAS_QKV,
    BIAS_CONFIGURED, /* attention_bias puts one on all four projections */
} BiasRule;

typedef enum WindowRule {
    WINDOW_NONE,
    WINDOW_EVERYWHERE,
    WINDOW_SWITCHED,      /* by use_sliding_window */
    WINDOW_SWITCHED_LATE, /* likewise, from layer max_window_layers on */
} WindowRule;

typedef struct Family {
    const char *model_type;
    BiasRule bias;
    WindowRule window;
    bool normalizes_heads;
    /* Recurrent layers among gated attention, zero-centred norms and partial RoPE. It is published inside a
     * model that also sees, or alone as a model_type that ends in _text. */
    bool is_hybrid;
    /* Defaults for absent keys. Where 0, the value follows from the heads and the hidden size. */
    struct {
        int layers, hidden, heads, kv_heads, head_size, feed_forward, vocabulary, max_positions;
    } sizes;
    ExpertSizes experts;
} Family;

/* clang-format off */
static const Family families[] = {
    {"llama",       BIAS_CONFIGURED, WINDOW_NONE,          false, false,
     {32, 4096, 32,  0,   0, 11008,  32000,   2048}, {0}},
    {"mistral",     BIAS_NONE,       WINDOW_EVERYWHERE,    false, false,
     {32, 4096, 32,  8,   0, 14336,  32000, 131072}, {0}},
    {"qwen2",       BIAS_QKV,        WINDOW_SWITCHED_LATE, false, false,
     {32, 4096, 32, 32,   0, 22016, 151936,  32768}, {0}},
    {"qwen3",       BIAS_CONFIGURED, WINDOW_SWITCHED_LATE, true,  false,
     {32, 4096, 32, 32, 128, 22016, 151936,  32768}, {0}},
    {"qwen3_moe",   BIAS_CONFIGURED, WINDOW_SWITCHED,      true,  false,
     {24, 2048, 32,  4,   0,  6144, 151936,  32768}, {128, 8, 768, false, false}},
    {"qwen3_5",     BIAS_CONFIGURED, WINDOW_NONE,          true,  true,
     {32, 4096, 16,  4, 256, 12288, 248320,  32768}, {0}},
    {"qwen3_5_moe", BIAS_CONFIGURED, WINDOW_NONE,          true,  true,
     {40, 2048, 16,  2, 256,   512, 248320,  32768}, {256, 8, 512, true, true}},
};
/* clang-format on */

const json_t *description_text(const json_t *config) {
    const json_t *nested = json_member(config, "text_config");
    return json_is_object(nested) ? nested : config;
}

/* For the keys where null means "none" and absence means the family's default. */
static int default_unless_null(const json_t *object, const char *key, int value) {
    return json_is_null(json_object_get(object, key)) ? 0 : value;
}

/* ---- What is refused */

static bool is_of_family(const Family *family, const char *type, const char *class) {
    size_t length = strlen(family->model_type);
    if (strncmp(type, family->model_type, length) != 0)
        return false;
    bool has_type = type[length] == '\0' || (family->is_hybrid && strcmp(type + length, "_text") == 0);
    return has_type && (!class || strstr(class, "ForCausalLM") ||
                        (family->is_hybrid && strstr(class, "ForConditionalGeneration")));
}

static const Family *find_family(const json_t *config, Error *error) {
    const char *type = json_member_string(config, "model_type");
    const char *class = json_string_value(json_array_get(json_member(config, "architectures"), 0));
    if (!type) {
        error_set(error, ERROR_INVALID, "model_type is missing; this is not a transformers model");
        return NULL;
    }
    AUTO_BUFFER known = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (is_of_family(&families[i], type, class))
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
    const char *activation = json_member_string(config, "hidden_act");
    if (activation && strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return fail(error, ERROR_INVALID, "the activation %s is not supported; only silu is", activation);
    if (json_is_true(json_member(config, "mlp_bias")))
        return fail(error, ERROR_INVALID, "mlp_bias is not supported");
    if (json_is_false(json_member(config, "attn_output_gate")))
        return fail(error, ERROR_INVALID, "attention without attn_output_gate is not supported");
    return true;
}

/* ---- The architecture */

typedef struct SizeKey {
    const char *key;
    int *value;
    int most;
} SizeKey;

static bool read_size_keys(const json_t *config, const SizeKey *keys, size_t count, Error *error) {
    for (size_t i = 0; i < count; i++)
        if (!json_read_integer(config, keys[i].key, 1, keys[i].most, keys[i].value, error))
            return false;
    return true;
}

static bool read_sizes(const json_t *config, const Family *family, Architecture *model, Error *error) {
    model->layers = family->sizes.layers;
    model->hidden = family->sizes.hidden;
    model->heads = family->sizes.heads;
    model->feed_forward = family->sizes.feed_forward;
    model->vocabulary = family->sizes.vocabulary;
    model->max_positions = family->sizes.max_positions;
    model->kv_heads = default_unless_null(config, "num_key_value_heads", family->sizes.kv_heads);
    model->head_size = default_unless_null(config, "head_dim", family->sizes.head_size);
    const char *width_key =
        family->experts.has_shared ? "shared_expert_intermediate_size" : "intermediate_size";
    const SizeKey sizes[] = {
        {"num_hidden_layers", &model->layers, MAX_LAYERS},
        {"hidden_size", &model->hidden, MAX_WIDTH},
        {width_key, &model->feed_forward, MAX_WIDTH},
        {"num_attention_heads", &model->heads, MAX_HEADS},
        {"num_key_value_heads", &model->kv_heads, MAX_HEADS},
        {"head_dim", &model->head_size, MAX_HEAD_SIZE},
        {"vocab_size", &model->vocabulary, MAX_VOCABULARY},
        {"max_position_embeddings", &model->max_positions, MAX_POSITIONS},
    };
    if (!read_size_keys(config, sizes, COUNT_OF(sizes), error))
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

/* Marks the layers that layer_types calls `special`; the others must attend in full. Without that key,
 * `marked` is left alone. */
static bool read_layer_types(const json_t *config, const char *special, int layers, bool *marked,
                             Error *error) {
    const json_t *types = json_member(config, "layer_types");
    if (!types)
        return true;
    if (json_array_size(types) != (size_t)layers)
        return fail(error, ERROR_INVALID, "layer_types must list %d layers", layers);
    for (int layer = 0; layer < layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        marked[layer] = type && strcmp(type, special) == 0;
        if (!marked[layer] && !(type && strcmp(type, "full_attention") == 0))
            return fail(error, ERROR_INVALID, "the layer type %s is not supported",
                        type ? type : "(no name)");
    }
    return true;
}

static bool read_windows(const json_t *config, WindowRule rule, Architecture *model, Error *error) {
    if (rule == WINDOW_NONE)
        return true;
    bool enabled = rule == WINDOW_EVERYWHERE;
    int first_layer = rule == WINDOW_SWITCHED_LATE ? 28 : 0;
    if (!enabled && !json_read_boolean(config, "use_sliding_window", &enabled, error))
        return false;
    if (rule == WINDOW_SWITCHED_LATE &&
        !json_read_integer(config, "max_window_layers", 0, INT_MAX, &first_layer, error))
        return false;
    int window = enabled ? default_unless_null(config, "sliding_window", 4096) : 0;
    if (enabled && !json_read_integer(config, "sliding_window", 1, MAX_POSITIONS, &window, error))
        return false;

    bool slides[MAX_LAYERS];
    for (int layer = 0; layer < model->layers; layer++)
        slides[layer] = layer >= first_layer;
    if (!read_layer_types(config, "sliding_attention", model->layers, slides, error))
        return false;
    for (int layer = 0; layer < model->layers; layer++)
        model->windows[layer] = slides[layer] ? window : 0;
    return true;
}

static int count_marked(const bool *marked, int layers) {
    int count = 0;
    for (int layer = 0; layer < layers; layer++)
        count += marked[layer];
    return count;
}

static bool read_recurrence(const json_t *config, Architecture *model, Error *error) {
    RecurrenceSizes sizes = {
        .key_heads = 16, .value_heads = 32, .key_size = 128, .value_size = 128, .taps = 4};
    int interval = 4;
    const SizeKey keys[] = {
        {"linear_num_key_heads", &sizes.key_heads, MAX_HEADS},
        {"linear_num_value_heads", &sizes.value_heads, MAX_HEADS},
        {"linear_key_head_dim", &sizes.key_size, MAX_HEAD_SIZE},
        {"linear_value_head_dim", &sizes.value_size, MAX_HEAD_SIZE},
        {"linear_conv_kernel_dim", &sizes.taps, MAX_TAPS},
        {"full_attention_interval", &interval, INT_MAX},
    };
    if (!read_size_keys(config, keys, COUNT_OF(keys), error))
        return false;
    if (sizes.value_heads % sizes.key_heads != 0)
        return fail(error, ERROR_INVALID,
                    "linear_num_value_heads (%d) is not a multiple of linear_num_key_heads (%d)",
                    sizes.value_heads, sizes.key_heads);

    for (int layer = 0; layer < model->layers; layer++)
        model->recurs[layer] = (layer + 1) % interval != 0;
    if (!read_layer_types(config, "linear_attention", model->layers, model->recurs, error))
        return false;
    int count = count_marked(model->recurs, model->layers);
    if (count > 0)
        model->recurrence = sizes;
    return count < model->layers ||
           fail(error, ERROR_INVALID, "a model without a full_attention layer is not supported");
}

static bool read_dense_layers(const json_t *config, Architecture *model, Error *error) {
    int step = 1;
    if (!json_read_integer(config, "decoder_sparse_step", 1, INT_MAX, &step, error))
        return false;
    for (int layer = 0; layer < model->layers; layer++)
        model->has_experts[layer] &= (layer + 1) % step == 0;

    const json_t *dense = json_member(config, "mlp_only_layers");
    bool valid = !dense || json_is_array(dense);
    for (size_t i = 0; valid && i < json_array_size(dense); i++) {
        valid = json_is_integer(json_array_get(dense, i));
        json_int_t layer = json_integer_value(json_array_get(dense, i));
        if (layer >= 0 && layer < model->layers)
            model->has_experts[layer] = false;
    }
    return valid || fail(error, ERROR_INVALID, "mlp_only_layers must be a list of integers");
}

static bool read_experts(const json_t *config, ExpertSizes sizes, Architecture *model, Error *error) {
    const SizeKey keys[] = {
        {"num_experts", &sizes.count, MAX_EXPERTS},
        {"num_local_experts", &sizes.count, MAX_EXPERTS},
        {"num_experts_per_tok", &sizes.chosen, MAX_EXPERTS},
        {"moe_intermediate_size", &sizes.width, MAX_EXPERT_WIDTH},
    };
    if (!read_size_keys(config, keys, COUNT_OF(keys), error))
        return false;
    if (sizes.chosen > sizes.count)
        return fail(error, ERROR_INVALID, "num_experts_per_tok (%d) is more than num_experts (%d)",
                    sizes.chosen, sizes.count);

    for (int layer = 0; layer < model->layers; layer++)
        model->has_experts[layer] = true;
    /* The family with a shared expert heeds none of these keys. */
    if (!sizes.has_shared && !(json_read_boolean(config, "norm_topk_prob", &sizes.renormalizes, error) &&
                               read_dense_layers(config, model, error)))
        return false;
    int count = count_marked(model->has_experts, model->layers);
    if (count > 0)
        model->experts = sizes;
    if (count == model->layers && !sizes.has_shared)
        model->feed_forward = 0;
    return true;
}

static bool read_decoder(const json_t *config, const Family *family, Architecture *model, Error *error) {
    bool attention_bias = false;
    if (!check_features(config, error) ||
        !json_read_boolean(config, "attention_bias", &attention_bias, error))
        return false;
    model->output_bias = attention_bias && family->bias == BIAS_CONFIGURED;
    model->qkv_bias = model->output_bias || family->bias == BIAS_QKV;
    return read_sizes(config, family, model, error) &&
           json_read_number(config, "rms_norm_eps", 0, 1, &model->epsilon, error) &&
           json_read_boolean(config, "tie_word_embeddings", &model->tied, error) &&
           read_windows(config, family->window, model, error) &&
           (!family->is_hybrid || read_recurrence(config, model, error)) &&
           (family->experts.count == 0 || read_experts(config, family->experts, model, error)) &&
           description_rope(config, family->is_hybrid ? 0.25 : 1, model, error);
}

bool description_architecture(const json_t *config, Architecture *architecture, Error *error) {
    const Family *family = find_family(config, error);
    if (!family)
        return false;
    *architecture = (Architecture){
        .family = family->model_type,
        .epsilon = 1e-6f,
        .normalizes_heads = family->normalizes_heads,
        .gates_attention = family->is_hybrid,
        .zero_centred_norms = family->is_hybrid,
    };
    const json_t *text = family->is_hybrid ? description_text(config) : config;
    /* Where both levels have a key, the outer one counts. */
    return read_decoder(text, family, architecture, error) &&
           json_read_boolean(config, "tie_word_embeddings", &architecture->tied, error) &&
           description_quantisation(config, &architecture->quantisation, error);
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
        json_read_number(generation, "temperature", 0, 1e6, &sampling->temperature, error) &&
        json_read_number(generation, "top_p", 0, 1, &sampling->top_p, error) &&
        json_read_number(generation, "min_p", 0, 1, &sampling->min_p, error) &&
        json_read_number(generation, "repetition_penalty", 0.01, 100, &defaults->repetition_penalty, error) &&
        json_read_integer(generation, "top_k", -1, INT_MAX, &top_k, error) &&
        add_end_tokens(generation, vocabulary, defaults, error);
    if (!valid)
        return fail_in(error, "generation_config.json");
    sampling->top_k = MAX(top_k, 0);
    if (json_is_false(json_member(generation, "do_sample")))
        sampling->temperature = 0;
    return (add_end_tokens(config, vocabulary, defaults, error) &&
            add_end_tokens(description_text(config), vocabulary, defaults, error)) ||
           fail_in(error, "config.json");
}
