/* JSON's grammar as a state machine, so that arguments can be passed on while they are being written. */
#include "text/answer/scanner.h"

#include <ctype.h>

#include "text/answer/format.h"

static bool is_among(char byte, const char *set) {
    return byte != '\0' && strchr(set, byte);
}

void scanner_escape(Span text, Buffer *copy) {
    static const char plain[] = "\"\\\n\r\t", escaped[] = "\"\\nrt";
    for (size_t i = 0; i < text.length; i++) {
        char byte = text.data[i];
        if (is_among(byte, plain))
            buffer_append(copy, (char[]){'\\', escaped[strchr(plain, byte) - plain]}, 2);
        else if ((uint8_t)byte < ' ')
            buffer_printf(copy, "\\u%04x", byte);
        else
            buffer_append_byte(copy, byte);
    }
}

static Scanned move_to(Scanner *scanner, ScanState state) {
    scanner->state = state;
    return SCANNED_PART;
}

static Scanned end_value(Scanner *scanner) {
    return scanner->closers.length == 0 ? SCANNED_LAST : move_to(scanner, SCAN_AFTER_VALUE);
}

static Scanned scan_string(Scanner *scanner, char byte, Buffer *copy) {
    if (scanner->state == SCAN_ESCAPE && is_among(byte, "\"\\/bfnrtu")) {
        buffer_append(copy, (char[]){'\\', byte}, 2);
        scanner->hex_left = 4;
        return move_to(scanner, byte == 'u' ? SCAN_HEX : SCAN_STRING);
    }
    if (scanner->state == SCAN_ESCAPE && byte == 'x' && scanner->quote == '\'') {
        buffer_append_string(copy, "\\u00");
        scanner->hex_left = 2;
        return move_to(scanner, SCAN_HEX);
    }
    /* \' means a quote; any other, as in a regular expression, means the backslash too. */
    if (scanner->state == SCAN_ESCAPE && byte != '\'')
        buffer_append_string(copy, "\\\\");
    if (byte == '\\')
        return move_to(scanner, SCAN_ESCAPE);
    if (byte == scanner->quote && scanner->state == SCAN_STRING) {
        buffer_append_byte(copy, '"');
        return scanner->in_key ? move_to(scanner, SCAN_COLON) : end_value(scanner);
    }
    scanner_escape((Span){&byte, 1}, copy);
    return move_to(scanner, SCAN_STRING);
}

static bool extend_number(Scanner *scanner, char byte) {
    static const char digits[] = "0123456789";
    static const struct {
        ScanState from;
        const char *bytes;
        ScanState to;
    } steps[] = {
        {SCAN_VALUE, "-", SCAN_MINUS},
        {SCAN_VALUE, "0", SCAN_ZERO},
        {SCAN_VALUE, digits, SCAN_INTEGER},
        {SCAN_MINUS, "0", SCAN_ZERO},
        {SCAN_MINUS, digits, SCAN_INTEGER},
        {SCAN_ZERO, ".", SCAN_POINT},
        {SCAN_ZERO, "eE", SCAN_EXPONENT_MARK},
        {SCAN_INTEGER, digits, SCAN_INTEGER},
        {SCAN_INTEGER, ".", SCAN_POINT},
        {SCAN_INTEGER, "eE", SCAN_EXPONENT_MARK},
        {SCAN_POINT, digits, SCAN_FRACTION},
        {SCAN_FRACTION, digits, SCAN_FRACTION},
        {SCAN_FRACTION, "eE", SCAN_EXPONENT_MARK},
        {SCAN_EXPONENT_MARK, "+-", SCAN_EXPONENT_SIGN},
        {SCAN_EXPONENT_MARK, digits, SCAN_EXPONENT},
        {SCAN_EXPONENT_SIGN, digits, SCAN_EXPONENT},
        {SCAN_EXPONENT, digits, SCAN_EXPONENT},
    };
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        if (steps[i].from == scanner->state && is_among(byte, steps[i].bytes)) {
            scanner->state = steps[i].to;
            return true;
        }
    }
    return false;
}

static Scanned begin_string(Scanner *scanner, char byte, bool is_key) {
    scanner->in_key = is_key;
    scanner->quote = byte;
    return is_among(byte, "\"'") ? move_to(scanner, SCAN_STRING) : SCANNED_INVALID;
}

