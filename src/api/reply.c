/* Tokens become text: the detokenizer, then the stop strings, and for a chat the answer's parser. */
#include "api/reply.h"

#include <stdlib.h>
#include <string.h>

static uint32_t count_characters(const Buffer *text) {
    uint32_t count = 0;
    for (size_t i = 0; i < text->length; i++)
        count += (text->data[i] & 0xC0) != 0x80;
    return count;
}

static bool is_chat(const Reply *reply) {
    return reply->request->prompt_kind == PROMPT_MESSAGES;
}

static void add_event(Reply *reply, ReplyEvent event) {
    event.text_end = (uint32_t)reply->text.length;
    event.top_end = (uint32_t)reply->top_count;
    event.delta_end = is_chat(reply) ? (uint32_t)reply->answer->delta_count : 0;
    event.generated = (uint32_t)reply->generated.count;
    event.reasoning = (uint32_t)reply->reasoning_tokens;
    reply->events =
        array_reserve(reply->events, &reply->event_capacity, reply->event_count + 1, sizeof *reply->events);
    reply->events[reply->event_count++] = event;
}

static void add_alternatives(Reply *reply, const Sampled *sampled) {
    size_t count = MIN(sampled->top_count, reply->request->top_count);
    if (count == 0)
        return;
    reply->top =
        array_reserve(reply->top, &reply->top_capacity, reply->top_count + count, sizeof *reply->top);
    memcpy(reply->top + reply->top_count, sampled->top, count * sizeof *reply->top);
    reply->top_count += count;
}

/* Decodes a token into `piece`. A silent one has an event but no text. */
static ReplyEvent decode(Reply *reply, ScoredToken token, bool is_silent, bool is_last, Buffer *piece) {
    ReplyEvent event = {.kind = REPLY_TOKEN, .token = token, .offset = reply->characters};
    size_t length;
    const char *bytes = tokenizer_token_bytes(reply->model->tokenizer, token.id, &length);
    if (is_silent) {
        event.silent_bytes = (uint32_t)length;
    } else {
        bool may_lose_space = reply->detokenizer.at_start && length > 0 && bytes[0] == ' ';
        detokenizer_push(&reply->detokenizer, token.id, piece);
        event.silent_bytes = may_lose_space && piece->length + reply->detokenizer.held_length < length;
    }
    if (is_last)
        detokenizer_flush(&reply->detokenizer, piece);
    reply->characters += count_characters(piece);
    return event;
}

/* ---- The prompt, when it is echoed or scored */

static const json_t *prompt_text(const Reply *reply) {
    return json_array_get(reply->request->source, reply->choice / reply->request->choices_per_prompt);
}

/* A BOS that the tokenizer put before the client's text is no part of it. */
static bool was_added(const Reply *reply, int32_t id) {
    const Request *request = reply->request;
    size_t length;
    const char *bytes = tokenizer_token_bytes(reply->model->tokenizer, id, &length);
    return request->prompt_kind == PROMPT_TEXT && tokenizer_is_special(reply->model->tokenizer, id) &&
           strncmp(json_string_value(prompt_text(reply)), bytes, length) != 0;
}

static bool echoes_scores(const Request *request) {
    return request->echo && request->logprobs;
}

static void keep_prompt_score(Reply *reply, const Sampled *sampled) {
    int alternatives = reply->request->prompt_top_count;
    ScoredToken *row = reply->prompt_scores + reply->scored * (1 + alternatives);
    row[0] = sampled->token;
    for (int i = 0; i < alternatives; i++)
        row[1 + i] = i < sampled->top_count ? sampled->top[i] : (ScoredToken){.id = NO_TOKEN};
}

static void push_prompt_token(Reply *reply, const Sampled *sampled) {
    if (reply->prompt_scores)
        keep_prompt_score(reply, sampled);
    bool is_first = reply->scored++ == 0;
    if (!echoes_scores(reply->request))
        return;
    bool is_last = reply->scored == reply->prompt->count;
    AUTO_BUFFER piece = {0};
    ReplyEvent event =
        decode(reply, sampled->token, is_first && was_added(reply, sampled->token.id), is_last, &piece);
    event.kind = is_first ? REPLY_FIRST : REPLY_TOKEN;
    buffer_append(&reply->text, piece.data, piece.length);
    add_alternatives(reply, sampled);
    add_event(reply, event);
}

