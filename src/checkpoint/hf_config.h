/* Reading config.json and generation_config.json as transformers does, and refusing what would run wrongly.
 */
#pragma once

#include "tpd/checkpoint.h"

/* The settings of the language model: text_config, or else all. */
const json_t *hf_config_text(const json_t *config);

/* Fills in all but `stored_type`, which only the tensors know. */
bool hf_config_architecture(const json_t *config, Architecture *architecture, Error *error);
/* `generation` is an empty object for a model without that file. */
bool hf_config_generation(const json_t *config, const json_t *generation, int vocabulary,
                          GenerationDefaults *defaults, Error *error);

/* ---- The parts of which families.c makes a family's reader */

/* A size from 1 to `most`. An absent key leaves its value alone. */
typedef struct SizeKey {
    const char *key;
    int *value;
    int most;
} SizeKey;

bool hf_config_sizes(const json_t *config, const SizeKey *keys, size_t count, Error *error);

/* Of one RoPE table. Each may be 0. */
typedef struct RopeDefaults {
    double share;           /* of a head, in a family where RoPE need not turn all of it */
    float base;             /* 0 is 10,000 */
    const char *parameters; /* JSON, in place of an absent rope_parameters */
    const char *layer_type; /* the member of those that counts, in a family with one for each type */
    bool grows_queries;     /* heeds llama_4_scaling_beta */
} RopeDefaults;

/* The layers that have a window where layer_types is absent, and its size where sliding_window is. */
typedef struct Windows {
    int usual;
    int first_layer;
    int period; /* if not 0, every so-manyth layer has none */
    bool disabled;
} Windows;

/* A family's defaults for absent keys. A `kv_heads` or `head_size` of 0 follows from the other sizes. */
typedef struct Decoder {
    int layers, hidden, heads, kv_heads, head_size, feed_forward, vocabulary, max_positions;
    const char *feed_forward_key; /* NULL is intermediate_size */
    const char *activation_key;   /* NULL is hidden_act */
    GluKind glu;
    float epsilon; /* 0 is 1e-6 */
    RopeDefaults rope;
    bool qkv_bias;             /* always */
    bool heeds_attention_bias; /* which puts one on all four projections */
    bool attention_bias;       /* that key's default */
    bool normalizes_heads;
    bool gates_attention;
} Decoder;

/* Makes every layer attend to all positions, and gives it a dense MLP. The others then change some layers. */
bool hf_config_decoder(const json_t *config, Decoder decoder, Architecture *model, Error *error);
bool hf_config_check_heads(int heads, int kv_heads, int head_size, Error *error);
/* Gives sliding_window to the layers that layer_types names. */
bool hf_config_windows(const json_t *config, Windows windows, Architecture *model, Error *error);
/* Gives experts to every layer. `experts` has the defaults, or 0 for a size that has none. */
bool hf_config_experts(const json_t *config, ExpertSpec experts, Architecture *model, Error *error);
/* Makes the layers dense again that decoder_sparse_step and mlp_only_layers name. */
bool hf_config_dense_layers(const json_t *config, Architecture *model, Error *error);
/* Replaces attention with Gated DeltaNet as layer_types or full_attention_interval say. */
bool hf_config_delta_net(const json_t *config, Architecture *model, Error *error);
/* Adds a table to the model. */
bool hf_config_rope(const json_t *config, int head_size, RopeDefaults defaults, Architecture *model,
                    Error *error);
bool hf_config_quantisation(const json_t *config, Quantisation *quantisation, Error *error);

/* ---- gemma.c: two families' readers */

bool hf_config_gemma4(const json_t *config, Architecture *model, Error *error);
bool hf_config_gemma4_unified(const json_t *config, Architecture *model, Error *error);
