/* Finds a backend, and holds what all backends share. */
#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/cpu.h"
#include "tpd/device.h"

static const Backend *load_cuda(Error *error) {
    AUTO_FREE char *program = realpath("/proc/self/exe", NULL);
    const char *folder = program ? dirname(program) : ".";
    AUTO_FREE char *beside = string_format("%s/libtpd-cuda.so", folder);
    AUTO_FREE char *installed = string_format("%s/../lib/tpd/libtpd-cuda.so", folder);
    const char *named = getenv("TPD_CUDA_LIBRARY"); /* for tests of another build of it */
    const char *path = named ?: file_exists(beside) ? beside : installed;
    if (!named && !file_exists(path)) {
        error_set(error, ERROR_UNAVAILABLE,
                  "this tpd was built without CUDA (there is no libtpd-cuda.so); install the CUDA Toolkit "
                  "and build it again");
        return NULL;
    }

    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL); /* never closed: the driver's threads outlive us */
    const Backend *backend = library ? dlsym(library, "cuda_backend") : NULL;
    if (!backend) {
        error_set(error, ERROR_UNAVAILABLE, "cannot load the CUDA backend: %s", dlerror());
        return NULL;
    }
    const char *interface = dlsym(library, "cuda_interface");
    if (interface && strcmp(interface, TPD_INTERFACE) == 0)
        return backend;
    error_set(error, ERROR_INVALID, "%s belongs to another build of tpd; install the two together", path);
    return NULL;
}

const Backend *backend_load(DeviceKind kind, Error *error) {
    return kind == DEVICE_CUDA ? load_cuda(error) : &cpu_backend;
}

void device_fail(Device *device, ErrorKind kind, const char *format, ...) {
    if (device->failed)
        return;
    device->failed = true;
    device->error.kind = kind;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(device->error.message, sizeof device->error.message, format, arguments);
    va_end(arguments);
}

void device_fail_in_comm(Device *device, const Error *error) {
    device->comm_failed |= !device->failed;
    device_fail(device, ERROR_FAULT, "%s", error->message);
}

void device_norm_matmul(Device *device, Tensor out, const AddNorm *add_norm, Tensor weight,
                        const float *bias) {
    device->ops->reduce_add_norm(device, add_norm);
    device->ops->matmul(device, out, add_norm->normed, weight, bias);
}

void device_norm_glu(Device *device, Tensor gated, const AddNorm *add_norm, Tensor weight, Glu glu) {
    device->ops->reduce_add_norm(device, add_norm);
    device->ops->matmul_glu(device, gated, add_norm->normed, weight, glu);
}

void device_upload(Device *device, void *destination, const void *source, size_t bytes) {
    for (size_t done = 0; done < bytes && !device->failed; done += UPLOAD_MAX_BYTES) {
        size_t piece = MIN(bytes - done, (size_t)UPLOAD_MAX_BYTES);
        void *staging = device->ops->upload_begin(device, (char *)destination + done, piece);
        memcpy(staging, (const char *)source + done, piece);
        device->ops->upload_end(device);
    }
}
