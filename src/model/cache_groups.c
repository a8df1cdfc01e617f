/* Layers that attend with one geometry and one window form a group, and so do all that recur.
 *
 * The memory is cut into planes, as many as divide every group's layers evenly, and a block has a slice of
 * each plane. So a layer's pages lie as close together as they can, which spares a GPU's TLB: with one group,
 * each layer has a plane to itself. */
#include "model/cache_groups.h"

#include <stdlib.h>

enum {
    CACHE_ALIGNMENT = 256
};

typedef struct Group {
    int layers;
    int64_t layer_bytes; /* of a page, or of the largest state */
} Group;

static bool share_pages(const AttentionSpec *a, const AttentionSpec *b) {
    return a->window == b->window && a->kv_heads == b->kv_heads && a->head_size == b->head_size;
}

/* Numbers the groups in the order of their first layers, and returns how many they are. */
static int assign_page_groups(const Architecture *architecture, CachePlace *places) {
    int count = 0;
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        if (architecture->layers[layer].mixer != MIXER_ATTENTION)
            continue;
        int first = 0;
        while (!share_pages(&architecture->layers[first].attention, &architecture->layers[layer].attention))
            first++;
        places[layer].group = first < layer ? places[first].group : count++;
    }
    return count;
}

int count_page_groups(const Architecture *architecture) {
    AUTO_FREE CachePlace *places = allocate(architecture->layer_count, sizeof *places);
    return assign_page_groups(architecture, places);
}

static int64_t layer_bytes(const LayerSpec *layer, int rank_count, DataType type) {
    AttentionSpec attention = attention_of_rank(layer->attention, rank_count);
    Recurrence recurrence = recurrence_of_rank(layer->recurrence, rank_count);
    size_t bytes = 0;
    switch (layer->mixer) {
    case MIXER_ATTENTION:
        bytes = elements_size(type, (size_t)attention.kv_heads * 2 * PAGE_TOKENS * attention.head_size);
        break;
    case MIXER_DELTA_NET:
        bytes = recurrence_state_floats(&recurrence) * sizeof(float);
        break;
    }
    return round_up((int64_t)bytes, CACHE_ALIGNMENT);
}

/* What one page or state has in each plane; a byte for a group without layers. */
static int64_t unit_bytes(Group group, int planes) {
    int64_t bytes = group.layers / planes * group.layer_bytes;
    return MAX(bytes, 1);
}

/* The smallest that holds a state, and a whole number of pages of any group. */
static int64_t choose_slice(const Group *groups, int page_group_count, Group states, int planes) {
    int64_t slice = 1;
    for (int i = 0; i < page_group_count; i++) {
        int64_t page = unit_bytes(groups[i], planes);
        slice = slice / greatest_common_divisor(slice, page) * page;
    }
    return round_up(unit_bytes(states, planes), slice);
}

CacheMap map_cache(const Architecture *architecture, int rank_count, DataType type, ModelMemory *memory) {
    CacheMap map = {.places = allocate(architecture->layer_count, sizeof *map.places)};
    CacheLayout *layout = &memory->layout;
    layout->page_group_count = assign_page_groups(architecture, map.places);

    /* An assistant's layers, which come last, have no room of their own. */
    bool lends = architecture->drafter.kind == DRAFTER_ASSISTANT;
    int stored = lends ? own_layer_count(architecture) : architecture->layer_count;
    Group groups[MAX_PAGE_GROUPS] = {0}, states = {0};
    int ordinals[MODEL_MAX_LAYERS]; /* each layer's, within its group */
    for (int layer = 0; layer < stored; layer++) {
        const LayerSpec *spec = &architecture->layers[layer];
        Group *group = spec->mixer == MIXER_ATTENTION ? &groups[map.places[layer].group] : &states;
        ordinals[layer] = group->layers++;
        group->layer_bytes = MAX(group->layer_bytes, layer_bytes(spec, rank_count, type));
        if (group != &states)
            layout->page_groups[map.places[layer].group].window = spec->attention.window;
    }

    int planes = stored;
    for (int i = 0; i < layout->page_group_count; i++)
        planes = (int)greatest_common_divisor(planes, groups[i].layers);
    map.slice = choose_slice(groups, layout->page_group_count, states, planes);
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        CachePlace *place = &map.places[layer];
        if (layer >= stored) {
            *place = map.places[lending_layer(architecture, architecture->layers[layer].attention)];
            continue;
        }
        bool attends = architecture->layers[layer].mixer == MIXER_ATTENTION;
        Group group = attends ? groups[place->group] : states;
        place->plane = ordinals[layer] % planes;
        place->offset = ordinals[layer] / planes * group.layer_bytes;
        place->stride = attends ? (size_t)unit_bytes(group, planes) : map.slice;
    }

    layout->has_states = states.layers > 0;
    memory->planes = planes;
    memory->block = planes * map.slice;
    for (int i = 0; i < layout->page_group_count; i++) {
        layout->page_groups[i].pages_per_block = (int)(map.slice / unit_bytes(groups[i], planes));
        memory->page += groups[i].layers * groups[i].layer_bytes;
    }
    return map;
}
