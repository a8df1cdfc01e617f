/* `tpd serve` on CPU ranks that go wrong as hardware does. Once the file $FAULTY_TRIGGER exists, the last
 * rank has the defect that $FAULTY_DEFECT names. The linker sends the engine's backend_load() here. */
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "device/cpu/cpu.h"

static const DeviceOps *sound;

static bool has_defect(const char *name) {
    const char *defect = getenv("FAULTY_DEFECT"), *trigger = getenv("FAULTY_TRIGGER");
    return defect && trigger && strcmp(defect, name) == 0 && file_exists(trigger);
}

static void all_reduce(Device *device, Tensor values) {
    sound->all_reduce(device, values);
    if (has_defect("wrong-sum"))
        ((float *)values.data)[values.columns / 2] += 1;
}

static void sample(Device *device, Tensor logits, int vocabulary) {
    for (int row = 0; row < logits.rows && has_defect("nan"); row++)
        ((float *)logits.data)[(size_t)row * logits.columns] = NAN;
    sound->sample(device, logits, vocabulary);
}

static StepState poll_step(Device *device, Sampled *results) {
    StepState state = sound->poll_step(device, results);
    if (state == STEP_DONE && has_defect("other-token"))
        results[0].token.id ^= 1;
    return state;
}

static DeviceMemory memory(Device *device) {
    DeviceMemory found = sound->memory(device);
    if (has_defect("occupied"))
        found.free = 1000;
    return found;
}

static Device *open_faulty(const DeviceOptions *options, Error *error) {
    static DeviceOps faulty;
    Device *device = cpu_backend.open(options, error);
    if (!device || comm_rank(options->comm) < comm_rank_count(options->comm) - 1)
        return device;
    sound = device->ops;
    faulty = *sound;
    faulty.all_reduce = all_reduce;
    faulty.sample = sample;
    faulty.poll_step = poll_step;
    faulty.memory = memory;
    device->ops = &faulty;
    return device;
}

/* NOLINTBEGIN: the linker chooses the name */
const Backend *__wrap_backend_load(DeviceKind kind, Error *error);
const Backend *__wrap_backend_load(DeviceKind kind, Error *error) {
    static Backend backend;
    backend = cpu_backend;
    backend.open = open_faulty;
    return &backend;
}
/* NOLINTEND */

int main(int argc, char **argv) {
    signal(SIGPIPE, SIG_IGN);
    Error error;
    if (command_serve(argc - 1, argv + 1, &error))
        return 0;
    log_error("%s", error.message);
    return error_exit_code(&error);
}
