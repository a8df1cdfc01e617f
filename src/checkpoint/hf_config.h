/* Reading config.json and generation_config.json as transformers does, and refusing what would run wrongly.
 */
#pragma once

#include "tpd/checkpoint.h"

/* The settings of the language model: text_config, or else all. */
const json_t *hf_config_text(const json_t *config);
const json_t *hf_config_quantisation_settings(const json_t *config); /* or NULL */

/* Fills in all but `stored_type`, which only the tensors know. */
bool hf_config_architecture(const json_t *config, Architecture *architecture, Error *error);
/* `generation` is an empty object for a model without that file. */
bool hf_config_generation(const json_t *config, const json_t *generation, int vocabulary,
                          GenerationDefaults *defaults, Error *error);

/* ---- The parts of which families.c makes a family's reader */

/* A family's defaults for absent keys. A `kv_heads` or `head_size` of 0 follows from the other sizes. */
typedef struct Decoder {
    int layers, hidden, heads, kv_heads, head_size, feed_forward, vocabulary, max_positions;
    const char *feed_forward_key; /* NULL is intermediate_size */
    double rotary_share;          /* of a head; 0 where RoPE always turns all of it */
    bool qkv_bias;                /* always */
    bool heeds_attention_bias;    /* which puts one on all four projections */
    bool normalizes_heads;
    bool gates_attention;
} Decoder;

/* Makes every layer attend to all positions, and gives it a dense MLP. The others then change some layers. */
bool hf_config_decoder(const json_t *config, Decoder decoder, Architecture *model, Error *error);
/* Gives sliding_window to the layers that layer_types names, or else to those from `first_layer` on. */
bool hf_config_windows(const json_t *config, bool enabled, int first_layer, Architecture *model,
                       Error *error);
/* Gives experts to every layer. `experts` has the defaults. */
bool hf_config_experts(const json_t *config, ExpertSpec experts, Architecture *model, Error *error);
/* Makes the layers dense again that decoder_sparse_step and mlp_only_layers name. */
bool hf_config_dense_layers(const json_t *config, Architecture *model, Error *error);
/* Replaces attention with Gated DeltaNet as layer_types or full_attention_interval say. */
bool hf_config_delta_net(const json_t *config, Architecture *model, Error *error);
/* Adds a table to the model. It turns `usual_share` of a head; a family where that is 1 has no other choice.
 */
bool hf_config_rope(const json_t *config, int head_size, double usual_share, Architecture *model,
                    Error *error);
bool hf_config_quantisation(const json_t *config, Quantisation *quantisation, Error *error);
