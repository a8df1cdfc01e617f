#include "model/recipes.h"

/* clang-format off */
static const Recipe mixer_table[] = {
    {WEIGHT_ATTENTION_NORM, ALWAYS, NORM, AXIS_ONE, "", {{"input_layernorm.weight", AXIS_HIDDEN}}},

    {WEIGHT_QKV, IF_ATTENDS, MATRIX, AXIS_HIDDEN, "self_attn.",
     {{"q_proj.weight", AXIS_QUERIES}, {"k_proj.weight", AXIS_KEYS}, {"v_proj.weight", AXIS_OWN_VALUES},
      {"q_proj.weight", AXIS_GATES}}},
    {WEIGHT_QKV_BIAS, IF_QKV_BIAS, VECTOR, AXIS_ONE, "self_attn.",
     {{"q_proj.bias", AXIS_QUERIES}, {"k_proj.bias", AXIS_KEYS}, {"v_proj.bias", AXIS_OWN_VALUES},
      {"q_proj.bias", AXIS_GATES}}},
    {WEIGHT_QUERY_NORM, IF_HEAD_NORMS, NORM, AXIS_ONE, "self_attn.", {{"q_norm.weight", AXIS_HEAD}}},
    {WEIGHT_KEY_NORM, IF_KEY_NORM, NORM, AXIS_ONE, "self_attn.", {{"k_norm.weight", AXIS_HEAD}}},
    {WEIGHT_OUTPUT, IF_ATTENDS, MATRIX, AXIS_ATTENDED, "self_attn.", {{"o_proj.weight", AXIS_HIDDEN}}},
    {WEIGHT_OUTPUT_BIAS, IF_OUTPUT_BIAS, VECTOR, AXIS_ONE, "self_attn.", {{"o_proj.bias", AXIS_HIDDEN}}},
    {WEIGHT_SINKS, IF_SINKS, VECTOR, AXIS_ONE, "self_attn.", {{"sinks", AXIS_HEADS}}},

    {WEIGHT_CHANNELS, IF_RECURS, MATRIX, AXIS_HIDDEN, "linear_attn.",
     {{"in_proj_qkv.weight", AXIS_QUERY_CHANNELS}, {"in_proj_qkv.weight", AXIS_KEY_CHANNELS},
      {"in_proj_qkv.weight", AXIS_VALUE_CHANNELS}, {"in_proj_z.weight", AXIS_VALUES}}},
    {WEIGHT_RATES, IF_RECURS, SCORES, AXIS_HIDDEN, "linear_attn.",
     {{"in_proj_b.weight", AXIS_VALUE_HEADS}, {"in_proj_a.weight", AXIS_VALUE_HEADS}}},
    {WEIGHT_CONVOLUTION, IF_RECURS, FLOATS, AXIS_TAPS, "linear_attn.",
     {{"conv1d.weight", AXIS_QUERY_CHANNELS}, {"conv1d.weight", AXIS_KEY_CHANNELS},
      {"conv1d.weight", AXIS_VALUE_CHANNELS}}},
    {WEIGHT_DECAY_LOGS, IF_RECURS, VECTOR, AXIS_ONE, "linear_attn.", {{"A_log", AXIS_VALUE_HEADS}}},
    {WEIGHT_DECAY_BIASES, IF_RECURS, VECTOR, AXIS_ONE, "linear_attn.", {{"dt_bias", AXIS_VALUE_HEADS}}},
    {WEIGHT_VALUE_NORM, IF_RECURS, VECTOR, AXIS_ONE, "linear_attn.", {{"norm.weight", AXIS_VALUE_HEAD}}},
    {WEIGHT_OUTPUT, IF_RECURS, MATRIX, AXIS_VALUES, "linear_attn.", {{"out_proj.weight", AXIS_HIDDEN}}},
};

