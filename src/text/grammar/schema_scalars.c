/* The keywords of strings and numbers, and lists of allowed values. */
#include <math.h>
#include <stdlib.h>

#include "text/grammar/schema.h"

/* The values of enum that const allows too, or NULL where the schema has neither. */
static json_t *listed_values(const json_t *schema, Budget *budget) {
    json_t *only = json_object_get(schema, "const"), *values = json_member(schema, "enum");
    if (!only)
        return json_incref(values);
    bool listed = !values;
    for (size_t i = 0; i < json_array_size(values) && budget_spend(budget, 4 + json_string_length(only) / 64);
         i++)
        listed |= json_equal(json_array_get(values, i), only);
    return listed ? json_pack("[O]", only) : json_array();
}

/* The automaton of the strings in a list. */
static Automaton automaton_of_list(const json_t *list, Budget *budget) {
    AUTO_FREE Span *words = allocate(json_array_size(list), sizeof *words);
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_is_string(json_array_get(list, i)))
            words[count++] = span_of_json(json_array_get(list, i));
    return automaton_of_words(words, count, budget);
}

/* Large schemas repeat a few kinds of string and number. This is where the rule of one is kept: NEVER at
 * first. */
static json_t *remembered_rule(Compiler *compiler, const json_t *schema, int types) {
    json_auto_t *assertions = schema_assertions(schema, types);
    AUTO_FREE char *dump = json_dumps(assertions, JSON_COMPACT);
    AUTO_FREE char *key = string_format("%d%s", types, dump);
    budget_spend(&compiler->grammar->budget, strlen(key));
    if (!json_object_get(compiler->scalars, key))
        json_object_set_new(compiler->scalars, key, json_integer(NEVER));
    return json_object_get(compiler->scalars, key);
}

/* ---- Strings */

typedef struct Strings {
    Automaton automaton;
    int32_t max_length;
    bool any_characters;
} Strings;

static void strings_free(Strings *strings) {
    automaton_free(&strings->automaton);
}

static void narrow(Strings *strings, Automaton other, Budget *budget) {
    automaton_intersect(&strings->automaton, other, budget);
    strings->any_characters = false;
}

static bool read_strings(Compiler *compiler, const json_t *schema, Strings *strings) {
    Budget *budget = &compiler->grammar->budget;
    Range length = schema_counts(schema, "minLength", "maxLength");
    *strings = (Strings){automaton_of_length(length.low, budget), length.high, true};
    if (length.low > 0 && !schema_check_budget(compiler, "minLength"))
        return false;

    const StringFormat *format = schema_find_format(json_member_string(schema, "format"));
    if (format) {
        if (!format->regex)
            return refuse(compiler, "format", "\"%s\" cannot be enforced", format->name);
        narrow(strings, automaton_of_known_regex(format->regex, budget), budget);
        strings->max_length = MIN(strings->max_length, format->max_length);
        if (!schema_check_budget(compiler, "format"))
            return false;
    }

    const json_t *pattern = json_member(schema, "pattern");
    if (!pattern)
        return true;
    Automaton matches;
    Error problem;
    if (!automaton_of_regex(span_of_json(pattern), false, &matches, budget, &problem))
        return refuse(compiler, "pattern", "%s", problem.message);
    narrow(strings, matches, budget);
    return schema_check_budget(compiler, "pattern");
}

bool schema_string_rest(Compiler *compiler, const json_t *schema, Rule *rule) {
    Grammar *grammar = compiler->grammar;
    json_t *remembered = remembered_rule(compiler, schema, TYPE_STRING);
    if (json_integer_value(remembered) == NEVER) {
        CLEANUP(strings_free) Strings strings = {0};
        if (!read_strings(compiler, schema, &strings))
            return false;
        json_auto_t *values = listed_values(schema, &grammar->budget);
        if (values)
            narrow(&strings, automaton_of_list(values, &grammar->budget), &grammar->budget);
        json_integer_set(remembered, grammar_string_rest(grammar, &strings.automaton, strings.max_length,
                                                         strings.any_characters));
    }
    *rule = json_integer_value(remembered);
    return true;
}

/* ---- Numbers */

static long double exact_value(const json_t *number) {
    return json_is_integer(number) ? (long double)json_integer_value(number) : json_real_value(number);
}

