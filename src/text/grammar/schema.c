/* The walk over a schema: references, alternatives, and the choice among types. */
#include "text/grammar/schema.h"

#include <stdio.h>

enum {
    MAX_SCHEMA_DEPTH = 128, /* following references */
    SCHEMA_COST = 256,
};

/* A copy of the schema's assertions without one of them. */
static json_t *siblings_of(const json_t *schema, const char *keyword) {
    json_t *siblings = schema_assertions(schema, TYPE_ANY);
    json_object_del(siblings, keyword);
    return siblings;
}

/* Whether the siblings of a $ref demand nothing that its target does not. */
static bool adds_nothing(const json_t *siblings, const json_t *target) {
    if (json_object_size(siblings) != 1 || !json_member(siblings, "type"))
        return json_object_size(siblings) == 0;
    return (schema_declared_types(target) & ~schema_declared_types(siblings)) == 0 &&
           !json_member(target, "nullable");
}

static bool compile_target(Compiler *compiler, const char *reference, const json_t *target, Rule *rule) {
    Buffer outer = compiler->pointer;
    compiler->pointer = (Buffer){0};
    buffer_append_string(&compiler->pointer, reference);
    bool compiled = schema_compile(compiler, target, rule);
    buffer_free(&compiler->pointer);
    compiler->pointer = outer;
    return compiled;
}

static bool compile_reference(Compiler *compiler, const json_t *schema, Rule *rule) {
    const char *reference = json_member_string(schema, "$ref");
    budget_spend(&compiler->grammar->budget, strlen(reference));
    const json_t *target = schema_resolve(compiler->root, reference);
    if (!target)
        return refuse(compiler, "$ref", "\"%.200s\" is not a JSON pointer to a part of this schema",
                      reference);
    json_auto_t *siblings = siblings_of(schema, "$ref");
    if (!adds_nothing(siblings, target))
        return schema_merge(compiler, "$ref", siblings, target) &&
               compile_target(compiler, reference, siblings, rule);

    const json_t *known = json_object_get(compiler->referenced, reference);
    if (known) {
        *rule = json_integer_value(known);
        return true;
    }
    Rule forward = grammar_forward(compiler->grammar);
    json_object_set_new(compiler->referenced, reference, json_integer(forward));
    if (!compile_target(compiler, reference, target, rule))
        return false;
    grammar_define(compiler->grammar, forward, *rule);
    return true;
}

/* One schema of the list under `keyword`, together with the keywords beside that list. */
static bool compile_branch(Compiler *compiler, const json_t *schema, const char *keyword, size_t index,
                           Rule *rule) {
    const json_t *branch = json_array_get(json_member(schema, keyword), index);
    json_auto_t *merged = siblings_of(schema, keyword);
    bool alone = json_object_size(merged) == 0;
    char name[24];
    snprintf(name, sizeof name, "%zu", index);
    return (alone || schema_merge(compiler, keyword, merged, branch)) &&
           schema_compile_at(compiler, alone ? branch : merged, keyword, name, rule);
}

static bool compile_all_of(Compiler *compiler, const json_t *schema, Rule *rule) {
    const json_t *branches = json_member(schema, "allOf");
    if (json_array_size(branches) == 1)
        return compile_branch(compiler, schema, "allOf", 0, rule);
    json_auto_t *merged = siblings_of(schema, "allOf");
    for (size_t i = 0; i < json_array_size(branches); i++)
        if (!schema_merge(compiler, "allOf", merged, json_array_get(branches, i)))
            return false;
    return schema_compile(compiler, merged, rule);
}

static bool compile_any_of(Compiler *compiler, const json_t *schema, const char *keyword, Rule *rule) {
    size_t count = json_array_size(json_member(schema, keyword));
    if (count > MAX_ALTERNATIVES)
        return refuse(compiler, keyword, "it has more than %d alternatives", MAX_ALTERNATIVES);
    AUTO_FREE Rule *options = allocate(count, sizeof *options);
    for (size_t i = 0; i < count; i++)
        if (!compile_branch(compiler, schema, keyword, i, &options[i]))
            return false;
    *rule = grammar_choice(compiler->grammar, options, count);
    return true;
}

/* Where no value can satisfy two alternatives, oneOf is anyOf. */
static bool compile_one_of(Compiler *compiler, const json_t *schema, Rule *rule) {
    if (!compile_any_of(compiler, schema, "oneOf", rule))
        return false;
    const json_t *branches = json_member(schema, "oneOf");
    for (size_t i = 0; i < json_array_size(branches); i++)
        for (size_t j = 0; j < i; j++)
            if (!schema_excludes(compiler, json_array_get(branches, j), json_array_get(branches, i), 0))
                return schema_check_budget(compiler, "oneOf") &&
                       refuse(compiler, "oneOf", "alternatives %zu and %zu may overlap; use anyOf", j, i);
    return true;
}

