/* Compiling and rendering a template. Input: its source, a NUL, and the JSON of `messages`. */
#include "fuzz.h"
#include "text/jinja/jinja.h"

static const JinjaLimits LIMITS = {.steps = 100000, .memory = 1 << 20, .output = 1 << 16};

int LLVMFuzzerTestOneInput(const char *data, size_t size) {
    Span input = {data, size};
    Span source = take_part(&input);
    Error error;
    JinjaTemplate *compiled = jinja_compile(source.data, source.length, &error);
    if (!compiled)
        return 0;
    json_auto_t *messages = take_json(&input);
    JinjaInput rendering = {&(JinjaVariable){"messages", messages}, 1, 0, LIMITS};
    AUTO_BUFFER output = {0};
    bool rendered = jinja_render(compiled, &rendering, &output, &error);
    REQUIRE(output.length <= (rendered ? LIMITS.output : 0) && is_utf8(&output));
    jinja_free(compiled);
    return 0;
}
