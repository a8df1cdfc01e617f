/* Gemma 4's config.json. Its layers are of two kinds, windowed and global, which differ in their heads and in
 * their RoPE. */
#include <stdlib.h>
#include <string.h>

#include "checkpoint/bounds.h"
#include "checkpoint/hf_config.h"

static const char usual_ropes[] =
    "{\"sliding_attention\": {\"rope_theta\": 1e4},"
    " \"full_attention\": {\"rope_theta\": 1e6, \"rope_type\": \"proportional\","
    " \"partial_rotary_factor\": 0.25}}";

/* clang-format off */
static const Decoder gemma4 = {
    .layers = 30, .hidden = 2304, .heads = 8, .kv_heads = 4, .head_size = 256, .feed_forward = 9216,
    .vocabulary = 262144, .max_positions = 131072, .activation_key = "hidden_activation", .glu = GLU_GELU,
    .rope = {.parameters = usual_ropes, .layer_type = "sliding_attention"}, .heeds_attention_bias = true,
    .normalizes_heads = true};
/* clang-format on */

static bool check_features(const json_t *config, int input_width, Error *error) {
    int sharing_layers = 0;
    if (!json_read_integer(config, "hidden_size_per_layer_input", 0, MODEL_MAX_WIDTH, &input_width, error) ||
        !json_read_integer(config, "num_kv_shared_layers", 0, MODEL_MAX_LAYERS, &sharing_layers, error))
        return false;
    if (input_width > 0 || sharing_layers > 0)
        return fail(error, ERROR_INVALID,
                    "%s, as in Gemma 4 E2B and E4B, is not supported; the 12B, 26B-A4B and 31B run",
                    input_width > 0 ? "hidden_size_per_layer_input" : "num_kv_shared_layers");
    const char *both_ways = json_member_string(config, "use_bidirectional_attention");
    if (both_ways && strcmp(both_ways, "vision") != 0)
        return fail(error, ERROR_INVALID, "use_bidirectional_attention \"%s\" is not supported", both_ways);
    return true;
}

static bool read_heads(const json_t *place, const char *size_key, const char *count_key, AttentionSpec *heads,
                       Error *error) {
    return json_read_integer(place, size_key, 2, MODEL_MAX_HEAD_SIZE, &heads->head_size, error) &&
           (!count_key || json_read_integer(place, count_key, 1, MODEL_MAX_HEADS, &heads->kv_heads, error));
}

/* transformers saves the global layers' heads as each layer's exceptions, under its number. */
static bool read_exceptions(json_t *exceptions, const Architecture *model, AttentionSpec *global,
                            Error *error) {
    int excepted = 0, global_layers = 0;
    for (int layer = 0; layer < model->layer_count; layer++)
        global_layers += model->layers[layer].attention.window == 0;

    const json_t *first = json_object_iter_value(json_object_iter(exceptions)), *own;
    size_t known = !!json_member(first, "head_dim") + !!json_member(first, "num_key_value_heads");
    const char *number;
    json_object_foreach (exceptions, number, own) {
        char *end;
        long layer = strtol(number, &end, 10);
        excepted += end != number && !*end && layer >= 0 && layer < model->layer_count &&
                    model->layers[layer].attention.window == 0 && json_equal(own, first);
    }
    if (first && (excepted != global_layers || json_object_size(exceptions) != (size_t)global_layers ||
                  json_object_size(first) != known))
        return fail(error, ERROR_INVALID,
                    "per_layer_config may only give all full_attention layers one head_dim and one "
                    "num_key_value_heads");
    return read_heads(first, "head_dim", "num_key_value_heads", global, error);
}

static bool read_global_heads(const json_t *config, const Architecture *model, AttentionSpec *global,
                              Error *error) {
    json_t *exceptions = NULL;
    if (!json_read_boolean(config, "attention_k_eq_v", &global->values_are_keys, error) ||
        !json_read_object(config, "per_layer_config", &exceptions, error))
        return false;
    if (exceptions)
        return read_exceptions(exceptions, model, global, error);
    global->head_size = 512;
    return read_heads(config, "global_head_dim",
                      global->values_are_keys ? "num_global_key_value_heads" : NULL, global, error);
}

static bool read_attention(const json_t *config, int window, Architecture *model, Error *error) {
    if (!hf_config_windows(config, (Windows){.usual = window, .period = 6}, model, error))
        return false;
    if (json_is_null(json_object_get(config, "sliding_window")))
        return fail(error, ERROR_INVALID, "sliding_window must be a number");
    /* transformers makes the last layer global, whatever layer_types says. */
    AttentionSpec *last = &model->layers[model->layer_count - 1].attention;
    last->window = 0;

    AttentionSpec global = *last;
    global.rope = model->rope_count;
    RopeDefaults rope = {.parameters = usual_ropes, .layer_type = "full_attention"};
    if (!read_global_heads(config, model, &global, error) ||
        !hf_config_check_heads(global.heads, global.kv_heads, global.head_size, error) ||
        !hf_config_rope(config, global.head_size, rope, model, error))
        return false;
    for (LayerSpec *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        if (layer->attention.window == 0)
            layer->attention = global;
        layer->attention.score_scale = 1;
        layer->attention.normalizes_values = true;
    }
    return true;
}

static bool read_experts(const json_t *config, Architecture *model, Error *error) {
    bool enabled = false;
    if (!json_read_boolean(config, "enable_moe_block", &enabled, error))
        return false;
    ExpertSpec experts = {.renormalizes = true, .beside_mlp = true};
    return !enabled || hf_config_experts(config, experts, model, error);
}

/* The two model types differ only in their defaults. */
static bool read_gemma(const json_t *config, Decoder decoder, int window, int input_width,
                       Architecture *model, Error *error) {
    model->naming = NAMING_GEMMA;
    model->tied = model->scales_embedding = true;
    if (!check_features(config, input_width, error) || !hf_config_decoder(config, decoder, model, error) ||
        !json_read_number(config, "final_logit_softcapping", 1e-3, 1e9, &model->logit_cap, error) ||
        !read_attention(config, window, model, error) || !read_experts(config, model, error))
        return false;
    for (LayerSpec *layer = model->layers; layer < model->layers + model->layer_count; layer++)
        layer->has_post_norms = true;
    return true;
}

bool hf_config_gemma4(const json_t *config, Architecture *model, Error *error) {
    return read_gemma(config, gemma4, 512, 256, model, error);
}

bool hf_config_gemma4_unified(const json_t *config, Architecture *model, Error *error) {
    Decoder decoder = gemma4;
    decoder.max_positions = 262144;
    return read_gemma(config, decoder, 1024, 0, model, error);
}
