/* Compiling a JSON schema into rules. Every text of the rules is valid by the schema. Of the several ways to
 * write a value, they may allow only some. */
#pragma once

#include "text/grammar/rules.h"

/* A set of these is an int. */
typedef enum SchemaType {
    TYPE_NULL = 1 << 0,
    TYPE_BOOLEAN = 1 << 1,
    TYPE_INTEGER = 1 << 2,
    TYPE_FRACTION = 1 << 3, /* "number" is this and TYPE_INTEGER */
    TYPE_STRING = 1 << 4,
    TYPE_ARRAY = 1 << 5,
    TYPE_OBJECT = 1 << 6,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = (1 << 7) - 1,
} SchemaType;

enum {
    MAX_ALTERNATIVES =
        1000, /* of anyOf, and an object's optional properties: fewer than a parser's threads */
};

typedef struct Compiler {
    Grammar *grammar;
    const json_t *root;
    json_t *referenced; /* the rule of each $ref so far */
    json_t *scalars;    /* the rule of each string or number so far, by its keywords */
    Buffer pointer;     /* to the schema being compiled */
    int depth;
    Error *error;
} Compiler;

/* ---- schema.c */

bool schema_compile(Compiler *compiler, const json_t *schema, Rule *rule);
/* For the schema that is the value of `keyword`, or with a `name` is that member or item of it. */
bool schema_compile_at(Compiler *compiler, const json_t *schema, const char *keyword, const char *name,
                       Rule *rule);

/* ---- schema_keywords.c */

PRINTF(3) void schema_set_error(Compiler *compiler, const char *keyword, const char *format, ...);
#define refuse(...) (schema_set_error(__VA_ARGS__), false)
/* Refuses `keyword` if the grammar's budget is spent. */
bool schema_check_budget(Compiler *compiler, const char *keyword);
void schema_pointer_append(Buffer *pointer, const char *name);

/* Refuses keywords that are not supported, or whose value is of the wrong kind. The rest rely on that. */
bool schema_check_keywords(Compiler *compiler, const json_t *schema);
/* A copy with only the keywords that constrain one of these types. */
json_t *schema_assertions(const json_t *schema, int types);
int schema_declared_types(const json_t *schema); /* by "type" */
int schema_hinted_types(const json_t *schema);   /* those that some keyword is about; perhaps none */
int schema_type_of(const json_t *value);
json_t *schema_type_list(int types);
/* Two keywords such as minItems and maxItems. */
Range schema_counts(const json_t *schema, const char *minimum, const char *maximum);

/* ---- schema_logic.c */

/* What a $ref points to, or NULL. */
const json_t *schema_resolve(const json_t *root, const char *reference);
/* Adds the keywords of `other` to those of `merged`, so that it demands both. */
bool schema_merge(Compiler *compiler, const char *keyword, json_t *merged, const json_t *other);
/* True if no value can satisfy both; false if one can, or if that is not plain to see. */
bool schema_excludes(Compiler *compiler, const json_t *left, const json_t *right, int depth);

/* ---- schema_scalars.c, schema_containers.c and schema_formats.c */

bool schema_string_rest(Compiler *compiler, const json_t *schema, Rule *rule); /* after the opening quote */
bool schema_number(Compiler *compiler, const json_t *schema, bool integer, Rule *rule);
bool schema_enum(Compiler *compiler, const json_t *schema, Rule *rule); /* for const too */
bool schema_array(Compiler *compiler, const json_t *schema, Rule *rule);
bool schema_object(Compiler *compiler, const json_t *schema, Rule *rule);

typedef struct StringFormat {
    const char *name;
    const char *regex; /* NULL where it cannot be enforced */
    int32_t max_length;
} StringFormat;

/* NULL for a name that JSON Schema does not define, which is an annotation. */
const StringFormat *schema_find_format(const char *name);
