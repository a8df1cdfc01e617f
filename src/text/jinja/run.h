/* A Run is one compilation or one rendering: its memory, its output, its limits and its way out.
 *
 * A run owns nothing but its arena, so an error jumps straight back to jinja_attempt(), which turns it into
 * the usual false. No code below that call may hold a resource that needs freeing. */
#pragma once

#include <setjmp.h>
#include <string.h>

#include "text/jinja/jinja.h"

/* Valid UTF-8, which may hold NULs and does not end in one. `data` is never NULL. */
typedef struct Text {
    const char *data;
    size_t length;
} Text;

/* The arguments for "%.*s" in a message. */
#define SHOW(text) (int)MIN((text).length, 400), (text).data

static inline Text text_of(const char *string) {
    return (Text){string, strlen(string)};
}

static inline Text text_range(Text text, size_t start, size_t end) {
    return (Text){text.data + start, end - start};
}

static inline Text text_from(Text text, size_t start) {
    return text_range(text, start, text.length);
}

static inline bool text_equal(Text a, Text b) {
    return a.length == b.length && memcmp(a.data, b.data, a.length) == 0;
}

static inline bool text_is(Text text, const char *string) {
    return text_equal(text, text_of(string));
}

static inline bool text_starts_with(Text text, Text start) {
    return text.length >= start.length && text_equal(text_range(text, 0, start.length), start);
}

static inline bool text_ends_with(Text text, Text end) {
    return text.length >= end.length && text_equal(text_from(text, text.length - end.length), end);
}

typedef struct Chunk Chunk;

/* A copy of an Arena marks a point that jinja_release() can go back to. */
typedef struct Arena {
    Chunk *newest;
    size_t used;  /* of the newest chunk */
    size_t total; /* the size of all chunks */
} Arena;

typedef struct Run {
    Arena arena;
    /* Counts the times that a value was stored where it outlives its turn of a loop. A turn during which
     * this stands still gives its memory back. */
    size_t escapes;
    const struct Value *naturals; /* 0, 1, 2 and so on, of which ranges are parts */
    size_t natural_count;
    Buffer *output;
    JinjaLimits limits;
    size_t steps;
    int depth;
    int line; /* of the template, for messages; 0 before the first */
    time_t now;
    Error *error;
    jmp_buf way_out;
} Run;

/* Calls `work`; false if it raised an error. */
bool jinja_attempt(Run *run, void (*work)(Run *, void *), void *argument);
PRINTF(2) _Noreturn void jinja_raise(Run *run, const char *format, ...);

void jinja_spend(Run *run, size_t steps);
void jinja_spend_bytes(Run *run, size_t bytes);
/* Every recursion goes between these two. */
void jinja_descend(Run *run);
void jinja_ascend(Run *run);

void *jinja_allocate(Run *run, size_t count, size_t size); /* not zeroed */
void *jinja_copy(Run *run, const void *bytes, size_t size);
#define NEW(run, Type, ...) ((Type *)jinja_copy(run, &(Type){__VA_ARGS__}, sizeof(Type)))
void jinja_release(Arena *arena, Arena mark);

/* Spare space after a string or list. Whichever value ends where the used part ends may grow into it without
 * disturbing the others, which makes `text = text + more` in a loop linear. */
typedef struct Room Room;

/* Returns `length` bytes of `data` followed by `more`. `*room` is where `data` lies, or NULL; it follows. */
const void *jinja_extend(Run *run, Room **room, const void *data, size_t length, const void *more,
                         size_t more_length);

/* The end of the output doubles as the place to build strings: mark it, emit, and take what was emitted. */
void jinja_emit(Run *run, Text text);
void jinja_emit_string(Run *run, const char *string);
void jinja_emit_repeated(Run *run, Text text, int64_t times);
PRINTF(2) void jinja_emit_format(Run *run, const char *format, ...);
Text jinja_take(Run *run, size_t mark);

static inline size_t jinja_mark(const Run *run) {
    return run->output->length;
}
