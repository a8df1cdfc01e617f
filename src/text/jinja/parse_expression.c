/* Expressions, by recursive descent. From loosest to tightest:
 *
 *   if-else,  or,  and,  not,  comparisons,  + -,  ~,  * / // %,  **,  filters and tests,  signs,  . [] () */
#include "text/jinja/parser.h"

const Token *jinja_advance(Parser *parser) {
    const Token *token = parser->token;
    parser->run->line = token->line;
    parser->token += token->kind != TOKEN_END;
    return token;
}

bool jinja_accept(Parser *parser, const char *word) {
    if (!token_is(parser->token, word))
        return false;
    jinja_advance(parser);
    return true;
}

void jinja_unexpected(Parser *parser, const char *expected) {
    const Token *token = jinja_advance(parser);
    jinja_raise(parser->run, "expected %s, not '%.*s'", expected, SHOW(token->text));
}

void jinja_expect(Parser *parser, const char *word) {
    if (jinja_accept(parser, word))
        return;
    const Token *token = jinja_advance(parser);
    jinja_raise(parser->run, "expected '%s', not '%.*s'", word, SHOW(token->text));
}

Text jinja_expect_name(Parser *parser) {
    if (parser->token->kind != TOKEN_NAME)
        jinja_unexpected(parser, "a name");
    return jinja_advance(parser)->text;
}

Expression *jinja_new_expression(Parser *parser, ExpressionKind kind, Expression *left) {
    return NEW(parser->run, Expression, .kind = kind, .line = parser->run->line, .left = left);
}

Expression *jinja_new_constant(Parser *parser, Value constant) {
    Expression *node = jinja_new_expression(parser, EXPRESSION_CONSTANT, NULL);
    node->constant = constant;
    return node;
}

/* Whether another item follows in a list that ends with `closer` and may have a trailing comma. */
static bool has_item(Parser *parser, const char *closer, bool is_first) {
    if (is_first || jinja_accept(parser, ","))
        return !jinja_accept(parser, closer);
    jinja_expect(parser, closer);
    return false;
}

static bool at_tuple_end(const Parser *parser) {
    static const char *const ends[] = {"}}", "%}", ")", "in", "="};
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        if (token_is(parser->token, ends[i]))
            return true;
    return false;
}

Expression *jinja_parse_tuple(Parser *parser, Expression *(*parse_item)(Parser *)) {
    Expression *last = parse_item(parser);
    if (!token_is(parser->token, ","))
        return last;
    Expression *tuple = jinja_new_expression(parser, EXPRESSION_TUPLE, NULL);
    tuple->items = last;
    while (jinja_accept(parser, ",") && !at_tuple_end(parser))
        last = last->next = parse_item(parser);
    return tuple;
}

static Expression *parse_collection(Parser *parser, ExpressionKind kind, const char *closer) {
    Expression *node = jinja_new_expression(parser, kind, NULL);
    for (Expression **tail = &node->items; has_item(parser, closer, tail == &node->items);
         tail = &(*tail)->next) {
        if (kind == EXPRESSION_DICT) {
            *tail = jinja_parse_expression(parser);
            tail = &(*tail)->next;
            jinja_expect(parser, ":");
        }
        *tail = jinja_parse_expression(parser);
    }
    return node;
}

static Expression *parse_name(Parser *parser) {
    Text name = jinja_expect_name(parser);
    if (text_is(name, "true") || text_is(name, "True"))
        return jinja_new_constant(parser, value_boolean(true));
    if (text_is(name, "false") || text_is(name, "False"))
        return jinja_new_constant(parser, value_boolean(false));
    if (text_is(name, "none") || text_is(name, "None"))
        return jinja_new_constant(parser, NONE);
    if (parser->macro) {
        parser->macro->takes_varargs |= text_is(name, "varargs");
        parser->macro->takes_kwargs |= text_is(name, "kwargs");
    }
    Expression *node = jinja_new_expression(parser, EXPRESSION_NAME, NULL);
    node->name = name;
    return node;
}

static bool at_string(const Parser *parser) {
    return parser->token->kind == TOKEN_CONSTANT && parser->token->constant.kind == VALUE_STRING;
}

/* Neighbouring strings are one. The result has no Room, which rendering threads would write to. */
static Expression *parse_strings(Parser *parser) {
    size_t mark = jinja_mark(parser->run);
    while (at_string(parser))
        jinja_emit(parser->run, jinja_advance(parser)->constant.text);
    return jinja_new_constant(parser, value_string(jinja_take(parser->run, mark)));
}

static Expression *parse_primary(Parser *parser) {
    if (parser->token->kind == TOKEN_NAME)
        return parse_name(parser);
    if (at_string(parser))
        return parse_strings(parser);
    if (parser->token->kind == TOKEN_CONSTANT)
        return jinja_new_constant(parser, jinja_advance(parser)->constant);
    if (jinja_accept(parser, "["))
        return parse_collection(parser, EXPRESSION_LIST, "]");
    if (jinja_accept(parser, "{"))
        return parse_collection(parser, EXPRESSION_DICT, "}");
    if (!jinja_accept(parser, "("))
        jinja_unexpected(parser, "an expression");
    Expression *inner = token_is(parser->token, ")") ? jinja_new_expression(parser, EXPRESSION_TUPLE, NULL)
                                                     : jinja_parse_tuple(parser, jinja_parse_expression);
    jinja_expect(parser, ")");
    return inner;
}

