/* Which types a parameter's schema allows, and the conversion of its text. */
#include "text/answer/values.h"

#include "text/answer/format.h"
#include "text/answer/scanner.h"
#include "text/grammar/schema.h"

/* References may form a cycle, or lead many parameters to one large schema. */
enum {
    MAX_HOPS = 4,      /* from one $ref straight to another */
    MAX_VISITS = 64,   /* to parts of one parameter's schema */
    MAX_CHOICES = 256, /* values of an enum */
};

enum {
    LONGEST_WORD = 8 /* "false", with a few blanks */
};

static bool is_listed(const char *word, const char *const *list) {
    while (*list && strcmp(*list, word) != 0)
        list++;
    return *list != NULL;
}

bool value_has_only(const json_t *schema, const char *const *known, Error *error) {
    json_auto_t *assertions = schema_assertions(schema, TYPE_ANY);
    const char *keyword;
    json_t *value;
    json_object_foreach (assertions, keyword, value)
        if (!is_listed(keyword, known))
            return fail(error, ERROR_INVALID, "%s cannot be enforced", keyword);
    return true;
}

static bool has_only(const json_t *schema, const char *const *known) {
    Error ignored;
    return value_has_only(schema, known, &ignored);
}

const json_t *value_resolve(const json_t *root, const json_t *schema) {
    for (int hops = 0; hops < MAX_HOPS; hops++) {
        const char *pointer = json_member_string(schema, "$ref");
        const json_t *target = pointer ? schema_resolve(root, pointer) : NULL;
        if (!target || !has_only(schema, (const char *[]){"$ref", NULL}))
            break;
        schema = target;
    }
    return schema;
}

const json_t *value_properties(const json_t *root) {
    return json_member(value_resolve(root, root), "properties");
}

/* ---- Types */

typedef struct Walk {
    const json_t *root;
    int visits;
} Walk;

/* The types of which the schema may accept some value. */
static int possible_types(Walk *walk, const json_t *schema) {
    if (!schema || ++walk->visits > MAX_VISITS)
        return TYPE_ANY;
    if (json_member(schema, "type"))
        return schema_declared_types(schema) |
               (json_is_true(json_member(schema, "nullable")) ? TYPE_NULL : 0);
    if (json_member_string(schema, "$ref"))
        return possible_types(walk, schema_resolve(walk->root, json_member_string(schema, "$ref")));
    if (json_object_get(schema, "const"))
        return schema_type_of(json_object_get(schema, "const"));

    int types = 0;
    const json_t *values = json_member(schema, "enum");
    for (size_t i = 0; i < MIN(json_array_size(values), MAX_CHOICES); i++)
        types |= schema_type_of(json_array_get(values, i));
    for (const char *const *key = (const char *[]){"anyOf", "oneOf", "allOf", NULL}; *key; key++) {
        const json_t *options = json_member(schema, *key);
        for (size_t i = 0; i < json_array_size(options) && types != TYPE_ANY; i++)
            types |= possible_types(walk, json_array_get(options, i));
    }
    return types ? types : TYPE_ANY;
}

/* The types of which the schema is sure to accept every value. */
static int certain_types(Walk *walk, const json_t *schema) {
    walk->visits++;
    if (!schema || json_is_true(schema))
        return TYPE_ANY;
    schema = value_resolve(walk->root, schema);
    if (!json_is_object(schema) || !has_only(schema, (const char *[]){"type", "anyOf", NULL}))
        return 0;
    const json_t *options = json_member(schema, "anyOf");
    int types = options ? 0 : TYPE_ANY;
    for (size_t i = 0; i < json_array_size(options) && walk->visits < MAX_VISITS; i++)
        types |= certain_types(walk, json_array_get(options, i));
    return types & schema_declared_types(schema);
}

/* An `enum` of strings that cannot be mistaken for the tags around them. */
static bool is_plain_choice(const json_t *schema) {
    const json_t *values = json_member(schema, "enum");
    if (json_array_size(values) == 0 || json_array_size(values) > MAX_CHOICES)
        return false;
    for (size_t i = 0; i < json_array_size(values); i++) {
        const json_t *value = json_array_get(values, i);
        if (!json_is_string(value) || strcspn(json_string_value(value), "<\n") != json_string_length(value))
            return false;
    }
    return (schema_declared_types(schema) & TYPE_STRING) &&
           has_only(schema, (const char *[]){"type", "enum", NULL});
}

ValueForm value_form(const json_t *root, const json_t *schema, bool is_constrained) {
    Walk walk = {.root = root};
    if (!is_constrained)
        return (ValueForm){SPELLING_TEXT, possible_types(&walk, schema)};
    int types = certain_types(&walk, schema);
    if (types & TYPE_STRING)
        return (ValueForm){SPELLING_TEXT, types};
    return is_plain_choice(value_resolve(root, schema)) ? (ValueForm){SPELLING_CHOICE, TYPE_STRING}
                                                        : (ValueForm){SPELLING_JSON, TYPE_ANY};
}

/* ---- Conversion */

bool value_must_be_string(ValueForm form, size_t length) {
    int others = form.types & ~TYPE_STRING;
    return others == 0 || (length > LONGEST_WORD && (others & ~(TYPE_NULL | TYPE_BOOLEAN)) == 0);
}

static int type_of_text(const char *json) {
    switch (json[0]) {
    case '"':
        return TYPE_STRING;
    case '{':
        return TYPE_OBJECT;
    case '[':
        return TYPE_ARRAY;
    case 'n':
        return TYPE_NULL;
    case 't':
    case 'f':
        return TYPE_BOOLEAN;
    default:
        return strpbrk(json, ".eE") ? TYPE_FRACTION : TYPE_INTEGER;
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
    int type = type_of_text(json->data);
    if (type == TYPE_STRING)
        return form.spelling == SPELLING_JSON;
    return (form.types & type) || !(form.types & TYPE_STRING);
}
