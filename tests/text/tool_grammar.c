/* Drives constraints over the tokenizer of a folder. Each line of JSON on standard input has a "grammar", and
 * is answered by one on standard output, which is {"error": …} if the grammar is refused:
 *
 *     {"texts": […]}               ->  {"accepted": [whether each is allowed token by token, and may end]}
 *     {"after": "…"}               ->  {"allowed": [the tokens of the one mask after that text is replayed]}
 *     {"walks": 9, "seed": 1}      ->  {"texts": [those that ended, in hexadecimal], and the masks' times}
 *     with "verify": true          ->  also {"wrong": bits of masks that differ from reading each token}
 *
 * A grammar is a list: ["schema", {…}], ["object"], ["space"], ["text"], ["literal", "…"], ["until", "…"], or
 * one of "sequence", "choice", "optional" and "repeat" followed by grammars.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "text/grammar/parser.h"

enum {
    PADDING = 70, /* ids beyond the tokenizer's */
    MAX_WALK_TOKENS = 400,
    THREADS = 2,
};

typedef struct Rig {
    Tokenizer *tokenizer;
    TokenIndex *index;
    int32_t size;
    int32_t end_token;
    IntList closers; /* tokens that tend to bring a text nearer to its end */
    Grammar *grammar;
    Rule rule;
} Rig;

typedef struct Walker {
    const Rig *rig;
    const json_t *request;
    unsigned seed;
    json_t *texts;
    int64_t masks, wrong;
    double seconds, worst_seconds;
} Walker;

static bool build(Grammar *grammar, const json_t *list, Rule *rule, Error *error) {
    const char *kind = json_string_value(json_array_get(list, 0));
    const json_t *argument = json_array_get(list, 1);
    if (strcmp(kind, "schema") == 0)
        return grammar_schema(grammar, argument, argument, rule, error);
    Rule parts[16] = {0};
    size_t count = 0;
    for (; count < COUNT_OF(parts) && json_is_array(json_array_get(list, count + 1)); count++)
        if (!build(grammar, json_array_get(list, count + 1), &parts[count], error))
            return false;
    *rule = strcmp(kind, "object") == 0     ? grammar_json_object(grammar)
            : strcmp(kind, "space") == 0    ? grammar_space(grammar)
            : strcmp(kind, "text") == 0     ? grammar_any_text(grammar)
            : strcmp(kind, "literal") == 0  ? grammar_literal(grammar, json_string_value(argument))
            : strcmp(kind, "until") == 0    ? grammar_until(grammar, json_string_value(argument))
            : strcmp(kind, "optional") == 0 ? grammar_optional(grammar, parts[0])
            : strcmp(kind, "repeat") == 0   ? grammar_repeat(grammar, parts[0])
            : strcmp(kind, "choice") == 0   ? grammar_choice(grammar, parts, count)
                                            : grammar_sequence(grammar, parts, count);
    return true;
}

static Span bytes_of(const Rig *rig, int32_t token) {
    Span bytes;
    bytes.data = tokenizer_token_bytes(rig->tokenizer, token, &bytes.length);
    return bytes;
}

