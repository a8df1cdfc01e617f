/* A request's body, through every dialect, to its prompt and an answer. Input: the body. */
#include "api/fields.h"
#include "api/generation.h"
#include "fuzz.h"

static const ServedModel *served_model(void) {
    static ServedModel model = {.name = "tiny", .context = 2048, .sampling = {.temperature = 1, .top_p = 1}};
    if (!model.chat) {
        Error error;
        model.tokenizer = model_tokenizer();
        model.vocabulary = tokenizer_size(model.tokenizer);
        model.end_tokens[model.end_token_count++] = tokenizer_end_token(model.tokenizer);
        REQUIRE(served_model_load_template(&model, FUZZ_MODEL, NULL, &error));
    }
    return &model;
}

static void require_json(const Buffer *text) {
    json_error_t problem;
    json_auto_t *value = json_loadb(text->data, text->length, JSON_ALLOW_NUL, &problem);
    /* A token's text may be a key, and jansson cannot hold one with a NUL. */
    REQUIRE(json_is_object(value) || json_error_code(&problem) == json_error_null_byte_in_key);
}

/* The engine's part: scores the prompt if that is wanted, and then repeats its first tokens. */
static void generate(Generation *generation, const Reply *reply) {
    const TokenList *prompt = reply->prompt;
    while (reply->end == END_NONE) {
        bool scores = reply->scored < prompt->count;
        size_t at = scores ? reply->scored : reply->generated.count;
        bool is_last = !scores && at + 1 == MIN(prompt->count, 8);
        Event event = {.kind = scores ? EVENT_SCORE : EVENT_TOKEN,
                       .finish = is_last ? FINISH_LENGTH : FINISH_NONE,
                       .sampled = {.token.id = prompt->ids[at], .top_count = reply->request->top_count}};
        generation_push(generation, reply->choice, &event);
    }
}

static void serve(const Dialect *dialect, const Buffer *body) {
    CLEANUP(generation_free) Generation generation = {0};
    AUTO_BUFFER notes = {0};
    AUTO_BUFFER whole = {0};
    AUTO_BUFFER stream = {0};
    Problem problem;
    json_auto_t *document = fields_parse(body, &problem);
    if (document && generation_prepare(&generation, dialect, served_model(), 1, document, &notes, &problem) &&
        (!generation.lacks_constraints || generation_constrain(&generation, false, &problem))) {
        for (size_t i = 0; i < generation.choice_count; i++)
            generate(&generation, &generation.replies[i]);
        dialect->write_whole(generation.replies, &whole);
        for (size_t i = 0; i < generation.event_count; i++)
            generation_write_event(&generation, dialect, i, &stream);
    } else {
        REQUIRE(problem_status(&problem) < 500);
        problem_write(&problem, &whole);
    }
    require_json(&whole);
    REQUIRE(is_utf8(&stream));
}

int LLVMFuzzerTestOneInput(const char *data, size_t size) {
    static const Dialect *const dialects[] = {&openai_chat, &openai_completions, &openai_responses,
                                              &anthropic_messages};
    AUTO_BUFFER body = {0};
    buffer_append(&body, data, size);
    for (size_t i = 0; i < COUNT_OF(dialects); i++)
        serve(dialects[i], &body);
    return 0;
}
