/* The keywords of arrays and objects. */
#include <stdio.h>

#include "text/grammar/schema.h"

/* The rule of a keyword whose absence allows anything. */
static bool compile_or_any(Compiler *compiler, const json_t *schema, const char *keyword, Rule *rule) {
    const json_t *value = json_member(schema, keyword);
    return schema_compile_at(compiler, value ? value : json_true(), keyword, NULL, rule);
}

bool schema_array(Compiler *compiler, const json_t *schema, Rule *rule) {
    Range length = schema_counts(schema, "minItems", "maxItems");
    if (json_is_true(json_member(schema, "uniqueItems")) && length.high > 1)
        return refuse(compiler, "uniqueItems", "this keyword cannot be enforced");

    /* Before the draft of 2020, a list in "items" was the prefix. */
    bool is_older = json_is_array(json_member(schema, "items"));
    if (is_older && json_member(schema, "prefixItems"))
        return refuse(compiler, "items", "beside \"prefixItems\", it must be one schema");
    const char *prefix_keyword = is_older ? "items" : "prefixItems";
    const json_t *items = json_member(schema, prefix_keyword);
    AUTO_INTS prefix = {0};
    Rule item;
    for (size_t i = 0; i < json_array_size(items); i++) {
        char name[24];
        snprintf(name, sizeof name, "%zu", i);
        if (!schema_compile_at(compiler, json_array_get(items, i), prefix_keyword, name, &item))
            return false;
        int_list_append(&prefix, item);
    }
    if (!compile_or_any(compiler, schema, is_older ? "additionalItems" : "items", &item))
        return false;
    *rule = grammar_array(compiler->grammar, &prefix, item, length);
    return true;
}

/* ---- Objects */

/* Fills `names` with whether each is required: the properties in order, then required names that are none. */
static bool list_names(Compiler *compiler, const json_t *schema, json_t *names) {
    const char *name;
    json_t *properties = json_member(schema, "properties"), *required = json_member(schema, "required"),
           *value;
    json_object_foreach (properties, name, value) {
        if (!budget_spend(&compiler->grammar->budget, 32 + strlen(name)))
            break;
        json_object_set_new(names, name, json_false());
    }
    size_t i;
    json_array_foreach (required, i, value) {
        if (!json_is_string(value) || strlen(json_string_value(value)) != json_string_length(value))
            return refuse(compiler, "required", "it must be a list of names");
        if (!budget_spend(&compiler->grammar->budget, 32 + json_string_length(value)))
            break;
        json_object_set_new(names, json_string_value(value), json_true());
    }
    return schema_check_budget(compiler, "properties");
}

static Rule key_rest(Grammar *grammar, const char *name) {
    json_auto_t *key = json_string(name);
    AUTO_BUFFER text = {0};
    buffer_append_json(&text, key);
    return grammar_bytes(grammar, text.data + 1);
}

/* Any key but these, however it is escaped: a second value for one of them would replace the checked one. */
static Rule other_key_rest(Grammar *grammar, json_t *names) {
    AUTO_FREE Span *words = allocate(json_object_size(names), sizeof *words);
    size_t count = 0;
    const char *name;
    json_t *value;
    json_object_foreach (names, name, value) {
        words[count++] = span_of_string(name);
    }
    AUTO_AUTOMATON keys = automaton_of_words(words, count, &grammar->budget);
    automaton_complement(&keys, &grammar->budget);
    return grammar_string_rest(grammar, &keys, UNBOUNDED, false);
}

/* The rest of a key that propertyNames allows, or NEVER where it allows every key. */
static bool compile_property_names(Compiler *compiler, const json_t *schema, size_t name_count, Rule *rule) {
    const json_t *names = json_member(schema, "propertyNames");
    json_auto_t *string = json_pack("{ss}", "type", "string");
    *rule = NEVER;
    if (names && !schema_merge(compiler, "propertyNames", string, names))
        return false;
    bool is_string = schema_declared_types(string) == TYPE_STRING;
    if (is_string && json_object_size(string) == 1)
        return true;

    static const char *const understood[] = {"type",      "pattern", "format", "minLength",
                                             "maxLength", "enum",    "const"};
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(understood); i++)
        count += json_object_get(string, understood[i]) != NULL;
    if (!is_string || name_count > 0 || count < json_object_size(string))
        return refuse(compiler, "propertyNames",
                      "only a plain string schema is supported, and only without named properties");
    size_t length = compiler->pointer.length;
    schema_pointer_append(&compiler->pointer, "propertyNames");
    bool compiled = schema_string_rest(compiler, string, rule);
    buffer_truncate(&compiler->pointer, length);
    return compiled;
}

/* Additional keys may repeat each other, so they can neither be counted nor be relied on beyond the first. */
static bool check_counts(Compiler *compiler, Range counts, size_t required, size_t optional, bool is_closed) {
    if (optional > MAX_ALTERNATIVES)
        return refuse(compiler, "properties", "more than %d of them are optional", MAX_ALTERNATIVES);
    if ((size_t)counts.low > MAX(required, 1))
        return refuse(compiler, "minProperties",
                      "it can be enforced only up to 1, or the number that are required");
    if (counts.high != UNBOUNDED && (!is_closed || (size_t)counts.high < required + optional))
        return refuse(compiler, "maxProperties",
                      "it can be enforced only where no more properties are allowed");
    return true;
}

bool schema_object(Compiler *compiler, const json_t *schema, Rule *rule) {
    json_auto_t *names = json_object();
    Member other = {0};
    if (!list_names(compiler, schema, names) ||
        !compile_property_names(compiler, schema, json_object_size(names), &other.key_rest) ||
        !compile_or_any(compiler, schema, "additionalProperties", &other.value))
        return false;

    const json_t *properties = json_member(schema, "properties");
    AUTO_FREE Member *members = allocate(json_object_size(names), sizeof *members);
    size_t count = 0, required = 0;
    const char *name;
    json_t *is_required;
    json_object_foreach (names, name, is_required) {
        Member *member = &members[count++];
        *member = (Member){key_rest(compiler->grammar, name), other.value, json_is_true(is_required)};
        required += member->required;
        const json_t *property = json_object_get(properties, name);
        if (property && !schema_compile_at(compiler, property, "properties", name, &member->value))
            return false;
    }

    /* Whoever lists properties wants no invented ones, unless the schema says so. */
    if (properties && !json_member(schema, "additionalProperties"))
        other.value = NEVER;
    if (other.value != NEVER && other.key_rest == NEVER)
        other.key_rest = other_key_rest(compiler->grammar, names);
    Range counts = schema_counts(schema, "minProperties", "maxProperties");
    if (!check_counts(compiler, counts, required, count - required, other.value == NEVER))
        return false;
    *rule = grammar_object(compiler->grammar, members, count, other, counts.low == 0);
    return true;
}
