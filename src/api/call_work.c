/* A call's time with a worker. Each stretch of it runs under a name, which the quarantine may refuse. */
#include <xxhash.h>

#include "api/call_parts.h"
#include "api/fields.h"

static bool is_allowed(Call *call, uint64_t name) {
    return !quarantine_refuses(call->calls->options.quarantine, name, clock_seconds()) ||
           reject(&call->problem, PROBLEM_POISON, "",
                  "this request's prompt has made the server fail at least %d times, and is refused for %d "
                  "minutes",
                  STRIKE_LIMIT, QUARANTINE_S / 60);
}

/* One bad image must not get every other refused that comes with the same words. */
static uint64_t content_of(const TokenList *prompt, const ImageSpans *images) {
    uint64_t content = quarantine_content_of_prompt(prompt);
    for (size_t i = 0; i < images->count; i++)
        content = XXH3_64bits_withSeed(&images->spans[i].picture->digest, sizeof(ImageDigest), content);
    return content;
}

static bool name_runs(Call *call) {
    const Generation *generation = &call->generation;
    call->runs = allocate(generation->choice_count, sizeof *call->runs);
    uint64_t content = 0;
    for (size_t choice = 0; choice < generation->choice_count; choice++) {
        const TokenList *prompt = generation->replies[choice].prompt;
        if (choice == 0 || prompt != generation->replies[choice - 1].prompt)
            content = content_of(prompt, &generation->request.images.spans);
        call->runs[choice].name = quarantine_name(content, call->arrival, choice);
        if (!is_allowed(call, call->runs[choice].name))
            return false;
    }
    return true;
}

static bool read_document(Call *call, json_t *document) {
    const ServedModel *model = call->calls->options.model;
    /* It was sent to this model, which may have been given another name since. */
    if (call->is_resumed && json_member_string(document, "model"))
        json_object_set_new(document, "model", json_string_nocheck(model->name));
    if (call->handler->compute)
        return call->handler->compute(model, document, &call->answer, &call->problem);
    return generation_prepare(&call->generation, call->handler->dialect, model, call->id, document,
                              &call->notes, &call->problem) &&
           name_runs(call);
}

static bool read_body(Call *call) {
    Quarantine *quarantine = call->calls->options.quarantine;
    json_auto_t *document = fields_parse(&call->body, &call->problem);
    if (!document)
        return false;
    call->document_name = quarantine_name(quarantine_content_of_document(document), call->arrival, 0);
    quarantine_enter(quarantine, call->document_name);
    bool is_read = is_allowed(call, call->document_name) && read_document(call, document);
    quarantine_leave(quarantine, call->document_name);
    return is_read;
}

void call_prepare(void *context) {
    Call *call = context;
    Quarantine *quarantine = call->calls->options.quarantine;
    call->body_name = quarantine_name(quarantine_content_of_body(&call->body), call->arrival, 0);
    quarantine_enter(quarantine, call->body_name);
    call->has_failed = !is_allowed(call, call->body_name) || !read_body(call);
    buffer_free(&call->body);
    quarantine_leave(quarantine, call->body_name);
}

void call_constrain(void *context) {
    Call *call = context;
    Quarantine *quarantine = call->calls->options.quarantine;
    quarantine_enter(quarantine, call->document_name);
    bool is_hurried = call->task.lane != LANE_SLOW_GRAMMAR;
    call->has_failed = !generation_constrain(&call->generation, is_hurried, &call->problem);
    quarantine_leave(quarantine, call->document_name);
}

void call_write_whole(void *context) {
    Call *call = context;
    Quarantine *quarantine = call->calls->options.quarantine;
    quarantine_enter(quarantine, call->runs[0].name);
    call->handler->dialect->write_whole(call->generation.replies, &call->answer);
    quarantine_leave(quarantine, call->runs[0].name);
}
