/* The outer stages (reasoning, content, and the way into and out of a call) and the answer that they build.
 */
#include "text/answer/parser.h"

#include <stdlib.h>

static Stage read_content;

/* ---- Reading */

Match parser_match_at(const AnswerParser *parser, size_t offset, const char *marker) {
    size_t length = strlen(marker), there = MIN(length, parser->rest.length - offset);
    if (memcmp(parser->rest.data + offset, marker, there) != 0)
        return MATCH_NO;
    return there == length ? MATCH_YES : parser->is_finishing ? MATCH_NO : MATCH_PERHAPS;
}

Span parser_take(AnswerParser *parser, size_t length) {
    Span taken = span_slice(parser->rest, 0, length);
    parser->rest = span_slice(parser->rest, length, parser->rest.length);
    if (parser->draft.phase == PHASE_HELD || parser->draft.phase == PHASE_BEGUN)
        buffer_append_span(&parser->draft.text, taken);
    return taken;
}

Match parser_accept(AnswerParser *parser, const char *marker) {
    Match match = parser_match_at(parser, 0, marker);
    if (match == MATCH_YES)
        parser_take(parser, strlen(marker));
    return match;
}

bool parser_go(AnswerParser *parser, Stage *stage) {
    parser->stage = stage;
    return true;
}

bool parser_skip(AnswerParser *parser) {
    parser_take(parser, 1);
    return true;
}

/* ---- Writing */

static Buffer *destination(Answer *answer, DeltaKind kind, size_t call) {
    switch (kind) {
    case DELTA_REASONING:
        return &answer->reasoning;
    case DELTA_CONTENT:
        return &answer->content;
    case DELTA_CALL_BEGIN:
        return &answer->calls[call].name;
    case DELTA_ARGUMENTS:
    case DELTA_CALL_END:
        break;
    }
    return &answer->calls[call].arguments;
}

const char *answer_delta_text(const Answer *answer, const AnswerDelta *delta, size_t *length) {
    *length = delta->end - delta->start;
    return buffer_string(destination((Answer *)answer, delta->kind, delta->call)) + delta->start;
}

static uint32_t next_block(const Answer *answer, DeltaKind kind) {
    if (answer->delta_count == 0)
        return 0;
    const AnswerDelta *last = &answer->deltas[answer->delta_count - 1];
    return last->block + (kind != last->kind && kind != DELTA_ARGUMENTS && kind != DELTA_CALL_END);
}

static void emit(AnswerParser *parser, DeltaKind kind, Span text) {
    if (text.length == 0 && kind != DELTA_CALL_END)
        return;
    Answer *answer = &parser->answer;
    size_t call =
        kind == DELTA_REASONING || kind == DELTA_CONTENT ? answer->call_count : answer->call_count - 1;
    Buffer *whole = destination(answer, kind, call);
    if (answer->delta_count == parser->published || answer->deltas[answer->delta_count - 1].kind != kind) {
        answer->deltas = array_reserve(answer->deltas, &parser->delta_capacity, answer->delta_count + 1,
                                       sizeof *answer->deltas);
        uint32_t block = next_block(answer, kind);
        answer->deltas[answer->delta_count++] = (AnswerDelta){
            .kind = kind, .block = block, .call = (uint32_t)call, .start = (uint32_t)whole->length};
    }
    buffer_append_span(whole, text);
    answer->deltas[answer->delta_count - 1].end = (uint32_t)whole->length;
}

/* Blanks next to a marker belong to the format. They are kept only where they separate two stretches of text.
 */
static void emit_after_gap(AnswerParser *parser, DeltaKind kind, Span text) {
    if (!parser->follows_block || destination(&parser->answer, kind, 0)->length > 0)
        emit(parser, kind, span_of_buffer(&parser->gap));
    buffer_truncate(&parser->gap, 0);
    parser->follows_block = false;
    emit(parser, kind, text);
}

static bool hold_blank(AnswerParser *parser) {
    buffer_append_span(&parser->gap, parser_take(parser, 1));
    return true;
}

/* ---- Calls */

