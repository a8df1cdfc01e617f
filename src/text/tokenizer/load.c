/* Builds a Tokenizer from a model folder.
 *
 * tokenizer.json says how text is encoded. tokenizer_config.json only names the end token and may declare
 * more added tokens. As in transformers, its add_bos_token and add_eos_token give way to the post-processor,
 * and a saved truncation or padding is not applied to prompts.
 */
#include <stdlib.h>

#include "text/tokenizer/tokenizer.h"

/* ---- Added tokens. Declarations from both files are gathered in one object, keyed by content. */

/* tokenizer_config.json writes a token as its content, or as an object that holds it. */
static const char *content_of(const json_t *token) {
    return json_is_string(token) ? json_string_value(token) : json_member_string(token, "content");
}

static bool declare_listed(json_t *declared, const json_t *list, Error *error) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *token = json_array_get(list, i);
        const char *content = json_member_string(token, "content");
        if (!content)
            return fail(error, ERROR_INVALID, "added token %zu has no \"content\"", i + 1);
        json_object_set(declared, content, token);
    }
    return true;
}

static void declare_by_id(json_t *declared, json_t *tokens_by_id) {
    const char *id;
    json_t *token;
    json_object_foreach (tokens_by_id, id, token) {
        const char *content = json_member_string(token, "content");
        if (!content)
            continue;
        json_t *earlier = json_object_get(declared, content);
        json_t *id_value =
            earlier ? json_incref(json_object_get(earlier, "id")) : json_loads(id, JSON_DECODE_ANY, NULL);
        json_object_set_new(token, "id", id_value);
        json_object_set(declared, content, token);
    }
}

/* A token of the vocabulary that is given a role, such as eos_token, becomes a special added token. */
static void declare_role(json_t *declared, const Vocabulary *vocabulary, const json_t *token) {
    const char *content = content_of(token);
    if (!content || json_object_get(declared, content))
        return;
    int32_t id = vocabulary_find(vocabulary, span_of_string(content));
    if (id != NO_TOKEN)
        json_object_set_new(declared, content, json_pack("{si sb}", "id", id, "special", true));
}

static void declare_roles(json_t *declared, const Vocabulary *vocabulary, const json_t *settings) {
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "pad_token"};
    static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        declare_role(declared, vocabulary, json_member(settings, roles[i]));
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        const json_t *list = json_member(settings, lists[i]);
        for (size_t k = 0; k < json_array_size(list); k++)
            declare_role(declared, vocabulary, json_array_get(list, k));
    }
}

/* The vocabulary's id for a token prevails over the declared one. A new token may not take another's. */
static bool assign_id(Vocabulary *vocabulary, Span content, const json_t *declaration, int32_t *id,
                      Error *error) {
    *id = vocabulary_find(vocabulary, content);
    if (*id != NO_TOKEN)
        return true;
    if (!vocabulary_read_id(json_member(declaration, "id"), id, error))
        return false;
    if (vocabulary_spelling(vocabulary, *id).length > 0)
        return fail(error, ERROR_INVALID, "its id, %d, belongs to another token", *id);
    vocabulary_set(vocabulary, *id, content);
    return true;
}

static bool add_token(Tokenizer *tokenizer, Span content, const json_t *declaration, TokenList *special,
                      Error *error) {
    AddedToken token = {
        .single_word = section_flag(declaration, "single_word", false),
        .strip_left = section_flag(declaration, "lstrip", false),
        .strip_right = section_flag(declaration, "rstrip", false),
    };
    if (!assign_id(&tokenizer->vocabulary, content, declaration, &token.id, error))
        return false;
    bool is_special = section_flag(declaration, "special", false);
    if (is_special)
        token_list_append(special, token.id);
    if (!section_flag(declaration, "normalized", !is_special)) {
        added_tokens_insert(&tokenizer->raw_added, content, token);
        return true;
    }

    CLEANUP(searcher_free) Searcher searcher = searcher_make();
    AUTO_BUFFER normalized = {0};
    buffer_append_span(&normalized, content);
    if (!normalizer_apply(&tokenizer->normalizer, &searcher, &normalized, error))
        return false;
    added_tokens_insert(&tokenizer->normalized_added, span_of_buffer(&normalized), token);
    vocabulary_set(&tokenizer->normalized_spellings, token.id, span_of_buffer(&normalized));
    return true;
}

static bool load_added_tokens(Tokenizer *tokenizer, const json_t *root, const json_t *settings,
                              Error *error) {
    json_auto_t *declared = json_object();
    if (!declare_listed(declared, json_member(root, "added_tokens"), error))
        return false;
    declare_by_id(declared, json_member(settings, "added_tokens_decoder"));
    declare_roles(declared, &tokenizer->vocabulary, settings);

    AUTO_TOKENS special = {0};
    const char *content;
    json_t *declaration;
    json_object_foreach (declared, content, declaration) {
        if (!add_token(tokenizer, span_of_string(content), declaration, &special, error))
            return fail_in(error, "added token \"%.64s\"", content);
    }
    tokenizer->special = allocate(tokenizer->vocabulary.size, sizeof(bool));
    for (size_t i = 0; i < special.count; i++)
        tokenizer->special[special.ids[i]] = true;
    return true;
}

