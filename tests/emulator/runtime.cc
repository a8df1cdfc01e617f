/* As much of CUDA's runtime and driver as tpd calls. Work is done when it is enqueued, unless a graph is
 * being captured. Device memory is the host's, and a guard page follows each allocation. */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "ptx.hh"

namespace {

constexpr size_t PAGE = 4096, MEMORY_BYTES = 4ul << 30, STATIC_LIMIT = 48 << 10;
using Graph = std::vector<std::function<void()>>;

thread_local Graph *capture;
std::mutex mutex;
std::map<void *, size_t> allocations;
std::map<const void *, size_t> shared_limits;

size_t rounded_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

void *reserve(size_t bytes) {
    return mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

CUresult result_of(bool worked) {
    return worked ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

} // namespace

namespace emulator {
cudaError_t enqueue(std::function<void()> work) {
    if (capture)
        capture->push_back(work);
    else
        work();
    return cudaSuccess;
}
} // namespace emulator
using emulator::enqueue;

cudaError_t emulator::launch(const cudaLaunchConfig_t &config, Call *call) {
    std::shared_ptr<Call> owned(call);
    Grid grid = {config.gridDim, config.blockDim, config.dynamicSmemBytes, 1};
    for (unsigned i = 0; i < config.numAttrs; i++)
        if (config.attrs[i].id == cudaLaunchAttributeClusterDimension)
            grid.cluster = config.attrs[i].val.clusterDim.x;
    if (std::lock_guard lock(mutex); grid.shared_bytes > std::max(shared_limits[call->kernel], STATIC_LIMIT))
        return cudaErrorInvalidValue;
    if (grid.blocks.x * grid.blocks.y * grid.blocks.z * grid.threads.x == 0 ||
        grid.threads.x > MOST_THREADS || grid.blocks.y > 65535 || grid.blocks.x % grid.cluster != 0)
        return cudaErrorInvalidConfiguration;
    return enqueue([=] { run_grid(grid, *owned); });
}

#define RUNTIME(name, parameters, ...)                                                                       \
    cudaError_t name parameters {                                                                            \
        __VA_ARGS__;                                                                                         \
        return cudaSuccess;                                                                                  \
    }

/* ---- Devices */

RUNTIME(cudaDriverGetVersion, (int *version), *version = CUDART_VERSION)
RUNTIME(cudaGetDeviceCount, (int *count), *count = atoi(getenv("TPD_EMULATED_GPUS") ?: "1"))
RUNTIME(cudaSetDevice, (int))
RUNTIME(cudaGetLastError, ())
RUNTIME(cudaDeviceCanAccessPeer, (int *reaches, int, int), *reaches = 1)
RUNTIME(cudaDeviceGetAttribute, (int *value, cudaDeviceAttr which, int),
        *value = which == cudaDevAttrComputeCapabilityMajor ? 9 : 0)
RUNTIME(cudaFuncGetAttributes, (cudaFuncAttributes * attributes, const void *), attributes->ptxVersion = 90,
        attributes->numRegs = 168)

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int ordinal) {
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "emulated Hopper");
    properties->major = 9;
    properties->totalGlobalMem = MEMORY_BYTES;
    properties->pciDomainID = 0xFFFF;
    properties->uuid.bytes[0] = properties->pciBusID = ordinal;
    properties->multiProcessorCount = emulator::multiprocessor_count();
    properties->sharedMemPerBlockOptin = emulator::MOST_SHARED_BYTES;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute which, int value) {
    std::lock_guard lock(mutex);
    if (which == cudaFuncAttributeMaxDynamicSharedMemorySize)
        shared_limits[kernel] = value;
    return value > emulator::MOST_SHARED_BYTES ? cudaErrorInvalidValue : cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t) {
    return "the emulator refused it";
}

const char *cudaGetErrorName(cudaError_t status) {
    return status == cudaErrorNotSupported ? "cudaErrorNotSupported" : "cudaErrorInvalidValue";
}

/* ---- Memory */

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    size_t usable = rounded_up(bytes, PAGE);
    char *first = (char *)reserve(usable + PAGE);
    if (first == MAP_FAILED || mprotect(first, usable, PROT_READ | PROT_WRITE) != 0)
        return cudaErrorMemoryAllocation;
    std::lock_guard lock(mutex);
    allocations[ *memory = first + usable - rounded_up(bytes, 256)] = usable + PAGE;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    std::lock_guard lock(mutex);
    if (auto allocation = allocations.extract(memory))
        munmap((void *)((size_t)memory / PAGE * PAGE), allocation.mapped());
    return cudaSuccess;
}

RUNTIME(cudaMallocHost, (void **memory, size_t bytes), return cudaMalloc(memory, bytes))
RUNTIME(cudaFreeHost, (void *memory), cudaFree(memory))
RUNTIME(cudaMemGetInfo, (size_t * free, size_t *total), *free = *total = MEMORY_BYTES)
RUNTIME(cudaHostRegister, (void *, size_t, unsigned))
RUNTIME(cudaHostUnregister, (void *))
RUNTIME(cudaHostGetDevicePointer, (void **mapped, void *host, unsigned), *mapped = host)
RUNTIME(cudaMemsetAsync, (void *memory, int value, size_t bytes, cudaStream_t),
        enqueue([=] { memset(memory, value, bytes); }))
