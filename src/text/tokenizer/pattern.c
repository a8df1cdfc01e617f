/* Regular expressions. tokenizer.json writes them for Oniguruma; PCRE2 runs them. */
#include <stdlib.h>

#include "text/tokenizer/tokenizer.h"

/* Unicode's White_Space. PCRE2's own \s also takes U+180E, which Unicode has since reclassified. */
#define SPACES "\\t-\\r\\x{85}\\p{Z}"

static pcre2_code *compile(Span source, uint32_t options, Error *error) {
    int code;
    PCRE2_SIZE offset;
    pcre2_code *pattern =
        pcre2_compile((PCRE2_SPTR)source.data, source.length, PCRE2_UTF | options, &code, &offset, NULL);
    if (!pattern) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(code, reason, sizeof reason);
        error_set(error, ERROR_INVALID, "the pattern does not compile: %s", (const char *)reason);
        return NULL;
    }
    /* Where a sandbox forbids executable memory this fails, and the interpreter runs instead. */
    (void)pcre2_jit_compile(pattern, PCRE2_JIT_COMPLETE);
    return pattern;
}

/* Names the construct at `at` if both dialects accept it and mean different things by it. */
static const char *ambiguity_at(const char *at, bool in_class) {
    if (at[0] == '\\' && (at[1] == 'h' || at[1] == 'H'))
        return "\\h";
    if (in_class)
        return at[0] == '[' ? "a class inside a class" : strncmp(at, "&&", 2) == 0 ? "&&" : NULL;
    if (at[0] == '{' && strncmp(at + 1 + strspn(at + 1, "0123456789,"), "}+", 2) == 0)
        return "a count followed by +";
    return NULL;
}

static bool translate(const char *regex, Buffer *translated, Error *error) {
    bool in_class = false;
    for (const char *at = regex; *at;) {
        const char *ambiguity = ambiguity_at(at, in_class);
        if (ambiguity)
            return fail(error, ERROR_INVALID, "%s is not supported in a pattern", ambiguity);
        size_t length = at[0] == '\\' && at[1] ? 2 : 1;
        if (strncmp(at, "\\s", 2) == 0)
            buffer_append_string(translated, in_class ? SPACES : "[" SPACES "]");
        else if (strncmp(at, "\\S", 2) == 0 && !in_class)
            buffer_append_string(translated, "[^" SPACES "]");
        else
            buffer_append(translated, at, length);
        in_class = in_class ? *at != ']' : *at == '[';
        at += length;
    }
    return true;
}

pcre2_code *pattern_from_regex(const char *regex, Error *error) {
    AUTO_BUFFER translated = {0};
    if (!translate(regex, &translated, error))
        return NULL;
    return compile(span_of_buffer(&translated), PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, error);
}

pcre2_code *pattern_from_string(Span literal, Error *error) {
    return compile(literal, PCRE2_LITERAL, error);
}

pcre2_code *pattern_from_json(const json_t *pattern, Error *error) {
    Span literal = span_of_json(json_member(pattern, "String"));
    Span regex = span_of_json(json_member(pattern, "Regex"));
    if (literal.length > 0)
        return pattern_from_string(literal, error);
    if (regex.length > 0)
        return pattern_from_regex(regex.data, error);
    error_set(error, ERROR_INVALID, "\"pattern\" holds neither a String nor a Regex");
    return NULL;
}

Searcher searcher_make(void) {
    Searcher searcher = {pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL)};
    if (!searcher.match || !searcher.limits)
        abort(); /* as allocate() would */
    /* A long run of spaces is backtracked over once, so the limit must lie well above the longest text. */
    pcre2_set_match_limit(searcher.limits, 1 << 30);
    return searcher;
}

void searcher_free(Searcher *searcher) {
    pcre2_match_data_free(searcher->match);
    pcre2_match_context_free(searcher->limits);
}

static int search(const pcre2_code *pattern, Searcher *searcher, Span text, size_t from, uint32_t options) {
    /* Checking the whole text for UTF-8 at every match would take quadratic time. */
    return pcre2_match(pattern, (PCRE2_SPTR)text.data, text.length, from,
                       options | PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY_ATSTART, searcher->match,
                       searcher->limits);
}

bool pattern_find(const pcre2_code *pattern, Searcher *searcher, Span text, size_t from, Match *match,
                  Error *error) {
    int result = search(pattern, searcher, text, from, 0);
    /* A repeated group can outgrow compiled code's small stack. The interpreter keeps its own on the heap. */
    if (result == PCRE2_ERROR_JIT_STACKLIMIT)
        result = search(pattern, searcher, text, from, PCRE2_NO_JIT);

    if (result == PCRE2_ERROR_NOMATCH) {
        *match = (Match){false, text.length, text.length};
    } else if (result >= 0) {
        const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(searcher->match);
        *match = (Match){true, offsets[0], offsets[1]};
    } else {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(result, reason, sizeof reason);
        return fail(error, ERROR_INVALID, "the tokenizer's pattern gave up on this text: %s",
                    (const char *)reason);
    }
    return true;
}
