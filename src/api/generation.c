/* A request begun or resumed, its replies, and the jobs that remain. */
#include "api/generation.h"

#include <stdlib.h>
#include <string.h>

#include "api/footprint.h"
#include "tpd/journal.h"

/* ---- The replies */

static void add_place(Generation *generation, size_t choice, size_t event) {
    generation->order = array_reserve(generation->order, &generation->event_capacity,
                                      generation->event_count + 1, sizeof *generation->order);
    generation->order[generation->event_count++] = (EventPlace){(uint32_t)choice, (uint32_t)event};
    generation->bytes += sizeof(EventPlace);
}

static void start_replies(Generation *generation, const ServedModel *model, uint64_t id, int64_t created) {
    Request *request = &generation->request;
    request->stop_strings = stop_strings_make(request->stops, request->stop_count);
    generation->choice_count = request_choice_count(request);
    generation->replies = allocate(generation->choice_count, sizeof(Reply));
    generation->constraints = allocate(generation->choice_count, sizeof(Constraint *));
    for (size_t choice = 0; choice < generation->choice_count; choice++) {
        Reply *reply = &generation->replies[choice];
        reply_init(reply, request, model, id, created, choice);
        for (size_t event = 0; event < reply->event_count; event++)
            add_place(generation, choice, event);
        generation->unfinished += reply->end == END_NONE;
        generation->bytes += footprint_of_reply(reply);
    }
}

void generation_push(Generation *generation, size_t choice, const Event *event) {
    Reply *reply = &generation->replies[choice];
    size_t known = reply->event_count;
    generation->bytes -= footprint_of_reply(reply);
    reply_push(reply, event);
    generation->bytes += footprint_of_reply(reply);
    if (reply->event_count > known)
        add_place(generation, reply->choice, known);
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
    generation->plan = (Plan){.version = JOURNAL_VERSION,
                              .model = model->content,
                              .created = now,
                              .max_tokens = request->max_tokens,
                              .prompt_count = request->prompt_count,
                              .sampling = request->sampling,
                              .penalties = request->penalties,
                              .template_digest = model->template_digest,
                              .choices_per_prompt = request->choices_per_prompt};
    notes_write_plan(notes, &generation->plan);
    for (size_t i = 0; i < request->prompt_count; i++)
        notes_write_prompt(notes, &request->prompts[i]);
    if (request->images.spans.count > 0) {
        size_t start = record_begin_kind(notes, NOTE_IMAGES);
        images_write_note(&request->images, notes);
        record_end(notes, start);
    }
    start_replies(generation, model, id, now);
    return true;
}

/* ---- Resuming */

static bool cannot_resume(Problem *problem, const char *reason) {
    return reject(problem, PROBLEM_UNAVAILABLE, "", "the server restarted and %s; send the request again",
                  reason);
}

static bool is_damaged(Problem *problem) {
    return cannot_resume(problem, "its record of this request is damaged");
}

static bool outgrows_context(Problem *problem) {
    return cannot_resume(problem, "its context is now too short");
}

static bool take_plan(Record *notes, const ServedModel *model, Plan *plan, Problem *problem) {
    NoteKind kind;
    Record note;
    if (!notes_next(notes, &kind, &note) || kind != NOTE_PLAN)
        return is_damaged(problem);
    *plan = notes_read_plan(note);
    /* The template decides how the tokens are read back. */
    if (plan->template_digest != model->template_digest)
        return cannot_resume(problem, "its chat template has changed");
    return plan->model == model->content || cannot_resume(problem, "its model has changed");
}

/* The defaults that it was read with may have changed. */
static void follow_plan(Request *request, const Plan *plan) {
    request->max_tokens = plan->max_tokens;
    request->sampling.seed = plan->sampling.seed;
    if (plan->version > 1) {
        request->sampling = plan->sampling;
        request->penalties = plan->penalties;
    }
}

static bool replay_note(Generation *generation, const ServedModel *model, NoteKind kind, Record note) {
    size_t choice;
    Event event;
    switch (kind) {
    case NOTE_EVENT:
        if (!notes_read_event(note, model->vocabulary, &choice, &event) ||
            choice >= generation->choice_count || generation->replies[choice].end != END_NONE)
            return false;
        generation_push(generation, choice, &event);
        return true;
    case NOTE_KEEP_ALIVE:
        generation->replies->keep_alives++;
        return true;
    case NOTE_IMAGES: /* see restore_images() */
        return true;
    case NOTE_PLAN:
    case NOTE_PROMPT:
        break;
    }
    return false;
}

