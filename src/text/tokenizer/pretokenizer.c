/* The "pre_tokenizer" section. Every type in it comes down to a few kinds of step. A step hands each piece
 * that it makes straight to the next one, so no list of words is ever built. */
#include <stdlib.h>

#include "text/tokenizer/tokenizer.h"

/* What ByteLevel means by "use_regex". */
#define GPT2_WORDS "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
/* Unicode's punctuation, and ASCII's symbols. */
#define PUNCTUATION "[\\p{P}$+<=>^`|~]"

enum {
    MAX_STEPS = 32 /* they call each other, so this bounds the stack */
};

typedef enum PreTokenizerKind {
    STEP_SPLIT,       /* cuts at a pattern */
    STEP_MARK_SPACES, /* writes each space as the marker, and may start the text with one */
    STEP_SPELL_BYTES, /* writes the text in the byte-level alphabet */
} PreTokenizerKind;

/* What becomes of the text that a pattern matches. */
typedef enum Behavior {
    ISOLATED,
    REMOVED,
    MERGED_WITH_PREVIOUS,
    MERGED_WITH_NEXT,
    CONTIGUOUS,
} Behavior;

typedef enum PrependScheme {
    PREPEND_ALWAYS,
    PREPEND_FIRST, /* only at the start of the whole input, so not after an added token */
    PREPEND_NEVER,
} PrependScheme;

typedef struct PreTokenizerStep {
    PreTokenizerKind kind;
    pcre2_code *pattern;
    Behavior behavior;
    bool invert; /* the behaviour applies to what lies between matches */
    char marker[5];
    PrependScheme prepend;
} PreTokenizerStep;

/* ---- Loading */

static void add_step(PreTokenizer *pretokenizer, PreTokenizerStep step) {
    pretokenizer->steps = reallocate(pretokenizer->steps, pretokenizer->count + 1, sizeof step);
    pretokenizer->steps[pretokenizer->count++] = step;
}

/* Passes on the failure of a pattern that is NULL. */
static bool add_split(PreTokenizer *pretokenizer, pcre2_code *pattern, Behavior behavior, bool invert) {
    add_step(
        pretokenizer,
        (PreTokenizerStep){.kind = STEP_SPLIT, .pattern = pattern, .behavior = behavior, .invert = invert});
    return pattern != NULL;
}

