/* Text that reads as calls where the model may only be quoting or considering one: in the reasoning, in code,
 * or without the opening tag. It is held while a second parser tries it, and becomes calls only if it names
 * tools and the model ends the answer with it. */
#include "text/answer/parser.h"

void parser_forget_doubt(AnswerParser *parser) {
    answer_parser_free(parser->doubt.trial);
    buffer_free(&parser->doubt.text);
    parser->doubt = (Doubt){0};
}

/* The held text was none: it is released, and reading goes on where it was. */
static bool dismiss(AnswerParser *parser) {
    Doubt *doubt = &parser->doubt;
    bool is_reasoning = doubt->kind == DOUBT_REASONING;
    Span text = span_of_buffer(&doubt->text), words = span_without_blanks(text);
    parser_add_text(parser, is_reasoning ? DELTA_REASONING : DELTA_CONTENT, words);
    buffer_append_span(&parser->gap, span_slice(text, words.length, text.length));
    parser_forget_doubt(parser);
    return parser_go(parser, is_reasoning ? parser_read_reasoning : parser_read_content);
}

static bool confirm(AnswerParser *parser) {
    const Answer *tried = &parser->doubt.trial->answer;
    for (size_t i = 0; i < tried->call_count && !parser->answer.is_over; i++) {
        buffer_truncate(&parser->draft.name, 0);
        buffer_append_span(&parser->draft.name, span_of_buffer(&tried->calls[i].name));
        parser_begin_call(parser);
        parser_add_arguments(parser, span_of_buffer(&tried->calls[i].arguments));
        parser_complete_call(parser);
    }
    parser_forget_doubt(parser);
    return parser_go(parser, parser_read_after_call);
}

/* So far, the trial has read nothing but calls of the tools. */
static bool may_be_calls(const AnswerParser *parser) {
    const Answer *tried = &parser->doubt.trial->answer;
    return tried->content.length == 0 &&
           (tried->call_count == 0 ||
            json_object_get(parser->functions, tried->calls[tried->call_count - 1].name.data));
}

static bool finish_trial(AnswerParser *parser) {
    answer_parser_finish(parser->doubt.trial, false);
    return may_be_calls(parser) && parser->doubt.trial->answer.complete_count > 0;
}

/* The reasoning has ended with calls. If an answer follows, they were only its draft. */
static bool read_after_reasoning(AnswerParser *parser) {
    if (is_blank(parser->rest.data[0]))
        return parser_skip(parser);
    dismiss(parser);
    return parser_leave_reasoning(parser);
}

/* JSON without either tag may well be the answer, so it needs the closer to count. */
static bool is_plain_json(const AnswerParser *parser) {
    return parser->doubt.kind == DOUBT_UNOPENED && parser->format->body != BODY_XML;
}

/* An opener inside an unfinished call shows that one to be a quotation, unless it is part of a value. */
static bool starts_afresh(const AnswerParser *parser) {
    CallPhase phase = parser->doubt.trial->draft.phase;
    if (phase == PHASE_BEGUN)
        return parser->doubt.kind != DOUBT_UNOPENED;
    return phase == PHASE_HELD || is_plain_json(parser);
}

static bool read_doubtful(AnswerParser *parser) {
    Doubt *doubt = &parser->doubt;
    Match close =
        doubt->kind == DOUBT_REASONING ? parser_match_at(parser, 0, parser->thought->close) : MATCH_NO;
    Match opener = starts_afresh(parser) ? parser_match_at(parser, 0, parser->format->opener) : MATCH_NO;
    if (close == MATCH_PERHAPS || opener == MATCH_PERHAPS)
        return false;
    if (opener == MATCH_YES || (close == MATCH_YES && !finish_trial(parser)))
        return dismiss(parser);
    if (close == MATCH_YES) {
        parser_take(parser, strlen(parser->thought->close));
        return parser_go(parser, read_after_reasoning);
    }

    Span byte = parser_take(parser, 1);
    buffer_append_span(&doubt->text, byte);
    answer_parser_push(doubt->trial, byte.data, byte.length);
    if (!may_be_calls(parser))
        return dismiss(parser);
    /* With its closer, a call that only lacks the opener is beyond doubt. */
    const AnswerParser *trial = doubt->trial;
    bool is_closed =
        trial->answer.complete_count > 0 && trial->draft.phase == PHASE_OUTSIDE && trial->pending.length == 0;
    return doubt->kind == DOUBT_UNOPENED && is_closed ? confirm(parser) : true;
}

bool parser_doubt(AnswerParser *parser, DoubtKind kind) {
    parser->doubt = (Doubt){.kind = kind, .trial = parser_new_trial(parser)};
    return parser_go(parser, read_doubtful);
}

void parser_settle_doubt(AnswerParser *parser) {
    if (!parser->is_cut_off && !is_plain_json(parser) && finish_trial(parser))
        confirm(parser);
    else
        dismiss(parser);
}
