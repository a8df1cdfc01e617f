/* The values of a template, and what Python and Jinja do with them.
 *
 * A Value is copied freely. What it points to lies in an arena or in the caller's JSON, and never changes
 * once built, except for a namespace. */
#pragma once

#include "text/jinja/unicode.h"

typedef enum ValueKind {
    VALUE_ABSENT, /* an argument or part of a slice that was left out; templates never see it */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_VIEW,      /* of range(), items(), keys() or values(): a list that JSON does not take */
    VALUE_GENERATOR, /* of map, select and the like: a list without a length, and true even when empty */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN, /* a global function, or a method with its object */
} ValueKind;

typedef struct Value Value;
typedef struct Builtin Builtin;
typedef struct Loop Loop;
typedef struct Scope Scope;
typedef struct Statement Statement;

typedef struct List {
    const Value *items;
    size_t count;
} List;

typedef struct Entry Entry;

/* In the order of insertion. */
typedef struct Dict {
    Entry *entries;
    size_t count;
    size_t capacity;
} Dict;

struct Value {
    ValueKind kind;
    bool is_markup; /* a string that went through `safe`, so that `+` escapes its other operand */
    union {
        int64_t integer; /* booleans too */
        double real;
        Text text; /* for an undefined value, the name that was missing */
        List list;
        Dict *dict; /* namespaces too */
        Loop *loop;
        struct {
            const Statement *definition;
            Scope *scope;
        } macro;
        struct {
            const Builtin *function;
            const Value *self;
        } builtin;
    };
    Room *room; /* where a string or list may grow, or NULL */
};

struct Entry {
    Value key;
    Value value;
};

struct Loop {
    List items;
    size_t index;
    int depth;
    Value last_changed; /* what changed() was last given */
    const Statement *statement;
    Scope *scope; /* the one around the loop */
};

#define ABSENT ((Value){.kind = VALUE_ABSENT})
#define NONE ((Value){.kind = VALUE_NONE})

static inline Value value_undefined(Text name) {
    return (Value){.kind = VALUE_UNDEFINED, .text = name};
}

static inline Value value_boolean(bool truth) {
    return (Value){.kind = VALUE_BOOLEAN, .integer = truth};
}

static inline Value value_integer(int64_t integer) {
    return (Value){.kind = VALUE_INTEGER, .integer = integer};
}

static inline Value value_real(double real) {
    return (Value){.kind = VALUE_REAL, .real = real};
}

static inline Value value_string(Text text) {
    return (Value){.kind = VALUE_STRING, .text = text};
}

static inline Value value_list(ValueKind kind, List list) {
    return (Value){.kind = kind, .list = list};
}

static inline Value value_empty(ValueKind kind) {
    static const Value nothing[1];
    return value_list(kind, (List){nothing, 0});
}

static inline bool value_is_given(Value value) {
    return value.kind != VALUE_ABSENT && value.kind != VALUE_NONE;
}

static inline Value value_or(Value value, Value fallback) {
    return value.kind == VALUE_ABSENT ? fallback : value;
}

static inline bool value_is_whole(Value value) {
    return value.kind == VALUE_BOOLEAN || value.kind == VALUE_INTEGER;
}

static inline bool value_is_number(Value value) {
    return value_is_whole(value) || value.kind == VALUE_REAL;
}

static inline bool value_has_items(Value value) {
    return value.kind >= VALUE_LIST && value.kind <= VALUE_GENERATOR;
}

/* ---- value.c */

const char *jinja_type_name(Value value);
void jinja_require_defined(Run *run, Value value);
_Noreturn void jinja_raise_type(Run *run, const char *expected, Value found);
/* These raise an error for a value of another type. */
int64_t jinja_integer(Run *run, Value value);
double jinja_real(Run *run, Value value);
Text jinja_string(Run *run, Value value);

Value jinja_from_json(Run *run, const json_t *json);
void jinja_append(Run *run, Value *list, Value item);
Value jinja_pair(Run *run, Value first, Value second);
Value jinja_dict_new(Run *run);
Value jinja_dict_get(Run *run, const Dict *dict, Value key); /* or ABSENT */
void jinja_dict_set(Run *run, Dict *dict, Value key, Value value);
List jinja_dict_pairs(Run *run, const Dict *dict);

bool jinja_is_true(Value value);
size_t jinja_length(Run *run, Value value);
/* What a loop over the value visits. */
List jinja_items(Run *run, Value value);

/* ---- compare.c */

typedef enum Order {
    ORDER_LESS,
    ORDER_EQUAL,
    ORDER_GREATER,
    ORDER_NONE, /* a NaN is involved */
} Order;

bool jinja_equal(Run *run, Value a, Value b);
Order jinja_order(Run *run, Value a, Value b);
bool jinja_contains(Run *run, Value container, Value item);
/* A stable sort of `items` by `keys`, which has one for each. */
List jinja_sort(Run *run, List items, List keys, bool reverse);

/* ---- operators.c */

typedef enum Operator {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
    OPERATOR_CONCATENATE,
    OPERATOR_EQUAL,
    OPERATOR_NOT_EQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_OR_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_OR_EQUAL,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
} Operator;

const char *jinja_operator_symbol(Operator operation);
Value jinja_operate(Run *run, Operator operation, Value left, Value right);

/* ---- access.c */

Value jinja_attribute(Run *run, Value object, Text name); /* object.name */
Value jinja_subscript(Run *run, Value object, Value key); /* object[key] */
Value jinja_slice(Run *run, Value object, Value start, Value stop, Value step);

/* ---- write.c */

void jinja_emit_value(Run *run, Value value); /* Python's str() */
void jinja_emit_repr(Run *run, Value value);
Text jinja_to_text(Run *run, Value value);
Value jinja_escape(Run *run, Value value); /* for HTML, unless it is markup already */

typedef struct JsonStyle {
    bool ascii_only;
    bool sort_keys;
    bool has_lines;
    Text indent;
    Text item_separator;
    Text key_separator;
} JsonStyle;

void jinja_emit_json(Run *run, Value value, const JsonStyle *style); /* Python's json.dumps() */

/* ---- format.c */

Value jinja_format_percent(Run *run, Text format, Value arguments); /* format % arguments */
Value jinja_format_braces(Run *run, Text format, List positional, const Dict *keywords); /* str.format() */
