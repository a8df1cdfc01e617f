/* The plain data that passes between the engine and the ranks: element types, one step, and its results.
 * Part of `base`. It holds no pointers, so it can be copied to a GPU as it is; kernels include it too. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum DataType {
    TYPE_F32,
    TYPE_F16,
    TYPE_BF16,
    /* Only weight matrices are quantised. tensor.h has their layout. */
    TYPE_FP8,
    TYPE_INT4,
    TYPE_INT8,
    TYPE_NVFP4,
    TYPE_MXFP4,
} DataType;

/* clang-format off */
#define QUANTISED_TYPES TYPE_FP8: case TYPE_INT4: case TYPE_INT8: case TYPE_NVFP4: case TYPE_MXFP4
/* clang-format on */

/* For a switch that is given a type which its caller must not pass: crashing beats misreading memory. */
#define wrong_type() __builtin_trap()

static inline size_t type_bits(DataType type) {
    switch (type) {
    case TYPE_F32:
        return 32;
    case TYPE_F16:
    case TYPE_BF16:
        return 16;
    case TYPE_FP8:
    case TYPE_INT8:
        return 8;
    case TYPE_INT4:
    case TYPE_NVFP4:
    case TYPE_MXFP4:
        return 4;
    }
    wrong_type();
}

static inline const char *type_name(DataType type) {
    static const char *const names[] = {"f32", "f16", "bf16", "fp8", "int4", "int8", "nvfp4", "mxfp4"};
    return names[type];
}

static inline int type_is_quantised(DataType type) {
    return type_bits(type) < 16;
}

/* Of a type that is not quantised. */
static inline size_t type_size(DataType type) {
    return type_bits(type) / 8;
}

/* Of any type, without the scales. */
static inline size_t elements_size(DataType type, size_t count) {
    return count * type_bits(type) / 8;
}

/* The 4-bit floats that share a scale. */
enum {
    NVFP4_BLOCK = 16,
    MXFP4_BLOCK = 32,
};

static inline int fp4_block(DataType type) {
    return type == TYPE_NVFP4 ? NVFP4_BLOCK : MXFP4_BLOCK;
}

enum {
    MAX_RANKS = 16,
    PAGE_TOKENS = 16, /* positions in one KV page */
    STEPS_IN_FLIGHT = 2,
    STEP_MAX_TOKENS = 8192,
    STEP_MAX_SEQUENCES = 1024,
    STEP_MAX_PREFILLS = 16, /* sequences that bring more than one token to a step */
    MAX_PAGE_GROUPS = 3,    /* cache groups that hold KV pages */
    MAX_TOP_LOGPROBS = 20,
    MAX_DRAFTS = 15,          /* in one round */
    STEP_MAX_ROUNDS = 12,     /* those with drafts count among the prefills */
    STEP_MAX_ROUND_ROWS = 64, /* of all rounds with drafts together */
    NO_TOKEN = -1,
    NO_STATE = -1,
};

/* How the next token is drawn. src/device/sampling.h gives the rule. */
typedef struct Sampling {
    uint64_t seed;
    float temperature; /* 0 is greedy */
    float top_p;       /* 1 keeps all */
    float min_p;       /* 0 keeps all */
    int32_t top_k;     /* 0 keeps all */
} Sampling;

/* What images mean for a row. All zeroes in a sequence without any. */
typedef struct RowImage {
    int32_t rope_shift; /* RoPE turns by the position plus this */
    int16_t down;       /* and by so much more in the pairs that follow an image's rows, or its columns */
    int16_t across;
    int16_t feature; /* if not 0, its embedding is row feature - 1 of the encoded tile */
    int16_t ahead;   /* in layers with a window it also sees so many later rows, which are in this step */
} RowImage;

/* One row of the step's activations. */
typedef struct StepToken {
    int32_t id;       /* NO_TOKEN: the one last sampled for `slot`, which only the device knows yet */
    int32_t slot;     /* below max_sequences; stays with a sequence while it runs */
    int32_t position; /* within its sequence */
    /* Where its key and value go in each cache group: page * PAGE_TOKENS + position % PAGE_TOKENS. */
    int32_t kv_index[MAX_PAGE_GROUPS];
    RowImage image;
    int32_t next_id; /* of the token after it, for a drafter; NO_TOKEN if this step draws that */
} StepToken;

typedef struct StepSequence {
    int32_t first_row;
    int32_t row_count;
    int32_t length; /* positions in the cache once this step's rows are stored */
    /* In each cache group, position p is in Step.pages[first_page + p / PAGE_TOKENS]. A device looks up no
     * page that lies wholly behind the window of the sequence's first row, so this may be negative. */
    int32_t first_page[MAX_PAGE_GROUPS];
    /* Recurrent layers go on from one state, or from zeroes if that is NO_STATE, and leave the result in
     * another or the same. No state that one sequence of a step writes is read or written by another. */
    int32_t state_before;
    int32_t state_after;
} StepSequence;

