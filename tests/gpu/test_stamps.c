/* The kept cache's memory and its stamps. The two backends' checksums differ, so each must keep the contract.
 */
#include <stdlib.h>
#include <string.h>

#include "twins.h"

static const DeviceLimits small = {.tokens = 16,
                                   .sequences = 4,
                                   .samples = 4,
                                   .context = 256,
                                   .hidden = 64,
                                   .feed_forward = 64,
                                   .heads = 2,
                                   .kv_heads = 2,
                                   .head_size = 64,
                                   .vocabulary_rows = 64};

/* Pages of less than a tile, of no whole number of tiles, and more than one launch takes; states among them.
 */
static const struct {
    int planes, count;
    size_t bytes, last_bytes;
} shapes[] = {{1, 4, 256, 256}, {3, 5, 65536, 65536}, {2, 200, 768, 20224}, {5, 4, 4096, (1 << 20) + 256}};

typedef struct Stamped {
    Device *device;
    int descriptor;
    size_t bytes;
    char *memory;
    Stamping how;
    int count;
    UnitExtent *extents;
    uint8_t *matches; /* on the device */
} Stamped;

/* The planes, each with a gap after every unit, and then the stamps. */
static void lay_out(Stamped *cache, size_t shape) {
    char *data = cache->memory;
    uint64_t *stamps = (uint64_t *)(data + cache->how.planes * cache->how.plane_bytes);
    for (int i = 0; i < cache->count; i++) {
        size_t bytes = i + 1 < cache->count ? shapes[shape].bytes : shapes[shape].last_bytes;
        cache->extents[i] = (UnitExtent){data, bytes, 1000 + i, stamps + i};
        data += bytes + 256;
    }
}

/* Fills and stamps a cache, and maps it again as the next process would. */
static Stamped stamp_and_adopt(Device *device, size_t shape) {
    int count = shapes[shape].count;
    Stamped cache = {
        .device = device,
        .how = {shapes[shape].planes,
                (count - 1) * (shapes[shape].bytes + 256) + shapes[shape].last_bytes + 256},
        .count = count,
        .extents = allocate(count, sizeof(UnitExtent)),
        .matches = device->ops->allocate(device, count),
    };
    size_t data_bytes = cache.how.planes * cache.how.plane_bytes;
    cache.bytes = data_bytes + count * sizeof(uint64_t);
    assert_non_null(cache.memory = device->ops->keep_new(device, KEPT_CACHE, cache.bytes, &cache.descriptor));
    AUTO_FREE float *values = allocate(1, data_bytes);
    for (size_t i = 0; i < data_bytes / sizeof(float); i++)
        values[i] = random_value();
    device_upload(device, cache.memory, values, data_bytes);
    lay_out(&cache, shape);
    for (int i = 0; i < count; i += 3) /* in other company than when they are checked */
        device->ops->stamp(device, cache.how, cache.extents + i, MIN(count - i, 3));
    assert_true(device->ops->download(device, values, cache.memory, sizeof(float)));

    device->ops->keep_release(device, KEPT_CACHE);
    assert_non_null(cache.memory =
                        device->ops->keep_adopt(device, KEPT_CACHE, cache.bytes, cache.descriptor));
    lay_out(&cache, shape);
    cache.how.matches = cache.matches;
    return cache;
}

/* -1 is none. */
static void assert_only_mismatch(const Stamped *cache, int wrong) {
    Device *device = cache->device;
    AUTO_FREE uint8_t *matches = allocate(cache->count, 1);
    device->ops->stamp(device, cache->how, cache->extents, cache->count);
    assert_true(device->ops->download(device, matches, cache->matches, cache->count));
    for (int i = 0; i < cache->count; i++)
        assert_int_equal(matches[i], i != wrong);
}

static void assert_flip_shows(const Stamped *cache, const void *address, int wrong) {
    uint8_t byte;
    assert_true(cache->device->ops->download(cache->device, &byte, address, 1));
    device_upload(cache->device, (void *)address, &(uint8_t){byte ^ 16}, 1);
    assert_only_mismatch(cache, wrong);
    device_upload(cache->device, (void *)address, &byte, 1);
}

static void assert_swap_shows(const Stamped *cache, const char *first, const char *second, int wrong) {
    char words[2][16];
    assert_true(cache->device->ops->download(cache->device, words[0], first, 16) &&
                cache->device->ops->download(cache->device, words[1], second, 16));
    for (int swapped = 1; swapped >= 0; swapped--) {
        device_upload(cache->device, (void *)first, words[swapped], 16);
        device_upload(cache->device, (void *)second, words[!swapped], 16);
        assert_only_mismatch(cache, swapped ? wrong : -1);
    }
}

static void a_stamp_outlives_its_mapping_and_shows_any_change_to_its_unit(void **state) {
    Twins *twins = twins_open(TYPE_BF16, small);
    EACH_SIDE (side) {
        Stamped cache = stamp_and_adopt(twins->devices[side], (size_t)*state);
        int last = cache.count - 1;
        const UnitExtent *units = cache.extents;
        size_t last_plane = (cache.how.planes - 1) * cache.how.plane_bytes;
        assert_only_mismatch(&cache, -1);
        assert_flip_shows(&cache, units[0].data, 0);
        assert_flip_shows(&cache, units[1].data + units[1].bytes, -1);
        assert_flip_shows(&cache, units[last].data + last_plane + units[last].bytes - 1, last);
        assert_flip_shows(&cache, units[2].stamp, 2);
        assert_swap_shows(&cache, units[1].data, units[1].data + (last_plane ?: 16), 1);
        cache.extents[last].seed++; /* another key */
        assert_only_mismatch(&cache, last);

        cache.device->ops->keep_release(cache.device, KEPT_CACHE);
        descriptor_close(&cache.descriptor);
        free(cache.extents);
    }
    twins_close(twins);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        CASE(a_stamp_outlives_its_mapping_and_shows_any_change_to_its_unit, 0),
        CASE(a_stamp_outlives_its_mapping_and_shows_any_change_to_its_unit, 1),
        CASE(a_stamp_outlives_its_mapping_and_shows_any_change_to_its_unit, 2),
        CASE(a_stamp_outlives_its_mapping_and_shows_any_change_to_its_unit, 3),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
