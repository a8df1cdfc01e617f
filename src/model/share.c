/* How a model is divided among ranks. Attention and recurrence are split by heads, the feed-forward layer and
 * the experts by their width or their number, and the embedding and the head by token, so each half of a
 * layer ends in one sum over the ranks. */
#include "model/share.h"

/* Matrix kernels want sizes that are multiples of these. Zero weights add nothing to any sum. */
enum {
    FEED_FORWARD_MULTIPLE = 8,
    VOCABULARY_MULTIPLE = 64,
    /* A narrower slice of an expert wastes most of a GEMM's tile, and cuts through its groups of scales. */
    LEAST_EXPERT_SLICE = 128,
};

int64_t greatest_common_divisor(int64_t a, int64_t b) {
    while (b > 0) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static Share slice(int total, int first, int size) {
    return (Share){
        .total = total, .own = {first, MAX(MIN(size, total - first), 0)}, .padded = size, .runs = total > 0};
}

static Share whole(int total) {
    return slice(total, 0, total);
}

static Share split(int total, int multiple, int rank, int rank_count) {
    int size = (int)round_up(divide_up(total, rank_count), multiple);
    return slice(total, rank * size, size);
}

/* With more ranks than heads, neighbouring ranks hold copies of the same one. */
static Share split_heads(int heads, int head_size, int rank, int rank_count) {
    int first = rank * heads / rank_count;
    return slice(heads * head_size, first * head_size, MAX(heads / rank_count, 1) * head_size);
}

/* Each head's queries are followed by its gates, where there are any. */
static Share queries_or_gates(AttentionSpec attention, bool gates, int rank, int rank_count) {
    int heads = attention.heads, size = attention.head_size;
    if (!attention.gated)
        return gates ? whole(0) : split_heads(heads, size, rank, rank_count);
    Share share = slice(2 * heads * size, (2 * (rank * heads / rank_count) + gates) * size, size);
    share.runs = heads / rank_count;
    share.stride = 2 * size;
    return share;
}

static Share channels(RecurrenceSpec sizes, Axis axis, int rank, int rank_count) {
    int keys = sizes.key_heads * sizes.key_size;
    Share share = axis == AXIS_VALUE_CHANNELS
                      ? split_heads(sizes.value_heads, sizes.value_size, rank, rank_count)
                      : split_heads(sizes.key_heads, sizes.key_size, rank, rank_count);
    share.total = 2 * keys + sizes.value_heads * sizes.value_size;
    share.own.first += (int)(axis - AXIS_QUERY_CHANNELS) * keys;
    return share;
}

/* Where slices would be narrow, the ranks deal out the experts. A few rows choose those unevenly, so each is
 * still cut into as many whole multiples of the least slice as it has. */
ExpertShare experts_of_rank(ExpertSpec experts, int rank, int rank_count) {
    int slices = rank_count;
    if (experts.width < rank_count * LEAST_EXPERT_SLICE)
        slices = experts.width % LEAST_EXPERT_SLICE
                     ? 1
                     : (int)greatest_common_divisor(rank_count, experts.width / LEAST_EXPERT_SLICE);
    if (experts.count % (rank_count / slices) != 0)
        slices = rank_count;
    int held = experts.count / (rank_count / slices);
    return (ExpertShare){{rank / slices * held, held}, rank % slices, slices};
}

static Share expert_width(ExpertSpec experts, ExpertShare own) {
    return split(experts.width, GROUP_MULTIPLE, own.slice, own.slices);
}

static Share gates_and_ups(ExpertSpec experts, ExpertShare own) {
    Share share = expert_width(experts, own);
    share.runs = 2 * own.held.count;
    share.stride = experts.width;
    share.total = 2 * experts.count * experts.width;
    share.own.first += 2 * own.held.first * experts.width;
    return share;
}

Share share_of(const Architecture *architecture, int layer, Axis axis, int rank, int rank_count) {
    const LayerSpec *spec = &architecture->layers[layer];
    AttentionSpec attention = spec->attention;
    RecurrenceSpec recurrence = spec->recurrence;
    ExpertSpec experts = spec->experts;
    const DrafterSpec *drafter = &architecture->drafter;
    ExpertShare own = experts_of_rank(experts, rank, rank_count);
    int own_kv_heads = attention.only_reads ? 0 : attention.kv_heads;
    switch (axis) {
    case AXIS_HIDDEN:
        return whole(hidden_of_layer(architecture, layer));
    case AXIS_MODEL_HIDDEN:
        return whole(architecture->hidden);
    case AXIS_HEAD:
        return whole(attention.head_size);
    case AXIS_VOCABULARY:
        return split(architecture->vocabulary, VOCABULARY_MULTIPLE, rank, rank_count);
    case AXIS_FEED_FORWARD:
        return split(spec->feed_forward,
                     architecture->quantisation.method ? GROUP_MULTIPLE : FEED_FORWARD_MULTIPLE, rank,
                     rank_count);
    case AXIS_ATTENDED:
        return split_heads(attention.heads, attention.head_size, rank, rank_count);
    case AXIS_QUERIES:
    case AXIS_GATES:
        return queries_or_gates(attention, axis == AXIS_GATES, rank, rank_count);
    case AXIS_KEYS:
        return split_heads(own_kv_heads, attention.head_size, rank, rank_count);
    case AXIS_OWN_VALUES:
        return split_heads(attention.values_are_keys ? 0 : own_kv_heads, attention.head_size, rank,
                           rank_count);
    case AXIS_HEADS:
        return split_heads(attention.heads, 1, rank, rank_count);
    case AXIS_QUERY_CHANNELS:
    case AXIS_KEY_CHANNELS:
    case AXIS_VALUE_CHANNELS:
        return channels(recurrence, axis, rank, rank_count);
    case AXIS_VALUES:
        return split_heads(recurrence.value_heads, recurrence.value_size, rank, rank_count);
    case AXIS_VALUE_HEADS:
        return split_heads(recurrence.value_heads, 1, rank, rank_count);
    case AXIS_VALUE_HEAD:
        return whole(recurrence.value_size);
    case AXIS_TAPS:
        return whole(recurrence.taps);
    case AXIS_EXPERTS:
        return whole(experts.count);
    case AXIS_SCORES:
        return slice(experts.count, 0, (int)round_up(experts.count, SCORE_MULTIPLE));
    case AXIS_SHARED_EXPERT:
        return whole(experts.has_shared);
    case AXIS_EXPERT_WIDTH:
        return expert_width(experts, own);
    case AXIS_ALL_GATES_AND_UPS:
        return gates_and_ups(experts, own);
    case AXIS_ALL_DOWNS:
        return slice(experts.count * architecture->hidden, own.held.first * architecture->hidden,
                     own.held.count * architecture->hidden);
    case AXIS_JOINED:
        return split(drafter->joined * architecture->hidden, GROUP_MULTIPLE, rank, rank_count);
    case AXIS_BLOCK_TAPS:
        return whole(2 * drafter->convolution_taps);
    case AXIS_VARYING_TAPS:
        return whole(2 * drafter->convolution_taps *
                     (architecture->hidden / MAX(drafter->convolution_group, 1)));
    case AXIS_SELECTOR:
        return whole(drafter->selector_rank);
    case AXIS_ALL_TOKENS:
        return whole(architecture->vocabulary);
    case AXIS_ONE:
    case AXIS_COUNT:
        break;
    }
    return whole(1);
}

/* `shared` heads each serve several of `heads`. */
static bool heads_split(int heads, int shared, int rank_count) {
    return heads % rank_count == 0 && (shared % rank_count == 0 || rank_count % shared == 0);
}

/* The first layer that does not split, or NULL. */
static const LayerSpec *find_indivisible(const Architecture *architecture, int rank_count) {
    if (rank_count < 1 || rank_count > MAX_RANKS)
        return architecture->layers;
    for (int i = 0; i < architecture->layer_count; i++) {
        const LayerSpec *layer = &architecture->layers[i];
        if (!heads_split(layer->attention.heads, layer->attention.kv_heads, rank_count) ||
            !heads_split(layer->recurrence.value_heads, layer->recurrence.key_heads, rank_count))
            return layer;
    }
    return NULL;
}

static void describe_heads(const LayerSpec *layer, Buffer *text) {
    switch (layer->mixer) {
    case MIXER_ATTENTION:
        buffer_printf(text, "%d heads and %d KV heads", layer->attention.heads, layer->attention.kv_heads);
        break;
    case MIXER_DELTA_NET:
        buffer_printf(text, "recurrent layers of %d value heads and %d key heads",
                      layer->recurrence.value_heads, layer->recurrence.key_heads);
        break;
    }
}

bool model_can_split(const Architecture *architecture, int rank_count, Error *error) {
    const LayerSpec *layer = find_indivisible(architecture, rank_count);
    if (!layer)
        return true;
    AUTO_BUFFER heads = {0};
    describe_heads(layer, &heads);
    AUTO_BUFFER counts = {0};
    for (int count = 1; count <= MAX_RANKS; count++)
        if (!find_indivisible(architecture, count))
            buffer_printf(&counts, "%s%d", count > 1 ? ", " : "", count);
    return fail(error, ERROR_INVALID, "a model with %s does not split over %d ranks; these counts work: %s",
                heads.data, rank_count, counts.data);
}

AttentionSpec attention_of_rank(AttentionSpec attention, int rank_count) {
    attention.heads /= rank_count;
    attention.kv_heads = (int)divide_up(attention.kv_heads, rank_count);
    return attention;
}

Recurrence recurrence_of_rank(RecurrenceSpec recurrence, int rank_count) {
    return (Recurrence){
        .key_heads = (int)divide_up(recurrence.key_heads, rank_count),
        .value_heads = recurrence.value_heads / rank_count,
        .key_size = recurrence.key_size,
        .value_size = recurrence.value_size,
        .taps = recurrence.taps,
    };
}
