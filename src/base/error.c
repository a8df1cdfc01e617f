/* Errors, which are returned, and the fault flag, which ends the process. */
#include <stdio.h>
#include <string.h>
#include <sysexits.h>

#include "tpd/base.h"

void error_set(Error *error, ErrorKind kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error->kind = kind;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

void error_prefix(Error *error, const char *format, ...) {
    AUTO_BUFFER message = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&message, format, arguments);
    va_end(arguments);
    buffer_printf(&message, ": %s", error->message);
    error_set(error, error->kind, "%s", message.data);
}

int error_exit_code(const Error *error) {
    static const int codes[] = {
        [ERROR_USAGE] = EX_USAGE,
        [ERROR_INVALID] = EX_CONFIG,
        [ERROR_UNAVAILABLE] = EX_UNAVAILABLE,
        [ERROR_FAULT] = EX_SOFTWARE,
    };
    return codes[error->kind];
}

void fault_raise(Fault *fault, FaultCause cause, int rank, const char *format, ...) {
    if (atomic_exchange(&fault->claimed, true))
        return;
    fault->cause = cause;
    fault->rank = rank;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault->message, sizeof fault->message, format, arguments);
    va_end(arguments);
    atomic_store(&fault->raised, true);
}

const char *fault_cause_name(FaultCause cause) {
    static const char *const names[FAULT_CAUSE_COUNT] = {
        [FAULT_STALL] = "stall",         [FAULT_COMM_ERROR] = "comm_error",
        [FAULT_DEVICE] = "device_fault", [FAULT_BAD_RESULT] = "bad_result",
        [FAULT_LOOP_HANG] = "loop_hang", [FAULT_ENGINE_HANG] = "engine_hang",
        [FAULT_HOST_LOST] = "host_lost",
    };
    return names[cause];
}