static int read_behavior(const json_t *json, Error *error) {
    static const char *const names[] = {
        [ISOLATED] = "Isolated",
        [REMOVED] = "Removed",
        [MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [MERGED_WITH_NEXT] = "MergedWithNext",
        [CONTIGUOUS] = "Contiguous",
    };
    return section_choice(json, "behavior", names, COUNT_OF(names), ISOLATED, error);
}

static bool read_split(void *pretokenizer, const json_t *json, Error *error) {
    int behavior = read_behavior(json, error);
    return behavior >= 0 && add_split(pretokenizer, pattern_from_json(json_member(json, "pattern"), error),
                                      behavior, section_flag(json, "invert", false));
}

static bool read_punctuation(void *pretokenizer, const json_t *json, Error *error) {
    int behavior = read_behavior(json, error);
    return behavior >= 0 && add_split(pretokenizer, pattern_from_regex(PUNCTUATION, error), behavior, false);
}

static bool read_digits(void *pretokenizer, const json_t *json, Error *error) {
    Behavior behavior = section_flag(json, "individual_digits", false) ? ISOLATED : CONTIGUOUS;
    return add_split(pretokenizer, pattern_from_regex("\\p{N}", error), behavior, false);
}

static bool read_byte_level(void *pretokenizer, const json_t *json, Error *error) {
    if (section_flag(json, "add_prefix_space", true))
        add_step(pretokenizer,
                 (PreTokenizerStep){.kind = STEP_MARK_SPACES, .marker = " ", .prepend = PREPEND_ALWAYS});
    if (section_flag(json, "use_regex", true) &&
        !add_split(pretokenizer, pattern_from_regex(GPT2_WORDS, error), ISOLATED, false))
        return false;
    add_step(pretokenizer, (PreTokenizerStep){.kind = STEP_SPELL_BYTES});
    return true;
}

static bool read_metaspace(void *pretokenizer, const json_t *json, Error *error) {
    static const char *const schemes[] = {
        [PREPEND_ALWAYS] = "always",
        [PREPEND_FIRST] = "first",
        [PREPEND_NEVER] = "never",
    };
    /* Older files have only "add_prefix_space". */
    int fallback = section_flag(json, "add_prefix_space", true) ? PREPEND_ALWAYS : PREPEND_NEVER;
    int scheme = section_choice(json, "prepend_scheme", schemes, COUNT_OF(schemes), fallback, error);
    if (scheme < 0)
        return false;
    Span marker = span_of_json(json_member(json, "replacement"));
    if (marker.length != utf8_length(marker.data[0]))
        return fail(error, ERROR_INVALID, "\"replacement\" must be one character");

    PreTokenizerStep step = {.kind = STEP_MARK_SPACES, .prepend = scheme};
    memcpy(step.marker, marker.data, marker.length);
    add_step(pretokenizer, step);
    return !section_flag(json, "split", true) ||
           add_split(pretokenizer, pattern_from_string(marker, error), MERGED_WITH_NEXT, false);
}

bool pretokenizer_load(PreTokenizer *pretokenizer, const json_t *section, Error *error) {
    static const StepReader readers[] = {
        {"ByteLevel", read_byte_level},    {"Digits", read_digits}, {"Metaspace", read_metaspace},
        {"Punctuation", read_punctuation}, {"Split", read_split},   {NULL, NULL},
    };
    if (!section_read(section, "pretokenizers", readers, pretokenizer, error))
        return false;
    if (pretokenizer->count > MAX_STEPS)
        return fail(error, ERROR_INVALID, "more than %d steps are not supported", MAX_STEPS);
    return true;
}

void pretokenizer_free(PreTokenizer *pretokenizer) {
    for (size_t i = 0; i < pretokenizer->count; i++)
        pcre2_code_free(pretokenizer->steps[i].pattern);
    free(pretokenizer->steps);
}

/* ---- Splitting */

typedef struct Pass {
    const PreTokenizer *pretokenizer;
    Searcher *searcher;
    WordSink sink;
    Buffer rewritten[MAX_STEPS]; /* each step's latest output */
    Error *error;
} Pass;

static bool run_step(Pass *pass, size_t index, Span text, bool at_start);

/* A split sees its text as stretches that do or do not match, and gathers them into pieces. */
typedef struct Split {
    size_t index; /* of the step */
    Span text;
    bool at_start;
    size_t piece_start;
    size_t piece_end;
    bool ends_in_match;
} Split;

static bool stays_together(Behavior behavior, bool previous_matches, bool next_matches) {
    switch (behavior) {
    case MERGED_WITH_PREVIOUS:
        return !previous_matches && next_matches;
    case MERGED_WITH_NEXT:
        return previous_matches && !next_matches;
    case CONTIGUOUS:
        return previous_matches == next_matches;
    case ISOLATED:
    case REMOVED:
        break;
    }
    return false;
}

static bool end_piece(Pass *pass, Split *split) {
    Span piece = span_slice(split->text, split->piece_start, split->piece_end);
    bool at_start = split->at_start && split->piece_start == 0;
    bool removed = split->ends_in_match && pass->pretokenizer->steps[split->index].behavior == REMOVED;
    split->piece_start = split->piece_end;
    return removed || run_step(pass, split->index + 1, piece, at_start);
}

static bool add_stretch(Pass *pass, Split *split, size_t end, bool matches) {
    const PreTokenizerStep *step = &pass->pretokenizer->steps[split->index];
    matches = matches != step->invert;
    if (!stays_together(step->behavior, split->ends_in_match, matches) && !end_piece(pass, split))
        return false;
    split->piece_end = end;
    split->ends_in_match = matches;
    return true;
}

static bool run_split(Pass *pass, size_t index, Span text, bool at_start) {
    const pcre2_code *pattern = pass->pretokenizer->steps[index].pattern;
    Split split = {.index = index, .text = text, .at_start = at_start};
    Match match;
    for (size_t at = 0; at < text.length; at = match.end) {
        if (!pattern_find(pattern, pass->searcher, text, at, &match, pass->error))
            return false;
        if (match.start > at && !add_stretch(pass, &split, match.start, false))
            return false;
        if (match.found && !add_stretch(pass, &split, match.end, true))
            return false;
    }
    return end_piece(pass, &split);
}

static void mark_spaces(const PreTokenizerStep *step, Span text, bool at_start, Buffer *marked) {
    Span marker = span_of_string(step->marker);
    bool wants_marker = step->prepend == PREPEND_ALWAYS || (step->prepend == PREPEND_FIRST && at_start);
    if (wants_marker && text.data[0] != ' ' && !span_starts_with(text, marker))
        buffer_append_span(marked, marker);
    for (size_t at = 0; at < text.length; at++)
        buffer_append_span(marked, text.data[at] == ' ' ? marker : span_slice(text, at, at + 1));
}

static bool run_step(Pass *pass, size_t index, Span text, bool at_start) {
    if (text.length == 0)
        return true;
    if (index == pass->pretokenizer->count) {
        pass->sink.take(pass->sink.context, text);
        return true;
    }
    const PreTokenizerStep *step = &pass->pretokenizer->steps[index];
    if (step->kind == STEP_SPLIT)
        return run_split(pass, index, text, at_start);

    Buffer *rewritten = &pass->rewritten[index];
    buffer_truncate(rewritten, 0);
    if (step->kind == STEP_MARK_SPACES)
        mark_spaces(step, text, at_start, rewritten);
    else
        alphabet_encode(text, rewritten);
    return run_step(pass, index + 1, span_of_buffer(rewritten), at_start);
}

bool pretokenizer_split(const PreTokenizer *pretokenizer, Searcher *searcher, Span text, bool at_start,
                        WordSink sink, Error *error) {
    Pass pass = {.pretokenizer = pretokenizer, .searcher = searcher, .sink = sink, .error = error};
    bool succeeded = run_step(&pass, 0, text, at_start);
    for (size_t i = 0; i < pretokenizer->count; i++)
        buffer_free(&pass.rewritten[i]);
    return succeeded;
}
