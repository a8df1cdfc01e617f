/* A Hugging Face model folder: where it is, what its config.json describes, and its safetensors.
 * An open Checkpoint never changes, so every rank reads from the same one. */
#pragma once

#include "tpd/base.h"
#include "tpd/glu.h"
#include "tpd/step.h"
#include "tpd/tower.h"

#define SYSTEM_CACHE "/var/cache/tpd" /* the service's HF_HOME */

/* The folder that `model` names: itself, or a snapshot in the user's Hugging Face cache, or else in the
 * system's. The caller frees it. */
char *checkpoint_locate(const char *model, Error *error);
/* The cache's folder for ORG/NAME, whether or not it exists yet. The caller frees it. */
char *checkpoint_cache_folder(const char *name, Error *error);

enum {
    MODEL_MAX_LAYERS = 512,
    MODEL_MAX_HEAD_SIZE = 512,
    MODEL_MAX_ROPE_TABLES = 4, /* two are a drafter's */
    DRAFTER_MAX_TAPS = 16,
};

typedef struct RopeTable {
    int rotary;                                 /* the elements of a head that it turns */
    float frequencies[MODEL_MAX_HEAD_SIZE / 2]; /* [rotary / 2]: radians for each position, scaled */
    float amplitude;                            /* of the turned elements */
    float query_growth;                         /* these two as in tensor.h's Attention */
    int growth_period;
    int axis_pairs[2]; /* likewise */
} RopeTable;

typedef struct AttentionSpec {
    int heads;
    int kv_heads;
    int head_size;
    int window;             /* the positions that a token sees; 0 is all */
    int rope;               /* which of the model's tables */
    bool qkv_bias;          /* on the query, key and value projections */
    bool output_bias;       /* on the output projection */
    bool normalizes_heads;  /* RMSNorm on each query and key head */
    bool gated;             /* in the query projection, each head is followed by its gates */
    bool normalizes_values; /* this and the next three as in tensor.h's Attention */
    bool values_are_keys;
    bool has_sinks;
    float score_scale;
    bool sees_block; /* these two in a drafter, as in tensor.h's Attention */
    bool only_reads;
} AttentionSpec;

typedef struct ExpertSpec {
    int count;
    int chosen; /* for each token */
    int width;
    bool renormalizes; /* the chosen ones' weights sum to 1 */
    bool has_shared;   /* one more, `feed_forward` wide, sees every token */
    bool beside_mlp;   /* the layer has a dense MLP too, and each of the two has its own norms */
} ExpertSpec;

/* Of a Gated DeltaNet layer. */
typedef struct RecurrenceSpec {
    int key_heads;
    int value_heads;
    int key_size;
    int value_size;
    int taps; /* of its convolution */
} RecurrenceSpec;

/* What mixes a layer's tokens. */
typedef enum Mixer {
    MIXER_ATTENTION,
    MIXER_DELTA_NET,
} Mixer;

/* One layer: a mixer, then a feed-forward half. The parts that it lacks are all zeroes. */
typedef struct LayerSpec {
    Mixer mixer;
    AttentionSpec attention;
    RecurrenceSpec recurrence;
    int feed_forward; /* the width of its dense MLP, or of its shared expert */
    ExpertSpec experts;
    Glu glu;
    bool has_post_norms; /* on each half's result; the layer then ends by scaling the whole residual */
} LayerSpec;

/* For estimates of cost: the weights that one token meets in a layer, in rows of the hidden size. */
static inline double expert_weight_rows(const LayerSpec *layer) {
    return 3.0 * layer->experts.chosen * layer->experts.width;
}

static inline double layer_weight_rows(const LayerSpec *layer) {
    AttentionSpec attention = layer->attention;
    RecurrenceSpec recurrence = layer->recurrence;
    return 2.0 * (attention.heads + attention.kv_heads) * attention.head_size +
           2.0 * recurrence.key_heads * recurrence.key_size +
           3.0 * recurrence.value_heads * recurrence.value_size + 3.0 * layer->feed_forward +
           expert_weight_rows(layer);
}

/* How a matrix of integers is stored, eight or four in a word. Its zero points lie as its scales do, with as
 * many rows' in a word.
 *
 *                 elements of 4 bits     scales          a word's order, from its low bits
 *   AWQ           [columns][rows / 8]    [groups][rows]  0 2 4 6 1 3 5 7
 *   GPTQ          [columns / 8][rows]    [groups][rows]  0 1 2 3 4 5 6 7
 *   compressed    [rows][columns / 8]    [rows][groups]  0 1 2 3 4 5 6 7 */
typedef enum Packing {
    PACKING_NONE, /* row by row in bytes, as floats are. Integers and their zero points are then signed. */
    PACKING_AWQ,
    PACKING_GPTQ, /* stores each zero point less one */
    PACKING_GPTQ_V2,
    PACKING_COMPRESSED,
} Packing;

enum {
    MAX_INTEGER_SCHEMES = 8
};

