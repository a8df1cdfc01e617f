/* Which types a parameter's schema allows, and the conversion of its text. */
#include "text/answer/values.h"

#include "text/answer/format.h"
#include "text/answer/scanner.h"
#include "text/grammar/schema.h"

/* References may form a cycle, or lead many parameters to one large schema. */
enum {
    MAX_HOPS = 4,      /* from one $ref straight to another */
    MAX_VISITS = 512,  /* to parts of a schema, for one parameter */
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

const json_t *value_property(const json_t *root, Span key) {
    return json_object_getn(json_member(value_resolve(root, root), "properties"), key.data, key.length);
}

/* ---- Types */

typedef struct Walk {
    const json_t *root;
    int visits;
} Walk;

static const json_t *target_of(const Walk *walk, const json_t *schema) {
    const char *reference = json_member_string(schema, "$ref");
    return reference ? schema_resolve(walk->root, reference) : NULL;
}

/* The types of which the schema may accept some value. */
static int possible_types(Walk *walk, const json_t *schema) {
    if (!json_is_object(schema) || ++walk->visits > MAX_VISITS)
        return TYPE_ANY;
    int declared = schema_declared_types(schema); /* none for a name that is no type */
    int types = (declared ? declared : TYPE_ANY) & schema_listed_types(schema, MAX_CHOICES) &
                possible_types(walk, target_of(walk, schema));
    const json_t *parts = json_member(schema, "allOf");
    for (size_t i = 0; i < MIN(json_array_size(parts), MAX_VISITS); i++)
        types &= possible_types(walk, json_array_get(parts, i));
    for (const char *const *key = (const char *[]){"anyOf", "oneOf", NULL}; *key; key++) {
        const json_t *options = json_member(schema, *key);
        int some = options ? 0 : TYPE_ANY;
        for (size_t i = 0; i < MIN(json_array_size(options), MAX_VISITS) && some != TYPE_ANY; i++)
            some |= possible_types(walk, json_array_get(options, i));
        types &= some;
    }
    /* Where the parts contradict each other, "type" is the best guess. */
    return (types ? types : declared) | (json_is_true(json_member(schema, "nullable")) ? TYPE_NULL : 0);
}

/* What the branches of a function's schema say of one parameter. */
typedef struct Search {
    Walk walk;
    Span key;
    bool has_properties;
    bool is_declared;
    int types;       /* by the branches that declare it, and say something of its type */
    int other_types; /* of undeclared parameters */
} Search;

static void search_branches(Search *search, const json_t *schema) {
    if (!json_is_object(schema) || ++search->walk.visits > MAX_VISITS)
        return;
    const json_t *properties = json_member(schema, "properties");
    const json_t *property = json_object_getn(properties, search->key.data, search->key.length);
    search->has_properties |= json_object_size(properties) > 0;
    search->is_declared |= property != NULL;
    int types = possible_types(&search->walk, property);
    search->types |= types == TYPE_ANY ? 0 : types;
    if (json_is_object(json_member(schema, "additionalProperties")))
        search->other_types |= possible_types(&search->walk, json_member(schema, "additionalProperties"));

    search_branches(search, target_of(&search->walk, schema));
    search_branches(search, json_member(schema, "then"));
    search_branches(search, json_member(schema, "else"));
    for (const char *const *key = (const char *[]){"allOf", "anyOf", "oneOf", NULL}; *key; key++)
        for (size_t i = 0; i < MIN(json_array_size(json_member(schema, *key)), MAX_VISITS); i++)
            search_branches(search, json_array_get(json_member(schema, *key), i));
}

static Search search_for(const json_t *root, Span key) {
    Search search = {.walk.root = root, .key = key};
    search_branches(&search, root);
    return search;
}

ValueForm value_free_form(const json_t *root, Span key) {
    Search search = search_for(root, key);
    int types = search.is_declared ? search.types : search.other_types;
    return (ValueForm){SPELLING_TEXT, types ? types : TYPE_ANY};
}

bool value_may_be_named(const json_t *root, Span key) {
    Search search = search_for(root, key);
    return search.is_declared || !search.has_properties;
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

ValueForm value_constrained_form(const json_t *root, const json_t *schema) {
    Walk walk = {.root = root};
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

/* What an empty text stands for where it cannot be a string. A number or a boolean has no such value. */
static const char *empty_value(int types) {
    return types & TYPE_NULL ? "null" : types & TYPE_ARRAY ? "[]" : types & TYPE_OBJECT ? "{}" : "";
}

bool value_to_json(ValueForm form, Span text, Buffer *json) {
    if (span_without_blanks(text).length == 0 && !(form.types & TYPE_STRING)) {
        buffer_append_string(json, empty_value(form.types));
        return true;
    }
    if (!scanner_copy_value(text, json))
        return false;
    int type = type_of_text(json->data);
    if (type == TYPE_STRING)
        return form.spelling == SPELLING_JSON;
    return (form.types & type) || !(form.types & TYPE_STRING);
}
