/* The notes are a Plan, each prompt's length and ids, and then each of the engine's events. Any change to
 * their layout needs a new JOURNAL_VERSION. */
#include "api/generation.h"

#include <stdlib.h>
#include <string.h>

#include "api/fields.h"

/* What cannot be derived from the body again: chance, the clock, and the model and context of the time. */
typedef struct Plan {
    uint64_t fingerprint;
    uint64_t seed;
    int64_t created;
    int32_t max_tokens;
    uint32_t prompt_count;
} Plan;

typedef struct NoteReader {
    const char *at;
    size_t left;
} NoteReader;

static bool take(NoteReader *reader, void *value, size_t size) {
    if (size > reader->left)
        return false;
    memcpy(value, reader->at, size);
    reader->at += size;
    reader->left -= size;
    return true;
}

size_t generation_note_size(const Event *event) {
    return offsetof(Event, sampled.top) + event->sampled.top_count * sizeof(ScoredToken);
}

/* ---- The replies */

static void add_place(Generation *generation, size_t choice, size_t event) {
    generation->order = array_reserve(generation->order, &generation->event_capacity,
                                      generation->event_count + 1, sizeof *generation->order);
    generation->order[generation->event_count++] = (EventPlace){(uint32_t)choice, (uint32_t)event};
}

static void start_replies(Generation *generation, const ServedModel *model, uint64_t id, int64_t created) {
    generation->choice_count = request_choice_count(&generation->request);
    generation->replies = allocate(generation->choice_count, sizeof(Reply));
    generation->constraints = allocate(generation->choice_count, sizeof(Constraint *));
    for (size_t choice = 0; choice < generation->choice_count; choice++) {
        Reply *reply = &generation->replies[choice];
        reply_init(reply, &generation->request, model, id, created, choice);
        for (size_t event = 0; event < reply->event_count; event++)
            add_place(generation, choice, event);
        generation->unfinished += reply->end == END_NONE;
    }
}

void generation_push(Generation *generation, const Event *event) {
    Reply *reply = &generation->replies[event->id - generation->replies->id];
    reply_push(reply, event);
    add_place(generation, reply->choice, reply->event_count - 1);
    generation->unfinished -= reply->end != END_NONE;
}

void generation_write_event(const Generation *generation, const Dialect *dialect, size_t place,
                            Buffer *stream) {
    dialect->write_event(&generation->replies[generation->order[place].choice],
                         generation->order[place].event, stream);
    if (generation->unfinished == 0 && place + 1 == generation->event_count && dialect->write_ending)
        dialect->write_ending(generation->replies, stream);
}

static bool begin(Generation *generation, const ServedModel *model, uint64_t id, Buffer *notes,
                  Problem *problem) {
    Request *request = &generation->request;
    time_t now = time(NULL);
    request->must_fit = true;
    if (!request_tokenize(request, model, now, problem) || !request_fit(request, model, problem))
        return false;
    const Plan plan = {.fingerprint = model->fingerprint,
                       .seed = request->sampling.seed,
                       .created = now,
                       .max_tokens = request->max_tokens,
                       .prompt_count = (uint32_t)request->prompt_count};
    buffer_append(notes, &plan, sizeof plan);
    for (size_t i = 0; i < request->prompt_count; i++) {
        const TokenList *prompt = &request->prompts[i];
        buffer_append(notes, &prompt->count, sizeof prompt->count);
        buffer_append(notes, prompt->ids, prompt->count * sizeof *prompt->ids);
    }
    start_replies(generation, model, id, now);
    return true;
}

/* ---- Replaying. The notes have passed their checksum, but the engine trusts what it is given. */

static bool is_token(const ServedModel *model, int32_t id) {
    return id >= 0 && id < model->vocabulary;
}

static bool take_prompt(NoteReader *reader, const ServedModel *model, TokenList *prompt) {
    size_t count;
    if (!take(reader, &count, sizeof count))
        return false;
    prompt->count = 0;
    for (int32_t id; prompt->count < count; token_list_append(prompt, id))
        if (!take(reader, &id, sizeof id) || !is_token(model, id))
            return false;
    return count > 0;
}

static bool take_event(NoteReader *reader, const ServedModel *model, Event *event) {
    Sampled *sampled = &event->sampled;
    return take(reader, event, offsetof(Event, sampled.top)) && is_token(model, sampled->token.id) &&
           sampled->top_count >= 0 && sampled->top_count <= MAX_TOP_LOGPROBS &&
           take(reader, sampled->top, sampled->top_count * sizeof *sampled->top);
}

