/* The way in: each compilation and each rendering is one Run. */
#include <stdlib.h>

#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"

static const JinjaLimits compile_limits = {.steps = 100000000, .memory = 256 << 20, .output = 16 << 20};

struct JinjaTemplate {
    Buffer source;
    Arena arena; /* holds the tree */
    const Statement *body;
};

/* Jinja ends every line with \n, and drops the last one. */
static Text normalize_lines(Run *run, Text source) {
    source = jinja_replace(run, source, text_of("\r\n"), text_of("\n"), -1).text;
    source = jinja_replace(run, source, text_of("\r"), text_of("\n"), -1).text;
    source.length -= text_ends_with(source, text_of("\n"));
    return source;
}

static void compile(Run *run, void *argument) {
    JinjaTemplate *compiled = argument;
    Text source = normalize_lines(run, (Text){buffer_string(&compiled->source), compiled->source.length});
    compiled->body = jinja_parse_template(run, jinja_tokenize(run, source));
}

JinjaTemplate *jinja_compile(const char *source, size_t length, Error *error) {
    JinjaTemplate *compiled = allocate(1, sizeof *compiled);
    buffer_append_utf8(&compiled->source, source, length);
    AUTO_BUFFER scratch = {0};
    Run run = {.output = &scratch, .limits = compile_limits, .error = error};
    bool succeeded = jinja_attempt(&run, compile, compiled);
    compiled->arena = run.arena;
    if (succeeded)
        return compiled;
    jinja_free(compiled);
    return NULL;
}

void jinja_free(JinjaTemplate *compiled) {
    if (!compiled)
        return;
    jinja_release(&compiled->arena, (Arena){0});
    buffer_free(&compiled->source);
    free(compiled);
}

typedef struct Rendering {
    const JinjaTemplate *compiled;
    const JinjaInput *input;
} Rendering;

static void render(Run *run, void *argument) {
    const Rendering *rendering = argument;
    Scope *scope = scope_new(run, NULL);
    for (size_t i = 0; i < rendering->input->variable_count; i++) {
        const JinjaVariable *variable = &rendering->input->variables[i];
        scope_set(run, scope, text_of(variable->name), jinja_from_json(run, variable->value));
    }
    jinja_execute(run, scope, rendering->compiled->body);
}

bool jinja_render(const JinjaTemplate *compiled, const JinjaInput *input, Buffer *output, Error *error) {
    size_t old_length = output->length;
    buffer_append_string(output, ""); /* so that even an empty result has `data` */
    Run run = {.output = output, .limits = input->limits, .now = input->now, .error = error};
    bool succeeded = jinja_attempt(&run, render, &(Rendering){compiled, input});
    jinja_release(&run.arena, (Arena){0});
    if (!succeeded)
        buffer_truncate(output, old_length);
    return succeeded;
}
