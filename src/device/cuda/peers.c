/* A rank's mailbox, and its way into those of the others.
 *
 * The mailbox is an allocation of the driver's, which can be mapped into the peers by itself. Enabling peer
 * access would map every later allocation too, so that a stray write could reach another GPU's cache. */
#include "gpu.h"

static CUmemLocation location_of(const Gpu *gpu) {
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->options.name.index};
}

static bool let_in(const Gpu *gpu, const Gpu *guest) {
    CUmemAccessDesc access = {.location = location_of(guest), .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cuda_driver.set_access(gpu->link.address, gpu->link.bytes, &access, 1) == CUDA_SUCCESS;
}

static bool map_mailbox(Gpu *gpu, size_t bytes) {
    PeerLink *link = &gpu->link;
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location_of(gpu)};
    CUmemGenericAllocationHandle handle;
    size_t unit = 0;
    if (cuda_driver.granularity(&unit, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED) != CUDA_SUCCESS)
        return false;
    link->bytes = round_up((int64_t)bytes, (int64_t)unit);
    if (cuda_driver.create(&handle, link->bytes, &properties, 0) != CUDA_SUCCESS)
        return false;
    bool is_mapped = cuda_driver.reserve(&link->address, link->bytes, 0, 0, 0) == CUDA_SUCCESS &&
                     cuda_driver.map(link->address, link->bytes, 0, handle, 0) == CUDA_SUCCESS &&
                     let_in(gpu, gpu);
    cuda_driver.release(handle);
    return is_mapped;
}

bool gpu_peers_open(Gpu *gpu) {
    PeerLink *link = &gpu->link;
    Peers *peers = &link->peers;
    *peers = (Peers){.rank = comm_rank(gpu->options.comm), .count = comm_rank_count(gpu->options.comm)};
    if (!gpu->options.peer_all_reduce)
        return true;

    Tensor row = tensor_of(NULL, gpu->device.activation_type, 1, gpu->options.limits.hidden);
    int slots = MIN(gpu->hardware.multiprocessors, PEER_MAX_CHANNELS) * 2 * peers->count;
    peers->slot_packs = SAMPLING_DIGITS * sizeof(uint64_t) / 16;
    peers->sum_packs = (int)round_up((int64_t)elements_size(row.type, row.columns) / 16, 8);
    peers->first_sum_pack = slots * peers->slot_packs;
    if (!map_mailbox(gpu, sizeof(Mailbox) + (size_t)slots * (peers->slot_packs + peers->sum_packs) * 16))
        return true; /* which gpu_link_peers() tells */
    if (!gpu_check(gpu, cudaMallocHost((void **)&link->give_up, sizeof *link->give_up),
                   "pinning host memory"))
        return false;
    *link->give_up = 0;
    peers->give_up = (const unsigned *)link->give_up;
    /* The mailbox is clear before any peer can write to it. */
    return gpu_check(gpu, prepare_peer_sum(row), "loading kernels") &&
           gpu_check(gpu, cudaMemsetAsync((void *)link->address, 0, link->bytes, gpu_stream(gpu)),
                     "clearing memory") &&
           gpu_finish(gpu);
}

void gpu_peers_close(Gpu *gpu) {
    PeerLink *link = &gpu->link;
    cudaFreeHost((void *)link->give_up);
    if (link->address) {
        cuda_driver.unmap(link->address, link->bytes);
        cuda_driver.unreserve(link->address, link->bytes);
    }
}

bool gpu_reaches(int ordinal, int peer) {
    int reaches = 0;
    return ordinal == peer || (cudaDeviceCanAccessPeer(&reaches, ordinal, peer) == cudaSuccess && reaches);
}

static int ranks_on_card(const Gpu *gpu, Device *const *all) {
    int others = 0;
    for (int i = 0; i < gpu->link.peers.count; i++)
        others += gpu_of(all[i]) != gpu && gpu_of(all[i])->options.name.index == gpu->options.name.index;
    return 1 + others;
}

int gpu_link_peers(Device *device, Device *const *all) {
    Gpu *gpu = gpu_of(device);
    Peers *peers = &gpu->link.peers;
    peers->channels = PEER_MAX_CHANNELS;
    peers->shares_card = ranks_on_card(gpu, all) > 1;
    for (int i = 0; i < peers->count; i++) {
        const Gpu *peer = gpu_of(all[i]);
        if (!peer->link.give_up || !gpu->link.give_up || !let_in(gpu, peer))
            return 0;
        peers->mailboxes[i] = (Mailbox *)peer->link.address;
        peers->seats[i] = (uint8_t)(peer == gpu ? i : peers->rank);
        /* Waiting blocks must leave room for those that they wait for. */
        peers->channels =
            MIN(peers->channels, MAX(peer->hardware.multiprocessors / ranks_on_card(peer, all), 1));
    }
    return PEER_MAX_ROWS;
}

bool gpu_await_peers(Device *device, double patience_s) {
    Gpu *gpu = gpu_of(device);
    double deadline = clock_seconds() + patience_s;
    for (unsigned attempts = 0; !*gpu->link.give_up && cudaStreamQuery(gpu->stream) == cudaErrorNotReady;
         back_off(&attempts))
        if (clock_seconds() > deadline || fault_is_raised(gpu->options.fault))
            *gpu->link.give_up = 1;
    return gpu_finish(gpu) && !*gpu->link.give_up;
}
