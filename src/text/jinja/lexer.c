/* Cuts a template into tokens, and applies the rules on white space around tags:
 *
 *   - `-` inside a delimiter removes all white space on that side;
 *   - otherwise a block or comment loses the indentation before it and one newline after it,
 *   - unless `+` stands inside the delimiter. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "text/jinja/parser.h"

typedef struct Lexer {
    Run *run;
    Text source;
    Text rest;
    const Token *tokens;
    size_t count;
    Room *room;
} Lexer;

static void add_token(Lexer *lexer, TokenKind kind, Text text, Value constant) {
    Token token = {kind, lexer->run->line, text, constant};
    lexer->tokens = jinja_extend(lexer->run, &lexer->room, lexer->tokens, lexer->count++ * sizeof token,
                                 &token, sizeof token);
}

static Text take(Lexer *lexer, size_t length) {
    Text taken = text_range(lexer->rest, 0, length);
    for (size_t i = 0; i < length; i++)
        lexer->run->line += taken.data[i] == '\n';
    lexer->rest = text_from(lexer->rest, length);
    return taken;
}

static unsigned char peek(const Lexer *lexer, size_t ahead) {
    return ahead < lexer->rest.length ? lexer->rest.data[ahead] : 0;
}

static bool skip(Lexer *lexer, const char *word) {
    if (!text_starts_with(lexer->rest, text_of(word)))
        return false;
    take(lexer, strlen(word));
    return true;
}

static void skip_space(Lexer *lexer) {
    take(lexer, lexer->rest.length - jinja_strip(lexer->run, lexer->rest, SIDE_LEFT, NULL).length);
}

/* Passes `closer` with its modifier, and the white space that it removes. */
static bool skip_closer(Lexer *lexer, const char *closer) {
    bool is_block = closer[0] != '}';
    unsigned char first = peek(lexer, 0);
    size_t modifiers = first == '-' || (is_block && first == '+');
    if (!text_starts_with(text_from(lexer->rest, modifiers), text_of(closer)))
        return false;
    take(lexer, modifiers + 2);
    if (first == '-')
        skip_space(lexer);
    else if (is_block && first != '+')
        skip(lexer, "\n");
    return true;
}

/* Adds the `length` bytes of text that come before a tag or the end. */
static void lex_text(Lexer *lexer, size_t length) {
    unsigned char opener = peek(lexer, length + 1), modifier = peek(lexer, length + 2);
    Text text = text_range(lexer->rest, 0, length);
    if (modifier == '-') {
        text = jinja_strip(lexer->run, text, SIDE_RIGHT, NULL);
    } else if (modifier != '+' && (opener == '%' || opener == '#')) {
        size_t line = jinja_find_last(lexer->run, text, text_of("\n")) + 1;
        bool starts_line = line > 0 || text.data == lexer->source.data || text.data[-1] == '\n';
        if (starts_line && jinja_strip(lexer->run, text_from(text, line), SIDE_LEFT, NULL).length == 0)
            text.length = line;
    }
    if (text.length > 0)
        add_token(lexer, TOKEN_TEXT, text, value_string(text));
    take(lexer, length);
}

/* ---- Inside a tag */

static int32_t take_digits(Lexer *lexer, int base, size_t least, size_t most) {
    char digits[9] = {0};
    size_t count = 0;
    for (; count < most && isxdigit(peek(lexer, count)) && (base == 16 || peek(lexer, count) < '8'); count++)
        digits[count] = (char)peek(lexer, count);
    long character = strtol(digits, NULL, base);
    if (count < least || character > 0x10FFFF)
        jinja_raise(lexer->run, "a string has a malformed escape");
    take(lexer, count);
    return (int32_t)character;
}

/* What follows a backslash. As in Python, an unknown escape stands for itself. */
static void lex_escape(Lexer *lexer) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    Run *run = lexer->run;
    unsigned char next = peek(lexer, 0);
    const char *letter = next ? strchr(letters, next) : NULL;
    if (letter) {
        take(lexer, 1);
        jinja_emit_character(run, meanings[letter - letters]);
    } else if (next >= '0' && next <= '7') {
        jinja_emit_character(run, take_digits(lexer, 8, 1, 3));
    } else if (next == 'x' || next == 'u' || next == 'U') {
        size_t digits = next == 'x' ? 2 : next == 'u' ? 4 : 8;
        take(lexer, 1);
        jinja_emit_character(run, take_digits(lexer, 16, digits, digits));
    } else if (next == 'N') {
        jinja_raise(run, "the escape \\N is not supported");
    } else if (!skip(lexer, "\n")) {
        jinja_emit_string(run, "\\");
    }
}