static void echo_text(Reply *reply) {
    const Request *request = reply->request;
    if (request->prompt_kind == PROMPT_TEXT) {
        buffer_append(&reply->text, json_string_value(prompt_text(reply)),
                      json_string_length(prompt_text(reply)));
        reply->detokenizer.at_start = false;
    } else {
        for (size_t i = 0; i < reply->prompt->count; i++)
            detokenizer_push(&reply->detokenizer, reply->prompt->ids[i], &reply->text);
        detokenizer_flush(&reply->detokenizer, &reply->text);
    }
}

/* ---- Generated tokens */

static bool is_stop_token(const Request *request, int32_t id) {
    for (size_t i = 0; i < request->stop_token_count; i++)
        if (request->end_tokens.ids[i] == id)
            return true;
    return false;
}

/* The first stop string that has this special token in it, or that is it; else NO_STOP. */
static int find_stop_with(const Reply *reply, int32_t id, bool is_all_of_it) {
    const Request *request = reply->request;
    if (request->has_first_rules || !tokenizer_is_special(reply->model->tokenizer, id))
        return NO_STOP;
    size_t length;
    const char *bytes = tokenizer_token_bytes(reply->model->tokenizer, id, &length);
    for (size_t i = 0; i < request->stop_count; i++)
        if (memmem(request->stops[i].data, request->stops[i].length, bytes, length) &&
            (!is_all_of_it || request->stops[i].length == length))
            return (int)i;
    return NO_STOP;
}

static bool is_skipped(const Reply *reply, int32_t id, bool may_stop) {
    return reply->request->skip_special_tokens && tokenizer_is_special(reply->model->tokenizer, id) &&
           !(is_chat(reply) && answer_parser_needs(reply->parser, id)) &&
           !(may_stop && answer_stops_apply(reply->stops) && find_stop_with(reply, id, false) != NO_STOP);
}

/* Gives the parser the text from `start` on. */
static void parse_released(Reply *reply, size_t start) {
    answer_parser_push(reply->parser, buffer_string(&reply->text) + start, reply->text.length - start);
    bool is_over = reply->answer->is_over;
    if (reply->end == END_NONE && !is_over)
        return;
    answer_parser_finish(reply->parser, reply->end != END_TOKEN);
    if (is_over || (reply->answer->complete_count > 0 && reply->end != END_LENGTH))
        reply->end = END_CALLS;
}

static void parse_token(Reply *reply, size_t start) {
    size_t reasoning = reply->answer->reasoning.length;
    parse_released(reply, start);
    if (reply->answer->reasoning.length > reasoning)
        reply->reasoning_tokens = reply->generated.count;
    if (reply->request->tool_origins)
        custom_inputs_follow(&reply->inputs, reply->answer);
}

static void push_generated_token(Reply *reply, const Event *drawn) {
    const Request *request = reply->request;
    int32_t id = drawn->sampled.token.id;
    token_list_append(&reply->generated, id);
    bool may_stop = reply->generated.count > (size_t)request->min_tokens;
    bool is_end_token = drawn->finish == FINISH_END_TOKEN;
    /* A special token is no prose, so as a stop string it ends the reasoning too. */
    int special_stop = may_stop && !is_end_token ? find_stop_with(reply, id, true) : NO_STOP;
    bool is_last = drawn->finish != FINISH_NONE || special_stop != NO_STOP;
    bool is_silent = special_stop != NO_STOP || is_skipped(reply, id, may_stop) ||
                     (is_end_token && !(request->includes_stop && is_stop_token(request, id)));
    size_t released = reply->text.length;
    AUTO_BUFFER piece = {0};
    ReplyEvent event = decode(reply, drawn->sampled.token, is_silent, is_last, &piece);

    reply->stop =
        answer_stops_push(reply->stops, buffer_string(&piece), piece.length, may_stop, &reply->text);
    if (reply->stop == NO_STOP && is_last) {
        answer_stops_flush(reply->stops, &reply->text);
        reply->stop = special_stop;
        reply->end = is_end_token ? END_TOKEN : END_LENGTH;
    }
    if (reply->stop != NO_STOP)
        reply->end = END_STOP_STRING;
    if (reply->stop != NO_STOP && request->includes_stop)
        buffer_append(&reply->text, request->stops[reply->stop].data, request->stops[reply->stop].length);
    if (is_chat(reply))
        parse_token(reply, released);
    add_alternatives(reply, &drawn->sampled);
    add_event(reply, event);
}

