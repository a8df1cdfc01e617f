/* The model families. Each is a reader of config.json that describes every layer, with transformers' defaults
 * for the keys that are absent. Gemma's is in gemma.c. Nothing else asks which family a model is. */
#include <limits.h>
#include <string.h>

#include "checkpoint/hf_config.h"

/* clang-format off */
static const Decoder llama = {
    .layers = 32, .hidden = 4096, .heads = 32, .feed_forward = 11008, .vocabulary = 32000,
    .max_positions = 2048, .heeds_attention_bias = true};
static const Decoder mistral = {
    .layers = 32, .hidden = 4096, .heads = 32, .kv_heads = 8, .feed_forward = 14336, .vocabulary = 32000,
    .max_positions = 131072};
static const Decoder qwen2 = {
    .layers = 32, .hidden = 4096, .heads = 32, .kv_heads = 32, .feed_forward = 22016, .vocabulary = 151936,
    .max_positions = 32768, .qkv_bias = true};
static const Decoder qwen3 = {
    .layers = 32, .hidden = 4096, .heads = 32, .kv_heads = 32, .head_size = 128, .feed_forward = 22016,
    .vocabulary = 151936, .max_positions = 32768, .heeds_attention_bias = true, .normalizes_heads = true};
static const Decoder qwen3_moe = {
    .layers = 24, .hidden = 2048, .heads = 32, .kv_heads = 4, .feed_forward = 6144, .vocabulary = 151936,
    .max_positions = 32768, .heeds_attention_bias = true, .normalizes_heads = true};
static const Decoder qwen3_5 = {
    .layers = 32, .hidden = 4096, .heads = 16, .kv_heads = 4, .head_size = 256, .feed_forward = 12288,
    .vocabulary = 248320, .max_positions = 32768, .rope.share = 0.25, .heeds_attention_bias = true,
    .normalizes_heads = true, .gates_attention = true};
static const Decoder qwen3_5_moe = {
    .layers = 40, .hidden = 2048, .heads = 16, .kv_heads = 2, .head_size = 256, .feed_forward = 512,
    .feed_forward_key = "shared_expert_intermediate_size", .vocabulary = 248320, .max_positions = 32768,
    .rope.share = 0.25, .heeds_attention_bias = true, .normalizes_heads = true, .gates_attention = true};
static const Decoder ministral3 = {
    .layers = 34, .hidden = 4096, .heads = 32, .kv_heads = 8, .head_size = 128, .feed_forward = 14336,
    .vocabulary = 131072, .max_positions = 262144, .epsilon = 1e-5f, .rope.grows_queries = true,
    .rope.parameters = "{\"rope_type\": \"yarn\", \"rope_theta\": 1e6, \"factor\": 16, \"mscale\": 1,"
        " \"mscale_all_dim\": 1, \"original_max_position_embeddings\": 16384, \"llama_4_scaling_beta\": 0.1}"};
static const Decoder gpt_oss = {
    .layers = 36, .hidden = 2880, .heads = 64, .kv_heads = 8, .head_size = 64, .feed_forward = 2880,
    .vocabulary = 201088, .max_positions = 131072, .epsilon = 1e-5f, .heeds_attention_bias = true,
    .attention_bias = true, .rope.base = 150000,
    .rope.parameters = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false,"
        " \"original_max_position_embeddings\": 4096}"};
/* clang-format on */

static bool read_llama(const json_t *config, Architecture *model, Error *error) {
    return hf_config_decoder(config, llama, model, error);
}

static bool read_mistral(const json_t *config, Architecture *model, Error *error) {
    return hf_config_decoder(config, mistral, model, error) &&
           hf_config_windows(config, (Windows){.usual = 4096}, model, error);
}

static bool read_ministral3(const json_t *config, Architecture *model, Error *error) {
    return hf_config_decoder(config, ministral3, model, error) &&
           hf_config_windows(config, (Windows){0}, model, error);
}

/* It only wraps a text model, which has a type of its own. */
static bool read_mistral3(const json_t *config, Architecture *model, Error *error) {
    const char *type = json_member_string(config, "model_type") ?: "mistral";
    if (strcmp(type, "mistral") == 0)
        return read_mistral(config, model, error);
    if (strcmp(type, "ministral3") == 0)
        return read_ministral3(config, model, error);
    return fail(error, ERROR_INVALID,
                "text_config's model_type is %s; inside mistral3, only mistral and ministral3 are supported",
                type);
}

/* SmolVLM. */
static bool read_idefics3(const json_t *config, Architecture *model, Error *error) {
    const char *type = json_member_string(config, "model_type") ?: "llama";
    if (strcmp(type, "llama") == 0)
        return read_llama(config, model, error);
    return fail(error, ERROR_INVALID,
                "text_config's model_type is %s; inside idefics3, only llama is supported", type);
}