static Value lex_string(Lexer *lexer) {
    Run *run = lexer->run;
    size_t mark = jinja_mark(run);
    int line = run->line;
    const char *quote = take(lexer, 1).data[0] == '"' ? "\"" : "'";
    while (!skip(lexer, quote)) {
        if (lexer->rest.length == 0) {
            run->line = line;
            jinja_raise(run, "a string is never closed");
        }
        if (skip(lexer, "\\"))
            lex_escape(lexer);
        else
            jinja_emit(run, take(lexer, 1));
    }
    return value_string(jinja_take(run, mark));
}

/* The end of the digits that start at `at`, which may have underscores between them. */
static size_t after_digits(const Lexer *lexer, size_t at, int (*is_digit)(int)) {
    while (is_digit(peek(lexer, at)) || (peek(lexer, at) == '_' && is_digit(peek(lexer, at + 1))))
        at++;
    return at;
}

static size_t after_fraction_and_exponent(const Lexer *lexer, size_t at) {
    if (peek(lexer, at) == '.' && isdigit(peek(lexer, at + 1)))
        at = after_digits(lexer, at + 1, isdigit);
    size_t exponent = at + 1 + (peek(lexer, at + 1) == '+' || peek(lexer, at + 1) == '-');
    bool has_exponent = tolower(peek(lexer, at)) == 'e' && isdigit(peek(lexer, exponent));
    return has_exponent ? after_digits(lexer, exponent, isdigit) : at;
}

static Value lex_number(Lexer *lexer) {
    bool follows_dot = lexer->rest.data[-1] == '.'; /* a.0.1 is two subscripts */
    int base = skip(lexer, "0x") ? 16 : skip(lexer, "0o") ? 8 : skip(lexer, "0b") ? 2 : 10;
    size_t whole = after_digits(lexer, 0, base == 16 ? isxdigit : isdigit);
    size_t length = base == 10 && !follows_dot ? after_fraction_and_exponent(lexer, whole) : whole;

    Text written = take(lexer, length);
    char *digits = jinja_allocate(lexer->run, length + 1, 1), *end = digits;
    for (size_t i = 0; i < length; i++)
        if (written.data[i] != '_')
            *end++ = written.data[i];
    *end = '\0';
    if (length > whole)
        return value_real(strtod(digits, NULL));
    errno = 0;
    int64_t integer = strtoll(digits, &end, base);
    if (errno != 0 || end == digits || *end != '\0')
        jinja_raise(lexer->run, "the number '%s' is malformed or does not fit in 64 bits", digits);
    return value_integer(integer);
}

static size_t name_length(const Lexer *lexer) {
    size_t length = 0;
    for (size_t at = 0; at < lexer->rest.length; length = at) {
        int32_t character = jinja_next_character(lexer->rest, &at);
        if (character != '_' && !jinja_is_letter_or_digit(character))
            break;
    }
    return length;
}

static size_t symbol_length(const Lexer *lexer) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (text_starts_with(lexer->rest, text_of(pairs[i])))
            return 2;
    if (!peek(lexer, 0) || !strchr("+-*/%~<>=.:|,()[]{}", peek(lexer, 0)))
        jinja_raise(lexer->run, "unexpected character '%.*s'",
                    (int)jinja_character_offset(lexer->run, lexer->rest, 1), lexer->rest.data);
    return 1;
}

static void lex_token(Lexer *lexer) {
    Text start = lexer->rest;
    unsigned char first = peek(lexer, 0);
    if (first == '"' || first == '\'' || isdigit(first)) {
        Value constant = isdigit(first) ? lex_number(lexer) : lex_string(lexer);
        add_token(lexer, TOKEN_CONSTANT, text_range(start, 0, start.length - lexer->rest.length), constant);
    } else if (name_length(lexer) > 0) {
        add_token(lexer, TOKEN_NAME, take(lexer, name_length(lexer)), ABSENT);
    } else {
        add_token(lexer, TOKEN_SYMBOL, take(lexer, symbol_length(lexer)), ABSENT);
    }
}

