#include "checkpoint/tower_names.h"

/* clang-format off */
#define WITH_BIAS(module) {{module ".weight"}, {module ".bias"}}
#define ALONE(module) {.weights = {module ".weight"}}

const PartNames qwen_tower_names[PART_COUNT] = {
    [PART_ATTENTION_NORM] = WITH_BIAS("norm1"),
    [PART_QKV]            = WITH_BIAS("attn.qkv"),
    [PART_OUTPUT]         = WITH_BIAS("attn.proj"),
    [PART_MLP_NORM]       = WITH_BIAS("norm2"),
    [PART_UP]             = WITH_BIAS("mlp.linear_fc1"),
    [PART_DOWN]           = WITH_BIAS("mlp.linear_fc2"),
    [PART_PATCHES]        = WITH_BIAS("model.visual.patch_embed.proj"),
    [PART_POSITIONS]      = ALONE("model.visual.pos_embed"),
    [PART_MERGER_NORM]    = WITH_BIAS("model.visual.merger.norm"),
    [PART_MERGER_INNER]   = WITH_BIAS("model.visual.merger.linear_fc1"),
    [PART_MERGER_OUTPUT]  = WITH_BIAS("model.visual.merger.linear_fc2"),
};

const PartNames gemma_tower_names[PART_COUNT] = {
    [PART_ATTENTION_NORM] = ALONE("input_layernorm"),
    [PART_QKV]            = {.weights = {"self_attn.q_proj.linear.weight", "self_attn.k_proj.linear.weight",
                                         "self_attn.v_proj.linear.weight"}},
    [PART_QUERY_NORM]     = ALONE("self_attn.q_norm"),
    [PART_KEY_NORM]       = ALONE("self_attn.k_norm"),
    [PART_OUTPUT]         = ALONE("self_attn.o_proj.linear"),
    [PART_OUTPUT_NORM]    = ALONE("post_attention_layernorm"),
    [PART_MLP_NORM]       = ALONE("pre_feedforward_layernorm"),
    [PART_UP]             = {.weights = {"mlp.gate_proj.linear.weight", "mlp.up_proj.linear.weight"}},
    [PART_DOWN]           = ALONE("mlp.down_proj.linear"),
    [PART_DOWN_NORM]      = ALONE("post_feedforward_layernorm"),
    [PART_PATCHES]        = ALONE("model.vision_tower.patch_embedder.input_proj"),
    [PART_POSITIONS]      = {.weights = {"model.vision_tower.patch_embedder.position_embedding_table"}},
    [PART_MERGER_NORM]    = {{"model.vision_tower.std_scale"}, {"model.vision_tower.std_bias"}},
    [PART_MERGER_OUTPUT]  = ALONE("model.embed_vision.embedding_projection"),
};

const PartNames idefics_tower_names[PART_COUNT] = {
    [PART_ATTENTION_NORM] = WITH_BIAS("layer_norm1"),
    [PART_QKV]            = {{"self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"},
                             {"self_attn.q_proj.bias", "self_attn.k_proj.bias", "self_attn.v_proj.bias"}},
    [PART_OUTPUT]         = WITH_BIAS("self_attn.out_proj"),
    [PART_MLP_NORM]       = WITH_BIAS("layer_norm2"),
    [PART_UP]             = WITH_BIAS("mlp.fc1"),
    [PART_DOWN]           = WITH_BIAS("mlp.fc2"),
    [PART_PATCHES]        = WITH_BIAS("model.vision_model.embeddings.patch_embedding"),
    [PART_POSITIONS]      = ALONE("model.vision_model.embeddings.position_embedding"),
    [PART_MERGER_NORM]    = WITH_BIAS("model.vision_model.post_layernorm"),
    [PART_MERGER_OUTPUT]  = ALONE("model.connector.modality_projection.proj"),
};
/* clang-format on */
