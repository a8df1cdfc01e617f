/* The "decoder" section. Only steps that treat each token alone can stream, so it is applied once, at load,
 * to the whole vocabulary. What is left for run time is the space at the start of a text. */
#include <stdlib.h>

#include "text/tokenizer/tokenizer.h"

/* The steps, in the only order in which they may come. */
typedef enum DecoderStage {
    STAGE_NONE,
    STAGE_REPLACE,
    STAGE_BYTES,
    STAGE_FUSE,
    STAGE_STRIP,
} DecoderStage;

typedef struct Recipe {
    DecoderStage stage; /* the last one read */
    Span marker;        /* stands for `replacement`; empty if nothing does */
    Span replacement;
    bool byte_level;
    bool byte_fallback;
    LeadingSpace leading_space;
} Recipe;

static bool enter_stage(Recipe *recipe, DecoderStage stage, Error *error) {
    if (stage <= recipe->stage)
        return fail(error, ERROR_INVALID, "it is not supported at this place in a Sequence");
    recipe->stage = stage;
    return true;
}

static bool read_replace(void *part, const json_t *json, Error *error) {
    Recipe *recipe = part;
    recipe->marker = span_of_json(json_member(json_member(json, "pattern"), "String"));
    recipe->replacement = span_of_json(json_member(json, "content"));
    if (recipe->marker.length == 0)
        return fail(error, ERROR_INVALID, "only a String pattern is supported");
    return enter_stage(recipe, STAGE_REPLACE, error);
}

static bool read_metaspace(void *part, const json_t *json, Error *error) {
    Recipe *recipe = part;
    const char *scheme = json_member_string(json, "prepend_scheme");
    bool prepends = scheme ? strcmp(scheme, "never") != 0 : section_flag(json, "add_prefix_space", true);
    recipe->marker = span_of_json(json_member(json, "replacement"));
    recipe->replacement = span_of_string(" ");
    recipe->leading_space = prepends ? LEADING_SPACE_DROP_ALL : LEADING_SPACE_KEPT;
    return enter_stage(recipe, STAGE_REPLACE, error);
}

static bool read_byte_level(void *part, const json_t *json, Error *error) {
    (void)json;
    Recipe *recipe = part;
    recipe->byte_level = true;
    return enter_stage(recipe, STAGE_BYTES, error);
}

static bool read_byte_fallback(void *part, const json_t *json, Error *error) {
    (void)json;
    Recipe *recipe = part;
    recipe->byte_fallback = true;
    return enter_stage(recipe, STAGE_BYTES, error);
}

static bool read_fuse(void *recipe, const json_t *json, Error *error) {
    (void)json;
    return enter_stage(recipe, STAGE_FUSE, error);
}

static bool read_strip(void *part, const json_t *json, Error *error) {
    Recipe *recipe = part;
    bool strips_one_space = strcmp(span_of_json(json_member(json, "content")).data, " ") == 0 &&
                            json_integer_value(json_member(json, "start")) == 1 &&
                            json_integer_value(json_member(json, "stop")) == 0;
    if (!strips_one_space || recipe->stage != STAGE_FUSE || recipe->leading_space != LEADING_SPACE_KEPT)
        return fail(error, ERROR_INVALID, "it is supported only for one leading space, after Fuse");
    recipe->leading_space = LEADING_SPACE_DROP_ONE;
    return enter_stage(recipe, STAGE_STRIP, error);
}

static void replace_markers(const Recipe *recipe, Span spelling, Buffer *replaced) {
    for (size_t at = 0; at < spelling.length;) {
        bool is_marker = span_starts_with(span_slice(spelling, at, spelling.length), recipe->marker);
        buffer_append_span(replaced, is_marker ? recipe->replacement : span_slice(spelling, at, at + 1));
        at += is_marker ? recipe->marker.length : 1;
    }
}

/* Appends the byte that a token such as <0x0A> names. False for any other token. */
static bool decode_byte_token(Span spelling, Buffer *bytes) {
    if (spelling.length != strlen("<0x00>") || !span_starts_with(spelling, span_of_string("<0x")) ||
        spelling.data[5] != '>' || strspn(spelling.data + 3, "0123456789ABCDEFabcdef") != 2)
        return false;
    buffer_append_byte(bytes, (char)strtol(spelling.data + 3, NULL, 16));
    return true;
}

static void decode_token(const Recipe *recipe, Span spelling, Buffer *bytes) {
    AUTO_BUFFER replaced = {0};
    if (recipe->marker.length > 0) {
        replace_markers(recipe, spelling, &replaced);
        spelling = span_of_buffer(&replaced);
    }
    bool decoded = (recipe->byte_level && alphabet_decode(spelling, bytes)) ||
                   (recipe->byte_fallback && decode_byte_token(spelling, bytes));
    if (!decoded)
        buffer_append_span(bytes, spelling);
}

bool decoder_load(Decoder *decoder, const Vocabulary *vocabulary, const Vocabulary *respelled,
                  const json_t *section, Error *error) {
    static const StepReader readers[] = {
        {"ByteFallback", read_byte_fallback},
        {"ByteLevel", read_byte_level},
        {"Fuse", read_fuse},
        {"Metaspace", read_metaspace},
        {"Replace", read_replace},
        {"Strip", read_strip},
        {NULL, NULL},
    };
    if (!section)
        return fail(error, ERROR_INVALID, "there is none, so tokens cannot be turned into text");
    Recipe recipe = {0};
    if (!section_read(section, "decoders", readers, &recipe, error))
        return false;

    decoder->leading_space = recipe.leading_space;
    decoder->extents = allocate(vocabulary->size, sizeof(Extent));
    for (int32_t id = 0; id < vocabulary->size; id++) {
        size_t start = decoder->bytes.length;
        Span spelling = vocabulary_spelling(respelled, id);
        decode_token(&recipe, spelling.length > 0 ? spelling : vocabulary_spelling(vocabulary, id),
                     &decoder->bytes);
        decoder->extents[id] = (Extent){(uint32_t)start, (uint32_t)(decoder->bytes.length - start)};
    }
    return true;
}

void decoder_free(Decoder *decoder) {
    buffer_free(&decoder->bytes);
    free(decoder->extents);
}
