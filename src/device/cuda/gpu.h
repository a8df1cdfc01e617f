/* One GPU, as its rank's thread holds it. Private to the CUDA backend. */
#pragma once

#include <cuda.h>

#include "kernels/kernels.h"
#include "kernels/patch.h"
#include "tpd/device.h"

/* The driver is loaded by name, so that its absence is an error message and not a failure to link. */
typedef struct Driver {
    __typeof__(cuInit) *init;
    __typeof__(cuGetErrorString) *error_string;
    __typeof__(cuMemGetAllocationGranularity) *granularity;
    __typeof__(cuMemCreate) *create;
    __typeof__(cuMemRelease) *release;
    __typeof__(cuMemExportToShareableHandle) *export_handle;
    __typeof__(cuMemImportFromShareableHandle) *import_handle;
    __typeof__(cuMemAddressReserve) *reserve;
    __typeof__(cuMemAddressFree) *unreserve;
    __typeof__(cuMemMap) *map;
    __typeof__(cuMemUnmap) *unmap;
    __typeof__(cuMemSetAccess) *set_access;
    __typeof__(cuTensorMapEncodeTiled) *map_tensor;
} Driver;

/* Filled in when the GPUs are counted, before any rank exists. */
extern Driver cuda_driver;

/* Pinned host memory, and the event after which the GPU is done with it. */
typedef struct Staging {
    void *memory;
    cudaEvent_t done;
} Staging;

/* An allocation that can outlive the process. */
typedef struct KeptBlock {
    CUdeviceptr address; /* 0 while there is none */
    size_t bytes;
    size_t mapped_bytes;
} KeptBlock;

/* The way to the other ranks' memory. */
typedef struct PeerLink {
    Peers peers;
    CUdeviceptr address; /* of this rank's mailbox */
    size_t bytes;
    volatile unsigned *give_up; /* pinned; NULL without a mailbox */
} PeerLink;

typedef struct MoeScratch {
    Routes routes;
    void *gated;   /* [limits.tokens * chosen_experts][expert_width] */
    void *results; /* [limits.tokens * chosen_experts][hidden] */
} MoeScratch;

/* The lists of AttentionWork that each shape of attention has. */
typedef enum ListKind {
    LIST_DECODE,
    LIST_PREFILL,
    LIST_KINDS
} ListKind;

typedef struct WorkList {
    int first; /* among the entries of all lists */
    int count; /* that the latest step filled */
} WorkList;

typedef struct Gpu {
    Device device; /* first, so that each points to the other */
    DeviceOptions options;
    cudaStream_t stream;
    bool has_pdl;
    bool follows_kernel; /* the last thing enqueued was one of our kernels */
    bool has_gap;        /* for the next GEMM: see Gemm.fills_gap */
    bool follows_gemm;   /* likewise */
    Hardware hardware;
    CollectiveCounters counters;
    KeptBlock kept[KEPT_COUNT];
    PeerLink link;

    void **allocations;
    size_t allocation_count, allocation_capacity;
    cudaGraphExec_t *graphs;
    size_t graph_count, graph_capacity;

    Staging transfers[2]; /* uploads take turns */
    unsigned transfer_count;
    void *upload_destination;
    size_t upload_bytes;

    Staging steps[STEPS_IN_FLIGHT]; /* each: results, then patches */
    void *edits[STEPS_IN_FLIGHT];   /* pinned, and free again with the step of the same turn */
    void *passes[STEPS_IN_FLIGHT];  /* likewise: the patches of a drafter's pass */
    int result_counts[STEPS_IN_FLIGHT];
    uint64_t *rows_hashes; /* pinned: [STEPS_IN_FLIGHT] */
    uint64_t steps_begun, steps_done;
    WorkList lists[MAX_ATTENTION_SHAPES][LIST_KINDS];
    int work_count;      /* of all lists, at most */
    AttentionWork *sent; /* what the host has sent to attention_work and the Step behind it */

    /* Device memory. */
    AttentionWork *attention_work; /* followed by... */
    Step *step;
    Sampler sampler;
    Rounds rounds;
    SplitScratch scratch;
    size_t scratch_bytes;
    MoeScratch moe;
    Fp8Rows fp8_rows;
    void *delta_mixed; /* as in Delta */
    DeltaRates *delta_rates;
    void *terms; /* the ranks' terms of a sum, with more than two ranks */
    unsigned long long *rows_hash;
    unsigned long long *checksum;
} Gpu;

static inline Gpu *gpu_of(Device *device) {
    return (Gpu *)device;
}

/* ---- gpu.c */

bool gpu_describe(int ordinal, Card *card, Error *error);
Device *gpu_open(const DeviceOptions *options, Error *error);
void gpu_close(Device *device);
/* Makes a failure the device's error. False if this or anything earlier failed. */
bool gpu_check(Gpu *gpu, cudaError_t status, const char *doing);
/* The settings for the next kernel. */
Launch gpu_launch(Gpu *gpu);
/* The stream, for anything that is not one of our kernels. */
cudaStream_t gpu_stream(Gpu *gpu);

