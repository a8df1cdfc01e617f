/* What every module builds on: errors, memory, buffers, files, the log, time, JSON, and the two
 * records that the watchdog reads. Everything here may be called from any thread. */
#pragma once

#include <jansson.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h> /* MIN, MAX */

#define TPD_VERSION "0.2.0"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CLEANUP(function) __attribute__((cleanup(function)))
#define PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

static inline int64_t divide_up(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline int64_t round_up(int64_t value, int64_t multiple) {
    return divide_up(value, multiple) * multiple;
}

/* ---- Errors
 *
 * A function that can fail takes an Error last and returns false or NULL. The message names the
 * thing, the cause and, where there is one, the remedy. Only the top layer logs it. */

typedef enum ErrorKind {
    ERROR_USAGE,       /* the command line is wrong */
    ERROR_INVALID,     /* the configuration, model or request is wrong; trying again cannot help */
    ERROR_UNAVAILABLE, /* a device, library, address or memory is missing, perhaps only for now */
    ERROR_FAULT,       /* something broke while running */
} ErrorKind;

typedef struct Error {
    ErrorKind kind;
    char message[768];
} Error;

PRINTF(3) void error_set(Error *error, ErrorKind kind, const char *format, ...);
/* Puts "context: " before the message. */
PRINTF(2) void error_prefix(Error *error, const char *format, ...);
int error_exit_code(const Error *error);

/* For `return fail(error, ERROR_INVALID, "...")`. Macros, so that analysers see the false. */
#define fail(...) (error_set(__VA_ARGS__), false)
#define fail_in(...) (error_prefix(__VA_ARGS__), false)

/* ---- Memory
 *
 * These never return NULL: every input is bounded before it is stored, so a host without memory for
 * bookkeeping aborts. Weights and the KV cache come from a device, which reports a shortage. */

void *allocate(size_t count, size_t size); /* zeroed */
void *reallocate(void *memory, size_t count, size_t size);
void *duplicate(const void *memory, size_t count, size_t size);
char *string_copy(const char *text);
PRINTF(1) char *string_format(const char *format, ...);
/* Returns `array` with room for `needed` items, doubling `*capacity` as required. */
void *array_reserve(void *array, size_t *capacity, size_t needed, size_t item_size);

void free_pointer(void *address_of_pointer);
#define AUTO_FREE CLEANUP(free_pointer)

/* ---- Buffers: growable bytes. All zeroes is an empty one. Once written, `data` ends in a NUL. */

typedef struct Buffer {
    char *data;
    size_t length;
    size_t capacity;
} Buffer;

void buffer_append(Buffer *buffer, const void *bytes, size_t length);
void buffer_append_string(Buffer *buffer, const char *text);
void buffer_append_byte(Buffer *buffer, char byte);
PRINTF(2) void buffer_printf(Buffer *buffer, const char *format, ...);
void buffer_vprintf(Buffer *buffer, const char *format, va_list arguments);
void buffer_drop_front(Buffer *buffer, size_t length);
void buffer_truncate(Buffer *buffer, size_t length);
const char *buffer_string(const Buffer *buffer); /* "" for one never written */
void buffer_free(Buffer *buffer);
#define AUTO_BUFFER CLEANUP(buffer_free) Buffer

/* Token ids. All zeroes is an empty list. */
typedef struct TokenList {
    int32_t *ids;
    size_t count;
    size_t capacity;
} TokenList;

void token_list_append(TokenList *list, int32_t id);
void token_list_free(TokenList *list);
#define AUTO_TOKENS CLEANUP(token_list_free) TokenList

/* A rule for which tokens may come next, such as a grammar: `text` makes it and the engine applies it, on one
 * thread at a time. Its state follows from the tokens alone. */
typedef struct Constraint Constraint;

struct Constraint {
    /* Takes a generated token that the last mask allowed. */
    void (*advance)(Constraint *constraint, int32_t token);
    /* Writes bit id % 32 of allowed[id / 32] for every id of the model's vocabulary. One at least is set. */
    void (*write_mask)(Constraint *constraint, uint32_t *allowed);
    void (*free)(Constraint *constraint);
    Constraint *(*copy)(Constraint *constraint); /* in the same state, for trying tokens out */
    size_t bytes;                                /* of memory that it shares with the others of its grammar */
};

/* ---- Files */

bool file_exists(const char *path);
bool file_read(const char *path, size_t max_bytes, Buffer *contents, Error *error);
bool directory_create(const char *path, Error *error); /* with its parents */
void descriptor_close(int *descriptor);                /* accepts -1, and leaves it */
#define AUTO_CLOSE CLEANUP(descriptor_close)

/* ---- The log: one line on standard error, with a priority prefix when that is journald. */

typedef enum LogLevel {
    LEVEL_ERROR = 3, /* the values are syslog's */
    LEVEL_WARNING = 4,
    LEVEL_INFO = 6,
} LogLevel;

PRINTF(2) void log_write(LogLevel level, const char *format, ...);
bool log_goes_to_journal(void);
#define log_error(...) log_write(LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_write(LEVEL_WARNING, __VA_ARGS__)
#define log_info(...) log_write(LEVEL_INFO, __VA_ARGS__)

/* ---- Time and threads */

double clock_seconds(void); /* monotonic */
void sleep_seconds(double seconds);

/* Starts a thread with every asynchronous signal blocked, so that signals reach the loop alone. */
bool thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument, Error *error);
/* A condition variable on the monotonic clock, and a bounded wait for it. */
void condition_init(pthread_cond_t *condition);
void condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double seconds);
/* One pause of a polling loop: spins at first, then yields, then sleeps. `*attempts` starts at 0. */
void back_off(unsigned *attempts);

