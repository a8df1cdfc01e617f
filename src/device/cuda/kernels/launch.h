/* What every launcher takes. Launchers are the border between the backend's C and its kernels: each enqueues
 * one kernel. Pointers are to device memory. tpd/device.h says what the operations compute, and numerics.h in
 * which order.
 *
 * A prepare_*() is called once for each device, before any launch. It lets kernels use their shared memory,
 * or loads those that no graph captures: loading one later could deadlock with a collective that is running.
 */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#if CUDA_VERSION < 12000
#error "tpd needs version 12 or later of the CUDA Toolkit"
#endif

#include "numerics.h"
#include "tpd/tensor.h"

#ifdef __cplusplus
#define LAUNCHER extern "C"
#else
#define LAUNCHER
#endif

typedef struct Hardware {
    int multiprocessors;
    int max_shared_bytes;                           /* for one block, apart from a little static memory */
    bool is_hopper;                                 /* and may use TMA and wgmma */
    __typeof__(cuTensorMapEncodeTiled) *map_tensor; /* the driver's */
} Hardware;

enum {
    SPLIT_SCRATCH_BYTES = 32 << 20, /* at least */
    SPLIT_COUNTERS = 1 << 14,
};

/* Where blocks that split one sum meet. A kernel has it from its PDL wait to its end. */
typedef struct SplitScratch {
    float *partials;
    unsigned *arrivals; /* 0 between kernels */
} SplitScratch;

typedef struct Launch {
    Hardware hardware;
    cudaStream_t stream;
    const Step *step;
    SplitScratch scratch;
    /* Programmatic dependent launch: the kernel may start while the one before it, also ours, still runs. */
    bool pdl;
} Launch;
