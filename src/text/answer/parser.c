/* The outer stages (reasoning, content, and the way into and out of a call) and the answer that they build.
 */
#include "text/answer/parser.h"

#include <stdlib.h>

#include "text/answer/strict.h"
#include "text/answer/tags.h"

/* ---- Reading */

Match parser_match_at(const AnswerParser *parser, size_t offset, const char *marker) {
    size_t length = strlen(marker), there = MIN(length, parser->rest.length - offset);
    if (memcmp(parser->rest.data + offset, marker, there) != 0)
        return MATCH_NO;
    return there == length ? MATCH_YES : parser->is_finishing ? MATCH_NO : MATCH_PERHAPS;
}

static void move_place(Place *place, char byte) {
    bool extends_fence = byte == '`' && (!place->is_mid_line || place->backticks > 0);
    place->backticks = extends_fence ? place->backticks + 1 : 0;
    place->is_fenced ^= place->backticks == strlen("```");
    place->follows_backtick = byte == '`';
    place->is_mid_line = byte != '\n' && (place->is_mid_line || !is_blank(byte));
}

Span parser_take(AnswerParser *parser, size_t length) {
    Span taken = span_slice(parser->rest, 0, length);
    parser->rest = span_slice(parser->rest, length, parser->rest.length);
    if (parser->draft.phase == PHASE_HELD || parser->draft.phase == PHASE_BEGUN)
        buffer_append_span(&parser->draft.text, taken);
    for (size_t at = 0; at < length && parser->draft.phase == PHASE_OUTSIDE; at++)
        move_place(&parser->place, taken.data[at]);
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
void parser_add_text(AnswerParser *parser, DeltaKind kind, Span text) {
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
    buffer_free(&draft->key);
    json_decref(draft->given);
    scanner_reset(&draft->scanner);
    *draft = (Draft){0};
}

void parser_hold_call(AnswerParser *parser) {
    draft_reset(&parser->draft);
    parser->draft.phase = PHASE_HELD;
}

static bool enter_call(AnswerParser *parser) {
    static Stage *const first_stages[] = {[BODY_OBJECT] = parser_read_object_call,
                                          [BODY_NAMED] = parser_read_named_call,
                                          [BODY_XML] = parser_read_xml_call,
                                          [BODY_GEMMA] = parser_read_gemma_call};
    parser_hold_call(parser);
    parser_accept(parser, parser->format->opener);
    return parser_go(parser, first_stages[parser->format->body]);
}

bool parser_has_name(const AnswerParser *parser) {
    const Buffer *name = &parser->draft.name;
    return answer_is_name(span_of_buffer(name)) &&
           (!parser->rules.allowed || json_object_get(parser->rules.allowed, name->data));
}

bool parser_is_strict(const AnswerParser *parser) {
    return strict_applies(&parser->rules, json_object_get(parser->functions, parser->draft.name.data));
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
    parser->place = (Place){0};
    parser->follows_block = true;
}

bool parser_abandon_call(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    if (draft->phase == PHASE_COMPLETE)
        return parser_go(parser, parser_read_after_call);
    if (draft->phase == PHASE_BEGUN)
        end_call(parser, CALL_BROKEN);
    parser_add_text(parser, DELTA_CONTENT, span_of_buffer(&draft->text));
    draft_reset(draft);
    return parser_go(parser, parser_read_content);
}

/* Forgives a closer that is missing or misspelt, and a brace too many. Another call may come before the
 * closer. */
bool parser_read_after_call(AnswerParser *parser) {
    const Format *format = parser->format;
    char next = parser->rest.data[0];
    if (is_blank(next) || next == '}' || next == ',' || next == ';')
        return parser_skip(parser);
    Tag tag = format->unopened ? tag_at(parser, 0) : (Tag){0};
    if (tag.kind == TAG_UNDECIDED)
        return false;
    if (tag.kind == TAG_CLOSE_FUNCTION || (tag.kind == TAG_CLOSE_CALL && !tag.is_exact)) {
        parser_take(parser, tag.end);
        return true;
    }
    Match closer = format->closer ? parser_accept(parser, format->closer) : MATCH_NO;
    Match another = closer != MATCH_NO || (format->body != BODY_OBJECT && format->body != BODY_XML)
                        ? MATCH_NO
                        : parser_match_at(parser, 0, format->body == BODY_XML ? XML_FUNCTION_OPEN : "{");
    if (closer == MATCH_PERHAPS || another == MATCH_PERHAPS)
        return false;
    if (another == MATCH_YES)
        return enter_call(parser);
    draft_reset(&parser->draft);
    return parser_go(parser, parser_read_content);
}

/* ---- Content and reasoning */

/* Under a grammar for the whole answer, calls stand only where they belong. */
static bool may_misplace_calls(const AnswerParser *parser) {
    return answer_allows_calls(&parser->rules) && parser->format->unopened &&
           !answer_is_wholly_constrained(&parser->rules) && !parser->rules.has_first_rules;
}

/* `is_opened` tells whether the call begins with the opener. */
static bool meet_call(AnswerParser *parser, bool is_opened) {
    bool is_code = parser->place.is_fenced || parser->place.follows_backtick;
    if (parser->is_trial || !may_misplace_calls(parser) || (is_opened && !is_code))
        return enter_call(parser);
    return parser_doubt(parser, is_code ? DOUBT_CODE : DOUBT_UNOPENED);
}

bool parser_is_in_constrained_content(const AnswerParser *parser) {
    return answer_constrains_content(&parser->rules) && parser->answer.content.length > 0;
}

static bool may_reopen_reasoning(const AnswerParser *parser) {
    return parser->rules.style.reasons && parser->thought->may_reopen && !parser->is_trial &&
           !answer_is_wholly_constrained(&parser->rules);
}

static bool enter_reasoning(AnswerParser *parser) {
    parser->follows_block = true;
    return parser_go(parser, parser_read_reasoning);
}

bool parser_read_content(AnswerParser *parser) {
    if (parser->format->body == BODY_HARMONY)
        return parser_go(parser, parser_read_harmony_content);
    bool may_reopen = may_reopen_reasoning(parser);
    Match thought = may_reopen ? parser_accept(parser, parser->thought->open) : MATCH_NO;
    if (thought != MATCH_NO)
        return thought == MATCH_YES && enter_reasoning(parser);
    if (!answer_allows_calls(&parser->rules) || parser_is_in_constrained_content(parser)) {
        parser_add_text(parser, DELTA_CONTENT, parser_take(parser, may_reopen ? 1 : parser->rest.length));
        return true;
    }
    if (is_blank(parser->rest.data[0]))
        return hold_blank(parser);
    Match opener = parser_match_at(parser, 0, parser->format->opener);
    /* In code, JSON with a name is far more often just that. */
    bool may_lack_opener = may_misplace_calls(parser) && !parser->place.is_mid_line &&
                           (parser->format->body == BODY_XML || !parser->place.is_fenced);
    Match call =
        MAX(opener, may_lack_opener ? parser_match_at(parser, 0, parser->format->unopened) : MATCH_NO);
    if (call != MATCH_NO)
        return call == MATCH_YES && meet_call(parser, opener == MATCH_YES);
    parser_add_text(parser, DELTA_CONTENT, parser_take(parser, 1));
    return true;
}

static bool read_content_start(AnswerParser *parser) {
    bool allows_calls = answer_allows_calls(&parser->rules);
    if (is_blank(parser->rest.data[0]) && (allows_calls || parser->follows_block))
        return hold_blank(parser);
    if (allows_calls && parser->format->is_bare && parser->rest.data[0] == '{')
        return enter_call(parser);
    return parser_go(parser, parser_read_content);
}

/* A pattern may ask for blanks at the start, so only those that the grammar puts before it are dropped. */
static bool read_pattern_start(AnswerParser *parser) {
    buffer_truncate(&parser->gap, 0);
    return parser_accept(parser, parser->thought->after_close) != MATCH_PERHAPS &&
           parser_go(parser, read_content_start);
}

bool parser_leave_reasoning(AnswerParser *parser) {
    parser->place = (Place){0};
    parser->follows_block = !parser->rules.pattern;
    return parser_go(parser, parser->rules.pattern ? read_pattern_start : read_content_start);
}

static Match match_call_in_reasoning(const AnswerParser *parser) {
    if (!may_misplace_calls(parser))
        return MATCH_NO;
    Match opener = parser_match_at(parser, 0, parser->format->opener);
    bool may_lack_opener = parser->format->body == BODY_XML && !parser->place.is_mid_line;
    return MAX(opener, may_lack_opener ? parser_match_at(parser, 0, parser->format->unopened) : MATCH_NO);
}

bool parser_read_reasoning(AnswerParser *parser) {
    if (is_blank(parser->rest.data[0]))
        return hold_blank(parser);
    Match close = parser_accept(parser, parser->thought->close);
    if (close != MATCH_NO)
        return close == MATCH_YES && parser_leave_reasoning(parser);
    Match call = match_call_in_reasoning(parser);
    if (call != MATCH_NO)
        return call == MATCH_YES && parser_doubt(parser, DOUBT_REASONING);
    parser_add_text(parser, DELTA_REASONING, parser_take(parser, 1));
    return true;
}

static bool read_start(AnswerParser *parser) {
    if (is_blank(parser->rest.data[0]))
        return hold_blank(parser);
    Match open = parser_accept(parser, parser->thought->open);
    if (open == MATCH_PERHAPS)
        return false;
    return open == MATCH_YES ? enter_reasoning(parser) : parser_go(parser, read_content_start);
}

/* ---- The interface */

AnswerParser *answer_parser_new(const AnswerRules *rules, const Tokenizer *tokenizer, const TokenList *prompt,
                                uint64_t seed) {
    static Stage *const first_stages[] = {[REASONING_NONE] = read_content_start,
                                          [REASONING_OPTIONAL] = read_start,
                                          [REASONING_OPEN] = parser_read_reasoning};
    static Stage *const harmony_stages[] = {[REASONING_NONE] = parser_read_harmony_content,
                                            [REASONING_OPTIONAL] = parser_read_harmony_header,
                                            [REASONING_OPEN] = parser_read_harmony_reasoning};
    AnswerStyle style = rules->style;
    style.reasons &= !rules->has_first_rules || style.thought == THOUGHT_TAGS;
    Reasoning reasoning = answer_reasoning_after(style, tokenizer, prompt);
    AnswerParser *parser = allocate(1, sizeof *parser);
    *parser =
        (AnswerParser){.rules = *rules,
                       .format = answer_format(style.calls),
                       .thought = answer_thought(style),
                       .tokenizer = tokenizer,
                       .functions = json_object(),
                       .seed = seed,
                       .stage = (style.calls == CALLS_HARMONY ? harmony_stages : first_stages)[reasoning],
                       .follows_block = reasoning == REASONING_OPEN};
    parser->rules.style = style;
    for (size_t i = 0; i < json_array_size(rules->tools); i++) {
        json_t *function = json_member(json_array_get(rules->tools, i), "function");
        json_object_set(parser->functions, json_member_string(function, "name"), function);
    }
    return parser;
}

AnswerParser *parser_new_trial(const AnswerParser *parser) {
    AnswerParser *trial = allocate(1, sizeof *trial);
    *trial = (AnswerParser){.rules = parser->rules,
                            .format = parser->format,
                            .thought = parser->thought,
                            .functions = json_incref(parser->functions),
                            .stage = parser_read_content,
                            .is_trial = true};
    trial->rules.single_call = false;
    return trial;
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
    parser_forget_doubt(parser);
    buffer_free(&parser->gap);
    buffer_free(&parser->header);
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
    const Markers markers = answer_markers(&parser->rules);
    for (const char *const *marker = markers.texts; *marker; marker++)
        if (span_is(text, *marker))
            return true;
    return false;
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

void answer_parser_finish(AnswerParser *parser, bool is_cut_off) {
    parser->is_finishing = true;
    parser->is_cut_off = is_cut_off;
    answer_parser_push(parser, "", 0);
    if (parser->doubt.trial)
        parser_settle_doubt(parser);
    parser_end_harmony_header(parser);
    if (!is_cut_off)
        parser_end_xml_call(parser);
    if (parser->draft.phase != PHASE_OUTSIDE)
        parser_abandon_call(parser);
    if (!parser->follows_block && parser->stage != parser_read_reasoning)
        parser_add_text(parser, DELTA_CONTENT, span_of_string(""));
}
