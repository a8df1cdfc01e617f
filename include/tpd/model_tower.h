/* A vision tower on a device. Part of `model`. Only rank 0 has one, whole: it is small beside the language
 * model, and so needs no collectives. It belongs to that rank's thread. */
#pragma once

#include "tpd/checkpoint.h"
#include "tpd/device.h"
#include "tpd/tower.h"

typedef struct Tower Tower;

typedef struct TowerMemory {
    size_t weights; /* never written after loading */
    size_t activations;
} TowerMemory;

/* `device` need have only its types. `spec` outlives the tower. */
Tower *tower_new(const TowerSpec *spec, Device *device, int step_tokens);
void tower_free(Tower *tower); /* accepts NULL */
TowerMemory tower_memory(const Tower *tower);
/* That every tensor is there, with the right size. Reads no weights. */
bool tower_check(const Tower *tower, const Checkpoint *checkpoint, Error *error);

void tower_place(Tower *tower, void *weights, void *activations);
bool tower_load(Tower *tower, const Checkpoint *checkpoint, Progress *progress, Error *error);

/* Enqueues the step's stages, if it has any. */
void tower_encode(Tower *tower, const Step *step);
/* [tokens][spec->features]: the last tile's result. */
const void *tower_features(const Tower *tower);
