/* How a value's strings and keys are spelt: as in JSON, or in Gemma's notation. There a string stands between
 * two marks with nothing escaped, and a key stands bare. All else is as in JSON. */
#include "text/grammar/notation.h"

#define NOT_IN_BARE_KEY " \t\r\n:,\"'<{}"
#define BARE_KEY "^[^" NOT_IN_BARE_KEY "]+$"
/* No string has the start of the mark in it. To rule out only the whole mark would cost the quick masks. */
#define MARK_START "<|\""
#define MARK_START_REGEX "<\\|\""

static bool is_json(const Grammar *grammar) {
    return grammar->notation == NOTATION_JSON;
}

void grammar_set_notation(Grammar *grammar, Notation notation) {
    for (int i = 0; i < COMMON_COUNT && notation != grammar->notation; i++) {
        Rule other = grammar->other_common[i];
        grammar->other_common[i] = grammar->common[i];
        grammar->common[i] = other;
    }
    grammar->notation = notation;
}

Rule notation_open_string(Grammar *grammar) {
    return is_json(grammar) ? grammar_bytes(grammar, "\"") : grammar_literal(grammar, GEMMA_QUOTE);
}

Rule notation_close_string(Grammar *grammar) {
    return is_json(grammar) ? NOTHING : grammar_literal(grammar, GEMMA_QUOTE);
}

Rule notation_quote(Grammar *grammar, Rule rest) {
    Rule open = notation_open_string(grammar);
    return is_json(grammar) ? GRAMMAR_SEQUENCE(grammar, open, rest)
                            : GRAMMAR_SEQUENCE(grammar, open, rest, notation_close_string(grammar));
}

/* Frees `allowed`. */
static Rule text_among(Grammar *grammar, Automaton allowed, const Automaton *texts, int32_t max_length,
                       bool any_characters) {
    Automaton copy = {0};
    automaton_append(&copy, texts);
    automaton_intersect(&allowed, copy, &grammar->budget);
    Rule rule = grammar_bounded_text(grammar, RULE_TEXT, &allowed, max_length, any_characters);
    automaton_free(&allowed);
    return rule;
}

Rule notation_string_rest(Grammar *grammar, const Automaton *texts, int32_t max_length, bool any_characters) {
    if (is_json(grammar))
        return grammar_bounded_text(grammar, RULE_STRING, texts, max_length, any_characters);
    Automaton unmarked = automaton_of_known_regex(MARK_START_REGEX, &grammar->budget);
    automaton_complement(&unmarked, &grammar->budget);
    return text_among(grammar, unmarked, texts, max_length, any_characters);
}

bool notation_is_string_rest(const Grammar *grammar, Rule rule) {
    return grammar->definitions[rule].kind == (is_json(grammar) ? RULE_STRING : RULE_TEXT);
}

/* ---- Keys */

const char *notation_key_quote(const Grammar *grammar) {
    return is_json(grammar) ? "\"" : "";
}

Rule notation_key_rest(Grammar *grammar, const Automaton *keys, int32_t max_length, bool any_characters) {
    if (is_json(grammar))
        return notation_string_rest(grammar, keys, max_length, any_characters);
    return text_among(grammar, automaton_of_known_regex(BARE_KEY, &grammar->budget), keys, max_length, false);
}

/* A key that could not stand bare is written as a string. False if it cannot be one either. */
static bool append_text(Buffer *spelling, Span text, bool is_key) {
    bool is_bare = is_key && text.length > 0 && strcspn(text.data, NOT_IN_BARE_KEY) == text.length;
    buffer_append_string(spelling, is_bare ? "" : GEMMA_QUOTE);
    buffer_append_span(spelling, text);
    buffer_append_string(spelling, is_bare ? "" : GEMMA_QUOTE);
    return !memmem(text.data, text.length, MARK_START, strlen(MARK_START));
}

Rule notation_named_key_rest(Grammar *grammar, const char *name) {
    AUTO_BUFFER text = {0};
    if (!is_json(grammar))
        return append_text(&text, span_of_string(name), true) ? grammar_literal(grammar, text.data) : NEVER;
    json_auto_t *key = json_string(name);
    buffer_append_json(&text, key);
    return grammar_bytes(grammar, text.data + 1);
}

/* ---- Listed values */

/* With as few digits as keep its numbers the same. */
static void append_json(Buffer *spelling, const json_t *value, size_t flags) {
    AUTO_FREE char *brief = json_dumps(value, flags | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    AUTO_FREE char *exact = json_dumps(value, flags | JSON_ENCODE_ANY);
    json_auto_t *read_back = json_loads(brief, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    buffer_append_string(spelling, json_equal(read_back, value) ? brief : exact);
}

static bool append_gemma(Buffer *spelling, json_t *value) {
    if (json_is_string(value))
        return append_text(spelling, span_of_json(value), false);
    if (!json_is_array(value) && !json_is_object(value)) {
        append_json(spelling, value, 0);
        return true;
    }
    bool is_spelt = true;
    const char *key, *separator = "";
    json_t *member;
    buffer_append_byte(spelling, json_is_array(value) ? '[' : '{');
    for (size_t i = 0; i < json_array_size(value); i++) {
        buffer_append_string(spelling, i > 0 ? "," : "");
        is_spelt &= append_gemma(spelling, json_array_get(value, i));
    }
    json_object_foreach (value, key, member) {
        buffer_append_string(spelling, separator);
        is_spelt &= append_text(spelling, span_of_string(key), true);
        buffer_append_byte(spelling, ':');
        is_spelt &= append_gemma(spelling, member);
        separator = ",";
    }
    buffer_append_byte(spelling, json_is_array(value) ? ']' : '}');
    return is_spelt;
}

static void add_spelling(Grammar *grammar, json_t *spellings, json_t *value, size_t flags) {
    AUTO_BUFFER text = {0};
    if (is_json(grammar))
        append_json(&text, value, flags);
    if (is_json(grammar) || append_gemma(&text, value))
        json_array_append_new(spellings, json_stringn(text.data, text.length));
    budget_spend(&grammar->budget, 128 + 4 * text.length);
}

json_t *notation_spellings(Grammar *grammar, const json_t *values) {
    json_t *spellings = json_array();
    for (size_t i = 0; i < json_array_size(values) && !budget_is_spent(&grammar->budget); i++) {
        json_t *value = json_array_get(values, i);
        if (is_json(grammar) && (json_is_array(value) || json_is_object(value)))
            add_spelling(grammar, spellings, value, 0); /* with a space after each comma and colon */
        add_spelling(grammar, spellings, value, JSON_COMPACT);
    }
    return spellings;
}

Rule notation_spelt(Grammar *grammar, const Automaton *spellings) {
    static const char *const marks[] = {GEMMA_QUOTE, NULL};
    return is_json(grammar) ? grammar_text(grammar, spellings)
                            : grammar_marked_text(grammar, spellings, marks);
}
