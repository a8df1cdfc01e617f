/* The largest shapes that a rank's layers ask of its device. */
#include "model/cache_groups.h"
#include "model/order.h"

static void raise_to(int *limit, int value) {
    *limit = MAX(*limit, value);
}

/* Only the matrices whose columns the ranks share out are padded by their order. They have `hidden` rows. */
static int widest_reordered(const Architecture *architecture, int layer, int rank_count) {
    static const Axis axes[] = {AXIS_ATTENDED, AXIS_VALUES, AXIS_FEED_FORWARD, AXIS_JOINED};
    int widest = 0;
    for (size_t i = 0; architecture->quantisation.has_order && i < COUNT_OF(axes); i++) {
        Share columns = share_of(architecture, layer, axes[i], 0, rank_count);
        raise_to(&widest, order_widest(columns, architecture->quantisation.schemes[0].group));
    }
    return widest;
}

static void cover_layer(const Architecture *architecture, int layer, int rank_count, DeviceLimits *limits) {
    const LayerSpec *spec = &architecture->layers[layer];
    AttentionSpec attention = attention_of_rank(spec->attention, rank_count);
    raise_to(&limits->heads, attention.heads);
    raise_to(&limits->kv_heads, attention.kv_heads);
    raise_to(&limits->head_size, attention.head_size);
    AttentionShape shape = {attention.heads, attention.kv_heads, attention.head_size, attention.window};
    if (spec->mixer == MIXER_ATTENTION && limits->attention_count < MAX_ATTENTION_SHAPES &&
        find_attention(limits, shape) == limits->attention_count)
        limits->attentions[limits->attention_count++] = shape;

    Recurrence recurrence = recurrence_of_rank(spec->recurrence, rank_count);
    raise_to(&limits->recurrence.key_heads, recurrence.key_heads);
    raise_to(&limits->recurrence.value_heads, recurrence.value_heads);
    raise_to(&limits->recurrence.key_size, recurrence.key_size);
    raise_to(&limits->recurrence.value_size, recurrence.value_size);
    raise_to(&limits->recurrence.taps, recurrence.taps);

    raise_to(&limits->feed_forward, share_of(architecture, layer, AXIS_FEED_FORWARD, 0, rank_count).padded);
    raise_to(&limits->experts, spec->experts.count);
    raise_to(&limits->chosen_experts, spec->experts.chosen);
    raise_to(&limits->expert_width, share_of(architecture, layer, AXIS_EXPERT_WIDTH, 0, rank_count).padded);

    int reordered = widest_reordered(architecture, layer, rank_count);
    raise_to(&limits->reordered, reordered > 0 ? MAX(reordered, architecture->hidden) : 0);
}

void model_limits(const Architecture *architecture, int rank_count, DeviceLimits *limits) {
    *limits = (DeviceLimits){
        .tokens = limits->tokens,
        .sequences = limits->sequences,
        .samples = limits->samples,
        .context = limits->context,
        .drafts = limits->drafts,
        .page_groups = count_page_groups(architecture),
        .hidden = architecture->hidden,
        .quantised_types = architecture->quantisation.types | architecture->drafter.quantised_types,
        .has_drafter = architecture->drafter.kind != DRAFTER_NONE,
        .vocabulary_rows = share_of(architecture, 0, AXIS_VOCABULARY, 0, rank_count).padded,
    };
    for (int layer = 0; layer < architecture->layer_count; layer++)
        cover_layer(architecture, layer, rank_count, limits);
}
