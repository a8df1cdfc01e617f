/* The keywords of JSON Schema: which there are, what their values are, and how one is refused. */
#include <math.h>

#include "text/grammar/schema.h"

enum {
    SUBSCHEMA = TYPE_OBJECT | TYPE_BOOLEAN,
    COUNT = 1 << 7, /* an integer that is not negative */
    UNSUPPORTED = 0,
    MAX_POINTER_SHOWN = 400,
};

typedef struct Keyword {
    const char *name;
    int constrains; /* types */
    int value;      /* the types of its own value */
} Keyword;

/* Any other keyword is an annotation. */
static const Keyword keywords[] = {
    {"type", TYPE_ANY, TYPE_STRING | TYPE_ARRAY},
    {"enum", TYPE_ANY, TYPE_ARRAY},
    {"const", TYPE_ANY, TYPE_ANY},
    {"$ref", TYPE_ANY, TYPE_STRING},
    {"allOf", TYPE_ANY, TYPE_ARRAY},
    {"anyOf", TYPE_ANY, TYPE_ARRAY},
    {"oneOf", TYPE_ANY, TYPE_ARRAY},
    {"not", TYPE_ANY, SUBSCHEMA},
    {"if", TYPE_ANY, SUBSCHEMA},
    {"minimum", TYPE_NUMBER, TYPE_NUMBER},
    {"maximum", TYPE_NUMBER, TYPE_NUMBER},
    {"exclusiveMinimum", TYPE_NUMBER, TYPE_NUMBER | TYPE_BOOLEAN},
    {"exclusiveMaximum", TYPE_NUMBER, TYPE_NUMBER | TYPE_BOOLEAN},
    {"multipleOf", TYPE_NUMBER, TYPE_NUMBER},
    {"minLength", TYPE_STRING, COUNT},
    {"maxLength", TYPE_STRING, COUNT},
    {"pattern", TYPE_STRING, TYPE_STRING},
    {"format", TYPE_STRING, TYPE_STRING},
    {"items", TYPE_ARRAY, SUBSCHEMA | TYPE_ARRAY},
    {"prefixItems", TYPE_ARRAY, TYPE_ARRAY},
    {"additionalItems", TYPE_ARRAY, SUBSCHEMA},
    {"minItems", TYPE_ARRAY, COUNT},
    {"maxItems", TYPE_ARRAY, COUNT},
    {"uniqueItems", TYPE_ARRAY, TYPE_BOOLEAN},
    {"properties", TYPE_OBJECT, TYPE_OBJECT},
    {"required", TYPE_OBJECT, TYPE_ARRAY},
    {"additionalProperties", TYPE_OBJECT, SUBSCHEMA},
    {"propertyNames", TYPE_OBJECT, SUBSCHEMA},
    {"minProperties", TYPE_OBJECT, COUNT},
    {"maxProperties", TYPE_OBJECT, COUNT},
    {"patternProperties", TYPE_OBJECT, TYPE_OBJECT},
    {"dependencies", TYPE_OBJECT, TYPE_OBJECT},
    {"dependentRequired", TYPE_OBJECT, TYPE_OBJECT},
    {"dependentSchemas", TYPE_OBJECT, TYPE_OBJECT},
    {"$dynamicRef", TYPE_ANY, UNSUPPORTED},
    {"$recursiveRef", TYPE_ANY, UNSUPPORTED},
    {"contains", TYPE_ARRAY, UNSUPPORTED},
    {"unevaluatedItems", TYPE_ARRAY, UNSUPPORTED},
    {"unevaluatedProperties", TYPE_OBJECT, UNSUPPORTED},
};

static const struct {
    const char *name;
    int types;
} type_names[] = {
    {"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER}, {"number", TYPE_NUMBER},
    {"string", TYPE_STRING}, {"array", TYPE_ARRAY},     {"object", TYPE_OBJECT},
};

/* ---- Refusals */

static void append_to_pointer(Buffer *pointer, const char *name) {
    buffer_append_byte(pointer, '/');
    for (; *name; name++) {
        if (*name == '~' || *name == '/')
            buffer_append_string(pointer, *name == '~' ? "~0" : "~1");
        else
            buffer_append_byte(pointer, *name);
    }
}

/* Extends `pointer`, which is that of `value`, to `sought` if that is inside. */
static bool locate(const json_t *value, const json_t *sought, Buffer *pointer) {
    if (value == sought)
        return true;
    size_t length = pointer->length, index;
    const char *name;
    json_t *child;
    json_object_foreach ((json_t *)value, name, child) {
        append_to_pointer(pointer, name);
        if (locate(child, sought, pointer))
            return true;
        buffer_truncate(pointer, length);
    }
    json_array_foreach (value, index, child) {
        buffer_printf(pointer, "/%zu", index);
        if (locate(child, sought, pointer))
            return true;
        buffer_truncate(pointer, length);
    }
    return false;
}

void schema_set_error(Compiler *compiler, const json_t *schema, const char *keyword, const char *format,
                      ...) {
    AUTO_BUFFER reason = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&reason, format, arguments);
    va_end(arguments);

    AUTO_BUFFER pointer = {0};
    buffer_append_byte(&pointer, '#');
    locate(compiler->root, schema_before_rewrite(compiler, schema), &pointer);
    if (pointer.length > MAX_POINTER_SHOWN) {
        buffer_truncate(&pointer, MAX_POINTER_SHOWN);
        buffer_append_string(&pointer, "...");
    }
    if (keyword)
        error_set(compiler->error, ERROR_INVALID, "\"%s\" at %s/%s: %s", keyword, pointer.data, keyword,
                  reason.data);
    else
        error_set(compiler->error, ERROR_INVALID, "the schema at %s %s", pointer.data, reason.data);
}