typedef struct IntegerScheme {
    DataType type;
    int group; /* the columns that share a scale; 0 is all */
} IntegerScheme;

/* What a checkpoint's matrices may be. Their tensors say which of them are. */
typedef struct Quantisation {
    const char *method;       /* config.json's quant_method; NULL without any */
    unsigned types;           /* a bit for each DataType */
    bool has_fp8_activations; /* its FP8 matrices were made to be given FP8 inputs */
    int block_rows;           /* FP8: what shares a scale; 0 where a row or a matrix does */
    int block_columns;
    /* Integers: */
    Packing packing;
    IntegerScheme schemes[MAX_INTEGER_SCHEMES];
    int scheme_count;
    bool has_zero_points; /* otherwise each is the middle of the range, unless AWQ stores them anyway */
    bool has_order; /* activation order, in which a group's columns may lie anywhere. Groups have one size. */
} Quantisation;

/* What a layer's norms and its feed-forward tensors are called, and which of those it has. */
typedef enum Naming {
    NAMING_LLAMA,
    NAMING_GEMMA,
    NAMING_GPT_OSS,
} Naming;

typedef enum DrafterKind {
    DRAFTER_NONE,
    DRAFTER_MTP,
    DRAFTER_DFLASH,
    DRAFTER_ASSISTANT,
} DrafterKind;

/* A drafter with weights. src/model/drafters.c says what each kind computes. */
typedef struct DrafterSpec {
    DrafterKind kind;
    int layer_count; /* the architecture's last ones */
    int usual_drafts;
    float epsilon;            /* of its own norms */
    int joined;               /* rows of `hidden` elements that make its input */
    unsigned quantised_types; /* as in Quantisation */
    /* An assistant: */
    int hidden; /* of its own layers; 0 in the other kinds, which have the model's */
    int target_hidden;
    bool tied; /* its head is stored as an embedding */
    /* DFlash: */
    int taps[DRAFTER_MAX_TAPS]; /* [joined]: the model's layers whose outputs those are */
    int target_layers;          /* of the model that it was made for; 0 if it does not say */
    int block;
    int mask_token;
    /* DFlash2, as in tensor.h's BlockConvolution and Selector; else 0: */
    int convolution_taps;
    int convolution_group;
    int selector_rank;
    int candidates;
} DrafterSpec;

/* Every family is the same decoder; these are all the ways in which they differ. */
typedef struct Architecture {
    const char *family;   /* config.json's model_type */
    DataType stored_type; /* of the weight matrices that are not quantised */
    Quantisation quantisation;
    int hidden;
    int vocabulary;
    int max_positions;
    float epsilon;           /* of every RMSNorm */
    bool zero_centred_norms; /* their weights are stored less one */
    bool tied;               /* one matrix is both the embedding and the head */
    bool scales_embedding;   /* by the root of `hidden` */
    float logit_cap;         /* logits become cap * tanh(logit / cap); 0 leaves them alone */
    Naming naming;
    int rope_count;
    RopeTable ropes[MODEL_MAX_ROPE_TABLES];
    int layer_count;
    LayerSpec layers[MODEL_MAX_LAYERS]; /* one at least attends */
    DrafterSpec drafter;
} Architecture;

/* Without the drafter's. */
static inline int own_layer_count(const Architecture *architecture) {
    return architecture->layer_count - architecture->drafter.layer_count;
}

static inline int hidden_of_layer(const Architecture *architecture, int layer) {
    bool is_narrow = layer >= own_layer_count(architecture) && architecture->drafter.hidden > 0;
    return is_narrow ? architecture->drafter.hidden : architecture->hidden;
}

/* Whose cache a layer reads that has none: the model's last of its kind, windowed or not. -1 if there is
 * none. */
static inline int lending_layer(const Architecture *architecture, AttentionSpec reader) {
    int layer = own_layer_count(architecture) - 1;
    while (layer >= 0 && (architecture->layers[layer].attention.window > 0) != (reader.window > 0))
        layer--;
    return layer;
}

enum {
    MAX_END_TOKENS = 16
};

/* From generation_config.json and config.json. */
typedef struct GenerationDefaults {
    Sampling sampling;
    float repetition_penalty;
    int32_t end_tokens[MAX_END_TOKENS];
    int end_token_count;
} GenerationDefaults;

typedef struct Checkpoint Checkpoint;

/* Reads the configuration and the tensor headers, but no weights. */
Checkpoint *checkpoint_open(const char *folder, Error *error);
/* The same, but a folder without weights gets the matrices that its config.json implies. Those cannot be
 * read. */
Checkpoint *checkpoint_open_for_planning(const char *folder, Error *error);
/* Whether config.json describes a model or a drafter that tpd can run. No other file is read. */
bool checkpoint_check_config(const char *folder, Error *error);
bool checkpoint_is_drafter(const char *folder);
void checkpoint_close(Checkpoint *checkpoint);

