/* The walk over a schema: a rule for each demand and each of its cases, and the choice among types. */
#include "text/grammar/schema.h"

#include <stdlib.h>

enum {
    NO_RULE = -1
};

int schema_case_types(const Case *plain) {
    const Schemas *schemas = &plain->demand.schemas;
    int hinted = 0;
    for (size_t i = 0; i < schemas->count; i++) {
        if (json_member(schemas->items[i], "type") || schema_has_list(schemas->items[i]))
            return plain->types;
        hinted |= schema_hinted_types(schemas->items[i]);
    }
    return hinted ? hinted : TYPE_ANY;
}

/* A rule that is `text`, unless a veto may match that word. */
static bool compile_word(Compiler *compiler, const Case *plain, int type, const char *text,
                         IntList *options) {
    json_auto_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
    AUTO_VETOES vetoes = {0};
    if (!schema_find_vetoes(compiler, plain, type, &vetoes))
        return false;
    for (size_t i = 0; i < vetoes.count; i++)
        if (schemas_list(&vetoes.items[i].demand.schemas, value, compiler->budget))
            return true;
    int_list_append(options, grammar_bytes(compiler->grammar, text));
    return true;
}

static bool compile_types(Compiler *compiler, const Case *plain, Rule *rule) {
    Grammar *grammar = compiler->grammar;
    int types = schema_case_types(plain);
    AUTO_INTS options = {0};
    Rule rules[] = {NEVER, NEVER, NEVER, NEVER};
    if ((types & TYPE_NULL && !compile_word(compiler, plain, TYPE_NULL, "null", &options)) ||
        (types & TYPE_BOOLEAN && !compile_word(compiler, plain, TYPE_BOOLEAN, "true", &options)) ||
        (types & TYPE_BOOLEAN && !compile_word(compiler, plain, TYPE_BOOLEAN, "false", &options)) ||
        (types & TYPE_STRING && !schema_string_rest(compiler, plain, &rules[0])) ||
        (types & TYPE_NUMBER && !schema_number(compiler, plain, &rules[1])) ||
        (types & TYPE_ARRAY && !schema_array(compiler, plain, &rules[2])) ||
        (types & TYPE_OBJECT && !schema_object(compiler, plain, &rules[3])))
        return false;
    if (types & TYPE_STRING)
        rules[0] = notation_quote(grammar, rules[0]);
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (rules[i] != NEVER)
            int_list_append(&options, rules[i]);
    *rule = grammar_choice(grammar, options.items, options.count);
    return true;
}

static bool compile_list(Compiler *compiler, const Case *plain, Rule *rule) {
    json_auto_t *values = json_array();
    if (!schema_listed_values(compiler, plain, values))
        return false;
    AUTO_AUTOMATON texts = automaton_of_spellings(compiler->grammar, values);
    *rule = notation_spelt(compiler->grammar, &texts);
    const json_t *schema = schemas_with_list(&plain->demand.schemas);
    return schema_check_budget(compiler, schema, json_object_get(schema, "const") ? "const" : "enum");
}

/* The place in `compiler->rules` of a demand, or of the case that has it. */
static size_t number_of(Compiler *compiler, const Demand *demand, bool is_case) {
    AUTO_BUFFER key = {0};
    buffer_append(&key, (int32_t[]){is_case, demand->schemas.count}, 2 * sizeof(int32_t));
    buffer_append(&key, demand->schemas.items, demand->schemas.count * sizeof(json_t *));
    buffer_append(&key, demand->denied.items, demand->denied.count * sizeof(int32_t));
    budget_spend(compiler->budget, 32 + key.length);
    size_t number = interner_add(&compiler->demands, key.data, key.length);
    if (number == compiler->rules.count)
        int_list_append(&compiler->rules, NO_RULE);
    return number;
}

static bool compile_case(Compiler *compiler, const Case *plain, Rule *rule) {
    const Demand *demand = &plain->demand;
    if (demand->schemas.count + demand->denied.count == 0) {
        *rule = grammar_any_value(compiler->grammar);
        return true;
    }
    size_t number = number_of(compiler, demand, true);
    *rule = compiler->rules.items[number];
    if (*rule != NO_RULE)
        return true;
    /* Only through an array or an object can a schema come back to itself. */
    Rule forward = plain->types & (TYPE_ARRAY | TYPE_OBJECT) ? grammar_forward(compiler->grammar) : NO_RULE;
    compiler->rules.items[number] = forward;
    if (!(schemas_with_list(&demand->schemas) ? compile_list : compile_types)(compiler, plain, rule))
        return false;
    if (forward != NO_RULE)
        grammar_define(compiler->grammar, forward, *rule);
    compiler->rules.items[number] = *rule;
    return true;
}

