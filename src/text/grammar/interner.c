/* Lists of integers, and a table that numbers equal keys alike. */
#include "text/grammar/interner.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static int compare_items(const void *left, const void *right) {
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    return (a > b) - (a < b);
}

void int_list_extend(IntList *list, const int32_t *items, size_t count) {
    for (size_t i = 0; i < count; i++)
        int_list_append(list, items[i]);
}

void int_list_sort(IntList *list) {
    if (list->count < 2)
        return;
    qsort(list->items, list->count, sizeof *list->items, compare_items);
    size_t kept = 1;
    for (size_t i = 1; i < list->count; i++)
        if (list->items[i] != list->items[kept - 1])
            list->items[kept++] = list->items[i];
    list->count = kept;
}

void int_list_free(IntList *list) {
    free(list->items);
    *list = (IntList){0};
}

const void *interner_key(const Interner *interner, int32_t number, size_t *size) {
    size_t start = number > 0 ? interner->ends.items[number - 1] : 0;
    *size = interner->ends.items[number] - start;
    return interner->keys.data + start;
}

/* The key's slot, or the empty one where it belongs. */
static int32_t *find_slot(const Interner *interner, const void *key, size_t size) {
    for (size_t probe = XXH3_64bits(key, size);; probe++) {
        int32_t *slot = &interner->slots[probe & (interner->slot_count - 1)];
        if (*slot == 0)
            return slot;
        size_t stored_size;
        const void *stored = interner_key(interner, *slot - 1, &stored_size);
        if (stored_size == size && (size == 0 || memcmp(stored, key, size) == 0))
            return slot;
    }
}

static void grow(Interner *interner) {
    free(interner->slots);
    interner->slot_count = MAX(64, interner->slot_count * 2);
    interner->slots = allocate(interner->slot_count, sizeof *interner->slots);
    for (size_t number = 0; number < interner_count(interner); number++) {
        size_t size;
        const void *key = interner_key(interner, number, &size);
        *find_slot(interner, key, size) = number + 1;
    }
}

int32_t interner_add(Interner *interner, const void *key, size_t size) {
    if (interner_count(interner) * 2 >= interner->slot_count)
        grow(interner);
    int32_t *slot = find_slot(interner, key, size);
    if (*slot == 0) {
        buffer_append(&interner->keys, key, size);
        int_list_append(&interner->ends, interner->keys.length);
        *slot = interner_count(interner);
    }
    return *slot - 1;
}

IntList interner_list(const Interner *interner, int32_t number) {
    size_t size;
    const int32_t *items = interner_key(interner, number, &size);
    size_t count = size / sizeof *items;
    return count > 0 ? (IntList){duplicate(items, count, sizeof *items), count, count} : (IntList){0};
}

size_t interner_bytes(const Interner *interner) {
    return interner->keys.length + (interner->ends.count + interner->slot_count) * sizeof(int32_t);
}

void interner_free(Interner *interner) {
    buffer_free(&interner->keys);
    int_list_free(&interner->ends);
    free(interner->slots);
    *interner = (Interner){0};
}
