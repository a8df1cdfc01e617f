/* Jinja as transformers sets it up for chat templates: trim_blocks, lstrip_blocks, loop controls, no
 * autoescaping, and a sandbox in which lists and dictionaries cannot change. A template cannot load another,
 * and no value is ever compiled. A compiled template never changes, so threads may share it. */
#pragma once

#include <time.h>

#include "tpd/base.h"

typedef struct JinjaTemplate JinjaTemplate;

/* Refuses an unknown tag, filter or test by name and line, even in a branch that would never run. */
JinjaTemplate *jinja_compile(const char *source, size_t length, Error *error);
void jinja_free(JinjaTemplate *compiled);

typedef struct JinjaVariable {
    const char *name;
    const json_t *value; /* only read; NULL is none */
} JinjaVariable;

typedef struct JinjaLimits {
    size_t steps;  /* a step is one expression, one item of a list, or a few bytes of a string */
    size_t memory; /* bytes of values alive at once */
    size_t output; /* bytes */
} JinjaLimits;

typedef struct JinjaInput {
    const JinjaVariable *variables; /* a later one hides an earlier one of the same name */
    size_t variable_count;
    time_t now;
    JinjaLimits limits;
} JinjaInput;

/* Appends to `output`, which is left as it was on failure. */
bool jinja_render(const JinjaTemplate *compiled, const JinjaInput *input, Buffer *output, Error *error);