static void draft_reset(Draft *draft) {
    buffer_free(&draft->text);
    buffer_free(&draft->name);
    buffer_free(&draft->word);
    buffer_free(&draft->arguments);
    scanner_reset(&draft->scanner);
    *draft = (Draft){0};
}

static bool enter_call(AnswerParser *parser) {
    static Stage *const first_stages[] = {[BODY_OBJECT] = parser_read_object_call,
                                          [BODY_NAMED] = parser_read_named_call,
                                          [BODY_XML] = parser_read_xml_call};
    draft_reset(&parser->draft);
    parser->draft.phase = PHASE_HELD;
    parser_accept(parser, parser->format->opener);
    return parser_go(parser, first_stages[parser->format->body]);
}

void parser_begin_call(AnswerParser *parser) {
    Answer *answer = &parser->answer;
    uint64_t index = answer->call_count++;
    answer->calls =
        array_reserve(answer->calls, &parser->call_capacity, answer->call_count, sizeof *answer->calls);
    answer->calls[index] = (AnswerCall){.state = CALL_OPEN};
    answer_write_call_id((Span){(const char *)&index, sizeof index}, parser->seed, answer->calls[index].id);
    emit(parser, DELTA_CALL_BEGIN, span_of_buffer(&parser->draft.name));
    parser->draft.phase = PHASE_BEGUN;
}

void parser_add_arguments(AnswerParser *parser, Span json) {
    emit(parser, DELTA_ARGUMENTS, json);
}

static void end_call(AnswerParser *parser, CallState state) {
    parser->answer.calls[parser->answer.call_count - 1].state = state;
    emit(parser, DELTA_CALL_END, span_of_string(""));
}

void parser_complete_call(AnswerParser *parser) {
    end_call(parser, CALL_COMPLETE);
    parser->answer.complete_count++;
    parser->answer.is_over = parser->rules.single_call;
    parser->draft.phase = PHASE_COMPLETE;
    parser->follows_block = true;
}

bool parser_abandon_call(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    if (draft->phase == PHASE_COMPLETE)
        return parser_go(parser, parser_read_after_call);
    if (draft->phase == PHASE_BEGUN)
        end_call(parser, CALL_BROKEN);
    emit_after_gap(parser, DELTA_CONTENT, span_of_buffer(&draft->text));
    draft_reset(draft);
    return parser_go(parser, read_content);
}

/* Forgives a closer that is missing and a brace too many. Another call may come before the closer. */
bool parser_read_after_call(AnswerParser *parser) {
    const Format *format = parser->format;
    char next = parser->rest.data[0];
    if (is_blank(next) || next == '}' || next == ',' || next == ';')
        return parser_skip(parser);
    Match closer = format->closer ? parser_accept(parser, format->closer) : MATCH_NO;
    Match another = closer != MATCH_NO || format->body == BODY_NAMED
                        ? MATCH_NO
                        : parser_match_at(parser, 0, format->body == BODY_XML ? XML_FUNCTION_OPEN : "{");
    if (closer == MATCH_PERHAPS || another == MATCH_PERHAPS)
        return false;
    if (another == MATCH_YES)
        return enter_call(parser);
    draft_reset(&parser->draft);
    return parser_go(parser, read_content);
}

/* ---- Content and reasoning */

static bool read_content(AnswerParser *parser) {
    /* A marker inside content that follows a schema is part of a string. */
    if (!answer_allows_calls(&parser->rules) || (parser->rules.schema && parser->answer.content.length > 0)) {
        emit_after_gap(parser, DELTA_CONTENT, parser_take(parser, parser->rest.length));
        return true;
    }
    if (is_blank(parser->rest.data[0]))
        return hold_blank(parser);
    Match opener = parser_match_at(parser, 0, parser->format->opener);
    if (opener != MATCH_NO)
        return opener == MATCH_YES && enter_call(parser);
    emit_after_gap(parser, DELTA_CONTENT, parser_take(parser, 1));
    return true;
}

