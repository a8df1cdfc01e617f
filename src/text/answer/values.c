/* Which types a parameter's schema allows, and the conversion of its text. */
#include "text/answer/values.h"

#include "text/answer/format.h"
#include "text/answer/scanner.h"

enum {
    MAX_VISITS = 256, /* to parts of one parameter's schema, whose references may form a cycle */
    LONGEST_WORD = 8, /* "false", with a few blanks */
};

static bool is_listed(const char *word, const char *const *list) {
    while (*list && strcmp(*list, word) != 0)
        list++;
    return *list != NULL;
}

const char *value_other_keyword(const json_t *schema, const char *const *known) {
    static const char *const annotations[] = {"title",   "description", "default",    "examples", "$comment",
                                              "$schema", "$id",         "$defs",      "readOnly", "writeOnly",
                                              "strict",  "definitions", "deprecated", NULL};
    const char *keyword;
    json_t *value;
    json_object_foreach ((json_t *)schema, keyword, value)
        if (!is_listed(keyword, annotations) && !is_listed(keyword, known) && strncmp(keyword, "x-", 2) != 0)
            return keyword;
    return NULL;
}

/* NULL for a pointer that leads nowhere, or has escapes; such a value is then read as any JSON. */
static const json_t *follow(const json_t *root, const char *pointer) {
    if (*pointer++ != '#')
        return NULL;
    while (*pointer == '/') {
        size_t length = strcspn(++pointer, "/");
        root = json_object_getn(root, pointer, length);
        pointer += length;
    }
    return *pointer ? NULL : root;
}

const json_t *value_resolve(const json_t *root, const json_t *schema) {
    for (int visits = 0; visits < MAX_VISITS; visits++) {
        const char *pointer = json_member_string(schema, "$ref");
        const json_t *target = pointer ? follow(root, pointer) : NULL;
        if (!target || value_other_keyword(schema, (const char *[]){"$ref", NULL}))
            break;
        schema = target;
    }
    return schema;
}

const json_t *value_properties(const json_t *root) {
    return json_member(value_resolve(root, root), "properties");
}

/* ---- Types */

/* `type` is a name or a list of names. */
static unsigned types_named(const json_t *type) {
    static const struct {
        const char *name;
        unsigned types;
    } table[] = {
        {"string", VALUE_STRING},   {"null", VALUE_NULL},   {"boolean", VALUE_BOOLEAN},
        {"integer", VALUE_INTEGER}, {"array", VALUE_ARRAY}, {"number", VALUE_INTEGER | VALUE_FRACTION},
        {"object", VALUE_OBJECT},
    };
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(type); i++)
        types |= types_named(json_array_get(type, i));
    for (size_t i = 0; i < COUNT_OF(table); i++)
        if (span_is(span_of_json(type), table[i].name))
            types |= table[i].types;
    return types;
}

static unsigned type_of(const json_t *value) {
    static const unsigned types[] = {
        [JSON_OBJECT] = VALUE_OBJECT,   [JSON_ARRAY] = VALUE_ARRAY,   [JSON_STRING] = VALUE_STRING,
        [JSON_INTEGER] = VALUE_INTEGER, [JSON_REAL] = VALUE_FRACTION, [JSON_TRUE] = VALUE_BOOLEAN,
        [JSON_FALSE] = VALUE_BOOLEAN,   [JSON_NULL] = VALUE_NULL,
    };
    return types[json_typeof(value)];
}

typedef struct Walk {
    const json_t *root;
    int visits;
} Walk;

