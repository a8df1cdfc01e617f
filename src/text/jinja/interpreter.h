/* Walking the tree: evaluate.c gives expressions their values, and execute.c runs statements. */
#pragma once

#include "text/jinja/syntax.h"

/* The template, each turn of a loop, and each macro call or block but `if` has one. An assignment touches
 * only the innermost. */
struct Scope {
    Scope *outer;
    Dict variables;
    Value captured; /* a block's text, while its filters run */
};

static inline Scope *scope_new(Run *run, Scope *outer) {
    return NEW(run, Scope, .outer = outer);
}

static inline void scope_set(Run *run, Scope *scope, Text name, Value value) {
    jinja_dict_set(run, &scope->variables, value_string(name), value);
}

Value jinja_evaluate(Run *run, Scope *scope, const Expression *expression);
Arguments jinja_evaluate_arguments(Run *run, Scope *scope, const Expression *items);

typedef enum Flow {
    FLOW_NEXT,
    FLOW_CONTINUE,
    FLOW_BREAK,
} Flow;

Flow jinja_execute(Run *run, Scope *scope, const Statement *statements);
/* Calls a builtin, a macro or a recursive loop. */
Value jinja_call(Run *run, Value callee, Arguments arguments);
