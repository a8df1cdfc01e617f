/* What the fuzzers share. Each runs in the folder that seeds.py filled. */
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "require.h"
#include "text/utf8.h"
#include "tpd/text.h"

#define FUZZ_MODEL "model"

static const JsonLimits FUZZ_JSON_LIMITS = {.max_depth = 64, .max_nodes = 10000};

int LLVMFuzzerTestOneInput(const char *data, size_t size);

/* An input with several parts has a NUL after each but the last. */
static inline Span take_part(Span *input) {
    const char *end = memchr(input->data, '\0', input->length);
    Span part = span_slice(*input, 0, end ? (size_t)(end - input->data) : input->length);
    *input = span_slice(*input, part.length + (end != NULL), input->length);
    return part;
}

/* 0 once the input is used up. */
static inline uint8_t take_byte(Span *input) {
    if (input->length == 0)
        return 0;
    *input = span_slice(*input, 1, input->length);
    return input->data[-1];
}

static inline json_t *take_json(Span *input) {
    Span part = take_part(input);
    Error error;
    return json_parse(part.data, part.length, FUZZ_JSON_LIMITS, &error);
}

static inline bool is_utf8(const Buffer *text) {
    json_auto_t *string = json_stringn(buffer_string(text), text->length);
    return string != NULL;
}

/* Returns the path of this process's one file in memory, which now holds `contents`. */
static inline const char *scratch_file(Span contents) {
    static int file = -1;
    static char path[32];
    if (file < 0) {
        file = memfd_create("fuzz", MFD_CLOEXEC);
        snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    }
    REQUIRE(ftruncate(file, 0) == 0);
    REQUIRE(pwrite(file, contents.data, contents.length, 0) == (ssize_t)contents.length);
    return path;
}

/* It has a token for each byte, with the byte's value as its id. */
static inline Tokenizer *model_tokenizer(void) {
    static Tokenizer *tokenizer;
    Error error;
    if (!tokenizer)
        tokenizer = tokenizer_load(FUZZ_MODEL, &error);
    REQUIRE(tokenizer);
    return tokenizer;
}
