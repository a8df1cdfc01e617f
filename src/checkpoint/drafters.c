#include "checkpoint/drafters.h"

#include <string.h>

#include "checkpoint/bounds.h"
#include "checkpoint/hf_config.h"

enum {
    USUAL_MTP_DRAFTS = 3,
    MAX_CONVOLUTION_TAPS = 8,
    MAX_SELECTOR_RANK = 4096,
};

/* ---- Multi-token prediction: one more layer of full attention, in the model's own files */

static const LayerSpec *find_attending(const Architecture *model) {
    const LayerSpec *layer = model->layers;
    while (layer->mixer != MIXER_ATTENTION)
        layer++;
    return layer;
}

bool drafter_has_mtp(const json_t *config, const Architecture *model) {
    const json_t *text = hf_config_text(config);
    return strstr(model->family, "qwen3_5") && model->layer_count < MODEL_MAX_LAYERS &&
           json_integer_value(json_member(text, "mtp_num_hidden_layers")) == 1 &&
           !json_is_true(json_member(text, "mtp_use_dedicated_embeddings"));
}

void drafter_add_mtp(Architecture *model) {
    model->layers[model->layer_count++] = *find_attending(model);
    model->drafter = (DrafterSpec){
        .kind = DRAFTER_MTP,
        .layer_count = 1,
        .usual_drafts = USUAL_MTP_DRAFTS,
        .epsilon = model->epsilon,
        .joined = 2,
    };
}

/* ---- DFlash: Qwen3's layers, in a folder of their own */

/* Any other key may change what the drafter computes. */
static bool check_keys(const json_t *own, Error *error) {
    static const char *const known[] = {"block_size",    "mask_token_id",    "target_layer_ids",
                                        "causal",        "conv_kernel_size", "conv_group_size",
                                        "selector_rank", "selector_top_k"};
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)own, key, value) {
        size_t i = 0;
        while (i < COUNT_OF(known) && strcmp(known[i], key) != 0)
            i++;
        if (i == COUNT_OF(known) && !json_is_null(value))
            return fail(error, ERROR_INVALID, "dflash_config has %.100s, which tpd does not support", key);
    }
    return true;
}

static bool read_taps(const json_t *own, DrafterSpec *spec, Error *error) {
    const json_t *ids = json_member(own, "target_layer_ids");
    spec->joined = (int)MIN(json_array_size(ids), (size_t)DRAFTER_MAX_TAPS + 1);
    bool is_valid = spec->joined > 0 && spec->joined <= DRAFTER_MAX_TAPS;
    for (int i = 0; is_valid && i < spec->joined; i++) {
        json_int_t id = json_integer_value(json_array_get(ids, i));
        is_valid = json_is_integer(json_array_get(ids, i)) && id >= 0 && id < MODEL_MAX_LAYERS;
        spec->taps[i] = (int)id;
    }
    return is_valid || fail(error, ERROR_INVALID, "dflash_config's target_layer_ids must list 1 to %d layers",
                            DRAFTER_MAX_TAPS);
}

/* What DFlash2 adds. */
static bool read_refinements(const json_t *own, int hidden, DrafterSpec *spec, Error *error) {
    if (!json_read_integer(own, "conv_kernel_size", 1, MAX_CONVOLUTION_TAPS, &spec->convolution_taps,
                           error) ||
        !json_read_integer(own, "conv_group_size", 1, hidden, &spec->convolution_group, error) ||
        !json_read_integer(own, "selector_rank", 1, MAX_SELECTOR_RANK, &spec->selector_rank, error) ||
        !json_read_integer(own, "selector_top_k", 1, MAX_TOP_LOGPROBS, &spec->candidates, error))
        return false;
    if (spec->convolution_taps > 0 && (spec->convolution_group == 0 || hidden % spec->convolution_group != 0))
        return fail(error, ERROR_INVALID, "conv_group_size must divide hidden_size (%d)", hidden);
    return (spec->selector_rank > 0) == (spec->candidates > 0) ||
           fail(error, ERROR_INVALID, "selector_rank and selector_top_k go together");
}

/* Unless a key says otherwise, only the layers with a window are causal within a block. */
static void read_causality(const json_t *config, const json_t *own, Architecture *drafter) {
    const json_t *causal = json_member(config, "is_causal") ?: json_member(own, "causal");
    for (LayerSpec *layer = drafter->layers; layer < drafter->layers + drafter->layer_count; layer++)
        layer->attention.sees_block = causal ? !json_is_true(causal) : layer->attention.window == 0;
}

