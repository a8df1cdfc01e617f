/* All launchers: each folder's, and those of the kernels beside this file. */
#pragma once

#include "attention/attention.h"
#include "collective/collective.h"
#include "delta_net/delta_net.h"
#include "device/shards.h"
#include "gemm/gemm.h"
#include "moe/moe.h"
#include "rounds.h"
#include "tpd/stamp.h"

/* ---- rows.cu */

LAUNCHER cudaError_t launch_embed(Launch launch, Tensor out, Tensor table, int first_id, float scale,
                                  const int32_t *last_tokens);
LAUNCHER cudaError_t launch_normalize(Launch launch, Tensor out, Tensor in, Norm norm, float scale);
LAUNCHER cudaError_t launch_soft_cap(Launch launch, Tensor logits, float cap);
LAUNCHER cudaError_t launch_select(Launch launch, Tensor out, Tensor in);
LAUNCHER cudaError_t launch_reorder(Launch launch, Tensor out, Tensor in, const int32_t *order);
/* out[place] = in[routes.sources[place]], for the step's places. */
LAUNCHER cudaError_t launch_permute(Launch launch, Tensor out, Tensor in, Routes routes);

/* ---- sample.cu */

typedef struct Logits {
    const float *values; /* [rows][columns]: this rank's shard */
    int rows;
    int columns;
    int vocabulary;
    ShardIds ids;
} Logits;

enum {
    SAMPLE_MAX_BLOCKS = 16, /* for one row */
    SAMPLE_HISTOGRAMS = 4   /* two each for top-k and top-p */
};

/* Where the blocks that share a row meet. It starts as zeroes. */
typedef struct SampleScratch {
    unsigned arrivals;
    unsigned meetings;
    int2 exchanged[2][SAMPLE_MAX_BLOCKS];
} SampleScratch;

typedef struct Sampler {
    SampleScratch *scratch; /* [rows] */
    const LogitEdits *edits;
    float *edited;                  /* [rows][columns] */
    ShardSummary *summaries;        /* [ranks][rows] */
    ShardChoice *choices;           /* [ranks][rows] */
    unsigned long long *histograms; /* [SAMPLE_HISTOGRAMS][rows][SAMPLING_DIGITS] */
    Sampled *results;               /* [rows] */
    int32_t *last_tokens;           /* [slots] */
} Sampler;

/* Each but the last ends in an exchange. */
typedef enum SampleRound {
    ROUND_SUMMARY,
    ROUND_TOP_K,
    ROUND_TOP_K_LOWER,
    ROUND_TOP_P,
    ROUND_TOP_P_LOWER,
    ROUND_CHOICE,
    ROUND_ANSWER,
    ALL_ROUNDS, /* in one kernel: alone, or through peer memory */
} SampleRound;

typedef struct SampleWay {
    SampleRound round;
    Peers peers;
    CollectiveCounters counters;
} SampleWay;

LAUNCHER cudaError_t launch_sample(Launch launch, Logits logits, Sampler sampler, SampleWay way);

/* ---- upkeep.cu */

LAUNCHER cudaError_t prepare_upkeep(void);
/* Whether the code that runs on this GPU was compiled for Hopper or later, and so has PDL and TMA. */
LAUNCHER bool kernels_have_sm90(void);
/* Adds to `*sum` a hash of each 16 bytes and their place. */
LAUNCHER cudaError_t launch_checksum(Launch launch, const void *memory, size_t bytes,
                                     unsigned long long *sum);

enum {
    STAMPS_IN_LAUNCH = 96 /* a kernel's parameters have 4 KiB */
};

/* It travels as the kernel's parameter, so a step's stamps need no copy of their own. */
typedef struct StampBatch {
    Stamping how;
    int count;
    UnitExtent extents[STAMPS_IN_LAUNCH];
} StampBatch;

LAUNCHER cudaError_t launch_stamp(Launch launch, const StampBatch *batch); /* in host memory */
/* Like launch_checksum(), of the step's f32 rows. */
LAUNCHER cudaError_t launch_hash_rows(Launch launch, Tensor rows, unsigned long long *sum);
LAUNCHER cudaError_t launch_illegal_write(Launch launch);
