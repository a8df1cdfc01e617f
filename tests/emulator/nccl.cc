/* NCCL among the emulated GPUs of one process. Name the emulator's library as nccl.library. A collective is
 * work on the stream, which waits for the other ranks until the communicator is aborted. */
#define __CUDA_FP8_H__ /* nccl.h would bring in the real 16-bit types with it */
#include <nccl.h>
#include <string.h>

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "numbers.hh"

namespace emulator {
cudaError_t enqueue(std::function<void()> work);
}

namespace {

using Bytes = std::vector<char>;

struct Group {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<std::pair<int, int>, std::vector<Bytes>> queues; /* by sender and receiver */
    bool is_aborted = false;
};

std::mutex mutex;
std::vector<std::shared_ptr<Group>> groups; /* by id */
thread_local std::vector<std::function<void()>> sends, receives;

size_t size_of(ncclDataType_t type) {
    return type == ncclUint64 ? 8 : type == ncclFloat32 ? 4 : 2;
}

template <typename T, typename Wide> void add(void *sums, const Bytes &terms) {
    for (size_t i = 0; i < terms.size() / sizeof(T); i++)
        ((T *)sums)[i] = T(Wide(((T *)sums)[i]) + Wide(((const T *)terms.data())[i]));
}

} // namespace

struct ncclComm {
    std::shared_ptr<Group> group;
    int rank, rank_count;

    void send(int peer, const void *data, size_t bytes) const {
        std::lock_guard lock(group->mutex);
        group->queues[{rank, peer}].emplace_back((const char *)data, (const char *)data + bytes);
        group->changed.notify_all();
    }

    /* Empty after an abort. */
    Bytes receive(int peer) const {
        std::unique_lock lock(group->mutex);
        auto &queue = group->queues[{peer, rank}];
        group->changed.wait(lock, [&] { return !queue.empty() || group->is_aborted; });
        if (queue.empty())
            return {};
        Bytes message = std::move(queue.front());
        queue.erase(queue.begin());
        return message;
    }

    void receive(int peer, void *data) const {
        Bytes message = receive(peer);
        std::copy(message.begin(), message.end(), (char *)data);
    }

    void send_to_all(const void *data, size_t bytes) const {
        for (int peer = 0; peer < rank_count; peer++)
            send(peer, data, bytes);
    }
};

#define NCCL(name, parameters, ...)                                                                          \
    ncclResult_t name parameters {                                                                           \
        __VA_ARGS__;                                                                                         \
        return ncclSuccess;                                                                                  \
    }

NCCL(ncclGetVersion, (int *version), *version = NCCL_VERSION_CODE)
NCCL(ncclCommGetAsyncError, (ncclComm_t, ncclResult_t *state), *state = ncclSuccess)
NCCL(ncclCommFinalize, (ncclComm_t))
NCCL(ncclCommDestroy, (ncclComm_t comm), delete comm)
NCCL(ncclGroupStart, (), sends.clear(), receives.clear())

const char *ncclGetErrorString(ncclResult_t) {
    return "the emulator refused it";
}

const char *ncclGetLastError(ncclComm_t) {
    return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    std::lock_guard lock(mutex);
    size_t index = groups.size();
    memcpy(id, &index, sizeof index);
    groups.push_back(std::make_shared<Group>());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int rank_count, ncclUniqueId id, int rank,
                                    ncclConfig_t *) {
    std::lock_guard lock(mutex);
    size_t index;
    memcpy(&index, &id, sizeof index);
    *comm = new ncclComm{groups.at(index), rank, rank_count};
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    std::unique_ptr<ncclComm> owned(comm);
    std::lock_guard lock(comm->group->mutex);
    comm->group->is_aborted = true;
    comm->group->changed.notify_all();
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t) {
    emulator::enqueue([=, comm = *handle] {
        comm.send_to_all(input, count * size_of(type));
        for (int peer = 0; peer < comm.rank_count; peer++)
            comm.receive(peer, (char *)output + peer * count * size_of(type));
    });
    return ncclSuccess;
}

/* Like the real one, it rounds after each addition, and not in rank order. */
ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t,
                           ncclComm_t handle, cudaStream_t) {
    auto add_terms = type == ncclUint64    ? add<uint64_t, uint64_t>
                     : type == ncclFloat32 ? add<float, float>
                     : type == ncclFloat16 ? add<__half, float>
                                           : add<__nv_bfloat16, float>;
    emulator::enqueue([=, comm = *handle] {
        comm.send_to_all(input, count * size_of(type));
        comm.receive(comm.rank_count - 1, output);
        for (int peer = comm.rank_count - 2; peer >= 0; peer--)
            add_terms(output, comm.receive(peer));
    });
    return ncclSuccess;
}

NCCL(ncclSend,
     (const void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t handle, cudaStream_t),
     sends.push_back([=, comm = *handle] { comm.send(peer, data, count * size_of(type)); }))
NCCL(ncclRecv, (void *data, size_t, ncclDataType_t, int peer, ncclComm_t handle, cudaStream_t),
     receives.push_back([=, comm = *handle] { comm.receive(peer, data); }))

ncclResult_t ncclGroupEnd() {
    for (auto *works : {&sends, &receives})
        for (auto &work : *works)
            emulator::enqueue(work);
    return ncclSuccess;
}
