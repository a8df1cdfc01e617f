/* Where layers of several kinds lie in the cache's memory. */
#include <stdlib.h>

#include "model/cache_groups.h"
#include "unit.h"

enum {
    BLOCKS = 2,
    GRAIN = 256, /* every part is a multiple of this */
};

static const LayerSpec full = {.attention = {.heads = 4, .kv_heads = 1, .head_size = 64}};
static const LayerSpec windowed = {.attention = {.heads = 4, .kv_heads = 3, .head_size = 32, .window = 9}};
static const LayerSpec recurrent = {.mixer = MIXER_DELTA_NET, .recurrence = {1, 3, 32, 32, 4}};

/* A letter for each layer. The caller frees it. */
static Architecture *architecture_of(const char *pattern) {
    Architecture *model = allocate(1, sizeof *model);
    for (; *pattern; pattern++)
        model->layers[model->layer_count++] = *pattern == 'f' ? full : *pattern == 'w' ? windowed : recurrent;
    return model;
}

/* Marks the layer's part of every page or state in the block. */
static void fill(uint8_t *used, const LayerSpec *layer, CachePlace place, const CacheMap *map,
                 const ModelMemory *memory, int block) {
    bool attends = layer->mixer == MIXER_ATTENTION;
    Recurrence recurrence = recurrence_of_rank(layer->recurrence, 1);
    size_t bytes = attends
                       ? (size_t)layer->attention.kv_heads * 2 * PAGE_TOKENS * layer->attention.head_size * 2
                       : recurrence_state_floats(&recurrence) * sizeof(float);
    int units = attends ? memory->layout.page_groups[place.group].pages_per_block : 1;
    for (int unit = block * units; unit < (block + 1) * units; unit++) {
        size_t start = place.plane * map->slice * BLOCKS + place.offset + unit * place.stride;
        assert_int_equal(start % GRAIN, 0);
        assert_in_range(start + bytes, 0, BLOCKS * memory->block);
        for (size_t at = start; at < start + bytes; at += GRAIN)
            assert_int_equal(used[at / GRAIN]++, 0);
    }
}

static void no_parts_overlap_whichever_groups_have_the_blocks(void **state) {
    const char *const patterns[] = {"fff", "wwwwwfwwwwwf", "ffwww", "rrrfrrrf", "rwfrwf"};
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        AUTO_FREE Architecture *model = architecture_of(patterns[i]);
        ModelMemory memory = {0};
        CacheMap map = map_cache(model, 1, TYPE_BF16, &memory);
        for (int pair = 0; pair < 9; pair++) {
            const char owners[BLOCKS] = {"fwr"[pair / 3], "fwr"[pair % 3]};
            AUTO_FREE uint8_t *used = allocate(BLOCKS * memory.block / GRAIN, 1);
            for (int layer = 0; layer < model->layer_count; layer++)
                for (int block = 0; block < BLOCKS; block++)
                    if (patterns[i][layer] == owners[block])
                        fill(used, &model->layers[layer], map.places[layer], &map, &memory, block);
        }
        free(map.places);
    }
}

static void pages_of_either_group_fill_a_block_exactly(void **state) {
    AUTO_FREE Architecture *model = architecture_of("wwwwwfwwwwwf");
    ModelMemory memory = {0};
    free(map_cache(model, 1, TYPE_BF16, &memory).places);
    const PageGroup *groups = memory.layout.page_groups;
    assert_true(memory.layout.page_group_count == 2 && groups[0].window == 9 && groups[1].window == 0);
    assert_int_equal(memory.block, groups[0].pages_per_block * 10 * (3 * 2 * PAGE_TOKENS * 32 * 2));
    assert_int_equal(memory.block, groups[1].pages_per_block * 2 * (1 * 2 * PAGE_TOKENS * 64 * 2));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_parts_overlap_whichever_groups_have_the_blocks),
        cmocka_unit_test(pages_of_either_group_fill_a_block_exactly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
