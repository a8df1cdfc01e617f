/* A JSON schema, and a walk under its constraint. Input: the schema, a NUL, and the text to aim for. */
#include "text/answer/scanner.h"
#include "walk.h"

int LLVMFuzzerTestOneInput(const char *data, size_t size) {
    Span input = {data, size};
    json_auto_t *schema = take_json(&input);
    if (!schema)
        return 0;
    Grammar *grammar = grammar_new();
    Rule rule;
    Error error;
    Constraint *constraint = grammar_schema(grammar, schema, schema, &rule, &error)
                                 ? grammar_constraint(grammar, rule, model_index(), &error)
                                 : NULL;
    grammar_free(grammar);

    AUTO_BUFFER text = {0};
    AUTO_BUFFER copy = {0};
    /* Not jansson, which refuses valid numbers that no double holds. A mended copy would differ. */
    if (constraint && walk(constraint, input, &text))
        REQUIRE(is_utf8(&text) && scanner_copy_value(span_of_buffer(&text), &copy) &&
                strcmp(buffer_string(&copy), buffer_string(&text)) == 0);
    return 0;
}