static Expression *parse_argument(Parser *parser) {
    Expression *node;
    if (jinja_accept(parser, "*")) {
        node = jinja_new_expression(parser, EXPRESSION_SPREAD, NULL);
    } else if (jinja_accept(parser, "**")) {
        node = jinja_new_expression(parser, EXPRESSION_SPREAD_KEYWORDS, NULL);
    } else if (parser->token->kind == TOKEN_NAME && token_is(parser->token + 1, "=")) {
        node = jinja_new_expression(parser, EXPRESSION_KEYWORD, NULL);
        node->name = jinja_expect_name(parser);
        jinja_expect(parser, "=");
    } else {
        return jinja_parse_expression(parser);
    }
    node->right = jinja_parse_expression(parser);
    return node;
}

/* What follows a call's opening parenthesis. */
static Expression *parse_arguments(Parser *parser, Expression *call) {
    for (Expression **tail = &call->items; has_item(parser, ")", tail == &call->items); tail = &(*tail)->next)
        *tail = parse_argument(parser);
    return call;
}

static Expression *parse_slice_part(Parser *parser) {
    bool is_absent = token_is(parser->token, ":") || token_is(parser->token, "]");
    return is_absent ? jinja_new_constant(parser, ABSENT) : jinja_parse_expression(parser);
}

static Expression *parse_subscript(Parser *parser, Expression *object) {
    Expression *node = jinja_new_expression(parser, EXPRESSION_SUBSCRIPT, object);
    Expression *first =
        token_is(parser->token, ":") ? parse_slice_part(parser) : jinja_parse_expression(parser);
    if (jinja_accept(parser, ":")) {
        node->kind = EXPRESSION_SLICE;
        node->items = first;
        first->next = parse_slice_part(parser);
        first->next->next =
            jinja_accept(parser, ":") ? parse_slice_part(parser) : jinja_new_constant(parser, ABSENT);
    } else {
        node->right = first;
    }
    jinja_expect(parser, "]");
    return node;
}

static Expression *parse_attribute(Parser *parser, Expression *object) {
    Expression *node = jinja_new_expression(parser, EXPRESSION_ATTRIBUTE, object);
    if (parser->token->constant.kind == VALUE_INTEGER) {
        node->kind = EXPRESSION_SUBSCRIPT;
        node->right = parse_primary(parser);
    } else {
        node->name = jinja_expect_name(parser);
    }
    return node;
}

