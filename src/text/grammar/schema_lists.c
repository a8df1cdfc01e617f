/* Lists of allowed values: "enum" and "const". */
#include <stdlib.h>

#include "text/grammar/schema.h"

bool schema_has_list(const json_t *schema) {
    return json_object_get(schema, "const") || json_member(schema, "enum");
}

size_t schema_list_size(const json_t *schema) {
    return json_object_get(schema, "const") ? 1 : json_array_size(json_object_get(schema, "enum"));
}

const json_t *schema_list_item(const json_t *schema, size_t index) {
    const json_t *only = json_object_get(schema, "const");
    return only ? only : json_array_get(json_object_get(schema, "enum"), index);
}

int schema_listed_types(const json_t *schema, size_t most) {
    int types = schema_has_list(schema) ? 0 : TYPE_ANY;
    for (size_t i = 0, count = MIN(schema_list_size(schema), most); i < count; i++)
        types |= schema_type_of(schema_list_item(schema, i));
    return types;
}

const json_t *schemas_with_list(const Schemas *schemas) {
    for (size_t i = 0; i < schemas->count; i++)
        if (schema_has_list(schemas->items[i]))
            return schemas->items[i];
    return NULL;
}

/* Unlike json_equal(), it takes 1 and 1.0 as equal. */
bool schema_values_equal(const json_t *left, const json_t *right, Budget *budget) {
    if (!right || !budget_spend(budget, 4 + json_string_length(left) / 64))
        return false;
    if (json_is_number(left) && json_is_number(right))
        return schema_exact_number(left) == schema_exact_number(right);
    if (json_typeof(left) != json_typeof(right) || json_array_size(left) != json_array_size(right) ||
        json_object_size(left) != json_object_size(right))
        return false;
    const char *key;
    json_t *item;
    size_t index;
    json_object_foreach ((json_t *)left, key, item)
        if (!budget_spend(budget, strlen(key)) ||
            !schema_values_equal(item, json_object_get(right, key), budget))
            return false;
    json_array_foreach (left, index, item)
        if (!schema_values_equal(item, json_array_get(right, index), budget))
            return false;
    return !json_is_string(left) || json_equal(left, right);
}

static bool array_has(const json_t *array, const json_t *value, Budget *budget) {
    for (size_t i = 0; i < json_array_size(array) && !budget_is_spent(budget); i++)
        if (schema_values_equal(value, json_array_get(array, i), budget))
            return true;
    return false;
}

/* `source` is an "enum" that is known to have the value, or NULL. */
static bool is_listed(const Schemas *schemas, const json_t *value, const json_t *source, Budget *budget) {
    for (size_t i = 0; i < schemas->count && budget_spend(budget, 8); i++) {
        const json_t *only = json_object_get(schemas->items[i], "const"),
                     *list = json_member(schemas->items[i], "enum");
        if ((only && !schema_values_equal(value, only, budget)) ||
            (list && list != source && !array_has(list, value, budget)))
            return false;
    }
    return true;
}

bool schemas_list(const Schemas *schemas, const json_t *value, Budget *budget) {
    return is_listed(schemas, value, NULL, budget);
}

/* Whether a value that is on the case's lists matches its other keywords. `strings` is read when first
 * needed. */
static bool check_value(Compiler *compiler, const Case *plain, Reading reading, const json_t *value,
                        Strings *strings, bool *matches) {
    const Schemas *schemas = &plain->demand.schemas;
    int type = schema_type_of(value) & plain->types;
    *matches = type != 0;
    if (type == TYPE_STRING) {
        if (!strings->automaton.nodes && !schema_read_strings(compiler, schemas, reading, strings))
            return false;
        budget_spend(compiler->budget, json_string_length(value));
        *matches = strings_include(strings, span_of_json(value));
    }
    for (size_t i = 0; i < schemas->count && type & TYPE_NUMBER && budget_spend(compiler->budget, 16); i++)
        *matches &= schema_includes_number(schemas->items[i], value, reading);
    for (size_t i = 0; i < schemas->count && type & (TYPE_ARRAY | TYPE_OBJECT) && reading == READ_STRICTLY;
         i++) {
        const json_t *listing = schemas_with_list(schemas);
        if (!budget_spend(compiler->budget, 64) || schema_hinted_types(schemas->items[i]) & type)
            return schema_check_budget(compiler, listing, NULL) &&
                   refuse(compiler, listing, json_object_get(listing, "const") ? "const" : "enum",
                          "listed arrays and objects cannot be checked against other keywords");
    }
    return true;
}

static bool remove_vetoed(Compiler *compiler, const Case *veto, json_t *values) {
    AUTO_STRINGS strings = {0};
    json_auto_t *kept = json_array();
    for (size_t i = 0; i < json_array_size(values) && budget_spend(compiler->budget, 8); i++) {
        json_t *value = json_array_get(values, i);
        bool matches = schemas_list(&veto->demand.schemas, value, compiler->budget);
        if (matches && !check_value(compiler, veto, READ_LOOSELY, value, &strings, &matches))
            return false;
        if (!matches)
            json_array_append(kept, value);
    }
    json_array_clear(values);
    json_array_extend(values, kept);
    return true;
}

bool schema_listed_values(Compiler *compiler, const Case *plain, json_t *values) {
    const json_t *schema = schemas_with_list(&plain->demand.schemas);
    const json_t *source = json_object_get(schema, "const") ? NULL : json_member(schema, "enum");
    AUTO_STRINGS strings = {0};
    for (size_t i = 0, count = schema_list_size(schema); i < count && !budget_is_spent(compiler->budget);
         i++) {
        const json_t *value = schema_list_item(schema, i);
        bool matches = is_listed(&plain->demand.schemas, value, source, compiler->budget);
        if (matches && !check_value(compiler, plain, READ_STRICTLY, value, &strings, &matches))
            return false;
        if (matches)
            json_array_append(values, (json_t *)value);
    }
    AUTO_VETOES vetoes = {0};
    if (!schema_find_vetoes(compiler, plain, plain->types, &vetoes))
        return false;
    for (size_t i = 0; i < vetoes.count && json_array_size(values) > 0; i++)
        if (!remove_vetoed(compiler, &vetoes.items[i], values))
            return false;
    return true;
}

/* ---- Their texts */

Automaton automaton_of_list(const json_t *list, Budget *budget) {
    AUTO_FREE Span *words = allocate(json_array_size(list), sizeof *words);
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_is_string(json_array_get(list, i)))
            words[count++] = span_of_json(json_array_get(list, i));
    return automaton_of_words(words, count, budget);
}

Automaton automaton_of_spellings(Grammar *grammar, const json_t *values) {
    json_auto_t *spellings = notation_spellings(grammar, values);
    return automaton_of_list(spellings, &grammar->budget);
}