static bool read_dflash(const json_t *config, Architecture *drafter, Error *error) {
    const json_t *own = json_member(config, "dflash_config");
    const char *type = json_member_string(config, "model_type");
    if (!json_is_object(own))
        return fail(
            error, ERROR_INVALID,
            "it has no dflash_config; the drafters that tpd runs are Gemma 4's assistants, and DFlash and "
            "DFlash2 in their authors' format");
    if (type && strcmp(type, "qwen3") != 0)
        return fail(error, ERROR_INVALID, "model_type is %.100s; only drafters of type qwen3 are supported",
                    type);

    json_auto_t *plain = json_copy((json_t *)config);
    json_object_del(plain, "architectures");
    json_object_set_new(plain, "model_type", json_string("qwen3"));
    if (!check_keys(own, error) || !hf_config_architecture(plain, drafter, error))
        return false;

    DrafterSpec *spec = &drafter->drafter;
    *spec = (DrafterSpec){.kind = DRAFTER_DFLASH, .mask_token = NO_TOKEN};
    read_causality(config, own, drafter);
    if (!json_read_integer(config, "block_size", 2, MAX_DRAFTS + 1, &spec->block, error) ||
        !json_read_integer(own, "block_size", 2, MAX_DRAFTS + 1, &spec->block, error) ||
        !json_read_integer(own, "mask_token_id", 0, drafter->vocabulary - 1, &spec->mask_token, error) ||
        !json_read_integer(config, "num_target_layers", 1, MODEL_MAX_LAYERS, &spec->target_layers, error) ||
        !read_taps(own, spec, error) || !read_refinements(own, drafter->hidden, spec, error))
        return false;
    spec->usual_drafts = spec->block - 1;
    return (spec->block > 0 && spec->mask_token != NO_TOKEN) ||
           fail(error, ERROR_INVALID, "it needs a block_size and a mask_token_id");
}

static bool check_dflash_fit(const Architecture *model, const Architecture *drafter, Error *error) {
    const DrafterSpec *spec = &drafter->drafter;
    if (!drafter_check_same("hidden_size", drafter->hidden, model->hidden, error) ||
        !drafter_check_same("num_target_layers", spec->target_layers ?: model->layer_count,
                            model->layer_count, error))
        return false;
    for (int i = 0; i < spec->joined; i++)
        if (spec->taps[i] >= model->layer_count - 1)
            return fail(error, ERROR_INVALID,
                        "its target_layer_ids have %d, but of this model's layers it can read only 0 to %d",
                        spec->taps[i], model->layer_count - 2);
    return true;
}

/* ---- Any drafter with a folder */

bool drafter_is_declared(const json_t *config) {
    return assistant_is_declared(config) || json_is_object(json_member(config, "dflash_config"));
}

bool drafter_read(const json_t *config, Architecture *drafter, Error *error) {
    if (!(assistant_is_declared(config) ? assistant_read : read_dflash)(config, drafter, error))
        return false;
    drafter->drafter.layer_count = drafter->layer_count;
    drafter->drafter.epsilon = drafter->epsilon;
    drafter->drafter.quantised_types = drafter->quantisation.types;
    return !drafter->quantisation.has_order ||
           fail(error, ERROR_INVALID, "activation order (desc_act) is not supported in a drafter");
}

bool drafter_check_same(const char *key, int drafter, int model, Error *error) {
    return drafter == model ||
           fail(error, ERROR_INVALID, "it is for another model: its %s is %d, and this model's is %d", key,
                drafter, model);
}

bool drafter_add(Architecture *model, const Architecture *drafter, Error *error) {
    bool assists = drafter->drafter.kind == DRAFTER_ASSISTANT;
    if (!(assists ? assistant_check_fit : check_dflash_fit)(model, drafter, error) ||
        !drafter_check_same("vocab_size", drafter->vocabulary, model->vocabulary, error))
        return false;
    if (model->layer_count + drafter->layer_count > MODEL_MAX_LAYERS)
        return fail(error, ERROR_INVALID, "with the model's, it has more than %d layers", MODEL_MAX_LAYERS);
    for (int i = 0; i < drafter->layer_count; i++) {
        model->layers[model->layer_count] = drafter->layers[i];
        model->layers[model->layer_count++].attention.rope += model->rope_count;
    }
    for (int i = 0; i < drafter->rope_count; i++)
        model->ropes[model->rope_count++] = drafter->ropes[i];
    model->drafter = drafter->drafter;
    return true;
}
