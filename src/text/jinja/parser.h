/* From source to tree: the lexer's tokens, and the cursor that the two halves of the parser share. */
#pragma once

#include "text/jinja/syntax.h"

typedef enum TokenKind {
    TOKEN_END,
    TOKEN_TEXT,     /* between tags, with white space control already applied */
    TOKEN_SYMBOL,   /* an operator or bracket, or one of {{ }} {% %} */
    TOKEN_NAME,     /* keywords too */
    TOKEN_CONSTANT, /* a string or number */
} TokenKind;

typedef struct Token {
    TokenKind kind;
    int line;
    Text text;
    Value constant;
} Token;

/* Returns tokens up to a TOKEN_END. They point into `source`, whose lines must end in \n alone. */
const Token *jinja_tokenize(Run *run, Text source);

typedef struct UnknownBuiltin {
    AppliedKind kind;
    Text name;
    int line;
} UnknownBuiltin;

typedef struct Parser {
    Run *run;
    const Token *token; /* the next one */
    Statement *macro;   /* the innermost one being parsed, or NULL */
    bool in_loop;
    /* The first one outside every condition, which refuses the template, or NULL. As in Jinja, one under a
     * condition is an error only when it is reached. */
    const UnknownBuiltin *unknown;
} Parser;

static inline bool token_is(const Token *token, const char *word) {
    return (token->kind == TOKEN_SYMBOL || token->kind == TOKEN_NAME) && text_is(token->text, word);
}

const Token *jinja_advance(Parser *parser);
bool jinja_accept(Parser *parser, const char *word);
void jinja_expect(Parser *parser, const char *word);
Text jinja_expect_name(Parser *parser);
_Noreturn void jinja_unexpected(Parser *parser, const char *expected);

Expression *jinja_new_expression(Parser *parser, ExpressionKind kind, Expression *left);
Expression *jinja_new_constant(Parser *parser, Value constant);
Expression *jinja_parse_expression(Parser *parser);
/* Stops before an `if`, which in a loop's head is its filter. */
Expression *jinja_parse_unconditional(Parser *parser);
/* One item, or a tuple if there are commas. */
Expression *jinja_parse_tuple(Parser *parser, Expression *(*parse_item)(Parser *));
/* What follows a `|`. */
Expression *jinja_parse_filter(Parser *parser, Expression *subject);

Statement *jinja_parse_template(Run *run, const Token *tokens);