static bool allows(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

static Constraint *start(const Rig *rig) {
    Error error;
    return grammar_constraint(rig->grammar, rig->rule, rig->index, &error);
}

static bool accepts(const Rig *rig, Span text) {
    AUTO_TOKENS tokens = {0};
    AUTO_FREE uint32_t *mask = allocate(divide_up(rig->size, 32), sizeof *mask);
    Error error;
    bool allowed = tokenizer_encode(rig->tokenizer, text.data, text.length, false, &tokens, &error);
    token_list_append(&tokens, rig->end_token);
    Constraint *constraint = start(rig);
    for (size_t i = 0; allowed && i < tokens.count; i++) {
        constraint->write_mask(constraint, mask);
        allowed = allows(mask, tokens.ids[i]);
        constraint->advance(constraint, tokens.ids[i]);
    }
    constraint->free(constraint);
    return allowed;
}

static json_t *mask_after(const Rig *rig, Span text) {
    AUTO_TOKENS tokens = {0};
    AUTO_FREE uint32_t *mask = allocate(divide_up(rig->size, 32), sizeof *mask);
    Error error;
    if (!tokenizer_encode(rig->tokenizer, text.data, text.length, false, &tokens, &error))
        abort();
    Constraint *constraint = start(rig);
    for (size_t i = 0; i < tokens.count; i++)
        constraint->advance(constraint, tokens.ids[i]);
    constraint->write_mask(constraint, mask);
    constraint->free(constraint);
    json_t *allowed = json_array();
    for (int32_t token = 0; token < rig->size; token++)
        if (allows(mask, token))
            json_array_append_new(allowed, json_integer(token));
    return json_pack("{so}", "allowed", allowed);
}

/* ---- Walks */

static State read_token(const Rig *rig, Parser *parser, State state, int32_t token) {
    Span bytes = bytes_of(rig, token);
    if (bytes.length == 0)
        return DEAD_STATE;
    return (tokenizer_is_special(rig->tokenizer, token) ? parser_read_special : parser_read)(parser, state,
                                                                                             bytes);
}

static int64_t count_wrong_bits(const Rig *rig, Parser *parser, State state, const uint32_t *mask) {
    int64_t wrong = 0;
    for (int32_t token = 0; token < round_up(rig->size, 32); token++) {
        bool expected = token == rig->end_token ? parser_is_complete(parser, state)
                                                : read_token(rig, parser, state, token) != DEAD_STATE;
        wrong += expected != allows(mask, token);
    }
    return wrong;
}

/* Any allowed token, but more and more often one that closes something. */
static int32_t pick(Walker *walker, const uint32_t *mask, size_t length) {
    const Rig *rig = walker->rig;
    if ((size_t)rand_r(&walker->seed) % 100 < MIN(15 + length, 85)) {
        size_t first = rand_r(&walker->seed);
        for (size_t i = 0; i < rig->closers.count; i++)
            if (allows(mask, rig->closers.items[(first + i) % rig->closers.count]))
                return rig->closers.items[(first + i) % rig->closers.count];
    }
    AUTO_INTS words = {0};
    for (int32_t word = 0; word < divide_up(rig->size, 32); word++)
        if (mask[word])
            int_list_append(&words, word);
    if (words.count == 0)
        abort();
    int32_t word = words.items[rand_r(&walker->seed) % words.count], token;
    do
        token = word * 32 + rand_r(&walker->seed) % 32;
    while (!allows(mask, token));
    return token;
}

/* Processor time, so that other work on the machine is not counted. */
static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void walk_once(Walker *walker) {
    const Rig *rig = walker->rig;
    bool verify = json_is_true(json_member(walker->request, "verify"));
    AUTO_FREE uint32_t *mask = allocate(divide_up(rig->size, 32), sizeof *mask);
    AUTO_BUFFER text = {0};
    CLEANUP(parser_free) Parser parser = parser_make(rig->grammar);
    State state = parser_start(&parser, rig->rule);
    Constraint *constraint = start(rig);
    for (size_t length = 0; length < MAX_WALK_TOKENS; length++) {
        double before = thread_seconds();
        constraint->write_mask(constraint, mask);
        double seconds = thread_seconds() - before;
        walker->masks++;
        walker->seconds += seconds;
        walker->worst_seconds = MAX(walker->worst_seconds, seconds);

        int32_t token = pick(walker, mask, length);
        if (verify) {
            walker->wrong += count_wrong_bits(rig, &parser, state, mask);
            state = read_token(rig, &parser, state, token);
        }
        if (token == rig->end_token) {
            json_array_append_new(walker->texts, json_string(buffer_string(&text)));
            break;
        }
        constraint->advance(constraint, token);
        Span bytes = bytes_of(rig, token);
        for (size_t at = 0; at < bytes.length; at++)
            buffer_printf(&text, "%02x", (uint8_t)bytes.data[at]);
    }
    constraint->free(constraint);
}

static void *run_walker(void *argument) {
    Walker *walker = argument;
    for (json_int_t i = json_integer_value(json_member(walker->request, "walks")); i > 0; i--)
        walk_once(walker);
    return NULL;
}

/* With "shared": true, a second thread makes the same walks at once, and its texts are the "twins". */
static json_t *walk(const Rig *rig, const json_t *request, Error *error) {
    Walker walkers[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        walkers[i] = (Walker){.rig = rig,
                              .request = request,
                              .seed = json_integer_value(json_member(request, "seed")),
                              .texts = json_array()};
    pthread_t twin;
    bool shared =
        json_member(request, "shared") && thread_start(&twin, "twin", run_walker, &walkers[1], error);
    run_walker(&walkers[0]);
    if (shared)
        pthread_join(twin, NULL);
    return json_pack("{so so sI sf sf}", "texts", walkers[0].texts, "twins", walkers[1].texts, "wrong",
                     (json_int_t)walkers[0].wrong, "mean_us",
                     1e6 * walkers[0].seconds / MAX(walkers[0].masks, 1), "worst_us",
                     1e6 * walkers[0].worst_seconds);
}

/* ---- Requests */

static json_t *answer(Rig *rig, const json_t *request) {
    Error error;
    if (!build(rig->grammar, json_member(request, "grammar"), &rig->rule, &error))
        return json_pack("{so}", "error", json_text(error.message, strlen(error.message)));
    Constraint *constraint = grammar_constraint(rig->grammar, rig->rule, rig->index, &error);
    if (!constraint)
        return json_pack("{ss}", "error", error.message);
    constraint->free(constraint);

    if (json_member(request, "after"))
        return mask_after(rig, span_of_json(json_member(request, "after")));
    const json_t *texts = json_member(request, "texts");
    if (!texts)
        return walk(rig, request, &error);
    json_t *accepted = json_array();
    for (size_t i = 0; i < json_array_size(texts); i++)
        json_array_append_new(accepted, json_boolean(accepts(rig, span_of_json(json_array_get(texts, i)))));
    return json_pack("{so}", "accepted", accepted);
}

static bool serve(Rig *rig, Error *error) {
    AUTO_FREE char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        json_auto_t *request = json_parse(line, length, (JsonLimits){1024, SIZE_MAX}, error);
        if (!request)
            return false;
        rig->grammar = grammar_new();
        json_auto_t *reply = answer(rig, request);
        grammar_free(rig->grammar);
        AUTO_BUFFER text = {0};
        buffer_append_json(&text, reply);
        puts(text.data);
        fflush(stdout);
    }
    return true;
}

static void prepare(Rig *rig) {
    rig->size = tokenizer_size(rig->tokenizer) + PADDING;
    rig->end_token = tokenizer_end_token(rig->tokenizer);
    rig->index = token_index_new(rig->tokenizer, rig->size, &rig->end_token, 1);
    int_list_append(&rig->closers, rig->end_token);
    for (int32_t token = 0; token < rig->size; token++) {
        Span bytes = bytes_of(rig, token);
        if (bytes.length == 1 && bytes.data[0] && strchr("\"]},:@.\\u", bytes.data[0]))
            int_list_append(&rig->closers, token);
    }
}

int main(int argc, char **argv) {
    Error error = {ERROR_USAGE, "usage: tool_grammar FOLDER"};
    Rig rig = {.tokenizer = argc == 2 ? tokenizer_load(argv[1], &error) : NULL};
    if (rig.tokenizer)
        prepare(&rig);
    bool succeeded = rig.tokenizer && serve(&rig, &error);
    token_index_free(rig.index);
    tokenizer_free(rig.tokenizer);
    int_list_free(&rig.closers);
    if (!succeeded)
        fprintf(stderr, "%s\n", error.message);
    return succeeded ? EXIT_SUCCESS : error_exit_code(&error);
}
