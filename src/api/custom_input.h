/* A custom tool takes free text. The model calls it as a function of one string, and this takes that string
 * out of the arguments while they arrive. Its state follows from the answer alone. Any one thread at a time.
 */
#pragma once

#include "tpd/answer.h"

typedef enum InputStage {
    INPUT_BEFORE,
    INPUT_INSIDE,   /* the string */
    INPUT_VERBATIM, /* the first argument is no string, so the arguments themselves are the input */
    INPUT_OVER,
} InputStage;

/* All zeroes has followed nothing. */
typedef struct CustomInputs {
    Buffer text;    /* of all calls, one after another */
    uint32_t *ends; /* [count]: the length of `text` after each delta */
    size_t count;
    size_t capacity;
    InputStage stage; /* of the last call */
    size_t read;      /* bytes of its arguments */
} CustomInputs;

/* Takes the answer's new deltas. Calls of other tools have an input too, which nobody reads. */
void custom_inputs_follow(CustomInputs *inputs, const Answer *answer);
/* What the deltas from `first` to `last`, all of one call, add to its input. Valid UTF-8. */
const char *custom_inputs_text(const CustomInputs *inputs, size_t first, size_t last, size_t *length);
void custom_inputs_free(CustomInputs *inputs);
