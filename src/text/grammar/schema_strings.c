/* The keywords of strings. */
#include <stdlib.h>

#include "text/grammar/schema.h"

enum {
    MAX_COUNTED_LENGTH = 1024 /* that is worth a node for each character */
};

json_t *schema_remembered_rule(Compiler *compiler, const Case *plain, int types) {
    const Demand *demand = &plain->demand;
    AUTO_BUFFER key = {0};
    buffer_printf(&key, "%d", types);
    for (size_t i = 0; i < demand->schemas.count; i++) {
        json_auto_t *assertions = schema_assertions(demand->schemas.items[i], types);
        buffer_append_json(&key, assertions);
    }
    for (size_t i = 0; i < demand->denied.count; i++)
        buffer_printf(&key, " %d", demand->denied.items[i]);
    budget_spend(compiler->budget, key.length);
    if (!json_object_get(compiler->scalars, key.data))
        json_object_set_new(compiler->scalars, key.data, json_integer(NEVER));
    return json_object_get(compiler->scalars, key.data);
}

void strings_free(Strings *strings) {
    automaton_free(&strings->automaton);
}

bool strings_include(const Strings *strings, Span text) {
    int32_t length = 0;
    for (size_t at = 0; at < text.length; at++)
        length += !utf8_is_continuation(text.data[at]);
    return length <= strings->max_length && automaton_accepts(&strings->automaton, text);
}

static void narrow(Strings *strings, Automaton other, Budget *budget) {
    automaton_intersect(&strings->automaton, other, budget);
    strings->any_characters = false;
}

/* Moves a greatest length that is not too large into the automaton. */
static void count_length(Strings *strings, Budget *budget) {
    if (strings->max_length > MAX_COUNTED_LENGTH)
        return;
    automaton_subtract(&strings->automaton, automaton_of_length(strings->max_length + 1, budget), budget);
    strings->max_length = UNBOUNDED;
    strings->any_characters = false;
}

/* A format's expression has only its usual spellings, so a loose reading does without it. */
static bool read_characters(Compiler *compiler, const json_t *schema, Reading reading, Strings *strings) {
    Budget *budget = compiler->budget;
    const StringFormat *format = schema_find_format(json_member_string(schema, "format"));
    if (format && reading == READ_STRICTLY) {
        narrow(strings, automaton_of_known_regex(format->regex, budget), budget);
        strings->max_length = MIN(strings->max_length, format->max_length);
        if (!schema_check_budget(compiler, schema, "format"))
            return false;
    }
    const json_t *pattern = json_member(schema, "pattern");
    if (!pattern)
        return true;
    Automaton matches;
    Error problem;
    if (!automaton_of_regex(span_of_json(pattern), false, &matches, budget, &problem))
        return reading == READ_LOOSELY || refuse(compiler, schema, "pattern", "%s", problem.message);
    narrow(strings, matches, budget);
    return schema_check_budget(compiler, schema, "pattern");
}

bool schema_read_strings(Compiler *compiler, const Schemas *schemas, Reading reading, Strings *strings) {
    Range length = schemas_counts(schemas, "minLength", "maxLength");
    *strings = (Strings){automaton_of_length(length.low, compiler->budget), length.high, true};
    if (length.low > 0 && !schema_check_budget(compiler, schemas_having(schemas, "minLength"), "minLength"))
        return false;
    for (size_t i = 0; i < schemas->count; i++)
        if (!read_characters(compiler, schemas->items[i], reading, strings))
            return false;
    return true;
}

static bool remove_vetoed(Compiler *compiler, const Schemas *veto, Strings *strings) {
    Budget *budget = compiler->budget;
    AUTO_STRINGS vetoed = {0};
    if (!schema_read_strings(compiler, veto, READ_LOOSELY, &vetoed))
        return false;
    const json_t *listing = schemas_with_list(veto);
    if (listing) {
        json_auto_t *values = json_array();
        for (size_t i = 0; i < schema_list_size(listing) && budget_spend(budget, 8); i++)
            json_array_append(values, (json_t *)schema_list_item(listing, i));
        narrow(&vetoed, automaton_of_list(values, budget), budget);
    }
    if (vetoed.max_length < strings->max_length)
        count_length(&vetoed, budget);
    automaton_complement(&vetoed.automaton, budget);
    narrow(strings, automaton_take(&vetoed.automaton), budget);
    return schema_check_budget(compiler, NULL, NULL);
}

static bool strings_of_case(Compiler *compiler, const Case *plain, Strings *strings) {
    if (schemas_with_list(&plain->demand.schemas)) {
        json_auto_t *values = json_array();
        if (!schema_listed_values(compiler, plain, values))
            return false;
        *strings = (Strings){automaton_of_list(values, compiler->budget), UNBOUNDED, false};
        return true;
    }
    AUTO_VETOES vetoes = {0};
    if (!schema_read_strings(compiler, &plain->demand.schemas, READ_STRICTLY, strings) ||
        !schema_find_vetoes(compiler, plain, TYPE_STRING, &vetoes))
        return false;
    for (size_t i = 0; i < vetoes.count; i++)
        if (!remove_vetoed(compiler, &vetoes.items[i].demand.schemas, strings))
            return false;
    return true;
}

bool schema_strings_of_cases(Compiler *compiler, const Cases *cases, Strings *strings) {
    Budget *budget = compiler->budget;
    for (size_t i = 0; i < cases->count; i++) {
        if (!(cases->items[i].types & TYPE_STRING))
            continue;
        bool is_first = !strings->automaton.nodes;
        AUTO_STRINGS more = {0};
        if (!strings_of_case(compiler, &cases->items[i], is_first ? strings : &more))
            return false;
        if (is_first)
            continue;
        if (more.max_length != strings->max_length) {
            count_length(strings, budget);
            count_length(&more, budget);
        }
        automaton_unite(&strings->automaton, automaton_take(&more.automaton), budget);
        strings->max_length = MIN(strings->max_length, more.max_length);
        strings->any_characters = false;
    }
    if (!strings->automaton.nodes)
        *strings = (Strings){automaton_of_list(NULL, budget), 0, false};
    return true;
}

bool schema_string_rest(Compiler *compiler, const Case *plain, Rule *rule) {
    json_t *remembered = schema_remembered_rule(compiler, plain, TYPE_STRING);
    if (json_integer_value(remembered) == NEVER) {
        AUTO_STRINGS strings = {0};
        if (!strings_of_case(compiler, plain, &strings))
            return false;
        json_integer_set(remembered, notation_string_rest(compiler->grammar, &strings.automaton,
                                                          strings.max_length, strings.any_characters));
    }
    *rule = json_integer_value(remembered);
    return true;
}
