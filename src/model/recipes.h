/* The table of tensor names: which stored matrices make up each of a rank's weights. */
#pragma once

#include "model/layout.h"

typedef enum Presence {
    ALWAYS,
    IF_UNTIED,
    IF_ATTENDS,
    IF_QKV_BIAS,
    IF_OUTPUT_BIAS,
    IF_HEAD_NORMS,
    IF_KEY_NORM,
    IF_SINKS,
    IF_RECURS,
    IF_DENSE,
    IF_EXPERTS,
    IF_SHARED_EXPERT,
    IF_STACKED_EXPERTS,
    IF_CONVOLVES,
    IF_SELECTS,
    IF_DRAFTER_TIED,
    IF_DRAFTER_UNTIED,
    FOR_EACH_EXPERT, /* where they are not stacked; its number and a dot come before the sources' names */
} Presence;

typedef enum Form {
    MATRIX, /* stays quantised, if all its sources are quantised alike */
    PLAIN,  /* never quantised */
    SCORES, /* likewise, with its rows padded to SCORE_MULTIPLE */
    FLOATS, /* f32 */
    VECTOR, /* f32; its sources are single rows */
    NORM,   /* a vector that a family may store less one */
} Form;

enum {
    MAX_SOURCES = 4
};

typedef struct Source {
    const char *name;
    Axis axis; /* the rows of a matrix, or the length of a vector */
} Source;

/* The sources are stacked, in this order. */
typedef struct Recipe {
    Weight weight;
    Presence presence;
    Form form;
    Axis columns;
    const char *prefix;
    Source sources[MAX_SOURCES];
} Recipe;

typedef struct RecipeList {
    const Recipe *recipes;
    size_t count;
} RecipeList;

extern const RecipeList model_recipes;
/* A layer follows both of these. Their names follow model.layers.N. */
extern const RecipeList mixer_recipes;
RecipeList feed_forward_recipes(Naming naming); /* with all its norms but the first */

extern const RecipeList convolution_recipes; /* a drafter's layers follow these too */
RecipeList drafter_recipes(DrafterKind kind);

/* Whether the layer whose names begin with `prefix` has all its experts in one tensor. */
bool recipes_stack_experts(const Checkpoint *checkpoint, const char *prefix);

/* How many times a recipe's sources are taken: 0 where the layer lacks that weight. */
int recipe_turns(const Recipe *recipe, const Architecture *architecture, int layer, bool stacks_experts);