static bool replay(Record notes, Generation *generation, const ServedModel *model, uint64_t id) {
    Request *request = &generation->request;
    NoteKind kind;
    Record note;
    if (generation->plan.prompt_count != request->prompt_count)
        return false;
    for (size_t i = 0; i < request->prompt_count; i++)
        if (!notes_next(&notes, &kind, &note) || kind != NOTE_PROMPT ||
            !notes_read_prompt(note, model->vocabulary, &request->prompts[i]))
            return false;
    follow_plan(request, &generation->plan);
    start_replies(generation, model, id, generation->plan.created);

    while (notes_next(&notes, &kind, &note))
        if (!replay_note(generation, model, kind, note))
            return false;
    return notes.left == 0;
}

static bool restore_images(Record notes, Request *request, const ServedModel *model) {
    NoteKind kind;
    for (Record note; notes_next(&notes, &kind, &note) && kind != NOTE_EVENT;)
        if (kind == NOTE_IMAGES)
            return images_read_note(&request->images, model, note, request->prompts->count);
    return true;
}

static bool resume(Generation *generation, const ServedModel *model, uint64_t id, Record notes,
                   Problem *problem) {
    if (!request_check_rules(&generation->request, model, problem))
        return false;
    if (!replay(notes, generation, model, id))
        return is_damaged(problem);
    if (!restore_images(notes, &generation->request, model))
        return cannot_resume(problem, "its settings for images have changed");
    for (size_t choice = 0; choice < generation->choice_count; choice++) {
        const Reply *reply = &generation->replies[choice];
        size_t needed = reply->prompt->count + reply->generated.count + (generation->plan.max_tokens > 0);
        if (reply->end == END_NONE && needed > (size_t)model->context)
            return outgrows_context(problem);
    }
    return true;
}

/* ---- The whole */

bool generation_prepare(Generation *generation, const Dialect *dialect, const ServedModel *model, uint64_t id,
                        const json_t *document, Buffer *notes, Problem *problem) {
    Record earlier = {notes->data, notes->length};
    bool is_new = notes->length == 0;
    if (!is_new && !take_plan(&earlier, model, &generation->plan, problem))
        return false;
    /* The id is random, so it serves as the seed of a request that has none. */
    request_init(&generation->request, model, id);
    generation->request.has_first_rules = !is_new && generation->plan.version == 1;
    bool has_replies = dialect->read(document, model, &generation->request, problem) &&
                       (is_new ? begin(generation, model, id, notes, problem)
                               : resume(generation, model, id, earlier, problem));
    request_release_chat(&generation->request);
    if (!has_replies)
        return false;
    const AnswerRules rules = request_rules(&generation->request, model);
    generation->lacks_constraints = answer_is_constrained(&rules);
    generation->bytes += footprint_of_request(&generation->request);
    return true;
}

bool generation_constrain(Generation *generation, bool is_hurried, Problem *problem) {
    if (!request_constrain(&generation->request, generation->replies->model, is_hurried,
                           generation->constraints, problem))
        return false;
    generation->lacks_constraints = !generation->constraints[0];
    generation->bytes += generation->lacks_constraints ? 0 : generation->constraints[0]->bytes;
    return true;
}

bool generation_accepts(const Generation *generation, size_t choice, const Event *event, Problem *problem) {
    if (event->finish == FINISH_NOT_FINITE)
        return reject(problem, PROBLEM_NOT_FINITE, "", "the model's output for this request is not finite");
    /* A resumed request goes on in a shorter context, since it may well end in time. This one did not. */
    size_t generated = generation->replies[choice].generated.count + 1;
    bool is_cut_short = event->kind == EVENT_TOKEN && event->finish == FINISH_LENGTH &&
                        generated < (size_t)generation->request.max_tokens;
    return !is_cut_short || outgrows_context(problem);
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
        .tokens = tokens->ids,
        .token_count = (int)tokens->count,
        .images = request->images.spans,
        .generated_count = (int)reply->generated.count,
        .max_length = MIN((int)reply->prompt->count + request->max_tokens, reply->model->context),
        .score_from = (int)(reply->scored + reply->generated.count),
        .top_count = request_top_count(request),
        .sampling = request->sampling,
        .penalties = request->penalties,
        .biases = request->biases,
        .bias_count = request->bias_count,
        .constraint = generation->constraints[choice],
        .end_tokens = request->end_tokens.ids,
        .end_token_count = (int)request->end_tokens.count,
        .min_tokens = request->min_tokens,
        .cache_salt = request->cache_salt,
        .priority = request->priority,
        .resumed = reply->has_heard_engine,
    };
    generation->constraints[choice] = NULL;
    /* A long stride, so that requests with neighbouring seeds share no choice. */
    job.sampling.seed += choice * UINT64_C(0x9E3779B97F4A7C15);
    return job;
}
