/* Reasoning about schemas: what a $ref names, what its logical keywords come to, and whether two exclude each
 * other.
 */
#include <ctype.h>
#include <stdlib.h>

#include "text/grammar/schema.h"

enum {
    MAX_EXCLUSION_DEPTH = 6,
    MADE_COST = 256, /* of a schema that a rewrite makes */
};

/* ---- References */

static void decode_percents(const char *text, Buffer *decoded) {
    for (; *text; text++) {
        char byte = *text;
        if (byte == '%' && isxdigit((uint8_t)text[1]) && isxdigit((uint8_t)text[2])) {
            byte = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        }
        buffer_append_byte(decoded, byte);
    }
}

static const json_t *child_named(const json_t *parent, const char *name) {
    if (!json_is_array(parent))
        return json_object_get(parent, name);
    char *end;
    size_t index = strtoul(name, &end, 10);
    return isdigit((uint8_t)*name) && !*end ? json_array_get(parent, index) : NULL;
}

const json_t *schema_resolve(const json_t *root, const char *reference) {
    if (reference[0] != '#')
        return NULL;
    AUTO_BUFFER pointer = {0};
    decode_percents(reference + 1, &pointer);
    const char *at = buffer_string(&pointer);
    while (root && *at == '/') {
        AUTO_BUFFER name = {0};
        for (at++; *at && *at != '/'; at++) {
            bool escaped = at[0] == '~' && (at[1] == '0' || at[1] == '1');
            buffer_append_byte(&name, escaped ? "~/"[*++at - '0'] : *at);
        }
        root = child_named(root, buffer_string(&name));
    }
    return *at ? NULL : root;
}

/* ---- Rewriting */

static json_t *negation(json_t *schema) {
    return json_pack("{so}", "not", schema);
}

/* Each alternative, but none of the others that it may overlap. */
static json_t *exactly_one(Compiler *compiler, const json_t *alternatives) {
    size_t count = json_array_size(alternatives);
    json_t *options = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(options, json_pack("{s[O]}", "allOf", json_array_get(alternatives, i)));
    for (size_t i = 0; i < count && !budget_is_spent(compiler->budget); i++) {
        for (size_t j = 0; j < i; j++) {
            json_t *later = json_array_get(alternatives, i), *earlier = json_array_get(alternatives, j);
            if (schema_excludes(compiler, earlier, later, 0) ||
                !budget_spend(compiler->budget, 2 * MADE_COST))
                continue;
            json_array_append_new(json_member(json_array_get(options, i), "allOf"),
                                  negation(json_incref(earlier)));
            json_array_append_new(json_member(json_array_get(options, j), "allOf"),
                                  negation(json_incref(later)));
        }
    }
    return json_pack("{so}", "anyOf", options);
}

/* The two outcomes may be NULL. */
static json_t *conditional(json_t *condition, json_t *then, json_t *otherwise) {
    return json_pack("{s[{s[OO*]} {s[oO*]}]}", "anyOf", "allOf", condition, then, "allOf",
                     negation(json_incref(condition)), otherwise);
}

static void add_dependency(Compiler *compiler, const char *name, json_t *needs, json_t *parts) {
    json_auto_t *has_name = json_pack("{ss s[s]}", "type", "object", "required", name);
    if (!json_is_array(needs)) {
        json_array_append_new(parts, conditional(has_name, needs, NULL));
        return;
    }
    /* As things to avoid, dependencies do not multiply each other's cases. */
    for (size_t i = 0; i < json_array_size(needs) && budget_spend(compiler->budget, MADE_COST + strlen(name));
         i++) {
        json_t *lacking = json_copy(has_name);
        json_object_set_new(lacking, "properties",
                            json_pack("{sb}", span_of_json(json_array_get(needs, i)).data, false));
        json_array_append_new(parts, negation(lacking));
    }
}

static const char *const dependency_keywords[] = {"dependencies", "dependentRequired", "dependentSchemas"};

