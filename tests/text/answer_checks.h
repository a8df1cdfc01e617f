/* What must hold of every parsed answer, for tool_answer.c and the fuzzer. */
#pragma once

#include "require.h"
#include "text/utf8.h"
#include "tpd/answer.h"

enum {
    ANSWER_SEED = 7
};

static inline json_t *text_of(const Buffer *text) {
    json_t *string = json_stringn(buffer_string(text), text->length);
    REQUIRE(string); /* it is UTF-8 */
    return string;
}

/* Puts the answer together from its deltas, as a client would. */
static inline json_t *describe_answer(const Answer *answer) {
    Buffer texts[DELTA_CALL_END + 1] = {0};
    json_t *calls = json_array();
    bool in_call = false;
    for (size_t i = 0; i < answer->delta_count; i++) {
        const AnswerDelta *delta = &answer->deltas[i];
        Span text;
        text.data = answer_delta_text(answer, delta, &text.length);
        json_auto_t *valid = json_stringn(text.data, text.length);
        REQUIRE(valid && (text.length == 0) == (delta->kind == DELTA_CALL_END));
        REQUIRE(in_call == (delta->kind == DELTA_ARGUMENTS || delta->kind == DELTA_CALL_END));
        in_call = delta->kind == DELTA_CALL_BEGIN || delta->kind == DELTA_ARGUMENTS;
        REQUIRE(!in_call || delta->call == json_array_size(calls));
        buffer_append_span(&texts[delta->kind], text);
        if (delta->kind != DELTA_CALL_END)
            continue;
        const AnswerCall *call = &answer->calls[delta->call];
        REQUIRE(call->state != CALL_OPEN && call->arguments.length == texts[DELTA_ARGUMENTS].length);
        json_array_append_new(calls, json_pack("{sssososb}", "id", call->id, "name",
                                               text_of(&texts[DELTA_CALL_BEGIN]), "arguments",
                                               text_of(&texts[DELTA_ARGUMENTS]), "complete",
                                               call->state == CALL_COMPLETE));
        buffer_free(&texts[DELTA_CALL_BEGIN]);
        buffer_free(&texts[DELTA_ARGUMENTS]);
    }
    REQUIRE(!in_call && json_array_size(calls) == answer->call_count);
    REQUIRE(texts[DELTA_CONTENT].length == answer->content.length);
    json_t *result = json_pack("{sososo}", "reasoning", text_of(&texts[DELTA_REASONING]), "content",
                               text_of(&texts[DELTA_CONTENT]), "calls", calls);
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        buffer_free(&texts[i]);
    return result;
}

/* Pushes `first` bytes and then `step` at a time, each piece rounded up to whole characters. */
static inline json_t *parse_in_pieces(const AnswerRules *rules, const Tokenizer *tokenizer,
                                      const TokenList *prompt, const Buffer *text, size_t first, size_t step,
                                      bool is_cut_off) {
    AnswerParser *parser = answer_parser_new(rules, tokenizer, prompt, ANSWER_SEED);
    for (size_t start = 0, length = first; start < text->length; length = step) {
        size_t end = start + MIN(length, text->length - start);
        while (utf8_is_continuation(text->data[end]))
            end++;
        answer_parser_push(parser, text->data + start, end - start);
        start = end;
    }
    answer_parser_finish(parser, is_cut_off);
    json_t *result = describe_answer(answer_parser_result(parser));
    answer_parser_free(parser);
    return result;
}
