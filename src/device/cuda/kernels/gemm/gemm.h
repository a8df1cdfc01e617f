/* Matrix products: out = epilogue(in * weight^T). Every kernel takes weights of every type, packed, and gives
 * the same bits. ../../gemm.c chooses among them.
 *
 * Packed weights lie in bands of 8 rows. A band is a run of cores, each 16 bytes of every row: what one
 * ldmatrix reads. So a band's columns are one run of memory. Its scales are [group][8 rows].
 * math/dequantise.cuh has the order within the 16 bytes, and the form of a scale.
 *
 * The tensor cores take 16 weight rows, a tile: a band of the matrix's upper half with the same band of its
 * lower half. One thread thus gets a gate and the up that goes with it. */
#pragma once

#include "device/cuda/kernels/collective/collective.h"
#include "device/cuda/kernels/moe/moe.h"

enum {
    BAND_ROWS = 8,
    GEMM_MAX_COLUMNS = 1 << 16, /* of quantised weights */
    GEMV_MAX_ROWS = 16,
    GEMV_NORM_MAX_ROWS = 2,
    GEMV_NORM_MAX_COLUMNS = 8192,
};

typedef enum Epilogue {
    EPILOGUE_BIAS, /* if there is one */
    EPILOGUE_GLU,  /* with SiLU, and no bias */
    EPILOGUE_ANY_GLU,
} Epilogue;

/* Every kind of GLU is gate * sigmoid(gate * (linear + cubic * gate^2)) * (up + shift), once the gate is cut
 * off at `limit` and the up at +-limit. */
typedef struct GluTerms {
    float linear, cubic, limit, shift;
} GluTerms;

/* If so, launch_gemv_fp8() quantises `in` by itself. */
static inline bool gemv_fp8_makes_rows(Tensor in) {
    return in.rows <= GEMV_NORM_MAX_ROWS && in.rows * in.columns <= GEMM_MAX_COLUMNS;
}

typedef struct Gemm {
    Tensor out;
    Tensor in;
    Tensor weight; /* both sides are multiples of 8. With experts, the first one's. */
    Epilogue epilogue;
    const float *bias; /* for each weight row, of every expert; may be NULL */
    GluTerms glu;      /* with EPILOGUE_ANY_GLU */
    Fp8Rows fp8;       /* `in`, where the weights take FP8; made first if it is empty */

    /* With experts, `out` has a row for each place. So has `in`, unless it is read by way of routes.sources.
     */
    int experts; /* 0 for a dense GEMM */
    bool reads_sources;
    Routes routes;

    /* Only in the GEMVs, within GEMV_NORM_MAX_*: `in` is made as launch_add_norm() would with these. */
    bool normalizes;
    AddNorm add_norm;
    CollectiveCounters counters;
    CollectiveMark mark;

    /* Only in launch_gemv(): the launch before it was a GEMV of 4-bit weights without this. That one left
     * room on every multiprocessor, in which this one can start early. */
    bool fills_gap;
    bool follows_gemm; /* rather than a small kernel: see pace_for() */
} Gemm;

/* Up to GEMV_MAX_ROWS rows, or as many in each group. */
LAUNCHER cudaError_t prepare_gemv(DataType type, DataType weight_type, Hardware hardware);
LAUNCHER cudaError_t launch_gemv(Launch launch, Gemm gemm);
/* Any number of rows. Groups have 64 or 128. */
LAUNCHER cudaError_t prepare_gemm_mma(DataType type, DataType weight_type, Hardware hardware);
LAUNCHER cudaError_t launch_gemm_mma(Launch launch, Gemm gemm);
/* The same on Hopper, but never by way of routes.sources. */
LAUNCHER cudaError_t prepare_gemm_wgmma(DataType type, DataType weight_type, Hardware hardware);
LAUNCHER cudaError_t launch_gemm_wgmma(Launch launch, Gemm gemm);

/* Where the weights take FP8, on Hopper: this for up to GEMV_MAX_ROWS rows, and launch_gemm_wgmma() for more.
 */
LAUNCHER cudaError_t prepare_gemv_fp8(DataType type, DataType weight_type, Hardware hardware);
LAUNCHER cudaError_t launch_gemv_fp8(Launch launch, Gemm gemm);
LAUNCHER cudaError_t launch_quantise(Launch launch, Tensor in, Fp8Rows fp8);

/* Each packs whole bands in place, given a copy of their elements or of their scales as they were loaded. */
LAUNCHER cudaError_t launch_pack_elements(Launch launch, Tensor weight, const void *loaded,
                                          DataType activations);
LAUNCHER cudaError_t launch_pack_scales(Launch launch, Tensor weight, const float *loaded,
                                        DataType activations);