static bool read_content_start(AnswerParser *parser) {
    bool allows_calls = answer_allows_calls(&parser->rules);
    if (is_blank(parser->rest.data[0]) && (allows_calls || parser->follows_block))
        return hold_blank(parser);
    if (allows_calls && parser->format->is_bare && parser->rest.data[0] == '{')
        return enter_call(parser);
    return parser_go(parser, read_content);
}

static bool read_reasoning(AnswerParser *parser) {
    if (is_blank(parser->rest.data[0]))
        return hold_blank(parser);
    Match close = parser_accept(parser, THINK_CLOSE);
    if (close == MATCH_NO) {
        emit_after_gap(parser, DELTA_REASONING, parser_take(parser, 1));
    } else if (close == MATCH_YES) {
        parser->follows_block = true;
        parser_go(parser, read_content_start);
    }
    return close != MATCH_PERHAPS;
}

static bool read_start(AnswerParser *parser) {
    if (is_blank(parser->rest.data[0]))
        return hold_blank(parser);
    Match open = parser_accept(parser, THINK_OPEN);
    if (open == MATCH_PERHAPS)
        return false;
    parser->follows_block = open == MATCH_YES;
    return parser_go(parser, open == MATCH_YES ? read_reasoning : read_content_start);
}

/* ---- The interface */

AnswerParser *answer_parser_new(const AnswerRules *rules, const Tokenizer *tokenizer, const TokenList *prompt,
                                uint64_t seed) {
    static Stage *const first_stages[] = {[REASONING_NONE] = read_content_start,
                                          [REASONING_OPTIONAL] = read_start,
                                          [REASONING_OPEN] = read_reasoning};
    Reasoning reasoning = answer_reasoning_after(rules->style, tokenizer, prompt);
    AnswerParser *parser = allocate(1, sizeof *parser);
    *parser = (AnswerParser){.rules = *rules,
                             .format = answer_format(rules->style.calls),
                             .tokenizer = tokenizer,
                             .functions = json_object(),
                             .seed = seed,
                             .stage = first_stages[reasoning],
                             .follows_block = reasoning == REASONING_OPEN};
    for (size_t i = 0; i < json_array_size(rules->tools); i++) {
        json_t *function = json_member(json_array_get(rules->tools, i), "function");
        json_object_set(parser->functions, json_member_string(function, "name"), function);
    }
    return parser;
}

void answer_parser_free(AnswerParser *parser) {
    if (!parser)
        return;
    Answer *answer = &parser->answer;
    for (size_t i = 0; i < answer->call_count; i++) {
        buffer_free(&answer->calls[i].name);
        buffer_free(&answer->calls[i].arguments);
    }
    free(answer->calls);
    free(answer->deltas);
    buffer_free(&answer->reasoning);
    buffer_free(&answer->content);
    draft_reset(&parser->draft);
    buffer_free(&parser->gap);
    buffer_free(&parser->pending);
    json_decref(parser->functions);
    free(parser);
}

const Answer *answer_parser_result(const AnswerParser *parser) {
    return &parser->answer;
}

bool answer_parser_needs(const AnswerParser *parser, int32_t token) {
    Span text;
    text.data = tokenizer_token_bytes(parser->tokenizer, token, &text.length);
    return answer_is_marker(&parser->rules, text);
}

void answer_parser_push(AnswerParser *parser, const char *text, size_t length) {
    if (parser->answer.is_over)
        return;
    parser->published = parser->answer.delta_count;
    buffer_append(&parser->pending, text, length);
    parser->rest = span_of_buffer(&parser->pending);
    while (parser->rest.length > 0 && !parser->answer.is_over && parser->stage(parser))
        continue;
    buffer_drop_front(&parser->pending, parser->pending.length - parser->rest.length);
}

void answer_parser_finish(AnswerParser *parser) {
    parser->is_finishing = true;
    answer_parser_push(parser, "", 0);
    if (parser->draft.phase != PHASE_OUTSIDE)
        parser_abandon_call(parser);
    if (!parser->follows_block && parser->stage != read_reasoning)
        emit_after_gap(parser, DELTA_CONTENT, span_of_string(""));
}
