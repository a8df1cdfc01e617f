/* The stages of Gemma's calls: call:NAME{key:value}, with bare keys, and strings between two marks. They are
 * spelt again as JSON for the scanner, which also takes JSON itself where the model slips into it. */
#include "text/answer/parser.h"

static Stage read_arguments;

/* Gives the scanner some JSON, and passes on what it copies. */
static Scanned give(AnswerParser *parser, Span json) {
    Draft *draft = &parser->draft;
    Scanned scanned = SCANNED_PART;
    for (size_t i = 0; i < json.length; i++)
        scanned = scanner_push(&draft->scanner, json.data[i], &draft->word);
    parser_add_arguments(parser, span_of_buffer(&draft->word));
    buffer_truncate(&draft->word, 0);
    return scanned;
}

static bool give_quote(AnswerParser *parser, Stage *next) {
    give(parser, span_of_string("\""));
    return parser_go(parser, next);
}

/* Inside a string the scanner would only copy it. */
static bool pass_byte_of_text(AnswerParser *parser) {
    Buffer *escaped = &parser->draft.word;
    scanner_escape(parser_take(parser, 1), escaped);
    parser_add_arguments(parser, span_of_buffer(escaped));
    buffer_truncate(escaped, 0);
    return true;
}

static bool read_string(AnswerParser *parser) {
    Match end = parser_accept(parser, GEMMA_QUOTE);
    if (end == MATCH_NO)
        return pass_byte_of_text(parser);
    return end == MATCH_YES && give_quote(parser, read_arguments);
}

/* It may have blanks in it, as the template prints it, so it is held until its colon. */
static bool read_bare_key(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    char next = parser->rest.data[0];
    if (next == '{' || next == '}' || next == ',' || next == '<')
        return parser_abandon_call(parser);
    if (next != ':') {
        buffer_append_span(&draft->key, parser_take(parser, 1));
        return true;
    }
    AUTO_BUFFER json = {0};
    buffer_append_byte(&json, '"');
    scanner_escape(span_without_blanks(span_of_buffer(&draft->key)), &json);
    buffer_truncate(&draft->key, 0);
    give(parser, span_of_buffer(&json));
    return give_quote(parser, read_arguments);
}

static bool read_arguments(AnswerParser *parser) {
    ScanState state = parser->draft.scanner.state;
    bool wants_key = state == SCAN_FIRST_KEY || state == SCAN_KEY;
    Match quote = wants_key || state == SCAN_VALUE || state == SCAN_FIRST_ITEM
                      ? parser_accept(parser, GEMMA_QUOTE)
                      : MATCH_NO;
    if (quote != MATCH_NO)
        return quote == MATCH_YES && give_quote(parser, read_string);
    char next = parser->rest.data[0];
    if (wants_key && !is_blank(next) && next != '"' && next != '\'' && next != '}')
        return parser_go(parser, read_bare_key);

    Scanned scanned = give(parser, span_slice(parser->rest, 0, 1));
    if (scanned == SCANNED_INVALID)
        return parser_abandon_call(parser);
    parser_skip(parser);
    if (scanned == SCANNED_PART)
        return true;
    parser_complete_call(parser);
    return parser_go(parser, parser_read_after_call);
}

static bool read_name(AnswerParser *parser) {
    char next = parser->rest.data[0];
    if (answer_is_name_byte(next)) {
        buffer_append_span(&parser->draft.name, parser_take(parser, 1));
        return true;
    }
    if (next != '{' || !parser_has_name(parser))
        return parser_abandon_call(parser);
    parser_begin_call(parser);
    return parser_go(parser, read_arguments);
}

/* Every call has its exact header, so a strict tool's needs no check. */
bool parser_read_gemma_call(AnswerParser *parser) {
    if (is_blank(parser->rest.data[0]))
        return parser_skip(parser);
    Match start = parser_accept(parser, GEMMA_CALL);
    return start == MATCH_NO ? parser_abandon_call(parser)
                             : start == MATCH_YES && parser_go(parser, read_name);
}
