/* Reasoning about schemas: what a $ref names, what two demand together, and whether two exclude each other.
 */
#include <ctype.h>
#include <stdlib.h>

#include "text/grammar/schema.h"

enum {
    MAX_EXCLUSION_DEPTH = 6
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

/* ---- Merging */

/* Keywords whose meaning depends on their neighbours, and would change if those came from another schema. */
static const char *const families[][4] = {
    {"properties", "additionalProperties"},
    {"items", "prefixItems", "additionalItems"},
};

static const char *family_member(const json_t *schema, const char *const *family) {
    while (*family && !json_member(schema, *family))
        family++;
    return *family;
}

bool schema_merge(Compiler *compiler, const char *keyword, json_t *merged, const json_t *other) {
    if (json_is_false(other))
        json_object_set_new(merged, "type", json_array());
    if (json_is_boolean(other))
        return true;
    if (!json_is_object(other))
        return refuse(compiler, keyword, "a schema must be an object or a boolean");
    if (!schema_check_keywords(compiler, other))
        return false;
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (family_member(merged, families[i]) && family_member(other, families[i]))
            return refuse(compiler, keyword, "schemas with \"%s\" and \"%s\" cannot be combined",
                          family_member(merged, families[i]), family_member(other, families[i]));

    json_auto_t *added = schema_assertions(other, TYPE_ANY);
    const char *name;
    json_t *value;
    json_object_foreach (added, name, value) {
        json_t *present = json_object_get(merged, name);
        budget_spend(&compiler->grammar->budget, 64 +
                                                     8 * (json_array_size(present) + json_array_size(value)) +
                                                     json_string_length(value) / 64);
        if (!present) {
            json_object_set(merged, name, value);
        } else if (strcmp(name, "type") == 0) {
            int both = schema_declared_types(merged) & schema_declared_types(other);
            json_object_set_new(merged, name, schema_type_list(both));
        } else if (strcmp(name, "required") == 0) {
            json_t *both = json_copy(present);
            json_array_extend(both, value);
            json_object_set_new(merged, name, both);
        } else if (json_is_array(value) || json_is_object(value) || !json_equal(present, value)) {
            return refuse(compiler, keyword, "schemas that both have \"%s\" cannot be combined", name);
        }
    }
    return schema_check_budget(compiler, keyword);
}

/* ---- Exclusion */

static size_t value_count(const json_t *schema) {
    return json_object_get(schema, "const") ? 1 : json_array_size(json_object_get(schema, "enum"));
}

static const json_t *value_at(const json_t *schema, size_t index) {
    const json_t *only = json_object_get(schema, "const");
    return only ? only : json_array_get(json_object_get(schema, "enum"), index);
}

/* Errs towards true, since 1 and 1.0 are equal inside arrays and objects too. */
static bool may_be_equal(const json_t *left, const json_t *right) {
    if (json_is_number(left) && json_is_number(right))
        return json_number_value(left) == json_number_value(right);
    if (json_is_array(left) || json_is_object(left))
        return json_typeof(left) == json_typeof(right);
    return json_equal(left, right);
}

static bool values_differ(Budget *budget, const json_t *left, const json_t *right) {
    size_t left_count = value_count(left), right_count = value_count(right);
    for (size_t i = 0; i < left_count; i++)
        for (size_t j = 0; j < right_count; j++)
            if (!budget_spend(budget, 8 + json_string_length(value_at(left, i)) / 64) ||
                may_be_equal(value_at(left, i), value_at(right, j)))
                return false;
    return left_count > 0 && right_count > 0;
}

/* Whether some property that `left` requires tells objects of the two apart. */
static bool property_differs(Compiler *compiler, const json_t *left, const json_t *right, int depth) {
    size_t i;
    const json_t *required = json_member(left, "required"), *item;
    json_array_foreach (required, i, item) {
        const char *name = json_string_value(item);
        if (!name || !budget_spend(&compiler->grammar->budget, 16 + json_string_length(item)))
            return false;
        const json_t *ours = json_object_get(json_member(left, "properties"), name);
        const json_t *theirs = json_object_get(json_member(right, "properties"), name);
        if (!theirs && json_is_false(json_member(right, "additionalProperties")))
            return true;
        if (ours && theirs && schema_excludes(compiler, ours, theirs, depth + 1))
            return true;
    }
    return false;
}

bool schema_excludes(Compiler *compiler, const json_t *left, const json_t *right, int depth) {
    Budget *budget = &compiler->grammar->budget;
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
    return common == TYPE_OBJECT &&
           (property_differs(compiler, left, right, depth) || property_differs(compiler, right, left, depth));
}
