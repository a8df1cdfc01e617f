/* How a page or a snapshot is shown to be intact after a restart. Part of `base`; kernels include it too.
 *
 * A stamp is a checksum of a finished unit of the cache and of the key that it is published under. Each rank
 * keeps its stamps beside its part of the cache. So one comparison finds a damaged unit, a damaged entry of
 * the page log, and an entry that names the wrong unit. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    MAX_STAMPS = 4096 /* in one task */
};

/* What the engine tells the ranks of a unit. */
typedef struct KeyedUnit {
    int32_t group;
    int32_t number;
    uint64_t seed; /* a hash of those two and of its key */
} KeyedUnit;

typedef struct UnitList {
    int32_t count;
    KeyedUnit units[MAX_STAMPS];
} UnitList;

/* The same unit in one device's memory. */
typedef struct UnitExtent {
    const char *data; /* its part of the first plane */
    size_t bytes;     /* in each plane; these two are multiples of 16 */
    uint64_t seed;
    uint64_t *stamp;
} UnitExtent;

typedef struct Stamping {
    int planes;
    size_t plane_bytes;
    uint8_t *matches; /* NULL writes the stamps. Else they are compared: [extents], in device memory. */
} Stamping;