bool schema_check_budget(Compiler *compiler, const json_t *schema, const char *keyword) {
    return !budget_is_spent(compiler->budget) ||
           refuse(compiler, schema, keyword, "%s too large or too complex to enforce",
                  keyword ? "the schema is" : "makes the whole");
}

/* ---- Types */

int schema_type_of(const json_t *value) {
    if (json_is_number(value))
        return json_number_value(value) == floor(json_number_value(value)) ? TYPE_INTEGER : TYPE_FRACTION;
    if (json_is_string(value))
        return TYPE_STRING;
    if (json_is_array(value))
        return TYPE_ARRAY;
    if (json_is_object(value))
        return TYPE_OBJECT;
    return json_is_boolean(value) ? TYPE_BOOLEAN : TYPE_NULL;
}

static int types_named(const json_t *name) {
    for (size_t i = 0; json_is_string(name) && i < COUNT_OF(type_names); i++)
        if (strcmp(json_string_value(name), type_names[i].name) == 0)
            return type_names[i].types;
    return 0;
}

int schema_declared_types(const json_t *schema) {
    const json_t *type = json_member(schema, "type");
    int types = type ? types_named(type) : TYPE_ANY;
    for (size_t i = 0; i < MIN(json_array_size(type), COUNT_OF(type_names)); i++)
        types |= types_named(json_array_get(type, i));
    return types;
}

/* ---- Keywords */

/* Clients that fill in every field write null for a keyword that they do not use. An unknown format says
 * nothing either. */
static json_t *value_of(const json_t *schema, const Keyword *keyword) {
    if (strcmp(keyword->name, "format") == 0 && !schema_find_format(json_member_string(schema, "format")))
        return NULL;
    return keyword->value == TYPE_ANY ? json_object_get(schema, keyword->name)
                                      : json_member(schema, keyword->name);
}

int schema_hinted_types(const json_t *schema) {
    int types = 0;
    for (const Keyword *keyword = keywords; keyword < keywords + COUNT_OF(keywords); keyword++)
        if (keyword->constrains != TYPE_ANY && value_of(schema, keyword))
            types |= keyword->constrains;
    return types;
}

static bool check_type_names(Compiler *compiler, const json_t *schema) {
    const json_t *type = json_member(schema, "type");
    bool valid = !json_is_string(type) || types_named(type);
    for (size_t i = 0; valid && i < json_array_size(type); i++)
        valid = i < COUNT_OF(type_names) && types_named(json_array_get(type, i));
    return valid || refuse(compiler, schema, "type",
                           "the types are null, boolean, integer, number, string, array and object");
}

bool schema_check_keywords(Compiler *compiler, const json_t *schema, Reading reading) {
    if (!check_type_names(compiler, schema))
        return false;
    int types = schema_declared_types(schema);
    for (const Keyword *keyword = keywords; keyword < keywords + COUNT_OF(keywords); keyword++) {
        const json_t *value = value_of(schema, keyword);
        if (!value || (keyword->constrains != TYPE_ANY && !(keyword->constrains & types)))
            continue;
        if (keyword->value == UNSUPPORTED && reading == READ_LOOSELY)
            continue;
        if (keyword->value == UNSUPPORTED)
            return refuse(compiler, schema, keyword->name, "this keyword cannot be enforced");
        int kind = schema_type_of(value);
        if (kind == TYPE_INTEGER && json_number_value(value) >= 0)
            kind |= COUNT;
        if (!(kind & keyword->value))
            return refuse(compiler, schema, keyword->name,
                          "its value is not of a kind that this keyword takes");
    }
    return true;
}

json_t *schema_assertions(const json_t *schema, int types) {
    json_t *assertions = json_object();
    for (const Keyword *keyword = keywords; keyword < keywords + COUNT_OF(keywords); keyword++)
        if (keyword->constrains & types && (types == TYPE_ANY || keyword->constrains != TYPE_ANY) &&
            value_of(schema, keyword))
            json_object_set(assertions, keyword->name, value_of(schema, keyword));
    return assertions;
}

const json_t *schemas_having(const Schemas *schemas, const char *keyword) {
    for (size_t i = 0; i < schemas->count; i++)
        if (json_member(schemas->items[i], keyword))
            return schemas->items[i];
    return NULL;
}

Range schemas_counts(const Schemas *schemas, const char *minimum, const char *maximum) {
    double least = 0, most = UNBOUNDED;
    for (size_t i = 0; i < schemas->count; i++) {
        const json_t *limit = json_member(schemas->items[i], maximum);
        least = fmax(least, json_number_value(json_member(schemas->items[i], minimum)));
        most = limit ? fmin(most, json_number_value(limit)) : most;
    }
    return (Range){(int32_t)fmin(least, UNBOUNDED - 1), (int32_t)most};
}
