/* Statements: text, {{ output }}, and the table of {% tags %}. */
#include "text/jinja/parser.h"

static Statement *parse_statements(Parser *parser);

static Statement *new_statement(Parser *parser, StatementKind kind) {
    return NEW(parser->run, Statement, .kind = kind, .line = parser->run->line);
}

static Expression *parse_values(Parser *parser) {
    return jinja_parse_tuple(parser, jinja_parse_expression);
}

/* Closes the tag, and parses what follows up to the next tag that ends or divides a block. */
static Statement *parse_body(Parser *parser) {
    jinja_accept(parser, ":");
    jinja_expect(parser, "%}");
    return parse_statements(parser);
}

static bool accept_tag(Parser *parser, const char *name) {
    if (!token_is(parser->token, "{%") || !token_is(parser->token + 1, name))
        return false;
    jinja_advance(parser);
    jinja_advance(parser);
    return true;
}

static void expect_end(Parser *parser, const Statement *opened, const char *name) {
    if (accept_tag(parser, name))
        return;
    if (jinja_advance(parser)->kind == TOKEN_END) {
        parser->run->line = opened->line;
        jinja_raise(parser->run, "this block has no '%s'", name);
    }
    jinja_expect(parser, name);
}

/* A body that runs as a function or into a string, where break and continue cannot reach a loop outside. */
static void parse_closed_body(Parser *parser, Statement *statement, const char *end) {
    bool was_in_loop = parser->in_loop;
    parser->in_loop = false;
    statement->body = parse_body(parser);
    parser->in_loop = was_in_loop;
    expect_end(parser, statement, end);
}

static Expression *parse_target(Parser *parser) {
    if (jinja_accept(parser, "(")) {
        jinja_descend(parser->run);
        Expression *inner = jinja_parse_tuple(parser, parse_target);
        jinja_ascend(parser->run);
        jinja_expect(parser, ")");
        return inner;
    }
    Expression *target = jinja_new_expression(parser, EXPRESSION_NAME, NULL);
    target->name = jinja_expect_name(parser);
    if (jinja_accept(parser, ".")) {
        target = jinja_new_expression(parser, EXPRESSION_ATTRIBUTE, target);
        target->name = jinja_expect_name(parser);
    }
    return target;
}

static void parse_if(Parser *parser, Statement *statement) {
    const UnknownBuiltin *unknown = parser->unknown;
    for (Statement *branch = statement;; branch = branch->otherwise) {
        branch->condition = jinja_parse_tuple(parser, jinja_parse_unconditional);
        branch->body = parse_body(parser);
        if (!accept_tag(parser, "elif")) {
            branch->otherwise = accept_tag(parser, "else") ? parse_body(parser) : NULL;
            break;
        }
        branch->otherwise = new_statement(parser, STATEMENT_IF);
    }
    parser->unknown = unknown;
    expect_end(parser, statement, "endif");
}

static void parse_for(Parser *parser, Statement *statement) {
    statement->target = jinja_parse_tuple(parser, parse_target);
    jinja_expect(parser, "in");
    statement->value = jinja_parse_tuple(parser, jinja_parse_unconditional);
    if (jinja_accept(parser, "if"))
        statement->condition = jinja_parse_expression(parser);
    statement->is_recursive = jinja_accept(parser, "recursive");

    bool was_in_loop = parser->in_loop;
    parser->in_loop = true;
    statement->body = parse_body(parser);
    parser->in_loop = was_in_loop;
    if (accept_tag(parser, "else"))
        statement->otherwise = parse_body(parser);
    expect_end(parser, statement, "endfor");
}

static void parse_loop_control(Parser *parser, Statement *statement) {
    if (!parser->in_loop)
        jinja_raise(parser->run, "'%s' is outside a loop",
                    statement->kind == STATEMENT_BREAK ? "break" : "continue");
}

static Expression *parse_more_filters(Parser *parser, Expression *subject) {
    while (jinja_accept(parser, "|"))
        subject = jinja_parse_filter(parser, subject);
    return subject;
}

static void parse_set(Parser *parser, Statement *statement) {
    statement->target = jinja_parse_tuple(parser, parse_target);
    if (jinja_accept(parser, "=")) {
        statement->value = parse_values(parser);
        return;
    }
    statement->kind = STATEMENT_SET_BLOCK;
    statement->value = parse_more_filters(parser, jinja_new_expression(parser, EXPRESSION_CAPTURED, NULL));
    parse_closed_body(parser, statement, "endset");
}

static void parse_filter_block(Parser *parser, Statement *statement) {
    Expression *captured = jinja_new_expression(parser, EXPRESSION_CAPTURED, NULL);
    statement->value = parse_more_filters(parser, jinja_parse_filter(parser, captured));
    parse_closed_body(parser, statement, "endfilter");
}

static void start_with(Parser *parser, Statement *statement) {
    statement->target = jinja_new_expression(parser, EXPRESSION_TUPLE, NULL);
    statement->value = jinja_new_expression(parser, EXPRESSION_TUPLE, NULL);
}

