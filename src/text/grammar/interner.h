/* Lists of integers, and a table that numbers equal keys alike. */
#pragma once

#include "tpd/base.h"

/* All zeroes is an empty list. */
typedef struct IntList {
    int32_t *items;
    size_t count;
    size_t capacity;
} IntList;

static inline void int_list_append(IntList *list, int32_t item) {
    if (list->count == list->capacity)
        list->items = array_reserve(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count++] = item;
}

void int_list_extend(IntList *list, const int32_t *items, size_t count);
void int_list_sort(IntList *list); /* and drops repeats */
void int_list_free(IntList *list);
#define AUTO_INTS CLEANUP(int_list_free) IntList

/* All zeroes is an empty table. Keys are numbered from 0 as they are first seen. */
typedef struct Interner {
    Buffer keys;
    IntList ends;   /* [count], into `keys` */
    int32_t *slots; /* a key's number plus one */
    size_t slot_count;
} Interner;

/* `size` is a multiple of four, which keeps the stored keys aligned for integers. */
int32_t interner_add(Interner *interner, const void *key, size_t size);
/* Valid until the next interner_add(). */
const void *interner_key(const Interner *interner, int32_t number, size_t *size);
IntList interner_list(const Interner *interner, int32_t number); /* a copy of the key */
size_t interner_bytes(const Interner *interner);
void interner_free(Interner *interner);

static inline size_t interner_count(const Interner *interner) {
    return interner->ends.count;
}
