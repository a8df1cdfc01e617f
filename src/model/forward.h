/* The parts of the forward pass of which drafters.c makes a drafter's, and the places where it joins in. */
#pragma once

#include "model/layout.h"

/* A product with one of a layer's weights, and the work beside it that a backend may fuse with it. */
typedef struct Projection {
    const AddNorm *add_norm; /* gives the input; without it, `in` does */
    Tensor in;
    Weight weight;
    IndexRange rows; /* of the weight; none stands for all */
    const float *bias;
    const Glu *glu; /* NULL for a plain product */
    Activation out;
} Projection;

/* ---- forward.c */

const float *vector(const Model *model, int layer, Weight which); /* NULL where the model has none */
Tensor activation(const Model *model, Activation which, int rows);
Norm norm_of(const Model *model, int layer,
             Weight which); /* its weight is NULL where there is no such norm */
AddNorm add_norm_of(const Model *model, int rows, int layer, Weight norm);

Tensor project(const Model *model, int layer, Projection projection);
void project_to_partial(const Model *model, int layer, Tensor in, Weight which, const float *bias);
/* From the input, which is all that `from` says, to the keys and values in the cache. */
void store_drafter_heads(const Model *model, int layer, Projection from);
void run_layer(const Model *model, int layer, int rows, StepKind kind);
void run_embedding(const Model *model, int rows);
Tensor run_logits(const Model *model, Tensor head, int samples);

/* ---- drafters.c */

typedef enum Half {
    HALF_MIXER,
    HALF_FEED_FORWARD,
} Half;

/* While ACTIVATION_RESIDUAL holds that layer's output. */
void drafter_tap(const Model *model, int layer, int rows);
/* The input of a layer's half. Except in DFlash2's layers, these two enqueue nothing. */
Projection drafter_open_half(const Model *model, int layer, Half half, const AddNorm *into);
void drafter_close_half(const Model *model, int layer, Half half, int rows);
