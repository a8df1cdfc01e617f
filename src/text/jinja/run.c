/* A run's errors, limits, arena and output. */
#include "text/jinja/run.h"

#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    CHUNK_BYTES = 64 << 10,
    BYTES_PER_STEP = 16,
    MAX_DEPTH = 1000, /* takes well under 1 MiB of stack */
};

struct Chunk {
    Chunk *older;
    size_t size;
    alignas(max_align_t) char bytes[];
};

struct Room {
    size_t used;
    size_t size;
    alignas(max_align_t) char bytes[];
};

bool jinja_attempt(Run *run, void (*work)(Run *, void *), void *argument) {
    if (setjmp(run->way_out))
        return false;
    work(run, argument);
    return true;
}

void jinja_raise(Run *run, const char *format, ...) {
    char message[sizeof run->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(run->error, ERROR_INVALID, "%s", message);
    if (run->line > 0)
        error_prefix(run->error, "line %d", run->line);
    longjmp(run->way_out, 1);
}

void jinja_spend(Run *run, size_t steps) {
    if (steps > run->limits.steps - run->steps)
        jinja_raise(run, "the work exceeds the limit of %zu steps", run->limits.steps);
    run->steps += steps;
}

void jinja_spend_bytes(Run *run, size_t bytes) {
    jinja_spend(run, 1 + bytes / BYTES_PER_STEP);
}

void jinja_descend(Run *run) {
    jinja_spend(run, 1);
    if (++run->depth > MAX_DEPTH)
        jinja_raise(run, "nesting or recursion exceeds the limit of %d levels", MAX_DEPTH);
}

void jinja_ascend(Run *run) {
    run->depth--;
}

static _Noreturn void raise_out_of_memory(Run *run) {
    jinja_raise(run, "the values exceed the memory limit of %zu bytes", run->limits.memory);
}

static void add_chunk(Run *run, size_t size) {
    Arena *arena = &run->arena;
    if (size > run->limits.memory - arena->total)
        raise_out_of_memory(run);
    Chunk *chunk = reallocate(NULL, 1, sizeof *chunk + size);
    chunk->older = arena->newest;
    chunk->size = size;
    *arena = (Arena){.newest = chunk, .total = arena->total + size};
}

void *jinja_allocate(Run *run, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > run->limits.memory)
        raise_out_of_memory(run);
    bytes = round_up((int64_t)bytes, alignof(max_align_t));
    Arena *arena = &run->arena;
    if (!arena->newest || bytes > arena->newest->size - arena->used)
        add_chunk(run, MAX(bytes, CHUNK_BYTES));
    arena->used += bytes;
    return arena->newest->bytes + arena->used - bytes;
}

void *jinja_copy(Run *run, const void *bytes, size_t size) {
    return memcpy(jinja_allocate(run, 1, size), bytes, size);
}

void jinja_release(Arena *arena, Arena mark) {
    while (arena->newest != mark.newest) {
        Chunk *chunk = arena->newest;
        arena->newest = chunk->older;
        free(chunk);
    }
    *arena = mark;
}

static void room_append(Run *run, Room *room, const void *bytes, size_t length) {
    jinja_spend_bytes(run, length);
    if (length > 0)
        memcpy(room->bytes + room->used, bytes, length);
    room->used += length;
}

const void *jinja_extend(Run *run, Room **room, const void *data, size_t length, const void *more,
                         size_t more_length) {
    Room *place = *room;
    bool fits = place && (const char *)data + length == place->bytes + place->used &&
                more_length <= place->size - place->used;
    if (!fits) {
        size_t size = 2 * length + more_length + 64;
        place = *room = jinja_allocate(run, 1, sizeof *place + size);
        place->used = 0;
        place->size = size;
        room_append(run, place, data, length);
        data = place->bytes;
    }
    room_append(run, place, more, more_length);
    return data;
}

static void reserve_output(Run *run, size_t length) {
    if (run->output->length + length > run->limits.output)
        jinja_raise(run, "the text exceeds the limit of %zu bytes", run->limits.output);
    jinja_spend_bytes(run, length);
}

void jinja_emit(Run *run, Text text) {
    reserve_output(run, text.length);
    buffer_append(run->output, text.data, text.length);
}

void jinja_emit_string(Run *run, const char *string) {
    jinja_emit(run, text_of(string));
}

void jinja_emit_repeated(Run *run, Text text, int64_t times) {
    if (times <= 0 || text.length == 0)
        return;
    reserve_output(run, MIN((size_t)times, run->limits.output + 1) * text.length);
    jinja_spend(run, times);
    for (int64_t i = 0; i < times; i++)
        buffer_append(run->output, text.data, text.length);
}

void jinja_emit_format(Run *run, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(run->output, format, arguments);
    va_end(arguments);
    reserve_output(run, 0);
    jinja_spend(run, 8);
}

Text jinja_take(Run *run, size_t mark) {
    size_t length = run->output->length - mark;
    Text text = {jinja_copy(run, buffer_string(run->output) + mark, length), length};
    buffer_truncate(run->output, mark);
    return text;
}