/* A row whose logits are wanted. */
typedef struct StepSample {
    Sampling sampling;
    int32_t row;
    int32_t slot;
    int32_t position;  /* of the token to be drawn: with the seed, the counter it is drawn from */
    int32_t given;     /* a prompt token to score instead of drawing one, or NO_TOKEN */
    int32_t top_count; /* how many alternatives to report */
    int32_t edited;    /* the draw waits for this sample's LogitEditRow */
} StepSample;

/* A generating sequence that speculates. Its first row is its last token, the others are drafts, and each has
 * a sample. A draft whose id is NO_TOKEN is one that the device proposed. src/device/rounds.h has the rules.
 */
typedef struct StepRound {
    int32_t sequence;
    int32_t first_sample;
    int32_t draft_count;
    int32_t may_slip;       /* its positions and length are bounds: the step before had drafts of its own */
    int32_t proposal_count; /* drafts that the device is to make for the next round */
    /* With drafts, the sequence's own state_after is NO_STATE. Recurrent layers keep a record of each row
     * instead, and write this state once it is known which rows stand. */
    int32_t state_after;
    int32_t first_record; /* below STEP_MAX_ROUND_ROWS */
    int32_t
        reach; /* its pages are listed for so many positions beyond its length, which the drafter writes */
    int32_t result; /* in a drafter's pass: where among the step's results its proposals go */
    /* The device fills these in. */
    int32_t accepted;
    int32_t proposed;
} StepRound;

/* Stages of the vision tower, which rank 0 runs before the layers. A step may have these and no rows. With
 * stage 0, the tile's pixels follow Step.pages, on rank 0's host alone. */
typedef struct StepEncoding {
    int32_t first_stage;
    int32_t stage_count;
    int32_t width; /* of the tile, in pixels */
    int32_t height;
    int32_t adds_job; /* 1 if they are for a job that has no rows in the step */
} StepEncoding;

/* The engine plans steps of the model. A rank makes its drafter's passes out of them. */
typedef enum StepPass {
    PASS_MODEL,
    PASS_CHAIN, /* one row for each round, which runs once for each draft */
    PASS_BLOCK, /* the last token and masks, which give all drafts at once */
    PASS_STILL, /* a chain that keeps its position, and sees only the model's keys before that */
} StepPass;

typedef struct Step {
    int32_t token_count;
    int32_t sequence_count;
    int32_t decode_count; /* the first sequences have one row each; the others have drafts, or are prompts */
    int32_t sample_count;
    int32_t edited_count; /* of the samples */
    int32_t page_count;
    StepEncoding encoding;
    StepPass pass;
    int32_t round_count;
    int32_t record_count; /* the rows of the rounds with drafts */
    StepRound rounds[STEP_MAX_ROUNDS];
    StepSequence sequences[STEP_MAX_SEQUENCES];
    StepSample samples[STEP_MAX_SEQUENCES];
    StepToken tokens[STEP_MAX_TOKENS];
    int32_t pages[]; /* [page_count]: for each sequence in turn, each group's up to its length */
} Step;

static inline size_t step_size(size_t page_count) {
    return sizeof(Step) + page_count * sizeof(int32_t);
}

/* A result for each sample, and then one for each round, in which `top` has the ids that were proposed. */
static inline int step_result_count(const Step *step) {
    return step->sample_count + step->round_count;
}

/* A positive logit is divided by `divisor` and a negative one multiplied; then `shift` is added. */
typedef struct LogitChange {
    int32_t id;
    float divisor;
    float shift;
} LogitChange;

enum {
    CHANGE_WORDS = sizeof(LogitChange) / sizeof(uint32_t),
    NO_MASK = -1
};

/* Indices into LogitEdits.words. */
typedef struct LogitEditRow {
    int32_t changes; /* no id appears twice */
    int32_t change_count;
    int32_t mask; /* a bit for each id that may be drawn, or NO_MASK */
} LogitEditRow;

/* The penalties, biases and masks of a step's samples. They depend on the tokens of the step before, so they
 * follow the step, and only sampling waits for them. */
typedef struct LogitEdits {
    int32_t word_count;
    LogitEditRow rows[STEP_MAX_SEQUENCES]; /* for each sample */
    uint32_t words[];                      /* [word_count] */
} LogitEdits;

static inline size_t mask_words(int vocabulary) {
    return ((size_t)vocabulary + 31) / 32;
}

/* Room for a mask and 4,096 changes for every sample, and for one with changes to every id. */
static inline size_t logit_edits_capacity(int samples, int vocabulary) {
    return (size_t)samples * mask_words(vocabulary) +
           ((size_t)samples * 4096 + vocabulary + 1) * CHANGE_WORDS;
}

static inline size_t logit_edits_size(size_t word_count) {
    return sizeof(LogitEdits) + word_count * sizeof(uint32_t);
}

typedef struct ScoredToken {
    int32_t id;
    float logprob; /* of the model's own distribution: before edits, temperature and truncation */
} ScoredToken;

/* What one StepSample produced. */
typedef struct Sampled {
    ScoredToken token; /* the id is NO_TOKEN when the row's logits were not all finite */
    int32_t top_count;
    ScoredToken top[MAX_TOP_LOGPROBS]; /* likeliest first; the lower id first among equals */
} Sampled;
