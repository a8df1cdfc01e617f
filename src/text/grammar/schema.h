/* Compiling a JSON schema into rules. Every text of the rules is valid by the schema. Of the several ways to
 * write a value, they may allow only some.
 *
 * What a value must satisfy is a Demand: schemas that it matches, and groups of schemas that it does not. A
 * demand is expanded into Cases, which have no references or alternatives left, and each case is compiled by
 * type. What is to be matched is read strictly: a keyword that cannot be enforced is refused. What is to be
 * avoided is read loosely: such a keyword is taken to hold. Either way, a doubtful value is left out. */
#pragma once

#include "text/grammar/notation.h"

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

enum {
    MAX_SCHEMA_DEPTH = 128,
    MAX_VETOES = 64, /* that one array or object must avoid */
};

typedef enum Reading {
    READ_STRICTLY,
    READ_LOOSELY,
} Reading;

/* Borrowed schemas that all hold of one value. All zeroes is none. */
typedef struct Schemas {
    const json_t **items;
    size_t count;
    size_t capacity;
} Schemas;

typedef struct Demand {
    Schemas schemas;
    IntList denied; /* groups: the value fails at least one schema of each */
} Demand;

typedef struct Case {
    Demand demand; /* only the schemas' own keywords count, and not $ref, allOf, anyOf or not */
    int types;     /* that "type", "enum" and "const" leave */
} Case;

typedef struct Cases {
    Case *items;
    size_t count;
    size_t capacity;
} Cases;

/* A schema whose "not", "oneOf" or "if" may leave no value. */
typedef struct Suspect {
    const json_t *schema;
    const char *keyword;
    Rule rule;
} Suspect;

typedef struct Compiler {
    Grammar *grammar;
    Budget *budget;
    const json_t *root;
    int depth;
    Error *error;

    Interner demands; /* and cases */
    IntList rules;    /* [demands] */
    json_t *scalars;  /* the rule of each string or number so far, by its keywords */
    Interner groups;
    Cases **vetoes; /* [groups]: the loose cases of each, or NULL until needed */
    size_t veto_capacity;
    Interner rewritten;      /* schemas */
    json_t *rewrites;        /* [rewritten] */
    json_t *pattern_numbers; /* by the expressions of patternProperties */
    Automaton *patterns;
    size_t pattern_capacity;
    Suspect *suspects;
    size_t suspect_count;
    size_t suspect_capacity;
} Compiler;

/* ---- schema.c */

bool schema_compile(Compiler *compiler, const Demand *demand, Rule *rule);
/* The types to write for a case. Whoever gives "properties" and no type expects an object, though any number
 * would be valid. */
int schema_case_types(const Case *plain);

/* ---- schema_cases.c */

/* Passes over NULL, what says nothing, and what is there already. */
void schemas_add(Compiler *compiler, Schemas *schemas, const json_t *schema);
void schemas_free(Schemas *schemas);
void demand_free(Demand *demand);
void cases_free(Cases *cases);
#define AUTO_SCHEMAS CLEANUP(schemas_free) Schemas
#define AUTO_DEMAND CLEANUP(demand_free) Demand
#define AUTO_CASES CLEANUP(cases_free) Cases

int32_t schema_group(Compiler *compiler, const Schemas *schemas);
/* `suspect` may be NULL. It gets the schema to blame if the cases turn out to have no values. */
bool schema_expand(Compiler *compiler, const Demand *demand, Cases *cases, Suspect *suspect);
/* The cases that a value of `plain` must not match. Only `vetoes->items` is the caller's to free. */
bool schema_find_vetoes(Compiler *compiler, const Case *plain, int types, Cases *vetoes);
bool schema_check_vetoes(Compiler *compiler, const Case *plain, size_t count); /* against MAX_VETOES */
void vetoes_free(Cases *vetoes);
#define AUTO_VETOES CLEANUP(vetoes_free) Cases

/* ---- schema_keywords.c */

/* `keyword` is NULL for a fault of the schema as a whole. */
PRINTF(4)
void schema_set_error(Compiler *compiler, const json_t *schema, const char *keyword, const char *format, ...);
#define refuse(...) (schema_set_error(__VA_ARGS__), false)
/* Refuses `keyword` if the grammar's budget is spent. */
bool schema_check_budget(Compiler *compiler, const json_t *schema, const char *keyword);

