/* The notes are a Plan, the prompt's ids, and then each of the engine's events. Any change to their layout
 * needs a new JOURNAL_VERSION. */
#include "api/generation.h"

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

static bool begin(Generation *generation, const ServedModel *model, uint64_t id, Buffer *notes,
                  Problem *problem) {
    Request *request = &generation->request;
    time_t now = time(NULL);
    if (!request_tokenize(request, model, now, problem) || !request_fit(request, model, problem))
        return false;
    const Plan plan = {.fingerprint = model->fingerprint,
                       .seed = request->sampling.seed,
                       .created = now,
                       .max_tokens = request->max_tokens,
                       .prompt_count = (uint32_t)request->prompt.count};
    buffer_append(notes, &plan, sizeof plan);
    buffer_append(notes, request->prompt.ids, request->prompt.count * sizeof *request->prompt.ids);
    reply_init(&generation->reply, request, model, id, now);
    return true;
}

/* ---- Replaying. The notes have passed their checksum, but the engine trusts what it is given. */

static bool is_token(const ServedModel *model, int32_t id) {
    return id >= 0 && id < model->vocabulary;
}

static bool take_prompt(NoteReader *reader, const ServedModel *model, size_t count, TokenList *prompt) {
    prompt->count = 0;
    for (int32_t id; prompt->count < count; token_list_append(prompt, id))
        if (!take(reader, &id, sizeof id) || !is_token(model, id))
            return false;
    return count > 0;
}

static bool replay_events(NoteReader *reader, Reply *reply) {
    while (reader->left > 0) {
        Event event;
        const Sampled *sampled = &event.sampled;
        if (!take(reader, &event, offsetof(Event, sampled.top)) || event.id != reply->id ||
            reply->end != END_NONE || !is_token(reply->model, sampled->token.id) || sampled->top_count < 0 ||
            sampled->top_count > MAX_TOP_LOGPROBS ||
            !take(reader, event.sampled.top, sampled->top_count * sizeof *sampled->top))
            return false;
        reply_push(reply, &event);
    }
    return true;
}

static bool cannot_resume(Problem *problem, const char *reason) {
    return reject(problem, PROBLEM_UNAVAILABLE, "", "the server restarted and %s; send the request again",
                  reason);
}

static bool resume(Generation *generation, const ServedModel *model, uint64_t id, const Buffer *notes,
                   Problem *problem) {
    Request *request = &generation->request;
    Reply *reply = &generation->reply;
    NoteReader reader = {notes->data, notes->length};
    Plan plan;
    if (!take(&reader, &plan, sizeof plan))
        return cannot_resume(problem, "its record of this request is damaged");
    if (plan.fingerprint != model->fingerprint)
        return cannot_resume(problem, "its model has changed");
    if (!take_prompt(&reader, model, plan.prompt_count, &request->prompt))
        return cannot_resume(problem, "its record of this request is damaged");

    request->sampling.seed = plan.seed;
    request->max_tokens = plan.max_tokens;
    reply_init(reply, request, model, id, plan.created);
    if (!replay_events(&reader, reply))
        return cannot_resume(problem, "its record of this request is damaged");
    size_t needed = request->prompt.count + reply->generated.count + (request->max_tokens > 0);
    if (reply->end == END_NONE && needed > (size_t)model->context)
        return cannot_resume(problem, "its context is now too short");
    return true;
}

bool generation_prepare(Generation *generation, const Dialect *dialect, const ServedModel *model, uint64_t id,
                        const Buffer *body, Buffer *notes, Problem *problem) {
    /* The id is random, so it serves as the seed of a request that has none. */
    request_init(&generation->request, model, id);
    json_auto_t *document = fields_parse(body, problem);
    if (!document || !dialect->read(document, model, &generation->request, problem))
        return false;
    return notes->length == 0 ? begin(generation, model, id, notes, problem)
                              : resume(generation, model, id, notes, problem);
}

void generation_free(Generation *generation) {
    reply_free(&generation->reply);
    request_free(&generation->request);
}

Job generation_job(const Generation *generation, TokenList *tokens) {
    const Request *request = &generation->request;
    const Reply *reply = &generation->reply;
    for (size_t i = 0; i < request->prompt.count; i++)
        token_list_append(tokens, request->prompt.ids[i]);
    for (size_t i = 0; i < reply->generated.count; i++)
        token_list_append(tokens, reply->generated.ids[i]);
    return (Job){
        .id = reply->id,
        .tokens = tokens->ids,
        .token_count = (int)tokens->count,
        .generated_count = (int)reply->generated.count,
        .max_length = MIN((int)request->prompt.count + request->max_tokens, reply->model->context),
        .score_from = (int)(reply->scored + reply->generated.count),
        .top_count = request->top_count,
        .sampling = request->sampling,
        .end_tokens = reply->model->end_tokens,
        .end_token_count = request->ignore_eos ? 0 : reply->model->end_token_count,
    };
}
