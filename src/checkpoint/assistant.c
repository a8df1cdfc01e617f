/* Gemma 4's assistant: a small Gemma whose layers have no keys and values, in a folder of its own. */
#include <string.h>

#include "checkpoint/bounds.h"
#include "checkpoint/drafters.h"
#include "checkpoint/hf_config.h"

enum {
    USUAL_ASSISTANT_DRAFTS = 4,
    HIDDEN_MULTIPLE = 8, /* which GPU kernels want */
};

typedef struct AssistantType {
    const char *model_type;
    const char *family; /* whose reader takes its text_config */
    int usual_backbone;
} AssistantType;

static const AssistantType *find_type(const json_t *config) {
    static const AssistantType types[] = {
        {"gemma4_assistant", "gemma4", 1536},
        {"gemma4_unified_assistant", "gemma4_unified", 3840},
    };
    const char *name = json_member_string(config, "model_type");
    for (size_t i = 0; name && i < COUNT_OF(types); i++)
        if (strcmp(name, types[i].model_type) == 0)
            return &types[i];
    return NULL;
}

bool assistant_is_declared(const json_t *config) {
    return find_type(config) != NULL;
}

/* As if it were a model of its family. */
static bool read_layers(const json_t *config, Architecture *drafter, Error *error) {
    json_auto_t *plain = json_deep_copy(config);
    json_t *text = json_object_get(plain, "text_config");
    int sharing = 0;
    if (!json_is_object(text))
        return fail(error, ERROR_INVALID, "an assistant needs a text_config");
    if (!json_read_integer(text, "num_kv_shared_layers", 0, MODEL_MAX_LAYERS, &sharing, error))
        return false;
    json_object_del(text, "num_kv_shared_layers");
    json_object_del(text, "tie_word_embeddings"); /* only the outer key counts */
    json_object_del(plain, "architectures");
    json_object_set_new(plain, "model_type", json_string(find_type(config)->family));
    if (!hf_config_architecture(plain, drafter, error))
        return false;
    return sharing == 0 || sharing == drafter->layer_count ||
           fail(error, ERROR_INVALID, "num_kv_shared_layers is %d, but all %d of an assistant's layers share",
                sharing, drafter->layer_count);
}

bool assistant_read(const json_t *config, Architecture *drafter, Error *error) {
    int backbone = find_type(config)->usual_backbone;
    bool is_ordered = false;
    if (!json_read_integer(config, "backbone_hidden_size", 1, MODEL_MAX_WIDTH, &backbone, error) ||
        !json_read_boolean(config, "use_ordered_embeddings", &is_ordered, error))
        return false;
    if (is_ordered)
        return fail(error, ERROR_INVALID,
                    "use_ordered_embeddings, as in the assistants of Gemma 4 E2B and E4B, is not supported");
    if (!read_layers(config, drafter, error))
        return false;
    if (drafter->layers[0].experts.count > 0)
        return fail(error, ERROR_INVALID, "enable_moe_block is not supported in an assistant");
    if (drafter->hidden > backbone || drafter->hidden % HIDDEN_MULTIPLE != 0)
        return fail(error, ERROR_INVALID,
                    "hidden_size (%d) must be a multiple of %d, and at most backbone_hidden_size (%d)",
                    drafter->hidden, HIDDEN_MULTIPLE, backbone);

    for (int layer = 0; layer < drafter->layer_count; layer++)
        drafter->layers[layer].attention.only_reads = true;
    drafter->drafter = (DrafterSpec){
        .kind = DRAFTER_ASSISTANT,
        .usual_drafts = USUAL_ASSISTANT_DRAFTS,
        .joined = 2,
        .hidden = drafter->hidden,
        .target_hidden = backbone,
    };
    return true;
}

static bool check_heads(const Architecture *model, AttentionSpec own, Error *error) {
    const char *type = own.window > 0 ? "sliding_attention" : "full_attention";
    int source = lending_layer(model, own);
    if (source < 0)
        return fail(error, ERROR_INVALID, "it is for another model: this one has no %s layer", type);
    AttentionSpec lent = model->layers[source].attention;
    return (drafter_check_same("sliding_window", own.window, lent.window, error) &&
            drafter_check_same("head size", own.head_size, lent.head_size, error) &&
            drafter_check_same("number of KV heads", own.kv_heads, lent.kv_heads, error)) ||
           fail_in(error, "%s", type);
}

bool assistant_check_fit(const Architecture *model, const Architecture *drafter, Error *error) {
    if (model->naming != NAMING_GEMMA)
        return fail(error, ERROR_INVALID, "it is an assistant for Gemma 4, and this model's type is %s",
                    model->family);
    if (!drafter_check_same("backbone_hidden_size", drafter->drafter.target_hidden, model->hidden, error))
        return false;
    for (int layer = 0; layer < drafter->layer_count; layer++)
        if (!check_heads(model, drafter->layers[layer].attention, error))
            return false;
    return true;
}