/* Refuses keywords that are not supported, or whose value is of the wrong kind. The rest rely on that. */
bool schema_check_keywords(Compiler *compiler, const json_t *schema, Reading reading);
/* A copy with only the keywords that constrain, or with fewer than all types, that are about one of those. */
json_t *schema_assertions(const json_t *schema, int types);
int schema_declared_types(const json_t *schema); /* by "type" */
int schema_hinted_types(const json_t *schema);   /* those that some keyword is about; perhaps none */
int schema_type_of(const json_t *value);
/* The first of the schemas that has the keyword, or NULL. */
const json_t *schemas_having(const Schemas *schemas, const char *keyword);
/* The tightest of two keywords such as minItems and maxItems. */
Range schemas_counts(const Schemas *schemas, const char *minimum, const char *maximum);

/* ---- schema_logic.c */

/* What a $ref points to, or NULL. */
const json_t *schema_resolve(const json_t *root, const char *reference);
/* The same schema without oneOf, if, nullable and dependencies, in terms of allOf, anyOf and not. */
const json_t *schema_rewrite(Compiler *compiler, const json_t *schema);
const json_t *schema_before_rewrite(const Compiler *compiler, const json_t *schema);
/* True if no value can satisfy both; false if one can, or if that is not plain to see. */
bool schema_excludes(Compiler *compiler, const json_t *left, const json_t *right, int depth);
/* The same of objects, by the two schemas' own properties. */
bool schema_excludes_objects(Compiler *compiler, const json_t *left, const json_t *right, int depth);

/* ---- schema_lists.c: "enum" and "const" */

bool schema_has_list(const json_t *schema);
size_t schema_list_size(const json_t *schema);
const json_t *schema_list_item(const json_t *schema, size_t index);
/* Those of the first `most` values; all types, without a list. */
int schema_listed_types(const json_t *schema, size_t most);
bool schema_values_equal(const json_t *left, const json_t *right, Budget *budget);
const json_t *schemas_with_list(const Schemas *schemas); /* the first, or NULL */
/* The value is on every list that the schemas have. */
bool schemas_list(const Schemas *schemas, const json_t *value, Budget *budget);
/* Those that a case with a list allows. */
bool schema_listed_values(Compiler *compiler, const Case *plain, json_t *values);
Automaton automaton_of_list(const json_t *list, Budget *budget); /* of its strings */
Automaton automaton_of_spellings(Grammar *grammar, const json_t *values);

/* ---- schema_strings.c */

typedef struct Strings {
    Automaton automaton;
    int32_t max_length;
    bool any_characters;
} Strings;

void strings_free(Strings *strings);
#define AUTO_STRINGS CLEANUP(strings_free) Strings

bool strings_include(const Strings *strings, Span text);
/* By the keywords of strings alone. */
bool schema_read_strings(Compiler *compiler, const Schemas *schemas, Reading reading, Strings *strings);
/* All the strings that any of the cases allows. */
bool schema_strings_of_cases(Compiler *compiler, const Cases *cases, Strings *strings);
bool schema_string_rest(Compiler *compiler, const Case *plain, Rule *rule); /* after the opening quote */
/* Where the rule of a case's strings or numbers is kept: NEVER at first. Large schemas repeat a few kinds. */
json_t *schema_remembered_rule(Compiler *compiler, const Case *plain, int types);

/* ---- schema_numbers.c */

long double schema_exact_number(const json_t *number);
bool schema_includes_number(const json_t *schema, const json_t *number, Reading reading);
bool schema_numbers(Compiler *compiler, const Case *plain, Automaton *numbers);
bool schema_number(Compiler *compiler, const Case *plain, Rule *rule);

/* ---- schema_arrays.c, schema_keys.c, schema_objects.c and schema_formats.c */

bool schema_array(Compiler *compiler, const Case *plain, Rule *rule);
bool schema_object(Compiler *compiler, const Case *plain, Rule *rule);

/* The schemas that `object` gives the value of this key. */
bool schema_for_key(Compiler *compiler, const Schemas *object, const char *key, Schemas *value);
bool schema_allowed_keys(Compiler *compiler, const Schemas *object, Strings *keys); /* by propertyNames */
/* Whether keys may be written that no schema names. */
bool schema_wants_other_keys(const Schemas *object);
/* A member from inside its key's quote, with one of the `allowed` keys that is not a key of `named`. */
bool schema_other_member(Compiler *compiler, const Schemas *object, const Strings *allowed, json_t *named,
                         Rule *rule);

typedef struct StringFormat {
    const char *name;
    const char *regex;
    int32_t max_length;
} StringFormat;

/* NULL for a name that JSON Schema does not define, which is an annotation. */
const StringFormat *schema_find_format(const char *name);