static const Recipe llama_table[] = {
    {WEIGHT_FEED_FORWARD_NORM, ALWAYS, NORM, AXIS_ONE, "",
     {{"post_attention_layernorm.weight", AXIS_HIDDEN}}},

    {WEIGHT_GATE_UP, IF_DENSE, MATRIX, AXIS_HIDDEN, "mlp.",
     {{"gate_proj.weight", AXIS_FEED_FORWARD}, {"up_proj.weight", AXIS_FEED_FORWARD}}},
    {WEIGHT_DOWN, IF_DENSE, MATRIX, AXIS_FEED_FORWARD, "mlp.", {{"down_proj.weight", AXIS_HIDDEN}}},

    {WEIGHT_ROUTER, IF_EXPERTS, SCORES, AXIS_HIDDEN, "mlp.",
     {{"gate.weight", AXIS_EXPERTS}, {"shared_expert_gate.weight", AXIS_SHARED_EXPERT}}},
    {WEIGHT_GATE_UP, IF_SHARED_EXPERT, MATRIX, AXIS_HIDDEN, "mlp.shared_expert.",
     {{"gate_proj.weight", AXIS_FEED_FORWARD}, {"up_proj.weight", AXIS_FEED_FORWARD}}},
    {WEIGHT_DOWN, IF_SHARED_EXPERT, MATRIX, AXIS_FEED_FORWARD, "mlp.shared_expert.",
     {{"down_proj.weight", AXIS_HIDDEN}}},
    {WEIGHT_EXPERTS_GATE_UP, IF_STACKED_EXPERTS, MATRIX, AXIS_HIDDEN, "mlp.experts.",
     {{"gate_up_proj", AXIS_ALL_GATES_AND_UPS}}},
    {WEIGHT_EXPERTS_DOWN, IF_STACKED_EXPERTS, MATRIX, AXIS_EXPERT_WIDTH, "mlp.experts.",
     {{"down_proj", AXIS_ALL_DOWNS}}},
    {WEIGHT_EXPERTS_GATE_UP, FOR_EACH_EXPERT, MATRIX, AXIS_HIDDEN, "mlp.experts.",
     {{"gate_proj.weight", AXIS_EXPERT_WIDTH}, {"up_proj.weight", AXIS_EXPERT_WIDTH}}},
    {WEIGHT_EXPERTS_DOWN, FOR_EACH_EXPERT, MATRIX, AXIS_EXPERT_WIDTH, "mlp.experts.",
     {{"down_proj.weight", AXIS_HIDDEN}}},
};

/* Its post_attention_layernorm is what the name says, and not Llama's. */
static const Recipe gemma_table[] = {
    {WEIGHT_ATTENTION_POST_NORM, ALWAYS, NORM, AXIS_ONE, "",
     {{"post_attention_layernorm.weight", AXIS_HIDDEN}}},
    {WEIGHT_FEED_FORWARD_NORM, ALWAYS, NORM, AXIS_ONE, "",
     {{"pre_feedforward_layernorm.weight", AXIS_HIDDEN}}},
    {WEIGHT_GATE_UP, ALWAYS, MATRIX, AXIS_HIDDEN, "mlp.",
     {{"gate_proj.weight", AXIS_FEED_FORWARD}, {"up_proj.weight", AXIS_FEED_FORWARD}}},
    {WEIGHT_DOWN, ALWAYS, MATRIX, AXIS_FEED_FORWARD, "mlp.", {{"down_proj.weight", AXIS_HIDDEN}}},
    {WEIGHT_FEED_FORWARD_POST_NORM, ALWAYS, NORM, AXIS_ONE, "",
     {{"post_feedforward_layernorm.weight", AXIS_HIDDEN}}},
    {WEIGHT_LAYER_SCALE, ALWAYS, VECTOR, AXIS_ONE, "", {{"layer_scalar", AXIS_ONE}}},

    {WEIGHT_MLP_BRANCH_NORM, IF_EXPERTS, NORM, AXIS_ONE, "",
     {{"post_feedforward_layernorm_1.weight", AXIS_HIDDEN}}},
    {WEIGHT_EXPERTS_NORM, IF_EXPERTS, NORM, AXIS_ONE, "",
     {{"pre_feedforward_layernorm_2.weight", AXIS_HIDDEN}}},
    {WEIGHT_EXPERTS_BRANCH_NORM, IF_EXPERTS, NORM, AXIS_ONE, "",
     {{"post_feedforward_layernorm_2.weight", AXIS_HIDDEN}}},
    {WEIGHT_ROUTER_NORM, IF_EXPERTS, VECTOR, AXIS_ONE, "router.", {{"scale", AXIS_HIDDEN}}},
    {WEIGHT_ROUTER, IF_EXPERTS, SCORES, AXIS_HIDDEN, "router.", {{"proj.weight", AXIS_EXPERTS}}},
    {WEIGHT_EXPERT_SCALES, IF_EXPERTS, VECTOR, AXIS_ONE, "router.", {{"per_expert_scale", AXIS_EXPERTS}}},
    {WEIGHT_EXPERTS_GATE_UP, IF_STACKED_EXPERTS, MATRIX, AXIS_HIDDEN, "experts.",
     {{"gate_up_proj", AXIS_ALL_GATES_AND_UPS}}},
    {WEIGHT_EXPERTS_DOWN, IF_STACKED_EXPERTS, MATRIX, AXIS_EXPERT_WIDTH, "experts.",
     {{"down_proj", AXIS_ALL_DOWNS}}},
    {WEIGHT_EXPERTS_GATE_UP, FOR_EACH_EXPERT, MATRIX, AXIS_HIDDEN, "experts.",
     {{"gate_proj.weight", AXIS_EXPERT_WIDTH}, {"up_proj.weight", AXIS_EXPERT_WIDTH}}},
    {WEIGHT_EXPERTS_DOWN, FOR_EACH_EXPERT, MATRIX, AXIS_EXPERT_WIDTH, "experts.",
     {{"down_proj.weight", AXIS_HIDDEN}}},
};

