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

static bool hold_byte(AnswerParser *parser) {
    buffer_append_span(&parser->draft.key, parser_take(parser, 1));
    return true;
}

static bool give_held_as_string(AnswerParser *parser, Span text) {
    AUTO_BUFFER json = {0};
    buffer_append_byte(&json, '"');
    scanner_escape(text, &json);
    buffer_truncate(&parser->draft.key, 0);
    give(parser, span_of_buffer(&json));
    return give_quote(parser, read_arguments);
}

/* The model often forgets a string's first mark. A mark after a colon more likely opens the next string. */
static bool read_unopened_string(AnswerParser *parser) {
    Span held = span_of_buffer(&parser->draft.key);
    Match mark = parser_match_at(parser, 0, GEMMA_QUOTE),
          closer = parser_match_at(parser, 0, parser->format->closer);
    if (closer == MATCH_YES || (mark == MATCH_YES && span_ends_with(held, ":")))
        return parser_abandon_call(parser);
    if (mark == MATCH_NO)
        return closer == MATCH_NO && hold_byte(parser);
    return parser_accept(parser, GEMMA_QUOTE) == MATCH_YES && give_held_as_string(parser, held);
}

/* A number, true, false or null, unless it turns out to be none of them. */
static bool read_literal(AnswerParser *parser) {
    char next = parser->rest.data[0];
    if (next != ',' && next != '}' && next != ']' && next != '<')
        return hold_byte(parser);
    AUTO_BUFFER json = {0};
    if (next == '<' || !scanner_copy_value(span_of_buffer(&parser->draft.key), &json))
        return parser_go(parser, read_unopened_string);
    buffer_truncate(&parser->draft.key, 0);
    give(parser, span_of_buffer(&json));
    return parser_go(parser, read_arguments);
}

/* It may have blanks in it, as the template prints it, so it is held until its colon. */
static bool read_bare_key(AnswerParser *parser) {
    char next = parser->rest.data[0];
    if (next == '{' || next == '}' || next == ',' || next == '<')
        return parser_abandon_call(parser);
    return next == ':' ? give_held_as_string(parser, span_without_blanks(span_of_buffer(&parser->draft.key)))
                       : hold_byte(parser);
}

static bool read_arguments(AnswerParser *parser) {
    ScanState state = parser->draft.scanner.state;
    bool wants_key = state == SCAN_FIRST_KEY || state == SCAN_KEY;
    bool wants_value = state == SCAN_VALUE || state == SCAN_FIRST_ITEM;
    Match quote = wants_key || wants_value ? parser_accept(parser, GEMMA_QUOTE) : MATCH_NO;
    if (quote != MATCH_NO)
        return quote == MATCH_YES && give_quote(parser, read_string);
    char next = parser->rest.data[0];
    if ((wants_key || wants_value) && !is_blank(next) && !strchr(wants_key ? "\"'}" : "\"'{}[],", next))
        return parser_go(parser, wants_key ? read_bare_key : read_literal);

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