RUNTIME(cudaMemcpyAsync, (void *target, const void *source, size_t bytes, cudaMemcpyKind, cudaStream_t),
        enqueue([=] { memcpy(target, source, bytes); }))

/* ---- Streams and graphs */

RUNTIME(cudaStreamCreateWithFlags, (cudaStream_t * stream, unsigned), *stream = (cudaStream_t)&mutex)
RUNTIME(cudaStreamDestroy, (cudaStream_t))
RUNTIME(cudaStreamQuery, (cudaStream_t))
RUNTIME(cudaEventCreateWithFlags, (cudaEvent_t * event, unsigned), *event = (cudaEvent_t)&mutex)
RUNTIME(cudaEventDestroy, (cudaEvent_t))
RUNTIME(cudaEventRecord, (cudaEvent_t, cudaStream_t))
RUNTIME(cudaEventQuery, (cudaEvent_t))
RUNTIME(cudaStreamBeginCapture, (cudaStream_t, cudaStreamCaptureMode), capture = new Graph)
RUNTIME(cudaStreamEndCapture, (cudaStream_t, cudaGraph_t *graph), *graph = (cudaGraph_t)capture,
        capture = nullptr)
RUNTIME(cudaGraphDestroy, (cudaGraph_t graph), delete (Graph *)graph)
RUNTIME(cudaGraphInstantiateWithFlags, (cudaGraphExec_t * ready, cudaGraph_t graph, unsigned long long),
        *ready = (cudaGraphExec_t) new Graph(*(Graph *)graph))
RUNTIME(cudaGraphExecDestroy, (cudaGraphExec_t graph), delete (Graph *)graph)
RUNTIME(cudaGraphUpload, (cudaGraphExec_t, cudaStream_t))
RUNTIME(cudaGraphLaunch, (cudaGraphExec_t graph, cudaStream_t), for (auto &work : *(Graph *)graph) work())

/* ---- The driver. An allocation's handle is the descriptor of a file in memory. */

#define DRIVER(name, parameters, ...)                                                                        \
    CUresult name parameters {                                                                               \
        return result_of((__VA_ARGS__));                                                                     \
    }
using Handle = CUmemGenericAllocationHandle;

DRIVER(cuInit, (unsigned), true)
DRIVER(cuGetErrorString, (CUresult, const char **text), *text = cudaGetErrorString(cudaErrorInvalidValue))
DRIVER(cuMemGetAllocationGranularity,
       (size_t * unit, const CUmemAllocationProp *, CUmemAllocationGranularity_flags), *unit = 2 << 20)
DRIVER(cuMemCreate, (Handle * handle, size_t bytes, const CUmemAllocationProp *, unsigned long long),
       ftruncate(*handle = memfd_create("emulated", MFD_CLOEXEC), bytes) == 0)
DRIVER(cuMemRelease, (Handle handle), close(handle) == 0)
DRIVER(cuMemExportToShareableHandle,
       (void *descriptor, Handle handle, CUmemAllocationHandleType, unsigned long long),
       (*(int *)descriptor = dup(handle)) >= 0)
DRIVER(cuMemImportFromShareableHandle, (Handle * handle, void *descriptor, CUmemAllocationHandleType),
       (int)(*handle = dup((intptr_t)descriptor)) >= 0)
DRIVER(cuMemAddressReserve, (CUdeviceptr * address, size_t bytes, size_t, CUdeviceptr, unsigned long long),
       (void *)(*address = (CUdeviceptr)reserve(bytes)) != MAP_FAILED)
DRIVER(cuMemAddressFree, (CUdeviceptr address, size_t bytes), munmap((void *)address, bytes) == 0)
DRIVER(cuMemMap, (CUdeviceptr address, size_t bytes, size_t offset, Handle handle, unsigned long long),
       mmap((void *)address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, offset) != MAP_FAILED)
DRIVER(cuMemUnmap, (CUdeviceptr address, size_t bytes), mprotect((void *)address, bytes, PROT_NONE) == 0)
DRIVER(cuMemSetAccess, (CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access, size_t),
       mprotect((void *)address, bytes,
                access->flags == CU_MEM_ACCESS_FLAGS_PROT_READ ? PROT_READ : PROT_READ | PROT_WRITE) == 0)

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
    static_assert(sizeof(ptx::TensorMap) <= sizeof *map);
    ptx::TensorMap own = {(const char *)data, {}, {}, {}, rank, swizzle == CU_TENSOR_MAP_SWIZZLE_128B};
    bool is_valid = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 && (size_t)data % 16 == 0 && box[0] % 16 == 0 &&
                    (own.swizzles ? box[0] == 128 : swizzle == CU_TENSOR_MAP_SWIZZLE_NONE);
    for (uint32_t i = 0; i < rank; i++) {
        own.sizes[i] = sizes[i];
        own.strides[i] = i > 0 ? strides[i - 1] : 1;
        own.box[i] = box[i];
        is_valid &= sizes[i] > 0 && box[i] - 1 < 256 && (i == 0 || own.strides[i] % 16 == 0);
    }
    memcpy(map, &own, sizeof own);
    return result_of(is_valid);
}
