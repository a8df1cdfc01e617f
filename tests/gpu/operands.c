#include "operands.h"

#include <math.h>
#include <stdlib.h>

AddNorms make_add_norms(Twins *twins, int rows, int width, ResidualMode mode) {
    Pair weight = pair_random(twins, ROLE_F32, 1, width, 2);
    Pair partial = pair_random(twins, ROLE_ACTIVATION, rows, width, 3);
    Pair before = pair_random(twins, ROLE_F32, rows, width, mode == RESIDUAL_ADD ? 1 : NAN);
    AddNorms made = {.after = pair_random(twins, ROLE_F32, rows, width, NAN),
                     .normed = pair_random(twins, ROLE_ACTIVATION, rows, width, NAN)};
    EACH_SIDE (side)
        made.on[side] = (AddNorm){partial.on[side],
                                  before.on[side],
                                  made.after.on[side],
                                  made.normed.on[side],
                                  {weight.on[side].data, 0.01f},
                                  .mode = mode};
    return made;
}

int write_step(Step *step, const Extent *extents, int count, int decode_count) {
    int total = 0;
    for (int i = 0; i < count; i++)
        total += (int)divide_up(extents[i].length, PAGE_TOKENS);
    step->token_count = step->page_count = step->sample_count = 0;
    step->sequence_count = count;
    step->decode_count = decode_count;
    for (int i = 0; i < count; i++) {
        step->sequences[i] = (StepSequence){step->token_count,  extents[i].rows, extents[i].length,
                                            {step->page_count}, NO_STATE,        i};
        const int32_t *pages = step->pages + step->page_count;
        for (int at = 0; at < extents[i].length; at += PAGE_TOKENS, step->page_count++)
            step->pages[step->page_count] = step->page_count * 7919 % total;
        for (int at = extents[i].length - extents[i].rows; at < extents[i].length; at++)
            step->tokens[step->token_count++] =
                (StepToken){.slot = i,
                            .position = at,
                            .kv_index = {pages[at / PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS}};
    }
    return total;
}

/* The GPU has the first eight of each 16 columns in the even bytes. */
static Pair make_fp8_cache(Twins *twins, int rows, int columns, const float *values) {
    size_t count = (size_t)rows * columns;
    AUTO_FREE uint8_t *plain = allocate(count, 1);
    AUTO_FREE uint8_t *mixed = allocate(count, 1);
    convert_elements(plain, TYPE_FP8, values, TYPE_F32, count);
    for (size_t i = 0; i < count; i++)
        mixed[i] = plain[i / 16 * 16 + i % 2 * 8 + i % 16 / 2];
    Pair pair;
    EACH_SIDE (side) {
        Device *device = twins->devices[side];
        pair.on[side] = tensor_of(device->ops->allocate(device, count), TYPE_FP8, rows, columns);
        device_upload(device, pair.on[side].data, side == SIDE_GPU ? mixed : plain, count);
    }
    return pair;
}

/* One row for each key and value. What lies beyond a sequence's end is `beyond`. */
static Pair make_cache(Twins *twins, int page_count, float beyond) {
    int size = twins->limits.head_size, page_rows = twins->limits.kv_heads * 2 * PAGE_TOKENS;
    AUTO_FREE float *values = allocate((size_t)page_count * page_rows * size, sizeof(float));
    for (const StepSequence *sequence = twins->step->sequences;
         sequence < twins->step->sequences + twins->step->sequence_count; sequence++) {
        for (int first = 0; first < sequence->length; first += PAGE_TOKENS) {
            size_t page = twins->step->pages[sequence->first_page[0] + first / PAGE_TOKENS];
            for (int i = 0; i < page_rows * size; i++)
                values[page * page_rows * size + i] =
                    first + i / size % PAGE_TOKENS < sequence->length ? random_value() * 2 : beyond;
        }
    }
    if (twins->limits.has_fp8_cache)
        return make_fp8_cache(twins, page_count * page_rows, size, values);
    return pair_from(twins, ROLE_ACTIVATION, page_count * page_rows, size, values);
}

DeviceLimits limits_for(DeviceLimits limits, Attention attention) {
    limits.heads = attention.heads;
    limits.kv_heads = attention.kv_heads;
    limits.head_size = attention.head_size;
    limits.attentions[0].window = attention.window;
    limits.has_fp8_cache = attention.has_fp8_cache;
    return limits;
}

Attentions make_attentions(Twins *twins, Attention attention, const Extent *extents, int count,
                           int decode_count, float beyond) {
    int size = attention.head_size, queries = attention.heads * size;
    Attentions made = {.cache =
                           make_cache(twins, write_step(twins->step, extents, count, decode_count), beyond),
                       .query_columns = queries,
                       .qkv_columns = queries * (attention.gated ? 2 : 1) +
                                      (2 - attention.values_are_keys) * attention.kv_heads * size};
    Pair frequencies = pair_random(twins, ROLE_F32, 1, attention.rotary / 2, 1);
    Pair norms = pair_random(twins, ROLE_F32, 2, size, 2);
    EACH_SIDE (side) {
        attention.frequencies = frequencies.on[side].data;
        attention.query_norm = norms.on[side].data;
        attention.key_norm = attention.query_norm + size;
        attention.sinks = attention.sinks ? attention.key_norm : NULL;
        attention.epsilon = 0.01f;
        attention.cache = made.cache.on[side].data;
        attention.page_stride =
            elements_size(made.cache.on[side].type, (size_t)attention.kv_heads * 2 * PAGE_TOKENS * size);
        made.on[side] = attention;
    }
    return made;
}

void expect_stored_alike(Twins *twins, const Attentions *made, Pair qkv, float roundings, const char *name,
                         size_t index) {
    Tensor cache = made->cache.on[SIDE_GPU];
    expect_twins_agree(twins, qkv, twins->step->token_count, made->query_columns, roundings,
                       "%s %zu, queries", name, index);
    if (cache.type != TYPE_FP8) /* whose rounding would magnify the least difference */
        expect_twins_agree(twins, made->cache, cache.rows, cache.columns, roundings, "%s %zu, cache", name,
                           index);
}

static Tensor shape_of(Format format, int rows, int columns) {
    Tensor shape = tensor_of(NULL, format.type, rows, columns);
    shape.group = type_is_fp4(format.type) ? fp4_group(format.type) : format.group ?: columns;
    return shape;
}

static void *upload(Device *device, const void *values, size_t bytes) {
    void *held = device->ops->allocate(device, bytes);
    device_upload(device, held, values, bytes);
    return held;
}

Pair make_quantised(Twins *twins, Format format, int rows, int columns, const uint8_t *elements,
                    const float *scales, const float *row_scales) {
    Pair pair;
    EACH_SIDE (side) {
        Device *device = twins->devices[side];
        Tensor *own = &pair.on[side];
        *own = shape_of(format, rows, columns);
        own->takes_fp8 = format.type == TYPE_FP8 && twins->limits.fp8_activations == SWITCH_ON;
        own->data = upload(device, elements, elements_size(format.type, (size_t)rows * columns));
        own->scales = upload(device, scales, (size_t)rows * tensor_groups(*own) * sizeof(float));
        own->row_scales = upload(device, row_scales, rows * sizeof(float));
    }
    pair_pack(twins, pair);
    return pair;
}

float with_zero_point(float scale, unsigned zero_point) {
    uint32_t bits;
    memcpy(&bits, &scale, sizeof bits);
    bits = (bits & ~INT8_ZERO_POINT_MASK) | zero_point;
    memcpy(&scale, &bits, sizeof scale);
    return scale;
}

/* A group's word, for weights of about `size`. NVFP4 leaves that to its row scales. */
static void make_scale(float *word, DataType type, float size) {
    float scale = size * (1 + random_value() / 2);
    *word = type == TYPE_FP8    ? scale / 200
            : type == TYPE_INT8 ? with_zero_point(scale / 160, (unsigned)(128 + random_value() * 64))
                                : with_zero_point(scale / 10, (unsigned)(8 + random_value() * 4));
    for (int i = 0; type_is_fp4(type) && i < FP4_GROUP_BLOCKS; i++)
        ((uint8_t *)word)[i] =
            (uint8_t)(type == TYPE_NVFP4 ? 112 + random_value() * 14 : 124.5f + log2f(size) + random_value());
}

Pair make_weights(Twins *twins, Format format, int rows, int columns) {
    float size = 2 / sqrtf((float)columns);
    if (!type_is_quantised(format.type))
        return pair_random(twins, ROLE_WEIGHT, rows, columns, size);
    size_t bytes = elements_size(format.type, (size_t)rows * columns);
    size_t groups = (size_t)rows * tensor_groups(shape_of(format, rows, columns));
    AUTO_FREE uint8_t *elements = allocate(bytes, 1);
    AUTO_FREE float *scales = allocate(groups, sizeof(float));
    for (size_t i = 0; i < bytes; i++) {
        elements[i] = (uint8_t)((random_value() + 1) * 128);
        if (format.type == TYPE_FP8 && (elements[i] & 0x7F) == 0x7F)
            elements[i]--; /* it was a NaN */
    }
    for (size_t i = 0; i < groups; i++)
        make_scale(&scales[i], format.type, size);
    AUTO_FREE float *row_scales = allocate(rows, sizeof(float));
    for (int row = 0; format.type == TYPE_NVFP4 && row < rows; row++)
        row_scales[row] = size * (1 + random_value() / 2) * 0x1p-10f;
    return make_quantised(twins, format, rows, columns, elements, scales, row_scales);
}
