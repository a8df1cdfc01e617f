/* tool_describe MODEL: prints what the checkpoint module makes of a folder or a cached name, as JSON. */
#include <stdio.h>

#include "tpd/checkpoint.h"

static json_t *describe(const Checkpoint *checkpoint) {
    static const char *const type_names[] = {[TYPE_F32] = "f32", [TYPE_F16] = "f16", [TYPE_BF16] = "bf16"};
    const Architecture *model = checkpoint_architecture(checkpoint);
    const GenerationDefaults *defaults = checkpoint_generation_defaults(checkpoint);
    json_t *windows = json_array(), *frequencies = json_array(), *end_tokens = json_array();
    AUTO_BUFFER layers = {0}; /* r recurs and a attends; a capital has experts */
    AttentionSpec attention = {0};
    for (int i = 0; i < model->layer_count; i++) {
        const LayerSpec *layer = &model->layers[i];
        attention = layer->mixer == MIXER_ATTENTION ? layer->attention : attention;
        json_array_append_new(windows, json_integer(layer->attention.window));
        buffer_append_byte(&layers,
                           (layer->experts.count > 0 ? "AR" : "ar")[layer->mixer == MIXER_DELTA_NET]);
    }
    const RopeTable *rope = &model->ropes[attention.rope];
    Progress progress = {0};
    uint64_t digest = 0;
    Error error;
    bool has_digest = checkpoint_digest(checkpoint, &progress, &digest, &error);
    for (int i = 0; i < rope->rotary / 2; i++)
        json_array_append_new(frequencies, json_real(rope->frequencies[i]));
    for (int i = 0; i < defaults->end_token_count; i++)
        json_array_append_new(end_tokens, json_integer(defaults->end_tokens[i]));

    const struct {
        const char *key;
        json_t *value;
    } facts[] = {
        {"folder", json_string(checkpoint_folder(checkpoint))},
        {"fingerprint", json_integer((json_int_t)checkpoint_fingerprint(checkpoint))},
        {"type", json_string(type_names[model->stored_type])},
        {"heads", json_integer(attention.heads)},
        {"kv_heads", json_integer(attention.kv_heads)},
        {"head_size", json_integer(attention.head_size)},
        {"max_positions", json_integer(model->max_positions)},
        {"tied", json_boolean(model->tied)},
        {"digest", has_digest ? json_integer((json_int_t)digest) : json_null()},
        {"layers", json_string(layers.data)},
        {"amplitude", json_real(rope->amplitude)},
        {"windows", windows},
        {"frequencies", frequencies},
        {"end_tokens", end_tokens},
        {"temperature", json_real(defaults->sampling.temperature)},
        {"top_p", json_real(defaults->sampling.top_p)},
        {"min_p", json_real(defaults->sampling.min_p)},
        {"top_k", json_integer(defaults->sampling.top_k)},
    };
    json_t *description = json_object();
    for (size_t i = 0; i < COUNT_OF(facts); i++)
        json_object_set_new(description, facts[i].key, facts[i].value);
    return description;
}

int main(int argc, char **argv) {
    Error error;
    AUTO_FREE char *folder = checkpoint_locate(argc == 2 ? argv[1] : "", &error);
    Checkpoint *checkpoint = folder ? checkpoint_open(folder, &error) : NULL;
    if (!checkpoint) {
        fputs(error.message, stderr);
        return error_exit_code(&error);
    }
    json_auto_t *description = describe(checkpoint);
    checkpoint_close(checkpoint);
    return json_dumpf(description, stdout, 0);
}
