/* How a model is divided among ranks. Attention is split by heads, the feed-forward layer by its width, and
 * the embedding and the head by token, so each half of a layer ends in one sum over the ranks. */
#include "model/share.h"

/* Matrix kernels want sizes that are multiples of these. Zero weights add nothing to any sum. */
enum {
    FEED_FORWARD_MULTIPLE = 8,
    VOCABULARY_MULTIPLE = 64,
};

static Share slice(int total, int first, int size) {
    return (Share){.total = total, .own = {first, MAX(MIN(size, total - first), 0)}, .padded = size};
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

Share share_of(const Architecture *architecture, Axis axis, int rank, int rank_count) {
    switch (axis) {
    case AXIS_HIDDEN:
        return slice(architecture->hidden, 0, architecture->hidden);
    case AXIS_HEAD:
        return slice(architecture->head_size, 0, architecture->head_size);
    case AXIS_QUERIES:
        return split_heads(architecture->heads, architecture->head_size, rank, rank_count);
    case AXIS_KEYS:
        return split_heads(architecture->kv_heads, architecture->head_size, rank, rank_count);
    case AXIS_FEED_FORWARD:
        return split(architecture->feed_forward, FEED_FORWARD_MULTIPLE, rank, rank_count);
    case AXIS_VOCABULARY:
        return split(architecture->vocabulary, VOCABULARY_MULTIPLE, rank, rank_count);
    default:
        return slice(1, 0, 1);
    }
}

static bool splits(const Architecture *architecture, int rank_count) {
    return rank_count >= 1 && rank_count <= MAX_RANKS && architecture->heads % rank_count == 0 &&
           (architecture->kv_heads % rank_count == 0 || rank_count % architecture->kv_heads == 0);
}

bool model_can_split(const Architecture *architecture, int rank_count, Error *error) {
    if (splits(architecture, rank_count))
        return true;
    AUTO_BUFFER counts = {0};
    for (int count = 1; count <= MAX_RANKS; count++)
        if (splits(architecture, count))
            buffer_printf(&counts, "%s%d", count > 1 ? ", " : "", count);
    return fail(error, ERROR_INVALID,
                "a model with %d heads and %d KV heads does not split over %d ranks; these counts work: %s",
                architecture->heads, architecture->kv_heads, rank_count, counts.data);
}

void model_limits(const Architecture *architecture, int rank_count, DeviceLimits *limits) {
    limits->hidden = architecture->hidden;
    limits->head_size = architecture->head_size;
    limits->heads = share_of(architecture, AXIS_QUERIES, 0, rank_count).padded / architecture->head_size;
    limits->kv_heads = share_of(architecture, AXIS_KEYS, 0, rank_count).padded / architecture->head_size;
    limits->feed_forward = share_of(architecture, AXIS_FEED_FORWARD, 0, rank_count).padded;
    limits->vocabulary_rows = share_of(architecture, AXIS_VOCABULARY, 0, rank_count).padded;
}
