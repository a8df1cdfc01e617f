/* Reads the GPUs' state through NVML, which is loaded only now that a fault needs it. */
#include "supervise/gpu_state.h"

#if !__has_include(<nvml.h>)

json_t *gpu_state_read(void) {
    return json_pack("{ss}", "unavailable", "tpd was built without nvml.h");
}

#else

#include <dlfcn.h>
#include <nvml.h>
#include <string.h>

/* The successors of some of these functions are missing from all but the newest drivers. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define NVML_FUNCTIONS(X)                                                                                    \
    X(nvmlInit_v2)                                                                                           \
    X(nvmlErrorString)                                                                                       \
    X(nvmlSystemGetDriverVersion)                                                                            \
    X(nvmlDeviceGetCount_v2)                                                                                 \
    X(nvmlDeviceGetHandleByIndex_v2)                                                                         \
    X(nvmlDeviceGetName)                                                                                     \
    X(nvmlDeviceGetUUID)                                                                                     \
    X(nvmlDeviceGetPciInfo_v3)                                                                               \
    X(nvmlDeviceGetMemoryInfo)                                                                               \
    X(nvmlDeviceGetUtilizationRates)                                                                         \
    X(nvmlDeviceGetTemperature)                                                                              \
    X(nvmlDeviceGetPowerUsage)                                                                               \
    X(nvmlDeviceGetCurrentClocksThrottleReasons)                                                             \
    X(nvmlDeviceGetTotalEccErrors)                                                                           \
    X(nvmlDeviceGetPcieReplayCounter)

typedef struct Nvml {
#define DECLARE(name) __typeof__(name) *(name);
    NVML_FUNCTIONS(DECLARE)
#undef DECLARE
} Nvml;

static bool load_nvml(Nvml *nvml, Error *error) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(error, ERROR_UNAVAILABLE, "%s", dlerror());
#define LOAD(name)                                                                                           \
    nvml->name = dlsym(library, #name);                                                                      \
    if (!nvml->name)                                                                                         \
        return fail(error, ERROR_UNAVAILABLE, "NVML has no %s", #name);
    NVML_FUNCTIONS(LOAD)
#undef LOAD
    nvmlReturn_t result = nvml->nvmlInit_v2();
    return result == NVML_SUCCESS ||
           fail(error, ERROR_UNAVAILABLE, "nvmlInit: %s", nvml->nvmlErrorString(result));
}

/* Takes `value`. A failed query leaves its error instead: "GPU is lost" is the most telling answer of all. */
static void note(const Nvml *nvml, json_t *object, const char *key, nvmlReturn_t result, json_t *value) {
    if (result == NVML_SUCCESS)
        json_object_set(object, key, value);
    else if (result != NVML_ERROR_NOT_SUPPORTED)
        json_object_set_new(object, key, json_pack("{ss}", "error", nvml->nvmlErrorString(result)));
    json_decref(value);
}

static void note_identity(const Nvml *nvml, json_t *gpu, nvmlDevice_t device) {
    char text[128] = "";
    nvmlReturn_t result = nvml->nvmlDeviceGetName(device, text, sizeof text - 1);
    note(nvml, gpu, "name", result, json_text(text, strlen(text)));
    result = nvml->nvmlDeviceGetUUID(device, text, sizeof text - 1);
    note(nvml, gpu, "uuid", result, json_text(text, strlen(text)));
    nvmlPciInfo_t pci = {0};
    result = nvml->nvmlDeviceGetPciInfo_v3(device, &pci);
    note(nvml, gpu, "pci_bus_id", result, json_text(pci.busId, strnlen(pci.busId, sizeof pci.busId)));
}

static void note_health(const Nvml *nvml, json_t *gpu, nvmlDevice_t device) {
    nvmlMemory_t memory = {0};
    nvmlReturn_t result = nvml->nvmlDeviceGetMemoryInfo(device, &memory);
    note(nvml, gpu, "memory_used_bytes", result, json_integer((json_int_t)memory.used));
    note(nvml, gpu, "memory_total_bytes", result, json_integer((json_int_t)memory.total));
    nvmlUtilization_t utilization = {0};
    result = nvml->nvmlDeviceGetUtilizationRates(device, &utilization);
    note(nvml, gpu, "utilization_percent", result, json_integer(utilization.gpu));

    unsigned value = 0;
    result = nvml->nvmlDeviceGetTemperature(device, NVML_TEMPERATURE_GPU, &value);
    note(nvml, gpu, "temperature_celsius", result, json_integer(value));
    result = nvml->nvmlDeviceGetPowerUsage(device, &value);
    note(nvml, gpu, "power_milliwatts", result, json_integer(value));
    result = nvml->nvmlDeviceGetPcieReplayCounter(device, &value);
    note(nvml, gpu, "pcie_replays", result, json_integer(value));

    unsigned long long wide = 0;
    result = nvml->nvmlDeviceGetCurrentClocksThrottleReasons(device, &wide);
    note(nvml, gpu, "throttle_reasons", result, json_integer((json_int_t)wide));
    result = nvml->nvmlDeviceGetTotalEccErrors(device, NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC,
                                               &wide);
    note(nvml, gpu, "uncorrected_ecc_errors", result, json_integer((json_int_t)wide));
}

/* Every GPU of the host is listed, in NVML's order, which need not be CUDA's. */
static json_t *read_devices(const Nvml *nvml, unsigned count) {
    json_t *gpus = json_array();
    for (unsigned index = 0; index < count; index++) {
        json_t *gpu = json_pack("{si}", "index", (int)index);
        json_array_append_new(gpus, gpu);
        nvmlDevice_t device;
        nvmlReturn_t result = nvml->nvmlDeviceGetHandleByIndex_v2(index, &device);
        if (result != NVML_SUCCESS) {
            json_object_set_new(gpu, "error", json_string(nvml->nvmlErrorString(result)));
            continue;
        }
        note_identity(nvml, gpu, device);
        note_health(nvml, gpu, device);
    }
    return gpus;
}

json_t *gpu_state_read(void) {
    Nvml nvml;
    Error error;
    if (!load_nvml(&nvml, &error))
        return json_pack("{so}", "unavailable", json_text(error.message, strlen(error.message)));

    json_t *state = json_object();
    char driver[NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE + 1] = "";
    nvmlReturn_t result = nvml.nvmlSystemGetDriverVersion(driver, sizeof driver - 1);
    note(&nvml, state, "driver", result, json_text(driver, strlen(driver)));
    unsigned count = 0;
    result = nvml.nvmlDeviceGetCount_v2(&count);
    note(&nvml, state, "devices", result, read_devices(&nvml, count));
    return state;
}

#endif