/* Enqueues launch_NAME(), unless the device has already failed. */
#define LAUNCH(gpu, name, ...)                                                                               \
    ((void)((gpu)->device.failed ||                                                                          \
            gpu_check(gpu, launch_##name(gpu_launch(gpu), __VA_ARGS__), "launching " #name)))

/* ---- memory.c */

bool gpu_staging_new(Gpu *gpu, Staging *staging, size_t bytes);
void gpu_staging_free(Staging *staging);
/* Waits for all that was enqueued, watching the fault flag. */
bool gpu_finish(Gpu *gpu);
DeviceMemory gpu_memory(Device *device);
void *gpu_allocate(Device *device, size_t bytes);
void *gpu_upload_begin(Device *device, void *destination, size_t bytes);
void gpu_upload_end(Device *device);
bool gpu_download(Device *device, void *host, const void *source, size_t bytes);

/* ---- keep.c */

void *gpu_keep_new(Device *device, Kept which, size_t bytes, int *descriptor);
void *gpu_keep_adopt(Device *device, Kept which, size_t bytes, int descriptor);
bool gpu_keep_seal(Device *device, uint64_t *checksum);
void gpu_keep_release(Device *device, Kept which);
void gpu_stamp(Device *device, Stamping how, const UnitExtent *extents, int count);

/* ---- delivery.c */

void gpu_delivery_open(Gpu *gpu);
/* The most that a step's patches take. A drafter's pass changes no page tables. */
size_t gpu_patch_bytes(const Gpu *gpu, bool has_tables);
/* Returns how many patches bring the device's step up to date. */
int gpu_write_patches(Gpu *gpu, const Step *step, Patch *patches);

/* ---- steps.c */

bool gpu_steps_open(Gpu *gpu);
void gpu_begin_step(Device *device, const Step *step);
void gpu_begin_pass(Device *device, const Step *pass);
void gpu_edit_logits(Device *device, const LogitEdits *edits);
void gpu_end_step(Device *device);
StepState gpu_poll_step(Device *device, Sampled *results);
void gpu_capture_begin(Device *device);
int gpu_capture_end(Device *device);
void gpu_replay(Device *device, int graph);
void gpu_destroy_graphs(Device *device);

/* ---- rounds.c */

bool gpu_rounds_open(Gpu *gpu);
void gpu_accept_drafts(Device *device);
void gpu_shift_tokens(Device *device);
void gpu_propose(Device *device, Tensor logits, int vocabulary, const Selector *selector);
void gpu_delta_commit(Device *device, const Recurrence *layer);
void gpu_join(Device *device, Tensor out, Tensor in, int first_column, Norm norm);
void gpu_convolve_blocks(Device *device, Tensor values, const BlockConvolution *convolution);

/* ---- peers.c */

bool gpu_peers_open(Gpu *gpu);
void gpu_peers_close(Gpu *gpu);
bool gpu_reaches(int ordinal, int peer);
int gpu_link_peers(Device *device, Device *const *all);
bool gpu_await_peers(Device *device, double patience_s);

/* ---- collectives.c */

bool gpu_collectives_open(Gpu *gpu);
/* In place. Returns what the next kernel must report to complete the count of this collective. */
CollectiveMark gpu_sum_over_ranks(Gpu *gpu, Tensor values);
void gpu_hash_rows(Device *device, Tensor rows);
void gpu_fetch_rows_hash(Gpu *gpu, size_t turn); /* into rows_hashes[turn] */

/* ---- sampler.c */

void gpu_sampler_open(Gpu *gpu);
void gpu_sample(Device *device, Tensor logits, int vocabulary);

/* ---- attention.c */

bool gpu_attention_open(Gpu *gpu);
/* Fills one list from its start, and returns with how many entries. */
int gpu_divide_attention(const Gpu *gpu, const Step *step, int shape, ListKind kind, AttentionWork *work);
void gpu_attend(Device *device, Tensor out, Tensor qkv, const Attention *attention, StepKind kind);

/* ---- gemm.c */

/* Kept weights are packed, so any change to that layout needs a new one. */
enum {
    PACKING_VERSION = 1
};

bool gpu_gemm_open(Gpu *gpu);
bool gpu_gemm_can_normalize(Tensor in);
bool gpu_gemm_reads_fp8(Gemm gemm);     /* from gpu->fp8_rows */
Gemm gemm_with_glu(Gemm gemm, Glu glu); /* once it has its bias */
void gpu_gemm(Gpu *gpu, Gemm gemm);
void gpu_pack(Device *device, Tensor weight);
void gpu_matmul(Device *device, Tensor out, Tensor in, Tensor weight, const float *bias);
void gpu_matmul_glu(Device *device, Tensor out, Tensor in, Tensor weight, Glu glu);
void gpu_moe(Device *device, Tensor out, Tensor in, Tensor scores, const Experts *experts);

/* ---- tower.c */

extern const TowerOps gpu_tower_operations;

/* ---- operations.c */

extern const DeviceOps gpu_operations;
