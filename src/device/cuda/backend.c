/* The entry point of libtpd-cuda.so: finds the driver and the GPUs, and explains their absence. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "gpu.h"

Driver cuda_driver;
static char version[64];

/* cuda.h renames some functions, so the name is expanded before it is quoted. */
#define QUOTE(name) #name
#define BIND(field, function) (cuda_driver.field = (__typeof__(function) *)dlsym(library, QUOTE(function)))

static bool bind_driver(void *library) {
    return BIND(init, cuInit) && BIND(error_string, cuGetErrorString) &&
           BIND(granularity, cuMemGetAllocationGranularity) && BIND(create, cuMemCreate) &&
           BIND(release, cuMemRelease) && BIND(export_handle, cuMemExportToShareableHandle) &&
           BIND(import_handle, cuMemImportFromShareableHandle) && BIND(reserve, cuMemAddressReserve) &&
           BIND(unreserve, cuMemAddressFree) && BIND(map, cuMemMap) && BIND(unmap, cuMemUnmap) &&
           BIND(set_access, cuMemSetAccess) && BIND(map_tensor, cuTensorMapEncodeTiled);
}

/* The driver's own message seldom names the cause; its device files do. */
static const char *diagnose(void) {
    if (!file_exists("/proc/driver/nvidia"))
        return "the nvidia kernel module is not loaded";
    AUTO_CLOSE int control = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
    if (control < 0 && errno == ENOENT)
        return "/dev/nvidiactl is missing, or hidden by PrivateDevices= or a container";
    if (control < 0)
        return "/dev/nvidiactl cannot be opened; check its permissions and DeviceAllow=";
    AUTO_CLOSE int unified = open("/dev/nvidia-uvm", O_RDWR | O_CLOEXEC);
    if (unified < 0)
        return "/dev/nvidia-uvm cannot be opened; run \"nvidia-modprobe -u -c 0\" and check DeviceAllow=";
    return "check nvidia-smi and CUDA_VISIBLE_DEVICES";
}

/* The runtime remembers a failed start for good, so it is not called until the driver has started. */
static bool start_driver(Error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(error, ERROR_UNAVAILABLE, "NVIDIA's driver is not installed: %s", dlerror());
    CUresult status = bind_driver(library) ? cuda_driver.init(0) : CUDA_ERROR_NOT_FOUND;
    if (status == CUDA_SUCCESS)
        return true;

    const char *reason = "it is too old";
    if (status != CUDA_ERROR_NOT_FOUND)
        cuda_driver.error_string(status, &reason);
    error_set(error, ERROR_UNAVAILABLE, "NVIDIA's driver did not start (%s): %s", reason ?: "unknown error",
              diagnose());
    dlclose(library); /* so that the next try begins afresh */
    return false;
}

static int count_gpus(Error *error) {
    if (!start_driver(error))
        return 0;
    int count = 0, driver = 0;
    cudaDriverGetVersion(&driver);
    snprintf(version, sizeof version, "driver %d.%d, runtime %d.%d", driver / 1000, driver % 1000 / 10,
             CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess && count > 0)
        return count;
    error_set(error, ERROR_UNAVAILABLE, "CUDA (%s) found no GPU: %s", version, cudaGetErrorString(status));
    return 0;
}

static CommGroup *new_group(const Config *config, int rank_count, const DeviceLimits *limits, Error *error) {
    (void)limits;
    /* A lone rank has nobody to talk to, and so needs no NCCL. */
    return rank_count == 1 ? comm_group_shared_memory(1, 0, error)
                           : comm_group_nccl(rank_count, config->nccl.library, error);
}

const char cuda_interface[] = TPD_INTERFACE;

const Backend cuda_backend = {
    .default_step_tokens = GPU_STEP_TOKENS,
    .row_cost = 0.01f,
    .version = version,
    .count = count_gpus,
    .describe = gpu_describe,
    .reaches = gpu_reaches,
    .new_group = new_group,
    .open = gpu_open,
};
