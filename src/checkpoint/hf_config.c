/* The keys of config.json that several families read alike. */
#include "checkpoint/hf_config.h"

#include <limits.h>
#include <string.h>

#include "checkpoint/bounds.h"

const json_t *hf_config_text(const json_t *config) {
    const json_t *nested = json_member(config, "text_config");
    return json_is_object(nested) ? nested : config;
}

/* For the keys where null means "none" and absence means the family's default. */
static int default_unless_null(const json_t *object, const char *key, int value) {
    return json_is_null(json_object_get(object, key)) ? 0 : value;
}

static bool read_activation(const json_t *config, const char *key, GluKind *glu, Error *error) {
    const char *name = json_member_string(config, key);
    if (!name)
        return true;
    if (strcmp(name, "silu") == 0 || strcmp(name, "swish") == 0)
        *glu = GLU_SILU;
    else if (strcmp(name, "gelu_pytorch_tanh") == 0)
        *glu = GLU_GELU;
    else
        return fail(error, ERROR_INVALID,
                    "the activation %s is not supported; silu and gelu_pytorch_tanh are", name);
    return true;
}

static bool check_features(const json_t *config, Error *error) {
    if (json_is_true(json_member(config, "mlp_bias")))
        return fail(error, ERROR_INVALID, "mlp_bias is not supported");
    if (json_is_false(json_member(config, "attn_output_gate")))
        return fail(error, ERROR_INVALID, "attention without attn_output_gate is not supported");
    return true;
}

bool hf_config_sizes(const json_t *config, const SizeKey *keys, size_t count, Error *error) {
    for (size_t i = 0; i < count; i++)
        if (!json_read_integer(config, keys[i].key, 1, keys[i].most, keys[i].value, error))
            return false;
    return true;
}

bool hf_config_check_heads(int heads, int kv_heads, int head_size, Error *error) {
    if (heads % kv_heads != 0)
        return fail(error, ERROR_INVALID,
                    "num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)", heads,
                    kv_heads);
    if (head_size < 2 || head_size > MODEL_MAX_HEAD_SIZE || head_size % 2 != 0)
        return fail(error, ERROR_INVALID, "the head size (%d) must be even and from 2 to %d", head_size,
                    MODEL_MAX_HEAD_SIZE);
    return true;
}

static bool read_sizes(const json_t *config, Decoder *sizes, Error *error) {
    sizes->kv_heads = default_unless_null(config, "num_key_value_heads", sizes->kv_heads);
    sizes->head_size = default_unless_null(config, "head_dim", sizes->head_size);
    const SizeKey keys[] = {
        {"num_hidden_layers", &sizes->layers, MODEL_MAX_LAYERS},
        {"hidden_size", &sizes->hidden, MODEL_MAX_WIDTH},
        {sizes->feed_forward_key ?: "intermediate_size", &sizes->feed_forward, MODEL_MAX_WIDTH},
        {"num_attention_heads", &sizes->heads, MODEL_MAX_HEADS},
        {"num_key_value_heads", &sizes->kv_heads, MODEL_MAX_HEADS},
        {"head_dim", &sizes->head_size, MODEL_MAX_HEAD_SIZE},
        {"vocab_size", &sizes->vocabulary, MODEL_MAX_VOCABULARY},
        {"max_position_embeddings", &sizes->max_positions, MODEL_MAX_POSITIONS},
    };
    if (!hf_config_sizes(config, keys, COUNT_OF(keys), error))
        return false;

    if (sizes->kv_heads == 0)
        sizes->kv_heads = sizes->heads;
    if (sizes->head_size == 0)
        sizes->head_size = sizes->hidden / sizes->heads;
    return hf_config_check_heads(sizes->heads, sizes->kv_heads, sizes->head_size, error);
}

bool hf_config_decoder(const json_t *config, Decoder decoder, Architecture *model, Error *error) {
    bool attention_bias = decoder.attention_bias;
    model->epsilon = decoder.epsilon > 0 ? decoder.epsilon : 1e-6f;
    if (!check_features(config, error) ||
        !read_activation(config, decoder.activation_key ?: "hidden_act", &decoder.glu, error) ||
        !json_read_boolean(config, "attention_bias", &attention_bias, error) ||
        !read_sizes(config, &decoder, error) ||
        !json_read_number(config, "rms_norm_eps", 0, 1, &model->epsilon, error) ||
        !json_read_boolean(config, "tie_word_embeddings", &model->tied, error))
        return false;
    model->layer_count = decoder.layers;
    model->hidden = decoder.hidden;
    model->vocabulary = decoder.vocabulary;
    model->max_positions = decoder.max_positions;

    const AttentionSpec attention = {
        .heads = decoder.heads,
        .kv_heads = decoder.kv_heads,
        .head_size = decoder.head_size,
        .rope = model->rope_count,
        .qkv_bias = decoder.qkv_bias || (attention_bias && decoder.heeds_attention_bias),
        .output_bias = attention_bias && decoder.heeds_attention_bias,
        .normalizes_heads = decoder.normalizes_heads,
        .gated = decoder.gates_attention,
    };
    for (int layer = 0; layer < model->layer_count; layer++)
        model->layers[layer] = (LayerSpec){.mixer = MIXER_ATTENTION,
                                           .attention = attention,
                                           .feed_forward = decoder.feed_forward,
                                           .glu.kind = decoder.glu};
    return hf_config_rope(config, decoder.head_size, decoder.rope, model, error);
}