/* With max_tokens 0, the prompt is all there is. */
static void end_after_prompt(Reply *reply) {
    if (reply->request->max_tokens == 0 && reply->scored == reply->prompt->count)
        reply->end = END_LENGTH;
}

size_t reply_cached_tokens(const Event *first, size_t prompt_length) {
    return MIN((size_t)first->cached_tokens, prompt_length);
}

void reply_push(Reply *reply, const Event *event) {
    if (!reply->has_heard_engine)
        reply->cached_tokens = reply_cached_tokens(event, reply->prompt->count);
    reply->has_heard_engine = true;
    if (event->kind == EVENT_TOKEN) {
        push_generated_token(reply, event);
    } else {
        push_prompt_token(reply, &event->sampled);
        end_after_prompt(reply);
    }
}

void reply_init(Reply *reply, const Request *request, const ServedModel *model, uint64_t id, int64_t created,
                size_t choice) {
    bool is_new_message = request->prompt_kind == PROMPT_MESSAGES && !request->continue_final_message;
    *reply = (Reply){
        .request = request,
        .model = model,
        .id = id,
        .created = created,
        .choice = choice,
        .prompt = &request->prompts[choice / request->choices_per_prompt],
        /* A completion continues its prompt, so its first space counts. */
        .detokenizer = {.tokenizer = model->tokenizer, .at_start = request->echo || is_new_message},
    };
    const AnswerRules rules = request_rules(request, model);
    reply->stops =
        answer_stops_new(&request->stop_strings, request->has_first_rules ? (AnswerStyle){0} : rules.style,
                         model->tokenizer, reply->prompt);
    if (is_chat(reply)) {
        reply->parser = answer_parser_new(&rules, model->tokenizer, reply->prompt, id + choice);
        reply->answer = answer_parser_result(reply->parser);
    }
    if (request->prompt_logprobs)
        reply->prompt_scores =
            allocate(reply->prompt->count * (1 + request->prompt_top_count), sizeof(ScoredToken));
    if (request_scores_prompt(request))
        push_prompt_token(reply, &(Sampled){.token.id = reply->prompt->ids[0]});
    else
        reply->scored = reply->prompt->count;
    if (!echoes_scores(request) && request->echo)
        echo_text(reply);
    if (!echoes_scores(request) && (request->echo || request->max_tokens == 0))
        add_event(reply, (ReplyEvent){.kind = REPLY_TEXT});
    end_after_prompt(reply);
}

void reply_free(Reply *reply) {
    free(reply->events);
    free(reply->top);
    buffer_free(&reply->text);
    token_list_free(&reply->generated);
    free(reply->prompt_scores);
    custom_inputs_free(&reply->inputs);
    answer_stops_free(reply->stops);
    answer_parser_free(reply->parser);
    *reply = (Reply){0};
}

const char *reply_text(const Reply *reply, ReplySpan span, size_t *length) {
    size_t start = span.first > 0 ? reply->events[span.first - 1].text_end : 0;
    *length = reply->events[span.end - 1].text_end - start;
    return buffer_string(&reply->text) + start;
}

const AnswerDelta *reply_deltas(const Reply *reply, ReplySpan span, size_t *count) {
    size_t start = span.first > 0 ? reply->events[span.first - 1].delta_end : 0;
    *count = reply->events[span.end - 1].delta_end - start;
    return *count > 0 ? reply->answer->deltas + start : NULL;
}

const ScoredToken *reply_alternatives(const Reply *reply, size_t index, size_t *count) {
    size_t start = index > 0 ? reply->events[index - 1].top_end : 0;
    *count = reply->events[index].top_end - start;
    return *count > 0 ? reply->top + start : NULL;
}