static bool read_gpt_oss(const json_t *config, Architecture *model, Error *error) {
    Glu glu = {.kind = GLU_CLAMPED, .slope = 1.702f, .limit = 7};
    model->naming = NAMING_GPT_OSS;
    if (!hf_config_decoder(config, gpt_oss, model, error) ||
        !hf_config_windows(config, (Windows){.usual = 128, .period = 2}, model, error) ||
        !json_read_number(config, "swiglu_alpha", 1e-3, 1e3, &glu.slope, error) ||
        !json_read_number(config, "swiglu_limit", 1e-3, 1e9, &glu.limit, error))
        return false;
    ExpertSpec experts = {
        .count = 128, .chosen = 4, .width = model->layers[0].feed_forward, .renormalizes = true};
    for (LayerSpec *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        layer->attention.has_sinks = true;
        layer->feed_forward = 0;
        layer->glu = glu;
    }
    return hf_config_experts(config, experts, model, error);
}

static bool read_qwen_windows(const json_t *config, int first_layer, Architecture *model, Error *error) {
    bool enabled = false;
    return json_read_boolean(config, "use_sliding_window", &enabled, error) &&
           hf_config_windows(config,
                             (Windows){.usual = 4096, .first_layer = first_layer, .disabled = !enabled},
                             model, error);
}

static bool read_dense_qwen(const json_t *config, Decoder decoder, Architecture *model, Error *error) {
    int first_layer = 28;
    return hf_config_decoder(config, decoder, model, error) &&
           json_read_integer(config, "max_window_layers", 0, INT_MAX, &first_layer, error) &&
           read_qwen_windows(config, first_layer, model, error);
}

static bool read_qwen2(const json_t *config, Architecture *model, Error *error) {
    return read_dense_qwen(config, qwen2, model, error);
}

static bool read_qwen3(const json_t *config, Architecture *model, Error *error) {
    return read_dense_qwen(config, qwen3, model, error);
}

static bool read_qwen3_moe(const json_t *config, Architecture *model, Error *error) {
    ExpertSpec experts = {.count = 128, .chosen = 8, .width = 768};
    if (!hf_config_decoder(config, qwen3_moe, model, error) || !read_qwen_windows(config, 0, model, error) ||
        !json_read_boolean(config, "norm_topk_prob", &experts.renormalizes, error) ||
        !hf_config_experts(config, experts, model, error) || !hf_config_dense_layers(config, model, error))
        return false;
    for (LayerSpec *layer = model->layers; layer < model->layers + model->layer_count; layer++)
        if (layer->experts.count > 0)
            layer->feed_forward = 0;
    return true;
}

static bool read_qwen_hybrid(const json_t *config, Decoder decoder, Architecture *model, Error *error) {
    model->zero_centred_norms = true;
    return hf_config_decoder(config, decoder, model, error) && hf_config_delta_net(config, model, error);
}

static bool read_qwen3_5(const json_t *config, Architecture *model, Error *error) {
    return read_qwen_hybrid(config, qwen3_5, model, error);
}

static bool read_qwen3_5_moe(const json_t *config, Architecture *model, Error *error) {
    ExpertSpec experts = {.count = 256, .chosen = 8, .width = 512, .renormalizes = true, .has_shared = true};
    return read_qwen_hybrid(config, qwen3_5_moe, model, error) &&
           hf_config_experts(config, experts, model, error);
}

typedef struct Family {
    const char *model_type;
    bool (*read)(const json_t *config, Architecture *model, Error *error);
    /* It is published inside a model that also sees, or alone as a model_type that ends in _text. */
    bool is_nested;
} Family;

static const Family families[] = {
    {.model_type = "llama", .read = read_llama},
    {.model_type = "mistral", .read = read_mistral},
    {.model_type = "ministral3", .read = read_ministral3},
    {.model_type = "mistral3", .read = read_mistral3, .is_nested = true},
    {.model_type = "qwen2", .read = read_qwen2},
    {.model_type = "qwen3", .read = read_qwen3},
    {.model_type = "qwen3_moe", .read = read_qwen3_moe},
    {.model_type = "qwen3_5", .read = read_qwen3_5, .is_nested = true},
    {.model_type = "qwen3_5_moe", .read = read_qwen3_5_moe, .is_nested = true},
    {.model_type = "gemma4", .read = hf_config_gemma4, .is_nested = true},
    {.model_type = "gemma4_unified", .read = hf_config_gemma4_unified, .is_nested = true},
    {.model_type = "idefics3", .read = read_idefics3, .is_nested = true},
    {.model_type = "gpt_oss", .read = read_gpt_oss},
};

static bool is_of_family(const Family *family, const char *type, const char *class) {
    size_t length = strlen(family->model_type);
    if (strncmp(type, family->model_type, length) != 0)
        return false;
    bool has_type = type[length] == '\0' || (family->is_nested && strcmp(type + length, "_text") == 0);
    return has_type && (!class || strstr(class, "ForCausalLM") ||
                        (family->is_nested && strstr(class, "ForConditionalGeneration")));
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

bool hf_config_architecture(const json_t *config, Architecture *architecture, Error *error) {
    const Family *family = find_family(config, error);
    if (!family)
        return false;
    *architecture = (Architecture){.family = family->model_type};
    /* Where both levels have a key, the outer one counts. */
    return family->read(family->is_nested ? hf_config_text(config) : config, architecture, error) &&
           json_read_boolean(config, "tie_word_embeddings", &architecture->tied, error) &&
           hf_config_quantisation(config, &architecture->quantisation, error);
}