/* ---- Mixers */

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

bool hf_config_windows(const json_t *config, Windows windows, Architecture *model, Error *error) {
    int window = windows.disabled ? 0 : default_unless_null(config, "sliding_window", windows.usual);
    if (!windows.disabled &&
        !json_read_integer(config, "sliding_window", 1, MODEL_MAX_POSITIONS, &window, error))
        return false;

    bool slides[MODEL_MAX_LAYERS];
    for (int layer = 0; layer < model->layer_count; layer++)
        slides[layer] =
            layer >= windows.first_layer && (windows.period == 0 || (layer + 1) % windows.period != 0);
    if (!read_layer_types(config, "sliding_attention", model->layer_count, slides, error))
        return false;
    for (int layer = 0; layer < model->layer_count; layer++)
        model->layers[layer].attention.window = slides[layer] ? window : 0;
    return true;
}

bool hf_config_delta_net(const json_t *config, Architecture *model, Error *error) {
    RecurrenceSpec sizes = {
        .key_heads = 16, .value_heads = 32, .key_size = 128, .value_size = 128, .taps = 4};
    int interval = 4;
    const SizeKey keys[] = {
        {"linear_num_key_heads", &sizes.key_heads, MODEL_MAX_HEADS},
        {"linear_num_value_heads", &sizes.value_heads, MODEL_MAX_HEADS},
        {"linear_key_head_dim", &sizes.key_size, MODEL_MAX_HEAD_SIZE},
        {"linear_value_head_dim", &sizes.value_size, MODEL_MAX_HEAD_SIZE},
        {"linear_conv_kernel_dim", &sizes.taps, MODEL_MAX_TAPS},
        {"full_attention_interval", &interval, INT_MAX},
    };
    if (!hf_config_sizes(config, keys, COUNT_OF(keys), error))
        return false;
    if (sizes.value_heads % sizes.key_heads != 0)
        return fail(error, ERROR_INVALID,
                    "linear_num_value_heads (%d) is not a multiple of linear_num_key_heads (%d)",
                    sizes.value_heads, sizes.key_heads);

    bool recurs[MODEL_MAX_LAYERS], any_attends = false;
    for (int layer = 0; layer < model->layer_count; layer++)
        recurs[layer] = (layer + 1) % interval != 0;
    if (!read_layer_types(config, "linear_attention", model->layer_count, recurs, error))
        return false;
    for (int layer = 0; layer < model->layer_count; layer++) {
        any_attends |= !recurs[layer];
        if (!recurs[layer])
            continue;
        model->layers[layer].mixer = MIXER_DELTA_NET;
        model->layers[layer].attention = (AttentionSpec){0};
        model->layers[layer].recurrence = sizes;
    }
    return any_attends ||
           fail(error, ERROR_INVALID, "a model without a full_attention layer is not supported");
}

/* ---- Experts */

bool hf_config_experts(const json_t *config, ExpertSpec experts, Architecture *model, Error *error) {
    const SizeKey keys[] = {
        {"num_experts", &experts.count, MODEL_MAX_EXPERTS},
        {"num_local_experts", &experts.count, MODEL_MAX_EXPERTS},
        {"num_experts_per_tok", &experts.chosen, MODEL_MAX_EXPERTS},
        {"top_k_experts", &experts.chosen, MODEL_MAX_EXPERTS},
        {"expert_intermediate_size", &experts.width, MODEL_MAX_EXPERT_WIDTH},
        {"moe_intermediate_size", &experts.width, MODEL_MAX_EXPERT_WIDTH},
    };
    if (!hf_config_sizes(config, keys, COUNT_OF(keys), error))
        return false;
    if (experts.count == 0 || experts.chosen == 0 || experts.width == 0)
        return fail(error, ERROR_INVALID,
                    "experts need num_experts, top_k_experts and moe_intermediate_size");
    if (experts.width > MODEL_MAX_EXPERT_WIDTH)
        return fail(error, ERROR_INVALID, "an expert's width (%d) is more than %d", experts.width,
                    MODEL_MAX_EXPERT_WIDTH);
    if (experts.chosen > experts.count)
        return fail(error, ERROR_INVALID, "num_experts_per_tok (%d) is more than num_experts (%d)",
                    experts.chosen, experts.count);

    for (int layer = 0; layer < model->layer_count; layer++)
        model->layers[layer].experts = experts;
    return true;
}

bool hf_config_dense_layers(const json_t *config, Architecture *model, Error *error) {
    int step = 1;
    if (!json_read_integer(config, "decoder_sparse_step", 1, INT_MAX, &step, error))
        return false;
    for (int layer = 0; layer < model->layer_count; layer++)
        if ((layer + 1) % step != 0)
            model->layers[layer].experts = (ExpertSpec){0};

    const json_t *dense = json_member(config, "mlp_only_layers");
    bool valid = !dense || json_is_array(dense);
    for (size_t i = 0; valid && i < json_array_size(dense); i++) {
        valid = json_is_integer(json_array_get(dense, i));
        json_int_t layer = json_integer_value(json_array_get(dense, i));
        if (layer >= 0 && layer < model->layer_count)
            model->layers[layer].experts = (ExpertSpec){0};
    }
    return valid || fail(error, ERROR_INVALID, "mlp_only_layers must be a list of integers");
}
