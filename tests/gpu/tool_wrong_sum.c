/* `tpd serve`, whose last rank spoils eight elements of every sum of $WRONG_ROWS rows or more. The linker
 * sends the engine's backend_load() here. */
#include <stdlib.h>

#include "tpd/device.h"

static const Backend *real;
static const DeviceOps *sound;

static void spoil(Device *device, void *floats) {
    sound->soft_cap(device, tensor_of(floats, TYPE_F32, 1, 8), 0.01f);
}

static void reduce_add_norm(Device *device, const AddNorm *add_norm) {
    sound->reduce_add_norm(device, add_norm);
    if (add_norm->after.rows >= strtol(getenv("WRONG_ROWS") ?: "1", NULL, 10))
        spoil(device, rows_of(add_norm->after, add_norm->after.rows / 2, 1).data);
}

static Device *open_spoilt(const DeviceOptions *options, Error *error) {
    static DeviceOps spoilt;
    Device *device = real->open(options, error);
    if (!device || comm_rank(options->comm) + 1 < comm_rank_count(options->comm))
        return device;
    sound = device->ops;
    spoilt = *sound;
    spoilt.reduce_add_norm = reduce_add_norm;
    device->ops = &spoilt;
    if (device->has_graphs) /* loads the kernel while no peer waits */
        spoil(device, sound->allocate(device, 8 * sizeof(float)));
    return device;
}

/* NOLINTBEGIN: the linker chooses the names */
__typeof__(backend_load) __real_backend_load, __wrap_backend_load;

const Backend *__wrap_backend_load(DeviceKind kind, Error *error) {
    static Backend backend;
    if (!(real = __real_backend_load(kind, error)))
        return NULL;
    backend = *real;
    backend.open = open_spoilt;
    return &backend;
}
/* NOLINTEND */