static void lex_tag(Lexer *lexer, const char *opener, const char *closer) {
    int line = lexer->run->line;
    add_token(lexer, TOKEN_SYMBOL, text_of(opener), ABSENT);
    /* Inside a dictionary, }} closes no tag. */
    for (int braces = 0;;) {
        skip_space(lexer);
        if (braces <= 0 && skip_closer(lexer, closer))
            break;
        if (lexer->rest.length == 0) {
            lexer->run->line = line;
            jinja_raise(lexer->run, "'%s' is never closed", opener);
        }
        braces += (peek(lexer, 0) == '{') - (peek(lexer, 0) == '}');
        lex_token(lexer);
    }
    add_token(lexer, TOKEN_SYMBOL, text_of(closer), ABSENT);
}

/* ---- Between tags */

static void skip_opener(Lexer *lexer) {
    take(lexer, peek(lexer, 2) == '-' || peek(lexer, 2) == '+' ? 3 : 2);
}

static void lex_comment(Lexer *lexer) {
    ptrdiff_t end = jinja_find(lexer->run, lexer->rest, text_of("#}"));
    if (end < 0)
        jinja_raise(lexer->run, "a comment is never closed");
    take(lexer, end - (end > 0 && (peek(lexer, end - 1) == '-' || peek(lexer, end - 1) == '+')));
    skip_closer(lexer, "#}");
}

/* The length of the tag at the start of `text` if it is just `{% word %}`, up to its closer. Otherwise 0. */
static size_t bare_tag_length(Run *run, Text text, const char *word) {
    Text rest = text;
    if (!text_starts_with(rest, text_of("{%")))
        return 0;
    rest = text_from(rest, rest.length > 2 && (rest.data[2] == '-' || rest.data[2] == '+') ? 3 : 2);
    rest = jinja_strip(run, rest, SIDE_LEFT, NULL);
    if (!text_starts_with(rest, text_of(word)))
        return 0;
    rest = jinja_strip(run, text_from(rest, strlen(word)), SIDE_LEFT, NULL);
    size_t modifiers = rest.length > 0 && (rest.data[0] == '-' || rest.data[0] == '+');
    return text_starts_with(text_from(rest, modifiers), text_of("%}")) ? text.length - rest.length : 0;
}

static bool lex_raw(Lexer *lexer) {
    size_t tag = bare_tag_length(lexer->run, lexer->rest, "raw");
    if (tag == 0)
        return false;
    take(lexer, tag);
    if (!skip(lexer, "%}")) /* alone among blocks, this one keeps the newline after it */
        skip_closer(lexer, "%}");
    size_t length = 0;
    while ((tag = bare_tag_length(lexer->run, text_from(lexer->rest, length), "endraw")) == 0)
        if (++length > lexer->rest.length)
            jinja_raise(lexer->run, "'raw' is never closed");
    lex_text(lexer, length);
    take(lexer, tag);
    return skip_closer(lexer, "%}");
}

static size_t text_length(const Lexer *lexer) {
    size_t at = 0;
    while (at < lexer->rest.length &&
           !(peek(lexer, at) == '{' && peek(lexer, at + 1) && strchr("{%#", peek(lexer, at + 1))))
        at++;
    return at;
}

const Token *jinja_tokenize(Run *run, Text source) {
    Lexer lexer = {.run = run, .source = source, .rest = source};
    run->line = 1;
    while (lex_text(&lexer, text_length(&lexer)), lexer.rest.length > 0) {
        unsigned char opener = peek(&lexer, 1);
        if (lex_raw(&lexer))
            continue;
        skip_opener(&lexer);
        if (opener == '#')
            lex_comment(&lexer);
        else if (opener == '%')
            lex_tag(&lexer, "{%", "%}");
        else
            lex_tag(&lexer, "{{", "}}");
    }
    add_token(&lexer, TOKEN_END, text_of(""), ABSENT);
    return lexer.tokens;
}
