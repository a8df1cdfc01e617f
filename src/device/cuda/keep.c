/* GPU memory that outlives the process: an allocation of the driver's that is exported as a descriptor. It
 * lasts while a mapping or a descriptor refers to it. */
#include <fcntl.h>
#include <string.h>

#include "gpu.h"

static CUmemLocation location_of(const Gpu *gpu) {
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->options.name.index};
}

static CUmemAllocationProp properties_of(const Gpu *gpu) {
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = location_of(gpu),
    };
}

/* 0 where the driver cannot export memory. */
static size_t size_for(const Gpu *gpu, size_t bytes) {
    CUmemAllocationProp properties = properties_of(gpu);
    size_t unit = 0;
    if (cuda_driver.granularity(&unit, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED) != CUDA_SUCCESS)
        return 0;
    return round_up((int64_t)bytes, (int64_t)unit);
}

static bool allow(const Gpu *gpu, const KeptBlock *kept, CUmemAccess_flags access) {
    CUmemAccessDesc description = {.location = location_of(gpu), .flags = access};
    return cuda_driver.set_access(kept->address, kept->mapped_bytes, &description, 1) == CUDA_SUCCESS;
}

/* Takes over the handle. */
static void *map(Gpu *gpu, Kept which, CUmemGenericAllocationHandle handle, size_t bytes,
                 CUmemAccess_flags access) {
    KeptBlock *kept = &gpu->kept[which];
    *kept = (KeptBlock){.bytes = bytes, .mapped_bytes = size_for(gpu, bytes)};
    bool mapped = cuda_driver.reserve(&kept->address, kept->mapped_bytes, 0, 0, 0) == CUDA_SUCCESS &&
                  cuda_driver.map(kept->address, kept->mapped_bytes, 0, handle, 0) == CUDA_SUCCESS &&
                  allow(gpu, kept, access);
    cuda_driver.release(handle);
    if (!mapped)
        gpu_keep_release(&gpu->device, which);
    return (void *)kept->address;
}

void *gpu_keep_new(Device *device, Kept which, size_t bytes, int *descriptor) {
    Gpu *gpu = gpu_of(device);
    CUmemAllocationProp properties = properties_of(gpu);
    CUmemGenericAllocationHandle handle;
    if (cuda_driver.create(&handle, size_for(gpu, bytes), &properties, 0) != CUDA_SUCCESS)
        return NULL;
    if (cuda_driver.export_handle(descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0) !=
        CUDA_SUCCESS) {
        cuda_driver.release(handle);
        *descriptor = -1;
        return NULL;
    }
    (void)fcntl(*descriptor, F_SETFD, FD_CLOEXEC);

    void *memory = map(gpu, which, handle, bytes, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    if (memory)
        gpu_check(gpu, cudaMemsetAsync(memory, 0, bytes, gpu_stream(gpu)), "clearing memory");
    else
        descriptor_close(descriptor);
    return memory;
}

void *gpu_keep_adopt(Device *device, Kept which, size_t bytes, int descriptor) {
    CUmemGenericAllocationHandle handle;
    if (cuda_driver.import_handle(&handle, (void *)(intptr_t)descriptor,
                                  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != CUDA_SUCCESS)
        return NULL;
    return map(gpu_of(device), which, handle, bytes,
               which == KEPT_WEIGHTS ? CU_MEM_ACCESS_FLAGS_PROT_READ : CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

bool gpu_keep_seal(Device *device, uint64_t *checksum) {
    Gpu *gpu = gpu_of(device);
    const KeptBlock *weights = &gpu->kept[KEPT_WEIGHTS];
    if (!gpu_finish(gpu) || !allow(gpu, weights, CU_MEM_ACCESS_FLAGS_PROT_READ))
        return false;
    cudaError_t status = cudaMemsetAsync(gpu->checksum, 0, sizeof *gpu->checksum, gpu_stream(gpu));
    status =
        status ?: launch_checksum(gpu_launch(gpu), (void *)weights->address, weights->bytes, gpu->checksum);
    return gpu_check(gpu, status, "checking weights") &&
           gpu_download(device, checksum, gpu->checksum, sizeof *checksum);
}

void gpu_keep_release(Device *device, Kept which) {
    KeptBlock *kept = &gpu_of(device)->kept[which];
    if (kept->address) {
        cuda_driver.unmap(kept->address, kept->mapped_bytes);
        cuda_driver.unreserve(kept->address, kept->mapped_bytes);
    }
    *kept = (KeptBlock){0};
}

void gpu_stamp(Device *device, Stamping how, const UnitExtent *extents, int count) {
    Gpu *gpu = gpu_of(device);
    for (int done = 0; done < count; done += STAMPS_IN_LAUNCH) {
        StampBatch batch = {.how = how, .count = MIN(count - done, (int)STAMPS_IN_LAUNCH)};
        batch.how.matches = how.matches ? how.matches + done : NULL;
        memcpy(batch.extents, extents + done, batch.count * sizeof *extents);
        LAUNCH(gpu, stamp, &batch);
    }
}
