/* Checks and copies one JSON value a byte at a time, without building it. */
#pragma once

#include "text/utf8.h"

typedef enum ScanState {
    SCAN_VALUE,
    SCAN_FIRST_ITEM,
    SCAN_FIRST_KEY,
    SCAN_KEY,
    SCAN_COLON,
    SCAN_AFTER_VALUE,
    SCAN_STRING,
    SCAN_ESCAPE,
    SCAN_HEX,
    SCAN_WORD,
    SCAN_MINUS,
    SCAN_ZERO,
    SCAN_INTEGER,
    SCAN_POINT,
    SCAN_FRACTION,
    SCAN_EXPONENT_MARK,
    SCAN_EXPONENT_SIGN,
    SCAN_EXPONENT,
} ScanState;

/* All zeroes is ready for a value. */
typedef struct Scanner {
    ScanState state;
    Buffer closers; /* of the open arrays and objects */
    bool in_key;
    char quote; /* that began the string */
    int hex_left;
    const char *word_left; /* of true, false or null, as it is being written */
    const char *json_left; /* and as it is copied */
} Scanner;

typedef enum Scanned {
    SCANNED_PART,
    SCANNED_LAST,    /* the byte ends the value */
    SCANNED_PAST,    /* the value was a number, and the byte is no part of it */
    SCANNED_INVALID, /* the byte cannot come here */
} Scanned;

/* Appends the byte's share of the value to `copy`, mending two slips that models make inside strings: a raw
 * control character, and a backslash that escapes nothing. Python's literals become JSON's: True, False,
 * None, and strings in single quotes. */
Scanned scanner_push(Scanner *scanner, char byte, Buffer *copy);
void scanner_reset(Scanner *scanner); /* also frees it */

/* The text is one value and no more. Otherwise `copy` is left with a part of it. */
bool scanner_copy_value(Span text, Buffer *copy);
/* Appends text as it is written between the quotes of a JSON string. */
void scanner_escape(Span text, Buffer *copy);