static json_t *rewrite(Compiler *compiler, const json_t *schema) {
    json_t *plain = schema_assertions(schema, TYPE_ANY), *parts = json_array();
    json_array_extend(parts, json_member(schema, "allOf"));
    json_object_set_new(plain, "allOf", parts);
    if (json_member(schema, "oneOf"))
        json_array_append_new(parts, exactly_one(compiler, json_member(schema, "oneOf")));
    json_t *then = json_member(schema, "then"), *otherwise = json_member(schema, "else");
    if (json_member(schema, "if") && (then || otherwise))
        json_array_append_new(parts, conditional(json_member(schema, "if"), then, otherwise));
    json_object_del(plain, "oneOf");
    json_object_del(plain, "if");
    for (size_t i = 0; i < COUNT_OF(dependency_keywords); i++) {
        const char *name;
        json_t *needs;
        json_object_foreach (json_member(schema, dependency_keywords[i]), name, needs)
            if (budget_spend(compiler->budget, MADE_COST + strlen(name)))
                add_dependency(compiler, name, needs, parts);
        json_object_del(plain, dependency_keywords[i]);
    }
    if (!json_is_true(json_member(schema, "nullable")))
        return plain;
    return json_pack("{s[o{ss}]}", "anyOf", plain, "type", "null");
}

const json_t *schema_rewrite(Compiler *compiler, const json_t *schema) {
    bool is_plain = !json_member(schema, "oneOf") && !json_member(schema, "if") &&
                    !json_is_true(json_member(schema, "nullable"));
    for (size_t i = 0; i < COUNT_OF(dependency_keywords); i++)
        is_plain &= !json_member(schema, dependency_keywords[i]);
    if (is_plain)
        return schema;
    size_t number = interner_add(&compiler->rewritten, &schema, sizeof(json_t *));
    if (number == json_array_size(compiler->rewrites))
        json_array_append_new(compiler->rewrites, rewrite(compiler, schema));
    return json_array_get(compiler->rewrites, number);
}

const json_t *schema_before_rewrite(const Compiler *compiler, const json_t *schema) {
    for (size_t i = 0, size; i < json_array_size(compiler->rewrites); i++) {
        const json_t *source = *(const json_t *const *)interner_key(&compiler->rewritten, i, &size);
        const json_t *made = json_array_get(compiler->rewrites, i);
        if (json_is_true(json_member(source, "nullable")))
            made = json_array_get(json_member(made, "anyOf"), 0);
        if (made == schema)
            return source;
    }
    return schema;
}

/* ---- Exclusion */

static bool values_differ(Budget *budget, const json_t *left, const json_t *right) {
    size_t left_count = schema_list_size(left), right_count = schema_list_size(right);
    for (size_t i = 0; i < left_count; i++)
        for (size_t j = 0; j < right_count; j++)
            if (schema_values_equal(schema_list_item(left, i), schema_list_item(right, j), budget) ||
                budget_is_spent(budget))
                return false;
    return left_count > 0 && right_count > 0;
}

/* Whether some property that `left` requires tells objects of the two apart. */
static bool property_differs(Compiler *compiler, const json_t *left, const json_t *right, int depth) {
    size_t i;
    const json_t *required = json_member(left, "required"), *item;
    json_array_foreach (required, i, item) {
        const char *name = json_string_value(item);
        if (!name || !budget_spend(compiler->budget, 16 + json_string_length(item)))
            return false;
        const json_t *ours = json_object_get(json_member(left, "properties"), name);
        const json_t *theirs = json_object_get(json_member(right, "properties"), name);
        if (!theirs && json_is_false(json_member(right, "additionalProperties")) &&
            !json_member(right, "patternProperties"))
            return true;
        if (ours && theirs && schema_excludes(compiler, ours, theirs, depth + 1))
            return true;
    }
    return false;
}

bool schema_excludes_objects(Compiler *compiler, const json_t *left, const json_t *right, int depth) {
    return property_differs(compiler, left, right, depth) || property_differs(compiler, right, left, depth);
}

bool schema_excludes(Compiler *compiler, const json_t *left, const json_t *right, int depth) {
    Budget *budget = compiler->budget;
    if (depth > MAX_EXCLUSION_DEPTH || !budget_spend(budget, 32) ||
        json_is_true(json_member(left, "nullable")) || json_is_true(json_member(right, "nullable")))
        return false;
    for (int side = 0; side < 2; side++) {
        const char *reference = json_member_string(side ? right : left, "$ref");
        if (reference)
            return budget_spend(budget, strlen(reference)) &&
                   schema_excludes(compiler, schema_resolve(compiler->root, reference), side ? left : right,
                                   depth + 1);
    }
    int common = schema_declared_types(left) & schema_declared_types(right);
    if (common == 0 || values_differ(budget, left, right))
        return true;
    return common == TYPE_OBJECT && schema_excludes_objects(compiler, left, right, depth);
}
