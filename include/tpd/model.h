/* One rank's share of a model: which slices of which weights it holds, and the forward pass that every
 * backend and every family runs. A Model belongs to its rank's thread. */
#pragma once

#include "tpd/cache_layout.h"
#include "tpd/checkpoint.h"
#include "tpd/device.h"

/* Whether the model splits over this many ranks. The error lists the counts that work. */
bool model_can_split(const Architecture *architecture, int rank_count, Error *error);
/* Fills in the limits that follow from the model, each the most of any layer. The caller sets tokens,
 * sequences, samples, context and drafts. */
void model_limits(const Architecture *architecture, int rank_count, DeviceLimits *limits);

typedef struct Model Model;

/* Checks that every tensor is there with the right shape, and lays out the rank's memory. Reads no weights
 * but their activation order, and allocates nothing on the device. */
Model *model_new(const Checkpoint *checkpoint, Device *device, int rank, int rank_count,
                 const DeviceLimits *limits, Error *error);
void model_free(Model *model);

/* What the rank needs, in bytes. The layout inside each buffer depends only on model_new()'s arguments. */
typedef struct ModelMemory {
    size_t weights;        /* never written after loading */
    size_t read_for_token; /* of those, by a step of one token */
    size_t activations;
    CacheLayout layout; /* the same on every rank */
    size_t block;       /* one of the cache's */
    int planes;         /* each has an equal slice of every block */
    size_t page;        /* PAGE_TOKENS positions, over all layers that attend */
} ModelMemory;

ModelMemory model_memory(const Model *model);
/* The same for a device that is not there, whose weights and activations would be of `type`. */
bool model_estimate(const Checkpoint *checkpoint, DataType type, int rank, int rank_count,
                    const DeviceLimits *limits, ModelMemory *memory, Error *error);

/* The model's device memory. */
typedef struct ModelBuffers {
    char *weights;
    char *activations;
    char *cache;
    int block_count; /* of the cache */
} ModelBuffers;

void model_place(Model *model, ModelBuffers buffers);
/* Before any graph is captured, if steps may have images: rows with a feature then take it from here. Only
 * rank 0 has any; the others pass NULL, and add zeroes. */
void model_use_features(Model *model, const void *features);

/* Called after each piece that is read. Returning false stops the load. */
typedef bool LoadObserver(void *context, size_t loaded_bytes);
/* Reads this rank's slices, and nothing else, into the weights' buffer. `progress` ticks far more often than
 * there are pieces, and from several threads. */
bool model_load(Model *model, Progress *progress, LoadObserver *observer, void *context, Error *error);
/* The end of model_load(), for weights that came another way: lets the device pack its matrices. */
void model_pack(Model *model);

/* The forward pass over the device's current step, in parts so that each has graphs of its own sizes. */
void model_run_layers(Model *model, int rows, StepKind kind);
/* Instead, where nothing reads the step's results: it ends once the last layer has written its cache. */
void model_fill_cache(Model *model, int rows);
void model_run_head(Model *model, int samples);
void model_run_sampler(Model *model, int samples); /* only this needs the logit edits */

/* ---- Speculation. These follow model_run_sampler(), in this order. */

/* Finds which drafts stand, and takes those rows into the recurrent states. */
void model_settle_rounds(Model *model);
/* Brings a drafter's cache up to the step's rows. */
void model_run_context(Model *model, int rows);
bool model_has_context(const Model *model); /* whether there is such a cache */
/* Instead of model_run_context(), before a pass that does not begin with the drafter's layers. */
void model_run_first_turn(Model *model, int rows);

/* The pass in which a drafter makes the proposals that a step asks for. All zeroes if it asks for none. */
typedef struct PassShape {
    int rows;
    int samples;
    int turns;               /* each runs the drafter's layers, and then proposes */
    bool begins_with_layers; /* otherwise the first turn takes its hidden rows from model_run_first_turn() */
} PassShape;

PassShape model_pass_shape(const Model *model, const Step *step);
void model_plan_pass(const Model *model, const Step *step, Step *pass); /* for the device's begin_pass() */
void model_run_drafter(Model *model, int rows);
void model_run_proposals(Model *model, int samples);