static const Recipe gpt_oss_table[] = {
    {WEIGHT_FEED_FORWARD_NORM, ALWAYS, NORM, AXIS_ONE, "",
     {{"post_attention_layernorm.weight", AXIS_HIDDEN}}},
    {WEIGHT_ROUTER, ALWAYS, SCORES, AXIS_HIDDEN, "mlp.router.", {{"weight", AXIS_EXPERTS}}},
    {WEIGHT_ROUTER_BIAS, ALWAYS, VECTOR, AXIS_ONE, "mlp.router.", {{"bias", AXIS_SCORES}}},
    {WEIGHT_EXPERTS_GATE_UP, IF_STACKED_EXPERTS, MATRIX, AXIS_HIDDEN, "mlp.experts.",
     {{"gate_up_proj", AXIS_ALL_GATES_AND_UPS}}},
    {WEIGHT_EXPERTS_GATE_UP_BIAS, IF_STACKED_EXPERTS, VECTOR, AXIS_ONE, "mlp.experts.",
     {{"gate_up_proj_bias", AXIS_ALL_GATES_AND_UPS}}},
    {WEIGHT_EXPERTS_DOWN, IF_STACKED_EXPERTS, MATRIX, AXIS_EXPERT_WIDTH, "mlp.experts.",
     {{"down_proj", AXIS_ALL_DOWNS}}},
    {WEIGHT_EXPERTS_DOWN_BIAS, IF_STACKED_EXPERTS, VECTOR, AXIS_ONE, "mlp.experts.",
     {{"down_proj_bias", AXIS_ALL_DOWNS}}},
};

static const Recipe convolution_table[] = {
    {WEIGHT_MIXER_TAPS, IF_CONVOLVES, FLOATS, AXIS_HIDDEN, "attention_conv.",
     {{"base_kernel", AXIS_BLOCK_TAPS}}},
    {WEIGHT_MIXER_TAP_PROJECTION, IF_CONVOLVES, SCORES, AXIS_HIDDEN, "attention_conv.",
     {{"kernel_projection.weight", AXIS_VARYING_TAPS}}},
    {WEIGHT_FEED_FORWARD_TAPS, IF_CONVOLVES, FLOATS, AXIS_HIDDEN, "mlp_conv.",
     {{"base_kernel", AXIS_BLOCK_TAPS}}},
    {WEIGHT_FEED_FORWARD_TAP_PROJECTION, IF_CONVOLVES, SCORES, AXIS_HIDDEN, "mlp_conv.",
     {{"kernel_projection.weight", AXIS_VARYING_TAPS}}},
};

static const Recipe mtp_table[] = {
    {WEIGHT_EMBEDDING_NORM, ALWAYS, NORM, AXIS_ONE, "", {{"pre_fc_norm_embedding.weight", AXIS_HIDDEN}}},
    {WEIGHT_HIDDEN_NORM, ALWAYS, NORM, AXIS_ONE, "", {{"pre_fc_norm_hidden.weight", AXIS_HIDDEN}}},
    {WEIGHT_JOIN, ALWAYS, MATRIX, AXIS_JOINED, "", {{"fc.weight", AXIS_HIDDEN}}},
    {WEIGHT_FINAL_NORM, ALWAYS, NORM, AXIS_ONE, "", {{"norm.weight", AXIS_HIDDEN}}},
};

static const Recipe dflash_table[] = {
    {WEIGHT_JOIN, ALWAYS, MATRIX, AXIS_JOINED, "", {{"fc.weight", AXIS_HIDDEN}}},
    {WEIGHT_HIDDEN_NORM, ALWAYS, NORM, AXIS_ONE, "", {{"hidden_norm.weight", AXIS_HIDDEN}}},
    {WEIGHT_FINAL_NORM, ALWAYS, NORM, AXIS_ONE, "", {{"norm.weight", AXIS_HIDDEN}}},
    {WEIGHT_SELECTOR, IF_SELECTS, SCORES, AXIS_HIDDEN, "candidate_selector.",
     {{"hidden_projection.weight", AXIS_SELECTOR}}},
    {WEIGHT_PREDECESSORS, IF_SELECTS, FLOATS, AXIS_SELECTOR, "candidate_selector.",
     {{"predecessor_codebook", AXIS_ALL_TOKENS}}},
    {WEIGHT_SUCCESSORS, IF_SELECTS, FLOATS, AXIS_SELECTOR, "candidate_selector.",
     {{"successor_codebook", AXIS_ALL_TOKENS}}},
};

