/* Harmony's headers, and the stages that read its messages. */
#include "text/answer/harmony.h"

#include "text/answer/parser.h"

enum {
    MAX_HEADER_BYTES = MAX_NAME_BYTES + 256
};

#define BETWEEN_MESSAGES "\n\n" /* where several make up the reasoning or the content */

/* ---- Headers */

static bool agrees_with(Span text, const char *start) {
    return memcmp(text.data, start, MIN(text.length, strlen(start))) == 0;
}

HeaderState harmony_header_state(Span text) {
    if (span_ends_with(text, HARMONY_MESSAGE))
        return HEADER_WHOLE;
    size_t blanks = 0;
    while (blanks < text.length && is_blank(text.data[blanks]))
        blanks++;
    Span words = span_slice(text, blanks, text.length);
    bool may_be_one = agrees_with(words, "<|") || agrees_with(words, HARMONY_RECIPIENT);
    return may_be_one && text.length < MAX_HEADER_BYTES ? HEADER_UNFINISHED : HEADER_NONE;
}

/* What follows the marker, up to a blank or another marker. */
static Span word_after(Span header, const char *marker) {
    const char *found = memmem(header.data, header.length, marker, strlen(marker));
    size_t start = found ? found - header.data + strlen(marker) : header.length, end = start;
    while (end < header.length && !is_blank(header.data[end]) && header.data[end] != '<')
        end++;
    return span_slice(header, start, end);
}

bool harmony_is_reasoning(Span header) {
    return span_is(word_after(header, HARMONY_CHANNEL), "analysis");
}

Span harmony_callee(Span header) {
    Span recipient = word_after(header, HARMONY_RECIPIENT), space = span_of_string(HARMONY_FUNCTIONS);
    if (span_starts_with(recipient, space))
        return span_slice(recipient, space.length, recipient.length);
    return span_is(recipient, "assistant") || span_is(recipient, "all") ? span_of_string("") : recipient;
}

/* ---- Stages */

static bool begin_text(AnswerParser *parser, Stage *stage) {
    buffer_truncate(&parser->header, 0);
    return parser_go(parser, stage);
}

static bool begin_message(AnswerParser *parser) {
    Span header = span_of_buffer(&parser->header), callee = harmony_callee(header);
    buffer_truncate(&parser->gap, 0);
    buffer_append_string(&parser->gap, BETWEEN_MESSAGES);
    parser->follows_block = true;
    if (callee.length == 0 || !answer_allows_calls(&parser->rules))
        return begin_text(parser, harmony_is_reasoning(header) ? parser_read_harmony_reasoning
                                                               : parser_read_harmony_content);
    parser_hold_call(parser);
    buffer_append_span(&parser->draft.text, header);
    buffer_append_span(&parser->draft.name, callee);
    return begin_text(parser, parser_read_json_arguments);
}

static bool release_header(AnswerParser *parser) {
    parser_add_text(parser, DELTA_CONTENT, span_of_buffer(&parser->header));
    return begin_text(parser, parser_read_harmony_content);
}

bool parser_read_harmony_header(AnswerParser *parser) {
    buffer_append_span(&parser->header, parser_take(parser, 1));
    switch (harmony_header_state(span_of_buffer(&parser->header))) {
    case HEADER_WHOLE:
        return begin_message(parser);
    case HEADER_NONE:
        return release_header(parser);
    case HEADER_UNFINISHED:
        break;
    }
    return true;
}

/* A header that names no function says nothing to the client. */
void parser_end_harmony_header(AnswerParser *parser) {
    if (answer_allows_calls(&parser->rules) && harmony_callee(span_of_buffer(&parser->header)).length > 0)
        release_header(parser);
}

/* A model may go on to the next header without ending its message, though not under a grammar. */
static bool read_text(AnswerParser *parser, DeltaKind kind) {
    static const char *const ends[] = {HARMONY_END, HARMONY_CALL, HARMONY_RETURN, HARMONY_START,
                                       HARMONY_CHANNEL};
    size_t count = answer_is_wholly_constrained(&parser->rules) ? 1 : COUNT_OF(ends);
    for (size_t i = 0; i < count && parser->rest.data[0] == '<'; i++) {
        Match match = parser_match_at(parser, 0, ends[i]);
        if (match == MATCH_PERHAPS)
            return false;
        if (match == MATCH_NO)
            continue;
        bool begins_header = strcmp(ends[i], HARMONY_START) == 0 || strcmp(ends[i], HARMONY_CHANNEL) == 0;
        parser_take(parser, begins_header ? 0 : strlen(ends[i]));
        return parser_go(parser, parser_read_harmony_header);
    }
    parser_add_text(parser, kind, parser_take(parser, 1));
    return true;
}

bool parser_read_harmony_reasoning(AnswerParser *parser) {
    return read_text(parser, DELTA_REASONING);
}

bool parser_read_harmony_content(AnswerParser *parser) {
    if (!parser_is_in_constrained_content(parser))
        return read_text(parser, DELTA_CONTENT);
    parser_add_text(parser, DELTA_CONTENT, parser_take(parser, parser->rest.length));
    return true;
}