static bool replay(NoteReader *reader, Generation *generation, const ServedModel *model, uint64_t id,
                   const Plan *plan) {
    Request *request = &generation->request;
    if (plan->prompt_count != request->prompt_count)
        return false;
    for (size_t i = 0; i < request->prompt_count; i++)
        if (!take_prompt(reader, model, &request->prompts[i]))
            return false;
    request->sampling.seed = plan->seed;
    request->max_tokens = plan->max_tokens;
    start_replies(generation, model, id, plan->created);

    for (Event event; reader->left > 0; generation_push(generation, &event))
        if (!take_event(reader, model, &event) || event.id - id >= generation->choice_count ||
            generation->replies[event.id - id].end != END_NONE)
            return false;
    return true;
}

static bool cannot_resume(Problem *problem, const char *reason) {
    return reject(problem, PROBLEM_UNAVAILABLE, "", "the server restarted and %s; send the request again",
                  reason);
}

static bool resume(Generation *generation, const ServedModel *model, uint64_t id, const Buffer *notes,
                   Problem *problem) {
    NoteReader reader = {notes->data, notes->length};
    Plan plan;
    if (!take(&reader, &plan, sizeof plan))
        return cannot_resume(problem, "its record of this request is damaged");
    if (plan.fingerprint != model->fingerprint)
        return cannot_resume(problem, "its model has changed");
    if (!request_check_rules(&generation->request, model, problem))
        return false;
    if (!replay(&reader, generation, model, id, &plan))
        return cannot_resume(problem, "its record of this request is damaged");
    for (size_t choice = 0; choice < generation->choice_count; choice++) {
        const Reply *reply = &generation->replies[choice];
        size_t needed = reply->prompt->count + reply->generated.count + (plan.max_tokens > 0);
        if (reply->end == END_NONE && needed > (size_t)model->context)
            return cannot_resume(problem, "its context is now too short");
    }
    return true;
}

/* ---- The whole */

bool generation_prepare(Generation *generation, const Dialect *dialect, const ServedModel *model, uint64_t id,
                        const Buffer *body, Buffer *notes, Problem *problem) {
    /* The id is random, so it serves as the seed of a request that has none. */
    request_init(&generation->request, model, id);
    json_auto_t *document = fields_parse(body, problem);
    bool has_replies = document && dialect->read(document, model, &generation->request, problem) &&
                       (notes->length == 0 ? begin(generation, model, id, notes, problem)
                                           : resume(generation, model, id, notes, problem));
    request_release_chat(&generation->request);
    return has_replies && request_constrain(&generation->request, model, generation->constraints, problem);
}

void generation_free(Generation *generation) {
    for (size_t choice = 0; choice < generation->choice_count; choice++) {
        Constraint *constraint = generation->constraints[choice];
        if (constraint)
            constraint->free(constraint);
        reply_free(&generation->replies[choice]);
    }
    free(generation->constraints);
    free(generation->replies);
    free(generation->order);
    request_free(&generation->request);
    *generation = (Generation){0};
}

static void append_tokens(TokenList *list, const TokenList *more) {
    if (more->count == 0)
        return;
    list->ids = array_reserve(list->ids, &list->capacity, list->count + more->count, sizeof *list->ids);
    memcpy(list->ids + list->count, more->ids, more->count * sizeof *list->ids);
    list->count += more->count;
}

Job generation_job(Generation *generation, size_t choice, TokenList *tokens) {
    const Request *request = &generation->request;
    const Reply *reply = &generation->replies[choice];
    append_tokens(tokens, reply->prompt);
    append_tokens(tokens, &reply->generated);
    Job job = {
        .id = reply->id + choice,
        .tokens = tokens->ids,
        .token_count = (int)tokens->count,
        .generated_count = (int)reply->generated.count,
        .max_length = MIN((int)reply->prompt->count + request->max_tokens, reply->model->context),
        .score_from = (int)(reply->scored + reply->generated.count),
        .top_count = request->top_count,
        .sampling = request->sampling,
        .penalties = request->penalties,
        .biases = request->biases,
        .bias_count = request->bias_count,
        .constraint = generation->constraints[choice],
        .end_tokens = reply->model->end_tokens,
        .end_token_count = reply->model->end_token_count,
    };
    generation->constraints[choice] = NULL;
    /* A long stride, so that requests with neighbouring seeds share no choice. */
    job.sampling.seed += choice * UINT64_C(0x9E3779B97F4A7C15);
    /* A constraint allows nothing after its end token. */
    if (request->ignore_eos && !job.constraint)
        job.end_token_count = 0;
    return job;
}