static const Recipe assistant_table[] = {
    {WEIGHT_JOIN, ALWAYS, MATRIX, AXIS_JOINED, "", {{"pre_projection.weight", AXIS_HIDDEN}}},
    {WEIGHT_FINAL_NORM, ALWAYS, NORM, AXIS_ONE, "", {{"model.norm.weight", AXIS_HIDDEN}}},
    {WEIGHT_WIDEN, ALWAYS, MATRIX, AXIS_HIDDEN, "", {{"post_projection.weight", AXIS_MODEL_HIDDEN}}},
    {WEIGHT_HEAD, IF_DRAFTER_TIED, MATRIX, AXIS_HIDDEN, "", {{EMBEDDING_TENSOR, AXIS_VOCABULARY}}},
    {WEIGHT_HEAD, IF_DRAFTER_UNTIED, MATRIX, AXIS_HIDDEN, "", {{HEAD_TENSOR, AXIS_VOCABULARY}}},
};
/* clang-format on */

static const Recipe model_table[] = {
    {WEIGHT_EMBEDDING, ALWAYS, PLAIN, AXIS_HIDDEN, "", {{EMBEDDING_TENSOR, AXIS_VOCABULARY}}},
    {WEIGHT_FINAL_NORM, ALWAYS, NORM, AXIS_ONE, "", {{"model.norm.weight", AXIS_HIDDEN}}},
    {WEIGHT_HEAD, IF_UNTIED, MATRIX, AXIS_HIDDEN, "", {{HEAD_TENSOR, AXIS_VOCABULARY}}},
};

const RecipeList mixer_recipes = {mixer_table, COUNT_OF(mixer_table)};
const RecipeList model_recipes = {model_table, COUNT_OF(model_table)};
const RecipeList convolution_recipes = {convolution_table, COUNT_OF(convolution_table)};

RecipeList drafter_recipes(DrafterKind kind) {
    const RecipeList lists[] = {
        [DRAFTER_NONE] = {mtp_table, 0},
        [DRAFTER_MTP] = {mtp_table, COUNT_OF(mtp_table)},
        [DRAFTER_DFLASH] = {dflash_table, COUNT_OF(dflash_table)},
        [DRAFTER_ASSISTANT] = {assistant_table, COUNT_OF(assistant_table)},
    };
    return lists[kind];
}

static const struct {
    RecipeList recipes;
    const char *stack; /* the tensor that shows experts to be stacked; NULL where they always are */
} namings[] = {
    [NAMING_LLAMA] = {{llama_table, COUNT_OF(llama_table)}, "mlp.experts.gate_up_proj"},
    [NAMING_GEMMA] = {{gemma_table, COUNT_OF(gemma_table)}, "experts.gate_up_proj"},
    [NAMING_GPT_OSS] = {{gpt_oss_table, COUNT_OF(gpt_oss_table)}, NULL},
};

RecipeList feed_forward_recipes(Naming naming) {
    return namings[naming].recipes;
}

bool recipes_stack_experts(const Checkpoint *checkpoint, const char *prefix) {
    const char *stack = namings[checkpoint_architecture(checkpoint)->naming].stack;
    AUTO_FREE char *name = stack ? string_format("%s%s", prefix, stack) : NULL;
    return !name || checkpoint_has_matrix(checkpoint, name);
}

int recipe_turns(const Recipe *recipe, const Architecture *architecture, int layer, bool stacks_experts) {
    const LayerSpec *spec = &architecture->layers[layer];
    const int turns[] = {
        [ALWAYS] = 1,
        [IF_UNTIED] = !architecture->tied,
        [IF_ATTENDS] = spec->mixer == MIXER_ATTENTION,
        [IF_QKV_BIAS] = spec->attention.qkv_bias,
        [IF_OUTPUT_BIAS] = spec->attention.output_bias,
        [IF_HEAD_NORMS] = spec->attention.normalizes_heads,
        [IF_KEY_NORM] = spec->attention.normalizes_heads && !spec->attention.only_reads,
        [IF_SINKS] = spec->attention.has_sinks,
        [IF_RECURS] = spec->mixer == MIXER_DELTA_NET,
        [IF_DENSE] = spec->experts.count == 0,
        [IF_EXPERTS] = spec->experts.count > 0,
        [IF_SHARED_EXPERT] = spec->experts.has_shared,
        [IF_STACKED_EXPERTS] = spec->experts.count > 0 && stacks_experts,
        [IF_CONVOLVES] = architecture->drafter.convolution_taps > 0,
        [IF_SELECTS] = architecture->drafter.selector_rank > 0,
        [IF_DRAFTER_TIED] = architecture->drafter.tied,
        [IF_DRAFTER_UNTIED] = !architecture->drafter.tied,
        [FOR_EACH_EXPERT] = stacks_experts ? 0 : spec->experts.count,
    };
    return turns[recipe->presence];
}