static Scanned begin_value(Scanner *scanner, char byte) {
    static const char *const words[][2] = {{"true", "true"}, {"false", "false"}, {"null", "null"},
                                           {"True", "true"}, {"False", "false"}, {"None", "null"}};
    if (is_among(byte, "\"'"))
        return begin_string(scanner, byte, false);
    if (byte == '{' || byte == '[') {
        buffer_append_byte(&scanner->closers, byte == '{' ? '}' : ']');
        return move_to(scanner, byte == '{' ? SCAN_FIRST_KEY : SCAN_FIRST_ITEM);
    }
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (byte == words[i][0][0]) {
            scanner->word_left = words[i][0] + 1;
            scanner->json_left = words[i][1];
            return move_to(scanner, SCAN_WORD);
        }
    }
    scanner->state = SCAN_VALUE;
    return extend_number(scanner, byte) ? SCANNED_PART : SCANNED_INVALID;
}

/* Between tokens. */
static Scanned scan_structure(Scanner *scanner, char byte) {
    ScanState state = scanner->state;
    if (is_blank(byte))
        return SCANNED_PART;
    if (state == SCAN_VALUE)
        return begin_value(scanner, byte);
    if (state == SCAN_COLON)
        return byte == ':' ? move_to(scanner, SCAN_VALUE) : SCANNED_INVALID;

    char closer = scanner->closers.data[scanner->closers.length - 1];
    if (byte == closer && state != SCAN_KEY) {
        buffer_truncate(&scanner->closers, scanner->closers.length - 1);
        return end_value(scanner);
    }
    if (state == SCAN_AFTER_VALUE)
        return byte == ',' ? move_to(scanner, closer == '}' ? SCAN_KEY : SCAN_VALUE) : SCANNED_INVALID;
    if (state == SCAN_FIRST_ITEM)
        return begin_value(scanner, byte);
    return begin_string(scanner, byte, true);
}

/* A byte that is copied as one byte. */
static Scanned scan_simple(Scanner *scanner, char byte) {
    switch (scanner->state) {
    case SCAN_HEX:
        if (!isxdigit((unsigned char)byte))
            return SCANNED_INVALID;
        return move_to(scanner, --scanner->hex_left > 0 ? SCAN_HEX : SCAN_STRING);
    case SCAN_WORD:
        if (byte != *scanner->word_left)
            return SCANNED_INVALID;
        return *++scanner->word_left ? SCANNED_PART : end_value(scanner);
    case SCAN_MINUS:
    case SCAN_POINT:
    case SCAN_EXPONENT_MARK:
    case SCAN_EXPONENT_SIGN:
        return extend_number(scanner, byte) ? SCANNED_PART : SCANNED_INVALID;
    case SCAN_ZERO:
    case SCAN_INTEGER:
    case SCAN_FRACTION:
    case SCAN_EXPONENT:
        if (extend_number(scanner, byte))
            return SCANNED_PART;
        return end_value(scanner) == SCANNED_LAST ? SCANNED_PAST : scan_structure(scanner, byte);
    case SCAN_VALUE:
    case SCAN_FIRST_ITEM:
    case SCAN_FIRST_KEY:
    case SCAN_KEY:
    case SCAN_COLON:
    case SCAN_AFTER_VALUE:
    case SCAN_STRING:
    case SCAN_ESCAPE:
        break;
    }
    return scan_structure(scanner, byte);
}

Scanned scanner_push(Scanner *scanner, char byte, Buffer *copy) {
    if (scanner->state == SCAN_STRING || scanner->state == SCAN_ESCAPE)
        return scan_string(scanner, byte, copy);
    bool was_in_word = scanner->state == SCAN_WORD;
    Scanned scanned = scan_simple(scanner, byte);
    if (scanned != SCANNED_PART && scanned != SCANNED_LAST)
        return scanned;
    if (was_in_word || scanner->state == SCAN_WORD)
        buffer_append_byte(copy, *scanner->json_left++);
    else
        buffer_append(copy, byte == '\'' ? "\"" : &byte, 1);
    return scanned;
}

void scanner_reset(Scanner *scanner) {
    buffer_free(&scanner->closers);
    *scanner = (Scanner){0};
}

bool scanner_copy_value(Span text, Buffer *copy) {
    CLEANUP(scanner_reset) Scanner scanner = {0};
    text = span_without_blanks(text);
    for (size_t at = 0; at < text.length; at++) {
        Scanned scanned = scanner_push(&scanner, text.data[at], copy);
        if (scanned != SCANNED_PART)
            return scanned == SCANNED_LAST && at + 1 == text.length;
    }
    return scanner_push(&scanner, ' ', copy) == SCANNED_PAST;
}