/* The types of which the schema may accept some value. */
static unsigned possible_types(Walk *walk, const json_t *schema) {
    if (!schema || ++walk->visits > MAX_VISITS)
        return VALUE_ANY;
    unsigned types = types_named(json_member(schema, "type"));
    if (types)
        return types | (json_is_true(json_member(schema, "nullable")) ? VALUE_NULL : 0);
    if (json_member_string(schema, "$ref"))
        return possible_types(walk, follow(walk->root, json_member_string(schema, "$ref")));
    if (json_object_get(schema, "const"))
        return type_of(json_object_get(schema, "const"));

    const json_t *values = json_member(schema, "enum");
    for (size_t i = 0; i < json_array_size(values); i++)
        types |= type_of(json_array_get(values, i));
    for (const char *const *key = (const char *[]){"anyOf", "oneOf", "allOf", NULL}; *key; key++)
        for (size_t i = 0; i < json_array_size(json_member(schema, *key)); i++)
            types |= possible_types(walk, json_array_get(json_member(schema, *key), i));
    return types ? types : VALUE_ANY;
}

/* The types of which the schema is sure to accept every value. */
static unsigned certain_types(Walk *walk, const json_t *schema) {
    if (!schema || json_is_true(schema))
        return VALUE_ANY;
    if (++walk->visits > MAX_VISITS)
        return 0;
    schema = value_resolve(walk->root, schema);
    if (!json_is_object(schema) || value_other_keyword(schema, (const char *[]){"type", "anyOf", NULL}))
        return 0;
    const json_t *type = json_member(schema, "type"), *options = json_member(schema, "anyOf");
    unsigned types = options ? 0 : VALUE_ANY;
    for (size_t i = 0; i < json_array_size(options); i++)
        types |= certain_types(walk, json_array_get(options, i));
    return type ? types & types_named(type) : types;
}

/* An `enum` of strings that cannot be mistaken for the tags around them. */
static bool is_plain_choice(const json_t *schema) {
    const json_t *values = json_member(schema, "enum"), *type = json_member(schema, "type");
    for (size_t i = 0; i < json_array_size(values); i++) {
        const json_t *value = json_array_get(values, i);
        if (!json_is_string(value) || strcspn(json_string_value(value), "<\n") != json_string_length(value))
            return false;
    }
    return json_array_size(values) > 0 && (!type || types_named(type) & VALUE_STRING) &&
           !value_other_keyword(schema, (const char *[]){"type", "enum", NULL});
}

ValueForm value_form(const json_t *root, const json_t *schema, bool is_constrained) {
    Walk walk = {.root = root};
    if (!is_constrained)
        return (ValueForm){SPELLING_TEXT, possible_types(&walk, schema)};
    unsigned types = certain_types(&walk, schema);
    if (types & VALUE_STRING)
        return (ValueForm){SPELLING_TEXT, types};
    return is_plain_choice(value_resolve(root, schema)) ? (ValueForm){SPELLING_CHOICE, VALUE_STRING}
                                                        : (ValueForm){SPELLING_JSON, VALUE_ANY};
}

/* ---- Conversion */

bool value_must_be_string(ValueForm form, size_t length) {
    unsigned others = form.types & ~VALUE_STRING;
    return others == 0 || (length > LONGEST_WORD && (others & ~(VALUE_NULL | VALUE_BOOLEAN)) == 0);
}

static unsigned type_of_text(const char *json) {
    switch (json[0]) {
    case '"':
        return VALUE_STRING;
    case '{':
        return VALUE_OBJECT;
    case '[':
        return VALUE_ARRAY;
    case 'n':
        return VALUE_NULL;
    case 't':
    case 'f':
        return VALUE_BOOLEAN;
    default:
        return strpbrk(json, ".eE") ? VALUE_FRACTION : VALUE_INTEGER;
    }
}

bool value_to_json(ValueForm form, Span text, Buffer *json) {
    /* Qwen3-Coder's template prints values as Python does, and the model has learnt that. */
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    text = span_without_blanks(text);
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (span_is(text, words[i][0]))
            text = span_of_string(words[i][1]);
    if (!scanner_copy_value(text, json))
        return false;
    unsigned type = type_of_text(json->data);
    if (type == VALUE_STRING)
        return form.spelling == SPELLING_JSON;
    return (form.types & type) || !(form.types & VALUE_STRING);
}
