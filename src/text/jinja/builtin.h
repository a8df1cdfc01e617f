/* Filters, tests, methods and global functions. Each is a row in the table at the end of its file. */
#pragma once

#include "text/jinja/value.h"

enum {
    MAX_PARAMETERS = 4,
    VARIADIC = -1,
};

/* The arguments as they were written. */
typedef struct Arguments {
    List positional;
    Dict keywords;
} Arguments;

typedef struct Call {
    Run *run;
    const Builtin *builtin;
    Value self;                       /* what is filtered or tested, or the method's object */
    Value parameters[MAX_PARAMETERS]; /* in the table's order; ABSENT where left out */
    Arguments arguments;              /* for VARIADIC */
} Call;

struct Builtin {
    const char *name; /* NULL ends a table */
    Value (*function)(const Call *call);
    int required; /* how many parameters must be given, or VARIADIC */
    const char *parameters[MAX_PARAMETERS];
    int variant; /* tells apart the rows that share a function */
};

extern const Builtin jinja_text_filters[], jinja_number_filters[], jinja_collection_filters[];
extern const Builtin jinja_tests[], jinja_functions[];
extern const Builtin jinja_string_methods[], jinja_list_methods[], jinja_dict_methods[], jinja_loop_methods[];

/* The builtins that are applied to a value, with `|` or with `is`. */
typedef enum AppliedKind {
    APPLIED_FILTER,
    APPLIED_TEST,
} AppliedKind;

/* Raises an error for an unknown name. */
const Builtin *jinja_applied(Run *run, AppliedKind kind, Text name);
/* These return NULL. */
const Builtin *jinja_find_applied(AppliedKind kind, Text name);
const Builtin *jinja_find_function(Text name);
const Builtin *jinja_find_method(ValueKind kind, Text name);

Value jinja_call_builtin(Run *run, const Builtin *builtin, Value self, Arguments arguments);

static inline int64_t call_integer(const Call *call, int index, int64_t fallback) {
    return value_is_given(call->parameters[index]) ? jinja_integer(call->run, call->parameters[index])
                                                   : fallback;
}

static inline Text call_string(const Call *call, int index) {
    return jinja_string(call->run, call->parameters[index]);
}

static inline bool call_flag(const Call *call, int index) {
    return jinja_is_true(call->parameters[index]);
}

/* ---- What string methods share with filters */

Value jinja_join(Run *run, List items, Text separator);
Value jinja_replace(Run *run, Text text, Text old, Text replacement, int64_t limit); /* negative: all */
Value jinja_split_lines(Run *run, Text text, bool keep_ends);
Value jinja_trim(Run *run, Value string, Sides sides, Value characters);