/* ---- JSON */

typedef struct JsonLimits {
    size_t max_depth;
    size_t max_nodes;
} JsonLimits;

/* Parses JSON as people and Python write it, which jansson alone refuses: a byte-order mark, UTF-16,
 * \u0000, lone surrogates (they become U+FFFD), integers beyond 64 bits (reals), Infinity (the largest
 * real) and NaN (null). The limits are checked before any tree is built. */
json_t *json_parse(const char *text, size_t length, JsonLimits limits, Error *error);
/* The same for a model or configuration file; the message starts with its path. */
json_t *json_parse_file(const char *path, Error *error);
/* The member of an object, or NULL when it is absent or null. */
json_t *json_member(const json_t *object, const char *key);
/* The member's text, or NULL when it is no string. */
const char *json_member_string(const json_t *object, const char *key);
/* A JSON string from any bytes: what is not UTF-8 becomes U+FFFD. */
json_t *json_text(const char *bytes, size_t length);
void buffer_append_json(Buffer *buffer, const json_t *value); /* compact */
/* Appends `bytes`, with U+FFFD for each maximal run that is not UTF-8, as Python and Rust do. */
void buffer_append_utf8(Buffer *buffer, const char *bytes, size_t length);

/* Roughly the memory that a tree takes; 0 for NULL. */
size_t json_memory(const json_t *value);

/* Typed members. Each leaves `*value` alone when the member is absent or null. */
bool json_read_boolean(const json_t *object, const char *key, bool *value, Error *error);
bool json_read_integer(const json_t *object, const char *key, int low, int high, int *value, Error *error);
bool json_read_number(const json_t *object, const char *key, double low, double high, float *value,
                      Error *error);
bool json_read_object(const json_t *object, const char *key, json_t **value, Error *error);
/* One of `choices`, by its index. */
bool json_read_choice(const json_t *object, const char *key, const char *const *choices, size_t count,
                      int *value, Error *error);
/* 16.0 counts: some languages have no other way to write it. */
bool json_is_integer_within(const json_t *value, int low, int high);

/* ---- Progress: how a thread shows the watchdog that it is idle or advancing.
 *
 * Work is outstanding while `begun` differs from `finished`. A stall is outstanding work during which no
 * counter moves. A GPU writes `entered` and `left` directly, so a rank's record has a page to itself. */

enum {
    PROGRESS_ALIGNMENT = 4096
};

typedef struct Progress {
    _Atomic uint64_t begun;    /* pieces of work handed to the thread: steps, or turns of a loop */
    _Atomic uint64_t finished; /* pieces it has completed */
    _Atomic uint64_t ticks;    /* any advance inside one piece */
    _Atomic uint64_t entered;  /* ranks only: collectives entered */
    _Atomic uint64_t left;     /* ranks only: collectives left */
} Progress;

static inline void progress_tick(Progress *progress) {
    atomic_fetch_add_explicit(&progress->ticks, 1, memory_order_relaxed);
}

/* ---- The fault flag. Any thread raises it, the first one wins, and it is never lowered. */

typedef enum FaultCause {
    FAULT_STALL,       /* the ranks have work and none advances */
    FAULT_COMM_ERROR,  /* a communicator reported an error */
    FAULT_DEVICE,      /* a device reported a sticky error */
    FAULT_BAD_RESULT,  /* a wrong sum, non-finite logits throughout a step, or ranks that disagree */
    FAULT_LOOP_HANG,   /* the event loop stopped */
    FAULT_ENGINE_HANG, /* the engine thread stopped */
    FAULT_HOST_LOST,   /* another host of the group has died, hung or been cut off; the rank is its first */
    FAULT_CAUSE_COUNT,
} FaultCause;

enum {
    NO_RANK = -1
};

/* All zeroes is "no fault". The plain fields may be read once fault_is_raised() is true. */
typedef struct Fault {
    atomic_bool claimed;
    atomic_bool raised;
    FaultCause cause;
    int rank; /* the one to blame, or NO_RANK */
    char message[768];
} Fault;

PRINTF(4) void fault_raise(Fault *fault, FaultCause cause, int rank, const char *format, ...);
const char *fault_cause_name(FaultCause cause);

static inline bool fault_is_raised(const Fault *fault) {
    return atomic_load(&fault->raised);
}
