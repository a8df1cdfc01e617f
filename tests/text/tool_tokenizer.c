/* Drives the tokenizer of the folder in argv[1]. Prints a line that describes it, then answers each line of
 * JSON on standard input with one on standard output:
 *
 *     {"text": "…", "add_special": true}    ->  [ids]
 *     {"ids": […], "skip_special": true}    ->  [the piece that each id gave…, what the flush gave]
 */
#include <stdio.h>
#include <stdlib.h>

#include "tpd/text.h"

static json_t *encode(const Tokenizer *tokenizer, const json_t *request, Error *error) {
    const json_t *text = json_member(request, "text");
    AUTO_TOKENS tokens = {0};
    if (!tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text),
                          json_is_true(json_member(request, "add_special")), &tokens, error))
        return NULL;
    json_t *ids = json_array();
    for (size_t i = 0; i < tokens.count; i++)
        json_array_append_new(ids, json_integer(tokens.ids[i]));
    return ids;
}

static json_t *decode(const Tokenizer *tokenizer, const json_t *request, Error *error) {
    const json_t *ids = json_member(request, "ids");
    Detokenizer detokenizer = {
        .tokenizer = tokenizer,
        .skip_special = json_is_true(json_member(request, "skip_special")),
        .at_start = true,
    };
    json_auto_t *pieces = json_array();
    for (size_t i = 0; i <= json_array_size(ids); i++) {
        AUTO_BUFFER piece = {0};
        if (i < json_array_size(ids))
            detokenizer_push(&detokenizer, (int32_t)json_integer_value(json_array_get(ids, i)), &piece);
        else
            detokenizer_flush(&detokenizer, &piece);
        if (json_array_append_new(pieces, json_stringn(buffer_string(&piece), piece.length)) != 0) {
            error_set(error, ERROR_FAULT, "piece %zu is not valid UTF-8", i);
            return NULL;
        }
    }
    return json_incref(pieces);
}

static void print_line(const json_t *value) {
    AUTO_BUFFER line = {0};
    buffer_append_json(&line, value);
    puts(line.data);
    fflush(stdout);
}

static bool serve(const Tokenizer *tokenizer, Error *error) {
    json_auto_t *description =
        json_pack("{si si}", "size", tokenizer_size(tokenizer), "end_token", tokenizer_end_token(tokenizer));
    print_line(description);

    AUTO_FREE char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        json_auto_t *request = json_parse(line, length, (JsonLimits){4, SIZE_MAX}, error);
        if (!request)
            return false;
        json_auto_t *answer = (json_member(request, "ids") ? decode : encode)(tokenizer, request, error);
        if (!answer)
            return false;
        print_line(answer);
    }
    return true;
}

int main(int argc, char **argv) {
    Error error = {ERROR_USAGE, "usage: tool_tokenizer FOLDER"};
    Tokenizer *tokenizer = argc == 2 ? tokenizer_load(argv[1], &error) : NULL;
    bool succeeded = tokenizer && serve(tokenizer, &error);
    tokenizer_free(tokenizer);
    if (!succeeded)
        fprintf(stderr, "%s\n", error.message);
    return succeeded ? EXIT_SUCCESS : error_exit_code(&error);
}
