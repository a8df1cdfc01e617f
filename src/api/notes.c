/* The notes' fields. Add new ones only at the end of a note. */
#include "api/notes.h"

#include <stdlib.h>

/* How an event's Finish is stored. */
enum {
    STORED_UNFINISHED = 0,
    STORED_END_TOKEN = 1,
    STORED_LENGTH = 2,
};

bool notes_next(Record *notes, NoteKind *kind, Record *note) {
    if (!record_next(notes, note))
        return false;
    *kind = (NoteKind)record_take(note, 1);
    return true;
}

void notes_write_keep_alive(Buffer *notes) {
    record_end(notes, record_begin_kind(notes, NOTE_KEEP_ALIVE));
}

/* ---- The plan */

void notes_write_plan(Buffer *notes, const Plan *plan) {
    size_t start = record_begin_kind(notes, NOTE_PLAN);
    record_put(notes, plan->version, 1);
    record_put(notes, plan->model, 8);
    record_put(notes, plan->created, 8);
    record_put(notes, plan->max_tokens, 4);
    record_put(notes, plan->prompt_count, 4);
    record_put(notes, plan->sampling.seed, 8);
    record_put_float(notes, plan->sampling.temperature);
    record_put_float(notes, plan->sampling.top_p);
    record_put_float(notes, plan->sampling.min_p);
    record_put(notes, plan->sampling.top_k, 4);
    record_put_float(notes, plan->penalties.presence);
    record_put_float(notes, plan->penalties.frequency);
    record_put_float(notes, plan->penalties.repetition);
    record_put(notes, plan->template_digest, 8);
    record_put(notes, plan->choices_per_prompt, 2);
    record_end(notes, start);
}

Plan notes_read_plan(Record note) {
    Plan plan = {0};
    plan.version = (int)record_take(&note, 1);
    plan.model = record_take(&note, 8);
    plan.created = (int64_t)record_take(&note, 8);
    plan.max_tokens = (int32_t)record_take(&note, 4);
    plan.prompt_count = record_take(&note, 4);
    plan.sampling.seed = record_take(&note, 8);
    plan.sampling.temperature = record_take_float(&note);
    plan.sampling.top_p = record_take_float(&note);
    plan.sampling.min_p = record_take_float(&note);
    plan.sampling.top_k = (int32_t)record_take(&note, 4);
    plan.penalties.presence = record_take_float(&note);
    plan.penalties.frequency = record_take_float(&note);
    plan.penalties.repetition = record_take_float(&note);
    plan.template_digest = record_take(&note, 8);
    plan.choices_per_prompt = record_take(&note, 2);
    return plan;
}

/* ---- Prompts */

static bool is_token(int32_t id, int vocabulary) {
    return id >= 0 && id < vocabulary;
}

void notes_write_prompt(Buffer *notes, const TokenList *prompt) {
    size_t start = record_begin_kind(notes, NOTE_PROMPT);
    record_put(notes, prompt->count, 4);
    for (size_t i = 0; i < prompt->count; i++)
        record_put(notes, prompt->ids[i], 4);
    record_end(notes, start);
}

size_t notes_read_prompt_length(Record note) {
    return record_take(&note, 4);
}

bool notes_read_prompt(Record note, int vocabulary, TokenList *prompt) {
    size_t count = record_take(&note, 4);
    if (count == 0 || count > note.left / 4)
        return false;
    for (prompt->count = 0; prompt->count < count;) {
        int32_t id = (int32_t)record_take(&note, 4);
        if (!is_token(id, vocabulary))
            return false;
        token_list_append(prompt, id);
    }
    return true;
}

/* ---- Events */

static int stored_finish(Finish finish) {
    switch (finish) {
    case FINISH_NONE:
        return STORED_UNFINISHED;
    case FINISH_END_TOKEN:
        return STORED_END_TOKEN;
    case FINISH_LENGTH:
        return STORED_LENGTH;
    case FINISH_NOT_FINITE:
        break;
    }
    abort();
}

static void put_token(Buffer *notes, ScoredToken token) {
    record_put(notes, token.id, 4);
    record_put_float(notes, token.logprob);
}

static ScoredToken take_token(Record *note) {
    int32_t id = (int32_t)record_take(note, 4);
    return (ScoredToken){.id = id, .logprob = record_take_float(note)};
}

void notes_write_event(Buffer *notes, size_t choice, const Event *event) {
    size_t start = record_begin_kind(notes, NOTE_EVENT);
    record_put(notes, choice, 2);
    record_put(notes, event->kind == EVENT_TOKEN, 1);
    record_put(notes, stored_finish(event->finish), 1);
    record_put(notes, event->cached_tokens, 4);
    put_token(notes, event->sampled.token);
    record_put(notes, event->sampled.top_count, 1);
    for (int i = 0; i < event->sampled.top_count; i++)
        put_token(notes, event->sampled.top[i]);
    record_end(notes, start);
}

bool notes_read_event(Record note, int vocabulary, size_t *choice, Event *event) {
    static const Finish finishes[] = {[STORED_UNFINISHED] = FINISH_NONE,
                                      [STORED_END_TOKEN] = FINISH_END_TOKEN,
                                      [STORED_LENGTH] = FINISH_LENGTH};
    *choice = record_take(&note, 2);
    *event = (Event){.kind = record_take(&note, 1) ? EVENT_TOKEN : EVENT_SCORE};
    uint64_t finish = record_take(&note, 1);
    event->cached_tokens = (int32_t)record_take(&note, 4);
    Sampled *sampled = &event->sampled;
    sampled->token = take_token(&note);
    sampled->top_count = (int32_t)record_take(&note, 1);
    if (finish >= COUNT_OF(finishes) || sampled->top_count > MAX_TOP_LOGPROBS)
        return false;
    event->finish = finishes[finish];
    for (int i = 0; i < sampled->top_count; i++)
        sampled->top[i] = take_token(&note);
    return is_token(sampled->token.id, vocabulary);
}