bool schema_compile(Compiler *compiler, const Demand *demand, Rule *rule) {
    size_t number = number_of(compiler, demand, false);
    const json_t *first = demand->schemas.count > 0 ? demand->schemas.items[0] : compiler->root;
    *rule = compiler->rules.items[number];
    if (*rule != NO_RULE)
        return schema_check_budget(compiler, first, NULL);
    if (++compiler->depth > MAX_SCHEMA_DEPTH)
        return refuse(compiler, first, NULL, "is nested too deeply");

    AUTO_CASES cases = {0};
    Suspect suspect = {0};
    if (!schema_expand(compiler, demand, &cases, &suspect))
        return false;
    AUTO_FREE Rule *options = allocate(cases.count, sizeof *options);
    for (size_t i = 0; i < cases.count; i++)
        if (!compile_case(compiler, &cases.items[i], &options[i]))
            return false;
    compiler->depth--;
    compiler->rules.items[number] = suspect.rule = *rule =
        grammar_choice(compiler->grammar, options, cases.count);

    /* Together with other schemas, having no value may be just what is meant. */
    if (suspect.schema && demand->schemas.count == 1 && demand->denied.count == 0) {
        compiler->suspects = array_reserve(compiler->suspects, &compiler->suspect_capacity,
                                           compiler->suspect_count + 1, sizeof suspect);
        compiler->suspects[compiler->suspect_count++] = suspect;
    }
    return true;
}

/* Leaving out such a part in silence would hide a mistake in the schema, or a limit of ours. */
static bool check_suspects(Compiler *compiler) {
    for (size_t i = 0; i < compiler->suspect_count; i++) {
        const Suspect *suspect = &compiler->suspects[i];
        if (!compiler->grammar->definitions[suspect->rule].productive)
            return refuse(compiler, suspect->schema, suspect->keyword, "%s",
                          strcmp(suspect->keyword, "oneOf") == 0
                              ? "no value was found that matches only one alternative; use anyOf"
                              : "no value was found that satisfies it");
    }
    return true;
}

static void compiler_free(Compiler *compiler) {
    interner_free(&compiler->demands);
    int_list_free(&compiler->rules);
    json_decref(compiler->scalars);
    for (size_t i = 0; i < interner_count(&compiler->groups); i++) {
        if (compiler->vetoes[i])
            cases_free(compiler->vetoes[i]);
        free(compiler->vetoes[i]);
    }
    free(compiler->vetoes);
    interner_free(&compiler->groups);
    interner_free(&compiler->rewritten);
    json_decref(compiler->rewrites);
    for (size_t i = 0; i < json_object_size(compiler->pattern_numbers); i++)
        automaton_free(&compiler->patterns[i]);
    free(compiler->patterns);
    json_decref(compiler->pattern_numbers);
    free(compiler->suspects);
}

bool grammar_schema(Grammar *grammar, const json_t *schema, const json_t *root, Rule *rule, Error *error) {
    CLEANUP(compiler_free)
    Compiler compiler = {.grammar = grammar,
                         .budget = &grammar->budget,
                         .root = root,
                         .error = error,
                         .scalars = json_object(),
                         .rewrites = json_array(),
                         .pattern_numbers = json_object()};
    AUTO_DEMAND demand = {0};
    schemas_add(&compiler, &demand.schemas, schema);
    Rule first = grammar->rule_count;
    bool compiled = schema_compile(&compiler, &demand, rule);
    grammar_settle(grammar, first);
    if (!compiled)
        return false;
    if (budget_is_spent(&grammar->budget))
        return fail(error, ERROR_INVALID, "the schema is too large or too complex to enforce");
    return check_suspects(&compiler) && (grammar->definitions[*rule].productive ||
                                         fail(error, ERROR_INVALID, "no value satisfies the schema"));
}