static bool compile_types(Compiler *compiler, const json_t *schema, Rule *rule) {
    Grammar *grammar = compiler->grammar;
    /* Whoever gives "properties" and no type expects an object, though any number would be valid. */
    int types = json_member(schema, "type") ? schema_declared_types(schema) : schema_hinted_types(schema);
    if (types == 0) {
        *rule = json_member(schema, "type") ? NEVER : grammar_any_value(grammar);
        return true;
    }

    Rule number = NEVER, string = NEVER, array = NEVER, object = NEVER;
    if ((types & TYPE_NUMBER && !schema_number(compiler, schema, !(types & TYPE_FRACTION), &number)) ||
        (types & TYPE_STRING && !schema_string_rest(compiler, schema, &string)) ||
        (types & TYPE_ARRAY && !schema_array(compiler, schema, &array)) ||
        (types & TYPE_OBJECT && !schema_object(compiler, schema, &object)))
        return false;
    const Rule candidates[] = {
        types & TYPE_NULL ? grammar_bytes(grammar, "null") : NEVER,
        types & TYPE_BOOLEAN ? grammar_bytes(grammar, "true") : NEVER,
        types & TYPE_BOOLEAN ? grammar_bytes(grammar, "false") : NEVER,
        types & TYPE_STRING ? GRAMMAR_SEQUENCE(grammar, grammar_bytes(grammar, "\""), string) : NEVER,
        number,
        array,
        object,
    };
    AUTO_INTS options = {0};
    for (size_t i = 0; i < COUNT_OF(candidates); i++)
        if (candidates[i] != NEVER)
            int_list_append(&options, candidates[i]);
    *rule = grammar_choice(grammar, options.items, options.count);
    return true;
}

static bool compile_keywords(Compiler *compiler, const json_t *schema, Rule *rule) {
    if (json_member(schema, "$ref"))
        return compile_reference(compiler, schema, rule);
    if (json_member(schema, "allOf"))
        return compile_all_of(compiler, schema, rule);
    if (json_member(schema, "anyOf"))
        return compile_any_of(compiler, schema, "anyOf", rule);
    if (json_member(schema, "oneOf"))
        return compile_one_of(compiler, schema, rule);
    if (json_member(schema, "enum") || json_object_get(schema, "const"))
        return schema_enum(compiler, schema, rule);
    return compile_types(compiler, schema, rule);
}

static bool refuse_schema(const Compiler *compiler, const char *problem) {
    return fail(compiler->error, ERROR_INVALID, "the schema at %.400s %s", compiler->pointer.data, problem);
}

bool schema_compile(Compiler *compiler, const json_t *schema, Rule *rule) {
    Grammar *grammar = compiler->grammar;
    if (!budget_spend(&grammar->budget, SCHEMA_COST))
        return refuse_schema(compiler, "makes the whole too large or too complex to enforce");
    if (json_is_boolean(schema)) {
        *rule = json_is_true(schema) ? grammar_any_value(grammar) : NEVER;
        return true;
    }
    if (!json_is_object(schema))
        return refuse_schema(compiler, "must be an object or a boolean");
    if (++compiler->depth > MAX_SCHEMA_DEPTH)
        return refuse_schema(compiler, "is nested too deeply");
    if (!schema_check_keywords(compiler, schema) || !compile_keywords(compiler, schema, rule))
        return false;
    compiler->depth--;
    if (json_is_true(json_member(schema, "nullable")))
        *rule = GRAMMAR_CHOICE(grammar, grammar_bytes(grammar, "null"), *rule);
    return true;
}

bool schema_compile_at(Compiler *compiler, const json_t *schema, const char *keyword, const char *name,
                       Rule *rule) {
    size_t length = compiler->pointer.length;
    schema_pointer_append(&compiler->pointer, keyword);
    if (name)
        schema_pointer_append(&compiler->pointer, name);
    bool compiled = schema_compile(compiler, schema, rule);
    buffer_truncate(&compiler->pointer, length);
    return compiled;
}

bool grammar_schema(Grammar *grammar, const json_t *schema, const json_t *root, Rule *rule, Error *error) {
    json_auto_t *referenced = json_object(), *scalars = json_object();
    Compiler compiler = {
        .grammar = grammar, .root = root, .referenced = referenced, .scalars = scalars, .error = error};
    Rule first = grammar->rule_count;
    bool compiled = compile_target(&compiler, "#", schema, rule);
    grammar_settle(grammar, first);
    if (!compiled)
        return false;
    if (budget_is_spent(&grammar->budget))
        return fail(error, ERROR_INVALID, "the schema is too large or too complex to enforce");
    return grammar->definitions[*rule].productive ||
           fail(error, ERROR_INVALID, "no value satisfies the schema");
}
