/* Sets up the one-shot all-reduce over peer memory, and tries it against NCCL. */
#include <math.h>
#include <stdlib.h>

#include "gpu.h"

enum {
    TRIAL_ROWS = 4,
    TRIAL_SUMS = 32,
    TRIAL_REPLAYS = 16
};
/* Writes that a PCIe switch drops never arrive, so the trial must not wait for them for ever. */
static const double TRIAL_PATIENCE_S = 2;

static Tensor trial_tensor(Gpu *gpu, DataType type) {
    int columns = gpu->options.limits.hidden;
    return tensor_of(gpu_allocate(&gpu->device, type_size(type) * TRIAL_ROWS * columns), type, TRIAL_ROWS,
                     columns);
}

bool gpu_peers_open(Gpu *gpu) {
    Device *device = &gpu->device;
    PeerLink *link = &gpu->link;
    link->peers = (Peers){.rank = comm_rank(gpu->options.comm), .count = comm_rank_count(gpu->options.comm)};
    device->can_use_peers = gpu->options.peer_all_reduce && link->peers.count > 1;
    if (!device->can_use_peers)
        return true;

    size_t row_bytes = gpu->options.limits.hidden * type_size(device->activation_type);
    link->peers.mailboxes[link->peers.rank] =
        gpu_allocate(device, sizeof(Mailbox) + row_bytes * 2 * PEER_MAX_ROWS * link->peers.count);
    Tensor residual = trial_tensor(gpu, TYPE_F32);
    link->trial = (AddNorm){
        .before = residual,
        .after = residual, /* reduce_add_norm() by itself allows that */
        .normed = trial_tensor(gpu, device->activation_type),
        .partial = trial_tensor(gpu, device->activation_type),
        .norm = {.weight = trial_tensor(gpu, TYPE_F32).data, .epsilon = 1},
    };
    if (!gpu_check(gpu, cudaMallocHost((void **)&link->give_up, sizeof *link->give_up),
                   "pinning host memory"))
        return false;
    *link->give_up = 0;
    link->peers.give_up = (const unsigned *)link->give_up;
    return gpu_finish(gpu); /* the mailbox is clear before any peer can write to it */
}

static bool reach(int ordinal, int peer) {
    if (peer == ordinal)
        return true;
    cudaError_t status = cudaDeviceEnablePeerAccess(peer, 0);
    (void)cudaGetLastError(); /* NCCL would take it for its own */
    return status == cudaSuccess || status == cudaErrorPeerAccessAlreadyEnabled;
}

static int capture_trial(Gpu *gpu, bool uses_peers) {
    Device *device = &gpu->device;
    AddNorm trial = gpu->link.trial;
    device->uses_peers = uses_peers;
    gpu_capture_begin(device);
    for (int i = 0; i < TRIAL_SUMS; i++) {
        trial.mode = i == 0 ? RESIDUAL_START : RESIDUAL_ADD;
        device->ops->reduce_add_norm(device, &trial);
    }
    device->uses_peers = false;
    return gpu_capture_end(device);
}

bool gpu_link_peers(Device *device, Device *const *all) {
    Gpu *gpu = gpu_of(device);
    PeerLink *link = &gpu->link;
    bool reached = true;
    for (int i = 0; i < link->peers.count; i++) {
        const Gpu *peer = gpu_of(all[i]);
        if (peer != gpu)
            link->peers.mailboxes[i] = peer->link.peers.mailboxes[i];
        reached &= reach(gpu->options.name.index, peer->options.name.index);
    }
    /* Even a rank that is out of reach captures, since the others' NCCL calls need its part. */
    link->graphs[false] = capture_trial(gpu, false);
    link->graphs[true] = capture_trial(gpu, true);
    return reached && !device->failed;
}

/* The time of one sum in the fastest replay. The others may have waited for a rank that was late, or for
 * another process on the GPU. */
static double time_graph(Gpu *gpu, int graph) {
    double fastest = INFINITY;
    for (int replay = 0; replay < TRIAL_REPLAYS; replay++) {
        double start = clock_seconds();
        gpu_replay(&gpu->device, graph);
        for (unsigned attempts = 0; cudaStreamQuery(gpu->stream) == cudaErrorNotReady; back_off(&attempts)) {
            if (clock_seconds() - start > TRIAL_PATIENCE_S) {
                *gpu->link.give_up = 1;
                break;
            }
        }
        gpu_finish(gpu);
        fastest = MIN(fastest, clock_seconds() - start);
    }
    return fastest / TRIAL_SUMS;
}

/* Whole numbers that either 16-bit type holds exactly. */
static float contribution(int rank, size_t index) {
    return (float)((index + 37 * (size_t)rank) % 101);
}

PeerTrial gpu_try_peers(Device *device) {
    Gpu *gpu = gpu_of(device);
    const PeerLink *link = &gpu->link;
    size_t count = (size_t)TRIAL_ROWS * link->trial.partial.columns;
    AUTO_FREE float *values = allocate(count, sizeof(float));
    AUTO_FREE void *narrow = allocate(count, type_size(device->activation_type));
    for (size_t i = 0; i < count; i++)
        values[i] = contribution(link->peers.rank, i);
    convert_elements(narrow, device->activation_type, values, TYPE_F32, count);

    /* NCCL sums in place, so it goes first, on zeroes. */
    PeerTrial trial = {.comm_seconds = time_graph(gpu, link->graphs[false])};
    device_upload(device, link->trial.partial.data, narrow, count * type_size(device->activation_type));
    trial.peer_seconds = time_graph(gpu, link->graphs[true]);
    trial.right =
        gpu_download(device, values, link->trial.after.data, count * sizeof(float)) && !*link->give_up;
    for (size_t i = 0; i < count; i++) {
        float expected = 0;
        for (int rank = 0; rank < link->peers.count; rank++)
            expected += TRIAL_SUMS * contribution(rank, i);
        trial.right &= values[i] == expected;
    }
    return trial;
}
