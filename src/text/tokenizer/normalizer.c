/* The "normalizer" section: rewrites text before it is cut into words. */
#include <stdlib.h>

#include "text/tokenizer/tokenizer.h"

typedef enum NormalizerKind {
    NORMALIZE_UNICODE,
    NORMALIZE_PREPEND,
    NORMALIZE_REPLACE,
} NormalizerKind;

typedef struct NormalizerStep {
    NormalizerKind kind;
    bool compose;
    bool compatible;
    pcre2_code *pattern;
    Buffer content; /* the prefix or the replacement */
} NormalizerStep;

static NormalizerStep *add_step(Normalizer *normalizer, NormalizerKind kind) {
    normalizer->steps = reallocate(normalizer->steps, normalizer->count + 1, sizeof(NormalizerStep));
    normalizer->steps[normalizer->count] = (NormalizerStep){.kind = kind};
    return &normalizer->steps[normalizer->count++];
}

static bool read_normal_form(void *normalizer, const json_t *json, Error *error) {
    (void)error;
    const char *form = json_member_string(json, "type");
    NormalizerStep *step = add_step(normalizer, NORMALIZE_UNICODE);
    step->compose = strchr(form, 'C') != NULL;
    step->compatible = strchr(form, 'K') != NULL;
    return true;
}

static bool read_content(NormalizerStep *step, const json_t *json, const char *key, Error *error) {
    if (!json_member_string(json, key))
        return fail(error, ERROR_INVALID, "\"%s\" must be a string", key);
    buffer_append_span(&step->content, span_of_json(json_member(json, key)));
    return true;
}

static bool read_prepend(void *normalizer, const json_t *json, Error *error) {
    return read_content(add_step(normalizer, NORMALIZE_PREPEND), json, "prepend", error);
}

static bool read_replace(void *normalizer, const json_t *json, Error *error) {
    NormalizerStep *step = add_step(normalizer, NORMALIZE_REPLACE);
    step->pattern = pattern_from_json(json_member(json, "pattern"), error);
    return step->pattern && read_content(step, json, "content", error);
}

bool normalizer_load(Normalizer *normalizer, const json_t *section, Error *error) {
    static const StepReader readers[] = {
        {"NFC", read_normal_form},
        {"NFD", read_normal_form},
        {"NFKC", read_normal_form},
        {"NFKD", read_normal_form},
        {"Prepend", read_prepend},
        {"Replace", read_replace},
        {NULL, NULL},
    };
    return section_read(section, "normalizers", readers, normalizer, error);
}

void normalizer_free(Normalizer *normalizer) {
    for (size_t i = 0; i < normalizer->count; i++) {
        pcre2_code_free(normalizer->steps[i].pattern);
        buffer_free(&normalizer->steps[i].content);
    }
    free(normalizer->steps);
}

static bool replace(const NormalizerStep *step, Searcher *searcher, Span text, Buffer *output, Error *error) {
    Match match;
    for (size_t at = 0; at < text.length; at = match.end) {
        if (!pattern_find(step->pattern, searcher, text, at, &match, error))
            return false;
        buffer_append_span(output, span_slice(text, at, match.start));
        if (match.found)
            buffer_append_span(output, span_of_buffer(&step->content));
    }
    return true;
}

static bool apply_step(const NormalizerStep *step, Searcher *searcher, Span text, Buffer *output,
                       Error *error) {
    switch (step->kind) {
    case NORMALIZE_UNICODE:
        normal_form_append(text, step->compose, step->compatible, output);
        return true;
    case NORMALIZE_PREPEND:
        buffer_append_span(output, span_of_buffer(&step->content));
        buffer_append_span(output, text);
        return true;
    case NORMALIZE_REPLACE:
        return replace(step, searcher, text, output, error);
    }
    abort();
}

bool normalizer_apply(const Normalizer *normalizer, Searcher *searcher, Buffer *text, Error *error) {
    for (size_t i = 0; i < normalizer->count && text->length > 0; i++) {
        AUTO_BUFFER input = *text;
        *text = (Buffer){0};
        if (!apply_step(&normalizer->steps[i], searcher, span_of_buffer(&input), text, error))
            return false;
    }
    return true;
}