static Expression *parse_postfix(Parser *parser, Expression *node) {
    for (;;) {
        if (jinja_accept(parser, "."))
            node = parse_attribute(parser, node);
        else if (jinja_accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (jinja_accept(parser, "("))
            node = parse_arguments(parser, jinja_new_expression(parser, EXPRESSION_CALL, node));
        else
            return node;
    }
}

static const Builtin *find_applied(Parser *parser, AppliedKind kind, Text name) {
    const Builtin *builtin = jinja_find_applied(kind, name);
    if (!builtin && !parser->unknown)
        parser->unknown =
            NEW(parser->run, UnknownBuiltin, .kind = kind, .name = name, .line = parser->run->line);
    return builtin;
}

static Expression *parse_applied(Parser *parser, AppliedKind kind, Expression *subject) {
    Expression *node = jinja_new_expression(parser, EXPRESSION_BUILTIN, subject);
    node->applied = kind;
    node->name = jinja_expect_name(parser);
    node->builtin = find_applied(parser, kind, node->name);
    return node;
}

/* map and select name another filter or test in a string, which can be checked now if it is a constant. */
static void check_named_builtin(Parser *parser, const Expression *filter) {
    static const struct {
        const char *filter;
        int position;
        AppliedKind kind;
    } users[] = {
        {"map", 0, APPLIED_FILTER},      {"select", 0, APPLIED_TEST},     {"reject", 0, APPLIED_TEST},
        {"selectattr", 1, APPLIED_TEST}, {"rejectattr", 1, APPLIED_TEST},
    };
    for (size_t i = 0; i < COUNT_OF(users); i++) {
        const Expression *name =
            users[i].position == 1 && filter->items ? filter->items->next : filter->items;
        if (text_is(filter->name, users[i].filter) && name && name->constant.kind == VALUE_STRING)
            find_applied(parser, users[i].kind, name->constant.text);
    }
}

Expression *jinja_parse_filter(Parser *parser, Expression *subject) {
    Expression *node = parse_applied(parser, APPLIED_FILTER, subject);
    if (jinja_accept(parser, "("))
        check_named_builtin(parser, parse_arguments(parser, node));
    return node;
}

/* A test's one argument needs no parentheses: `n is divisibleby 3`. */
static bool at_bare_argument(const Parser *parser) {
    const Token *token = parser->token;
    if (token->kind == TOKEN_NAME)
        return !token_is(token, "else") && !token_is(token, "or") && !token_is(token, "and");
    return token->kind == TOKEN_CONSTANT || token_is(token, "[") || token_is(token, "{");
}

static Expression *parse_test(Parser *parser, Expression *subject) {
    bool negated = jinja_accept(parser, "not");
    Expression *node = parse_applied(parser, APPLIED_TEST, subject);
    if (jinja_accept(parser, "("))
        parse_arguments(parser, node);
    else if (at_bare_argument(parser))
        node->items = parse_postfix(parser, parse_primary(parser));
    return negated ? jinja_new_expression(parser, EXPRESSION_NOT, node) : node;
}

static Expression *parse_signed(Parser *parser) {
    bool negative = jinja_accept(parser, "-");
    if (!negative && !jinja_accept(parser, "+"))
        return parse_postfix(parser, parse_primary(parser));
    Expression *node = jinja_new_expression(parser, EXPRESSION_SIGN, NULL);
    node->constant = value_integer(negative ? -1 : 1);
    jinja_descend(parser->run);
    node->left = parse_signed(parser);
    jinja_ascend(parser->run);
    return node;
}

static Expression *parse_filtered(Parser *parser) {
    for (Expression *node = parse_signed(parser);;) {
        if (jinja_accept(parser, "|"))
            node = jinja_parse_filter(parser, node);
        else if (jinja_accept(parser, "is"))
            node = parse_test(parser, node);
        else
            return node;
    }
}

static bool accept_operator(Parser *parser, Operator first, Operator last, Operator *found) {
    for (*found = first; *found <= last; (*found)++)
        if (jinja_accept(parser, jinja_operator_symbol(*found)))
            return true;
    return false;
}

/* In Jinja every level groups from the left, even **. */
static Expression *parse_arithmetic(Parser *parser, size_t level) {
    static const struct {
        Operator first, last;
    } levels[] = {
        {OPERATOR_ADD, OPERATOR_SUBTRACT},
        {OPERATOR_CONCATENATE, OPERATOR_CONCATENATE},
        {OPERATOR_MULTIPLY, OPERATOR_MODULO},
        {OPERATOR_POWER, OPERATOR_POWER},
    };
    if (level == COUNT_OF(levels))
        return parse_filtered(parser);
    Expression *node = parse_arithmetic(parser, level + 1);
    for (Operator operation; accept_operator(parser, levels[level].first, levels[level].last, &operation);) {
        node = jinja_new_expression(parser, EXPRESSION_BINARY, node);
        node->operation = operation;
        node->right = parse_arithmetic(parser, level + 1);
    }
    return node;
}

static bool accept_comparison(Parser *parser, Operator *found) {
    if (!token_is(parser->token, "not") || !token_is(parser->token + 1, "in"))
        return accept_operator(parser, OPERATOR_EQUAL, OPERATOR_IN, found);
    jinja_advance(parser);
    jinja_advance(parser);
    *found = OPERATOR_NOT_IN;
    return true;
}

static Expression *parse_comparison(Parser *parser) {
    Expression *first = parse_arithmetic(parser, 0), *links = NULL;
    Operator operation;
    for (Expression **tail = &links; accept_comparison(parser, &operation); tail = &(*tail)->next) {
        *tail = jinja_new_expression(parser, EXPRESSION_BINARY, NULL);
        (*tail)->operation = operation;
        (*tail)->right = parse_arithmetic(parser, 0);
    }
    if (!links)
        return first;
    Expression *node = jinja_new_expression(parser, EXPRESSION_COMPARISON, first);
    node->items = links;
    return node;
}

static Expression *parse_not(Parser *parser) {
    jinja_descend(parser->run);
    Expression *node = jinja_accept(parser, "not")
                           ? jinja_new_expression(parser, EXPRESSION_NOT, parse_not(parser))
                           : parse_comparison(parser);
    jinja_ascend(parser->run);
    return node;
}

static Expression *parse_and(Parser *parser) {
    Expression *node = parse_not(parser);
    while (jinja_accept(parser, "and")) {
        node = jinja_new_expression(parser, EXPRESSION_AND, node);
        node->right = parse_not(parser);
    }
    return node;
}

Expression *jinja_parse_unconditional(Parser *parser) {
    Expression *node = parse_and(parser);
    while (jinja_accept(parser, "or")) {
        node = jinja_new_expression(parser, EXPRESSION_OR, node);
        node->right = parse_and(parser);
    }
    return node;
}

Expression *jinja_parse_expression(Parser *parser) {
    jinja_descend(parser->run);
    const UnknownBuiltin *unknown = parser->unknown;
    Expression *node = jinja_parse_unconditional(parser);
    while (jinja_accept(parser, "if")) {
        node = jinja_new_expression(parser, EXPRESSION_CONDITIONAL, node);
        node->condition = jinja_parse_unconditional(parser);
        node->right = jinja_accept(parser, "else")
                          ? jinja_parse_expression(parser)
                          : jinja_new_constant(parser, value_undefined(text_of("else")));
        parser->unknown = unknown;
    }
    jinja_ascend(parser->run);
    return node;
}