/* The tighter of two keywords. `side` is 1 for a minimum and -1 for a maximum. */
static NumberBound read_bound(const json_t *schema, const char *inclusive, const char *exclusive, int side) {
    const json_t *closed = json_member(schema, inclusive), *open = json_member(schema, exclusive);
    /* In draft 4 and OpenAPI 3.0, the second keyword is a flag on the first. */
    NumberBound bound = {closed ? exact_value(closed) : -side * (long double)INFINITY, json_is_true(open)};
    if (json_is_number(open) && side * exact_value(open) >= side * bound.value)
        bound = (NumberBound){exact_value(open), true};
    return bound;
}

static bool read_limits(Compiler *compiler, const json_t *schema, NumberLimits *limits) {
    const json_t *multiple = json_member(schema, "multipleOf");
    *limits = (NumberLimits){.minimum = read_bound(schema, "minimum", "exclusiveMinimum", 1),
                             .maximum = read_bound(schema, "maximum", "exclusiveMaximum", -1),
                             .multiple = json_number_value(multiple)};
    return !multiple || limits->multiple > 0 || refuse(compiler, "multipleOf", "it must be above zero");
}

bool schema_number(Compiler *compiler, const json_t *schema, bool integer, Rule *rule) {
    json_t *remembered = remembered_rule(compiler, schema, integer ? TYPE_INTEGER : TYPE_NUMBER);
    if (json_integer_value(remembered) == NEVER) {
        NumberLimits limits;
        if (!read_limits(compiler, schema, &limits))
            return false;
        limits.integer = integer;
        AUTO_AUTOMATON numbers = automaton_of_numbers(limits, &compiler->grammar->budget);
        if (limits.multiple != 0 && !schema_check_budget(compiler, "multipleOf"))
            return false;
        json_integer_set(remembered, grammar_text(compiler->grammar, &numbers));
    }
    *rule = json_integer_value(remembered);
    return true;
}

/* ---- Lists of values */

static bool strings_include(const Strings *strings, Span text) {
    int32_t length = 0;
    for (size_t at = 0; at < text.length; at++)
        length += !utf8_is_continuation(text.data[at]);
    return length <= strings->max_length && automaton_accepts(&strings->automaton, text);
}

static bool limits_include(const NumberLimits *limits, long double value) {
    double quotient = limits->multiple != 0 ? (double)value / limits->multiple : 0;
    return (limits->minimum.exclusive ? value > limits->minimum.value : value >= limits->minimum.value) &&
           (limits->maximum.exclusive ? value < limits->maximum.value : value <= limits->maximum.value) &&
           quotient == floor(quotient);
}

/* Appends the value's text, with as few digits as keep its numbers the same. */
static void append_spelling(json_t *spellings, const json_t *value, size_t flags, Budget *budget) {
    AUTO_FREE char *brief = json_dumps(value, flags | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    AUTO_FREE char *exact = json_dumps(value, flags | JSON_ENCODE_ANY);
    json_auto_t *read_back = json_loads(brief, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    json_array_append_new(spellings, json_string(json_equal(read_back, value) ? brief : exact));
    budget_spend(budget, 128 + 4 * strlen(exact));
}

bool schema_enum(Compiler *compiler, const json_t *schema, Rule *rule) {
    Budget *budget = &compiler->grammar->budget;
    const char *keyword = json_object_get(schema, "const") ? "const" : "enum";
    int types = schema_declared_types(schema);
    CLEANUP(strings_free) Strings strings = {0};
    NumberLimits limits = {0};
    if ((types & TYPE_STRING && !read_strings(compiler, schema, &strings)) ||
        (types & TYPE_NUMBER && !read_limits(compiler, schema, &limits)))
        return false;

    json_auto_t *values = listed_values(schema, budget), *spellings = json_array();
    int constrained = schema_hinted_types(schema);
    for (size_t i = 0; i < json_array_size(values); i++) {
        const json_t *value = json_array_get(values, i);
        if (!budget_spend(budget, 4 + json_string_length(value)))
            break;
        int type = schema_type_of(value) & types;
        if (!type || (type == TYPE_STRING && !strings_include(&strings, span_of_json(value))) ||
            (type & TYPE_NUMBER && !limits_include(&limits, exact_value(value))))
            continue;
        if (type & (TYPE_ARRAY | TYPE_OBJECT)) {
            if (type & constrained)
                return refuse(compiler, keyword,
                              "listed arrays and objects cannot be checked against other keywords");
            append_spelling(spellings, value, 0, budget); /* with a space after each comma and colon */
        }
        append_spelling(spellings, value, JSON_COMPACT, budget);
    }
    AUTO_AUTOMATON texts = automaton_of_list(spellings, budget);
    *rule = grammar_text(compiler->grammar, &texts);
    return schema_check_budget(compiler, keyword);
}