/* Before any other thread sees it, a checkpoint may be given one drafter. */
bool checkpoint_has_mtp(const Checkpoint *checkpoint);
void checkpoint_add_mtp(Checkpoint *checkpoint);
void checkpoint_drop_mtp(Checkpoint *checkpoint);
const Checkpoint *checkpoint_without_mtp(const Checkpoint *checkpoint); /* it lasts as long as that does */
bool checkpoint_add_drafter(Checkpoint *checkpoint, const char *folder, Error *error);
/* The one that has the drafter's tensors: itself, or that folder's. */
const Checkpoint *checkpoint_of_drafter(const Checkpoint *checkpoint);

const char *checkpoint_folder(const Checkpoint *checkpoint);
const Architecture *checkpoint_architecture(const Checkpoint *checkpoint);
const GenerationDefaults *checkpoint_generation_defaults(const Checkpoint *checkpoint);
/* Reads the vision tower's settings, for images of at most `max_tokens`. A model without one gets 0 blocks.
 */
bool checkpoint_tower(const Checkpoint *checkpoint, int max_tokens, TowerSpec *tower, Error *error);
/* Follows what the model's files hold, and not where they are or when they were written. It covers the
 * configuration's and the tokenizer's files, and the tensors as checkpoint_digest() does; but of more than
 * 1,024 tensors it reads only so many. */
uint64_t checkpoint_content(const Checkpoint *checkpoint);
/* Changes with that, with the drafter, and when any of the files is replaced or written to. */
uint64_t checkpoint_fingerprint(const Checkpoint *checkpoint);
/* As the request journal's version 1 has it: the files' identities and times, those of a chmod too. */
uint64_t checkpoint_fingerprint_v1(const Checkpoint *checkpoint);
/* The same for copies of a model on different hosts, however they are sharded. It covers each tensor's name,
 * type and size and up to 4 KiB from its middle, and ticks `progress` for each. */
bool checkpoint_digest(const Checkpoint *checkpoint, Progress *progress, uint64_t *digest, Error *error);

/* ---- Tensors */

#define EMBEDDING_TENSOR "model.embed_tokens.weight"
#define HEAD_TENSOR "lm_head.weight"

typedef struct StoredTensor StoredTensor;

/* A vector is one row. Matrices that are stacked in one tensor count as one, with the rows of all. */
typedef struct MatrixShape {
    int rows;
    int columns;
    int stacked;      /* how many they are */
    bool interleaved; /* each one's two halves are stored with their rows in turn; a vector's, its columns */
    bool transposed;  /* each is stored column by column, unless it is quantised */
} MatrixShape;

/* The tensors that hold one matrix, their types and shapes checked. */
typedef struct StoredMatrix {
    DataType type;
    Packing packing;
    const StoredTensor *elements;
    /* Where it is quantised: */
    const StoredTensor *scales;        /* one for each block */
    const StoredTensor *zero_points;   /* may be NULL */
    const StoredTensor *order;         /* each column's block; may be NULL */
    const StoredTensor *global_scales; /* NVFP4: one for each `global_rows` rows */
    bool global_scales_divide;
    bool has_order;         /* as in Quantisation; otherwise a reader must check `order` */
    bool transposed_scales; /* they and the zero points are [column blocks][row blocks] */
    int global_rows;
    int block_rows;
    int block_columns; /* a multiple of 16, or all */
    /* Of any matrix: */
    MatrixShape shape;
} StoredMatrix;

/* A matrix goes by the name that it has in a text-only model that is not quantised. A tied model's is found
 * as EMBEDDING_TENSOR, whichever of the two names it is stored under. */
bool checkpoint_has_matrix(const Checkpoint *checkpoint, const char *name);
bool checkpoint_matrix(const Checkpoint *checkpoint, const char *name, MatrixShape shape,
                       StoredMatrix *matrix, Error *error);

/* Where `has_order`: each column's block, checked. A matrix that config.json only implies gets a typical
 * order. The caller frees it. */
int32_t *checkpoint_read_order(const StoredMatrix *matrix, Error *error);

/* Consecutive rows, or consecutive columns. */
typedef struct IndexRange {
    int first;
    int count;
} IndexRange;

/* Reads a rectangle of the tensor, and no other byte of its file, in its stored type. The destination's
 * rows are `stride` elements apart. */
bool checkpoint_read(const StoredTensor *tensor, IndexRange rows, IndexRange columns, void *destination,
                     size_t stride, Error *error);
/* The same, taking the tensor for a matrix that is `width` elements wide. */
bool checkpoint_read_as(const StoredTensor *tensor, int64_t width, IndexRange rows, IndexRange columns,
                        void *destination, size_t stride, Error *error);
/* A tensor of so many floats, in any shape. */
const StoredTensor *checkpoint_floats(const Checkpoint *checkpoint, const char *name, int64_t count,
                                      Error *error);
DataType checkpoint_tensor_type(const StoredTensor *tensor); /* of one that holds floats */
const char *checkpoint_tensor_name(const StoredTensor *tensor);