static void parse_with(Parser *parser, Statement *statement) {
    start_with(parser, statement);
    Expression **target = &statement->target->items, **value = &statement->value->items;
    for (; !token_is(parser->token, "%}"); target = &(*target)->next, value = &(*value)->next) {
        if (target != &statement->target->items)
            jinja_expect(parser, ",");
        *target = parse_target(parser);
        jinja_expect(parser, "=");
        *value = jinja_parse_expression(parser);
    }
    statement->body = parse_body(parser);
    expect_end(parser, statement, "endwith");
}

/* transformers uses this to mark the assistant's text for training. Here it is only a scope. */
static void parse_generation(Parser *parser, Statement *statement) {
    start_with(parser, statement);
    parse_closed_body(parser, statement, "endgeneration");
}

/* What follows the opening parenthesis. */
static void parse_parameters(Parser *parser, Statement *statement) {
    for (Expression **tail = &statement->parameters; !jinja_accept(parser, ")"); tail = &(*tail)->next) {
        if (tail != &statement->parameters)
            jinja_expect(parser, ",");
        *tail = jinja_new_expression(parser, EXPRESSION_KEYWORD, NULL);
        (*tail)->name = jinja_expect_name(parser);
        if (jinja_accept(parser, "="))
            (*tail)->right = jinja_parse_expression(parser);
    }
}

static void parse_macro_body(Parser *parser, Statement *statement, const char *end) {
    Statement *outer = parser->macro;
    parser->macro = statement;
    parse_closed_body(parser, statement, end);
    parser->macro = outer;
}

static void parse_macro(Parser *parser, Statement *statement) {
    statement->name = jinja_expect_name(parser);
    jinja_expect(parser, "(");
    parse_parameters(parser, statement);
    parse_macro_body(parser, statement, "endmacro");
}

static void parse_call_block(Parser *parser, Statement *statement) {
    statement->name = text_of("caller");
    if (jinja_accept(parser, "("))
        parse_parameters(parser, statement);
    statement->value = jinja_parse_expression(parser);
    if (statement->value->kind != EXPRESSION_CALL)
        jinja_raise(parser->run, "'call' needs a call");
    parse_macro_body(parser, statement, "endcall");
}

static void parse_print(Parser *parser, Statement *statement) {
    statement->value = jinja_parse_expression(parser);
}

/* Each parser starts after its tag's name, and stops before the last %}. */
static const struct {
    const char *name;
    StatementKind kind;
    void (*parse)(Parser *, Statement *);
} tags[] = {
    {"break", STATEMENT_BREAK, parse_loop_control},
    {"call", STATEMENT_CALL_BLOCK, parse_call_block},
    {"continue", STATEMENT_CONTINUE, parse_loop_control},
    {"filter", STATEMENT_FILTER_BLOCK, parse_filter_block},
    {"for", STATEMENT_FOR, parse_for},
    {"generation", STATEMENT_WITH, parse_generation},
    {"if", STATEMENT_IF, parse_if},
    {"macro", STATEMENT_MACRO, parse_macro},
    {"print", STATEMENT_OUTPUT, parse_print},
    {"set", STATEMENT_SET, parse_set},
    {"with", STATEMENT_WITH, parse_with},
};

static Statement *parse_tag(Parser *parser) {
    Text name = jinja_expect_name(parser);
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        if (!text_is(name, tags[i].name))
            continue;
        Statement *statement = new_statement(parser, tags[i].kind);
        tags[i].parse(parser, statement);
        jinja_expect(parser, "%}");
        return statement;
    }
    jinja_raise(parser->run, "the tag '%.*s' is not supported", SHOW(name));
}

static Statement *parse_statement(Parser *parser) {
    const Token *token = jinja_advance(parser);
    if (token_is(token, "{%"))
        return parse_tag(parser);
    Statement *output = new_statement(parser, STATEMENT_OUTPUT);
    if (token->kind == TOKEN_TEXT) {
        output->value = jinja_new_constant(parser, token->constant);
    } else {
        output->value = parse_values(parser);
        jinja_expect(parser, "}}");
    }
    return output;
}

static bool at_block_end(const Parser *parser) {
    if (!token_is(parser->token, "{%"))
        return parser->token->kind == TOKEN_END;
    const Token *name = parser->token + 1;
    return token_is(name, "else") || token_is(name, "elif") || text_starts_with(name->text, text_of("end"));
}

static Statement *parse_statements(Parser *parser) {
    Statement *first = NULL;
    jinja_descend(parser->run);
    for (Statement **tail = &first; !at_block_end(parser); tail = &(*tail)->next)
        *tail = parse_statement(parser);
    jinja_ascend(parser->run);
    return first;
}

Statement *jinja_parse_template(Run *run, const Token *tokens) {
    Parser parser = {.run = run, .token = tokens};
    Statement *body = parse_statements(&parser);
    if (jinja_accept(&parser, "{%"))
        jinja_raise(run, "'%.*s' belongs to no block", SHOW(parser.token->text));
    if (parser.unknown) {
        run->line = parser.unknown->line;
        jinja_applied(run, parser.unknown->kind, parser.unknown->name); /* raises */
    }
    return body;
}
