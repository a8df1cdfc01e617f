/* The first value in a call's arguments, unescaped piece by piece. Its key does not matter. */
#include "api/custom_input.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum {
    UNICODE_ESCAPE_BYTES = 6
};

static void find_value(CustomInputs *inputs, const char *arguments, size_t end) {
    while (inputs->read < end && arguments[inputs->read] != ':')
        inputs->read++;
    size_t at = inputs->read + 1;
    while (at < end && isspace((unsigned char)arguments[at]))
        at++;
    if (at >= end)
        return;
    inputs->stage = arguments[at] == '"' ? INPUT_INSIDE : INPUT_VERBATIM;
    inputs->read = inputs->stage == INPUT_INSIDE ? at + 1 : 0;
}

/* The length of the byte or the escape at `at`, or more than `left` if the rest is still to come. The halves
 * of a surrogate pair stay together. */
static size_t unit_length(const char *at, size_t left) {
    if (at[0] != '\\')
        return 1;
    if (left < 2 || at[1] != 'u')
        return 2;
    if (left < UNICODE_ESCAPE_BYTES || tolower((unsigned char)at[2]) != 'd' || !strchr("89abAB", at[3]))
        return UNICODE_ESCAPE_BYTES;
    if (left == UNICODE_ESCAPE_BYTES)
        return left + 1;
    const char *next = at + UNICODE_ESCAPE_BYTES;
    bool may_be_pair = next[0] == '\\' && (left == UNICODE_ESCAPE_BYTES + 1 || next[1] == 'u');
    return may_be_pair ? 2 * UNICODE_ESCAPE_BYTES : UNICODE_ESCAPE_BYTES;
}

static void read_string(CustomInputs *inputs, const char *arguments, size_t end) {
    size_t at = inputs->read;
    for (size_t length;
         at < end && arguments[at] != '"' && (length = unit_length(arguments + at, end - at)) <= end - at;)
        at += length;
    AUTO_BUFFER literal = {0};
    buffer_append_byte(&literal, '"');
    buffer_append(&literal, arguments + inputs->read, at - inputs->read);
    buffer_append_byte(&literal, '"');
    Error ignored; /* the call then ends as a broken one */
    json_auto_t *piece = json_parse(literal.data, literal.length, (JsonLimits){1, 1}, &ignored);
    if (piece)
        buffer_append(&inputs->text, json_string_value(piece), json_string_length(piece));
    inputs->read = at;
    inputs->stage = at < end && arguments[at] == '"' ? INPUT_OVER : INPUT_INSIDE;
}

static void read_arguments(CustomInputs *inputs, const char *arguments, size_t end) {
    if (inputs->stage == INPUT_BEFORE)
        find_value(inputs, arguments, end);
    if (inputs->stage == INPUT_INSIDE)
        read_string(inputs, arguments, end);
    if (inputs->stage == INPUT_VERBATIM) {
        buffer_append(&inputs->text, arguments + inputs->read, end - inputs->read);
        inputs->read = end;
    }
}

void custom_inputs_follow(CustomInputs *inputs, const Answer *answer) {
    inputs->ends = array_reserve(inputs->ends, &inputs->capacity, answer->delta_count, sizeof *inputs->ends);
    for (; inputs->count < answer->delta_count; inputs->count++) {
        const AnswerDelta *delta = &answer->deltas[inputs->count];
        if (delta->kind == DELTA_CALL_BEGIN) {
            inputs->stage = INPUT_BEFORE;
            inputs->read = 0;
        } else if (delta->kind == DELTA_ARGUMENTS) {
            read_arguments(inputs, answer->calls[delta->call].arguments.data, delta->end);
        }
        inputs->ends[inputs->count] = (uint32_t)inputs->text.length;
    }
}

const char *custom_inputs_text(const CustomInputs *inputs, size_t first, size_t last, size_t *length) {
    size_t start = first > 0 ? inputs->ends[first - 1] : 0;
    *length = inputs->ends[last] - start;
    return buffer_string(&inputs->text) + start;
}

void custom_inputs_free(CustomInputs *inputs) {
    buffer_free(&inputs->text);
    free(inputs->ends);
}
