/* How a model is divided among ranks. Attention and recurrence are split by heads, the feed-forward layer and
 * each expert by their width, and the embedding and the head by token, so each half of a layer ends in one
 * sum over the ranks. */
#include "model/order.h"

/* Matrix kernels want sizes that are multiples of these. Zero weights add nothing to any sum. */
enum {
    FEED_FORWARD_MULTIPLE = 8,
    VOCABULARY_MULTIPLE = 64,
};

int greatest_common_divisor(int a, int b) {
    while (b > 0) {
        int rest = a % b;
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
static Share queries_or_gates(const Architecture *architecture, bool gates, int rank, int rank_count) {
    int heads = architecture->heads, size = architecture->head_size;
    if (!architecture->gates_attention)
        return gates ? whole(0) : split_heads(heads, size, rank, rank_count);
    Share share = slice(2 * heads * size, (2 * (rank * heads / rank_count) + gates) * size, size);
    share.runs = heads / rank_count;
    share.stride = 2 * size;
    return share;
}

static Share channels(RecurrenceSizes sizes, Axis axis, int rank, int rank_count) {
    int keys = sizes.key_heads * sizes.key_size;
    Share share = axis == AXIS_VALUE_CHANNELS
                      ? split_heads(sizes.value_heads, sizes.value_size, rank, rank_count)
                      : split_heads(sizes.key_heads, sizes.key_size, rank, rank_count);
    share.total = 2 * keys + sizes.value_heads * sizes.value_size;
    share.own.first += (int)(axis - AXIS_QUERY_CHANNELS) * keys;
    return share;
}

static Share repeat(Share share, int times) {
    share.runs = times;
    share.stride = share.total;
    share.total *= times;
    return share;
}

Share share_of(const Architecture *architecture, Axis axis, int rank, int rank_count) {
    ExpertSizes experts = architecture->experts;
    RecurrenceSizes recurrence = architecture->recurrence;
    switch (axis) {
    case AXIS_HIDDEN:
        return whole(architecture->hidden);
    case AXIS_HEAD:
        return whole(architecture->head_size);
    case AXIS_VOCABULARY:
        return split(architecture->vocabulary, VOCABULARY_MULTIPLE, rank, rank_count);
    case AXIS_FEED_FORWARD:
        return split(architecture->feed_forward,
                     architecture->quantisation.method ? GROUP_MULTIPLE : FEED_FORWARD_MULTIPLE, rank,
                     rank_count);
    case AXIS_ATTENDED:
        return split_heads(architecture->heads, architecture->head_size, rank, rank_count);
    case AXIS_QUERIES:
    case AXIS_GATES:
        return queries_or_gates(architecture, axis == AXIS_GATES, rank, rank_count);
    case AXIS_KEYS:
        return split_heads(architecture->kv_heads, architecture->head_size, rank, rank_count);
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
    case AXIS_SHARED_EXPERT:
        return whole(experts.has_shared);
    case AXIS_EXPERT_WIDTH:
        return split(experts.width, GROUP_MULTIPLE, rank, rank_count);
    case AXIS_ALL_GATES_AND_UPS:
        return repeat(split(experts.width, GROUP_MULTIPLE, rank, rank_count), 2 * experts.count);
    case AXIS_ALL_DOWNS:
        return whole(experts.count * architecture->hidden);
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

static bool splits(const Architecture *architecture, int rank_count) {
    return rank_count >= 1 && rank_count <= MAX_RANKS &&
           heads_split(architecture->heads, architecture->kv_heads, rank_count) &&
           heads_split(architecture->recurrence.value_heads, architecture->recurrence.key_heads, rank_count);
}

bool model_can_split(const Architecture *architecture, int rank_count, Error *error) {
    if (splits(architecture, rank_count))
        return true;
    AUTO_BUFFER counts = {0};
    for (int count = 1; count <= MAX_RANKS; count++)
        if (splits(architecture, count))
            buffer_printf(&counts, "%s%d", count > 1 ? ", " : "", count);
    AUTO_BUFFER recurrent = {0};
    if (architecture->recurrence.key_heads > 0)
        buffer_printf(&recurrent, ", and recurrent layers of %d value heads and %d key heads,",
                      architecture->recurrence.value_heads, architecture->recurrence.key_heads);
    return fail(error, ERROR_INVALID,
                "a model with %d heads and %d KV heads%s does not split over %d ranks; these counts work: %s",
                architecture->heads, architecture->kv_heads, buffer_string(&recurrent), rank_count,
                counts.data);
}

int qkv_width(const Architecture *architecture, const DeviceLimits *limits) {
    return ((architecture->gates_attention ? 2 : 1) * limits->heads + 2 * limits->kv_heads) *
           limits->head_size;
}

int recurrent_width(const DeviceLimits *limits) {
    const Recurrence *sizes = &limits->recurrence;
    return recurrence_channels(sizes) + sizes->value_heads * sizes->value_size;
}

/* Only the matrices whose columns the ranks share out are padded by their order. They have `hidden` rows. */
static int widest_reordered(const Architecture *architecture, int rank_count) {
    static const Axis axes[] = {AXIS_ATTENDED, AXIS_VALUES, AXIS_FEED_FORWARD};
    int widest = 0;
    for (size_t i = 0; architecture->quantisation.has_order && i < COUNT_OF(axes); i++) {
        Share columns = share_of(architecture, axes[i], 0, rank_count);
        widest = MAX(widest, order_widest(columns, architecture->quantisation.group));
    }
    return widest;
}

void model_limits(const Architecture *architecture, int rank_count, DeviceLimits *limits) {
    limits->hidden = architecture->hidden;
    limits->head_size = architecture->head_size;
    limits->heads = architecture->heads / rank_count;
    limits->kv_heads = (int)divide_up(architecture->kv_heads, rank_count);
    limits->feed_forward = share_of(architecture, AXIS_FEED_FORWARD, 0, rank_count).padded;
    limits->vocabulary_rows = share_of(architecture, AXIS_VOCABULARY, 0, rank_count).padded;
    limits->experts = architecture->experts.count;
    limits->chosen_experts = architecture->experts.chosen;
    limits->expert_width = share_of(architecture, AXIS_EXPERT_WIDTH, 0, rank_count).padded;
    limits->recurrence = (Recurrence){
        .key_heads = (int)divide_up(architecture->recurrence.key_heads, rank_count),
        .value_heads = architecture->recurrence.value_heads / rank_count,
        .key_size = architecture->recurrence.key_size,
        .value_size = architecture->recurrence.value_size,
        .taps = architecture->recurrence.taps,
    };
    int widest = MAX(MAX(qkv_width(architecture, limits), recurrent_width(limits)), 2 * limits->feed_forward);
    int reordered = widest_reordered(architecture, rank_count);
    limits->reordered = reordered > 0 ? MAX(reordered, limits->hidden) : 0;
    widest = MAX(widest, reordered);
    limits->quantised_matrix = architecture->quantisation.method ? (size_t)widest * limits->hidden : 0;
}