static int32_t find_end_token(const Vocabulary *vocabulary, const json_t *settings) {
    const char *content = content_of(json_member(settings, "eos_token"));
    for (int32_t id = 0; content && *content && id < vocabulary->size; id++) {
        Span spelling = vocabulary_spelling(vocabulary, id);
        if (spelling.length == strlen(content) && span_starts_with(spelling, span_of_string(content)))
            return id;
    }
    return NO_TOKEN;
}

/* ---- The post-processor */

static bool append_template_ids(const Tokenizer *tokenizer, const json_t *ids, TokenList *tokens,
                                Error *error) {
    if (!json_is_array(ids))
        return fail(error, ERROR_INVALID, "\"single\" names a token that is not in \"special_tokens\"");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int32_t id;
        if (!vocabulary_read_id(json_array_get(ids, i), &id, error))
            return false;
        if (id >= tokenizer->vocabulary.size)
            return fail(error, ERROR_INVALID, "no token has the id %d", id);
        token_list_append(tokens, id);
    }
    return true;
}

static bool read_template(void *part, const json_t *json, Error *error) {
    Tokenizer *tokenizer = part;
    if (tokenizer->before.count > 0 || tokenizer->after.count > 0)
        return fail(error, ERROR_INVALID, "a second template is not supported");
    const json_t *items = json_member(json, "single");
    size_t texts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        const char *name = span_of_json(json_member(json_member(item, "SpecialToken"), "id")).data;
        const json_t *ids = json_member(json_member(json_member(json, "special_tokens"), name), "ids");
        if (json_member(item, "Sequence"))
            texts++;
        else if (!append_template_ids(tokenizer, ids, texts == 0 ? &tokenizer->before : &tokenizer->after,
                                      error))
            return false;
    }
    return texts == 1 || fail(error, ERROR_INVALID, "\"single\" must hold the text exactly once");
}

static bool load_post_processor(Tokenizer *tokenizer, const json_t *section, Error *error) {
    static const StepReader readers[] = {
        {"ByteLevel", NULL}, /* adjusts only offsets */
        {"TemplateProcessing", read_template},
        {NULL, NULL},
    };
    return section_read(section, "processors", readers, tokenizer, error);
}

/* ---- The whole */

static bool load_sections(Tokenizer *tokenizer, const json_t *root, const json_t *settings, Error *error) {
    if (!bpe_load(&tokenizer->bpe, &tokenizer->vocabulary, json_member(root, "model"), error))
        return fail_in(error, "model");
    if (!normalizer_load(&tokenizer->normalizer, json_member(root, "normalizer"), error))
        return fail_in(error, "normalizer");
    if (!pretokenizer_load(&tokenizer->pretokenizer, json_member(root, "pre_tokenizer"), error))
        return fail_in(error, "pre_tokenizer");
    if (!load_added_tokens(tokenizer, root, settings, error))
        return false;
    if (!load_post_processor(tokenizer, json_member(root, "post_processor"), error))
        return fail_in(error, "post_processor");
    if (!decoder_load(&tokenizer->decoder, &tokenizer->vocabulary, &tokenizer->normalized_spellings,
                      json_member(root, "decoder"), error))
        return fail_in(error, "decoder");
    tokenizer->end_token = find_end_token(&tokenizer->vocabulary, settings);
    return true;
}

static json_t *read_settings(const char *folder, Error *error) {
    AUTO_FREE char *path = string_format("%s/tokenizer_config.json", folder);
    json_auto_t *settings = file_exists(path) ? json_parse_file(path, error) : json_object();
    if (section_flag(settings, "split_special_tokens", false)) {
        error_set(error, ERROR_INVALID, "%s: \"split_special_tokens\" is not supported", path);
        return NULL;
    }
    return json_incref(settings);
}

static bool load_folder(Tokenizer *tokenizer, const char *folder, Error *error) {
    AUTO_FREE char *path = string_format("%s/tokenizer.json", folder);
    if (!file_exists(path))
        return fail(error, ERROR_INVALID,
                    "%s is missing; tpd does not read tokenizer.model or vocab.json, but transformers' "
                    "save_pretrained() makes tokenizer.json from them",
                    path);
    json_auto_t *settings = read_settings(folder, error);
    json_auto_t *root = settings ? json_parse_file(path, error) : NULL;
    return root && (load_sections(tokenizer, root, settings, error) || fail_in(error, "%s", path));
}

Tokenizer *tokenizer_load(const char *folder, Error *error) {
    Tokenizer *tokenizer = allocate(1, sizeof *tokenizer);
    if (load_folder(tokenizer, folder, error))
        return tokenizer;
    tokenizer_free(tokenizer);
    return NULL;
}

void tokenizer_free(Tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    vocabulary_free(&tokenizer->vocabulary);
    added_tokens_free(&tokenizer->raw_added);
    normalizer_free(&tokenizer->normalizer);
    added_tokens_free(&tokenizer->normalized_added);
    vocabulary_free(&tokenizer->normalized_spellings);
    pretokenizer_free(&tokenizer->pretokenizer);
    bpe_free(&tokenizer->bpe);
    token_list_free(&tokenizer->before);
    token_list_free(&tokenizer->after);
    decoder_free(&tokenizer->decoder);
    free(tokenizer->special);
    free(tokenizer);
}
