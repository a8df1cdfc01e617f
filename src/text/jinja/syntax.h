/* The tree of a compiled template. Lists of nodes are chained through `next`. */
#pragma once

#include "text/jinja/builtin.h"

typedef enum ExpressionKind {
    EXPRESSION_CONSTANT,    /* constant */
    EXPRESSION_NAME,        /* name */
    EXPRESSION_LIST,        /* [items] */
    EXPRESSION_TUPLE,       /* (items) */
    EXPRESSION_DICT,        /* {items}, keys and values in turn */
    EXPRESSION_ATTRIBUTE,   /* left.name */
    EXPRESSION_SUBSCRIPT,   /* left[right] */
    EXPRESSION_SLICE,       /* left[items], always three */
    EXPRESSION_CALL,        /* left(items) */
    EXPRESSION_BUILTIN,     /* left | builtin(items), or left is builtin(items) */
    EXPRESSION_CAPTURED,    /* the text of a block, at the start of its chain of filters */
    EXPRESSION_SIGN,        /* -left or +left: constant is -1 or 1 */
    EXPRESSION_NOT,         /* not left */
    EXPRESSION_AND,         /* left and right */
    EXPRESSION_OR,          /* left or right */
    EXPRESSION_BINARY,      /* left operation right */
    EXPRESSION_COMPARISON,  /* left, then items: each has an operation and a right, as in a < b <= c */
    EXPRESSION_CONDITIONAL, /* left if condition else right */
    /* Only among the items of a call: */
    EXPRESSION_KEYWORD,         /* name=right; in a macro's parameters, right may be NULL */
    EXPRESSION_SPREAD,          /* *right */
    EXPRESSION_SPREAD_KEYWORDS, /* **right */
} ExpressionKind;

typedef struct Expression Expression;

struct Expression {
    ExpressionKind kind;
    int line;
    Operator operation;
    Text name;
    Value constant;
    AppliedKind applied;
    const Builtin *builtin; /* NULL if the filter or test `name` is unknown */
    Expression *left;
    Expression *right;
    Expression *condition;
    Expression *items;
    Expression *next;
};

typedef enum StatementKind {
    STATEMENT_OUTPUT,       /* {{ value }}, or plain text as a constant */
    STATEMENT_IF,           /* if condition: body, else otherwise */
    STATEMENT_FOR,          /* for target in value if condition: body, else otherwise */
    STATEMENT_SET,          /* set target = value */
    STATEMENT_SET_BLOCK,    /* set target | value: body */
    STATEMENT_FILTER_BLOCK, /* filter value: body */
    STATEMENT_WITH,         /* with target = value, both tuples: body */
    STATEMENT_MACRO,        /* macro name(parameters): body */
    STATEMENT_CALL_BLOCK,   /* call(parameters) value: body */
    STATEMENT_BREAK,
    STATEMENT_CONTINUE,
} StatementKind;

struct Statement {
    StatementKind kind;
    int line;
    Text name;
    Expression *target;
    Expression *value;
    Expression *condition;
    Expression *parameters;
    bool is_recursive;  /* a loop that its body may call */
    bool takes_varargs; /* a macro whose body names `varargs` */
    bool takes_kwargs;
    Statement *body;
    Statement *otherwise;
    Statement *next;
};
