/* Reads the regular part of ECMA-262's expressions. Characters are code points, as with its "u" flag. */
#include <ctype.h>
#include <stdlib.h>

#include "text/grammar/regex.h"

enum {
    MAX_GROUP_DEPTH = 64,
    MAX_REPEAT = 1000000,
    WAS_CLASS = -1, /* in place of a character: an escape such as \d */
};

typedef struct Reader {
    Span text;
    size_t at;
    int depth;
    Regex *regex;
    Error *error;
} Reader;

typedef struct NamedClass {
    char letter;
    size_t count;
    Range ranges[10];
} NamedClass;

/* clang-format off */
static const NamedClass named_classes[] = {
    {'d', 1, {{'0', '9'}}},
    {'w', 4, {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}},
    {'s', 10, {{'\t', '\r'}, {' ', ' '}, {0xA0, 0xA0}, {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
               {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}}},
};
/* clang-format on */
static const NamedClass line_ends = {'.', 3, {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}};

void regex_free(Regex *regex) {
    free(regex->terms);
    free(regex->ranges);
}

static int32_t add_term(Regex *regex, Term term) {
    regex->terms = array_reserve(regex->terms, &regex->term_capacity, regex->term_count + 1, sizeof term);
    regex->terms[regex->term_count] = term;
    return regex->term_count++;
}

static bool at_end(const Reader *reader) {
    return reader->at == reader->text.length;
}

static bool sees(const Reader *reader, const char *text) {
    return span_starts_with(span_slice(reader->text, reader->at, reader->text.length), span_of_string(text));
}

static bool skip(Reader *reader, const char *text) {
    bool found = sees(reader, text);
    reader->at += found ? strlen(text) : 0;
    return found;
}

static bool refuse(const Reader *reader, const char *problem) {
    return fail(reader->error, ERROR_INVALID, "%s (at byte %zu)", problem, reader->at);
}

/* ---- Sets of characters: the ranges from some index to the end of the list */

static void add_range(Regex *regex, Range range) {
    regex->ranges =
        array_reserve(regex->ranges, &regex->range_capacity, regex->range_count + 1, sizeof range);
    regex->ranges[regex->range_count++] = range;
}

static int compare_ranges(const void *left, const void *right) {
    return ((const Range *)left)->low - ((const Range *)right)->low;
}

static void merge_ranges(Regex *regex, size_t first) {
    if (regex->range_count == first)
        return;
    qsort(regex->ranges + first, regex->range_count - first, sizeof(Range), compare_ranges);
    Range *last = &regex->ranges[first];
    for (size_t i = first + 1; i < regex->range_count; i++) {
        if (regex->ranges[i].low <= last->high + 1)
            last->high = MAX(last->high, regex->ranges[i].high);
        else
            *++last = regex->ranges[i];
    }
    regex->range_count = last + 1 - regex->ranges;
}

static void negate_ranges(Regex *regex, size_t first) {
    size_t end = regex->range_count;
    int32_t gap = 0;
    regex->range_count = first;
    for (size_t i = first; i < end; i++) {
        Range range = regex->ranges[i];
        if (gap < range.low)
            add_range(regex, (Range){gap, range.low - 1});
        gap = range.high + 1;
    }
    if (gap <= LAST_CHARACTER)
        add_range(regex, (Range){gap, LAST_CHARACTER});
}

static void add_class(Regex *regex, const NamedClass *class, bool negated) {
    size_t first = regex->range_count;
    for (size_t i = 0; i < class->count; i++)
        add_range(regex, class->ranges[i]);
    if (negated)
        negate_ranges(regex, first);
}

/* Reads `least` to `most` digits. */
static bool read_digits(Reader *reader, int base, int least, int most, int32_t *value) {
    int count = 0;
    for (*value = 0; count < most && !at_end(reader); count++, reader->at++) {
        int digit = tolower((uint8_t)reader->text.data[reader->at]);
        if (!(base == 16 ? isxdigit(digit) : isdigit(digit)))
            break;
        *value = MIN(*value * base + (isdigit(digit) ? digit - '0' : digit - 'a' + 10), LAST_CHARACTER + 1);
    }
    return count >= least;
}

static bool read_unicode_escape(Reader *reader, int32_t *character) {
    if (skip(reader, "{"))
        return read_digits(reader, 16, 1, 6, character) && skip(reader, "}") && *character <= LAST_CHARACTER;
    if (!read_digits(reader, 16, 4, 4, character))
        return false;
    Reader ahead = *reader;
    int32_t low;
    if (*character >= FIRST_SURROGATE && *character < FIRST_LOW_SURROGATE && skip(&ahead, "\\u") &&
        read_digits(&ahead, 16, 4, 4, &low) && low >= FIRST_LOW_SURROGATE && low <= LAST_SURROGATE) {
        *character = 0x10000 + ((*character - FIRST_SURROGATE) << 10) + low - FIRST_LOW_SURROGATE;
        *reader = ahead;
    }
    return true;
}

/* Gives the next character, or adds the ranges of an escape such as \d. */
static bool read_character(Reader *reader, int32_t *character) {
    bool escaped = skip(reader, "\\");
    if (at_end(reader))
        return refuse(reader, "the expression ends too soon");
    *character = utf8_next(reader->text, &reader->at);
    if (!escaped || *character >= 0x80 || !isalnum(*character))
        return true;

    int letter = *character;
    for (size_t i = 0; i < COUNT_OF(named_classes); i++) {
        if (named_classes[i].letter == tolower(letter)) {
            add_class(reader->regex, &named_classes[i], isupper(letter));
            *character = WAS_CLASS;
            return true;
        }
    }
    static const char letters[] = "tnvfr0", controls[] = "\t\n\v\f\r";
    const char *control = strchr(letters, letter);
    if (control) {
        *character = (uint8_t)controls[control - letters];
        return letter != '0' || at_end(reader) || !isdigit((uint8_t)reader->text.data[reader->at]) ||
               refuse(reader, "octal escapes are not supported");
    }
    if (letter != 'x' && letter != 'u')
        return fail(reader->error, ERROR_INVALID, "\\%c is not supported", letter);
    return (letter == 'x' ? read_digits(reader, 16, 2, 2, character)
                          : read_unicode_escape(reader, character)) ||
           refuse(reader, "an escape lacks its hexadecimal digits");
}

static bool read_brackets(Reader *reader) {
    size_t first = reader->regex->range_count;
    bool negated = skip(reader, "^");
    while (!skip(reader, "]")) {
        Range range;
        if (!read_character(reader, &range.low))
            return false;
        if (range.low == WAS_CLASS)
            continue;
        range.high = range.low;
        if (!sees(reader, "-]") && skip(reader, "-") && !read_character(reader, &range.high))
            return false;
        if (range.high == WAS_CLASS) { /* as in [+-\d], where the hyphen is itself */
            add_range(reader->regex, (Range){'-', '-'});
            range.high = range.low;
        }
        if (range.high < range.low)
            return refuse(reader, "a range is out of order");
        add_range(reader->regex, range);
    }
    merge_ranges(reader->regex, first);
    if (negated)
        negate_ranges(reader->regex, first);
    return true;
}

static bool read_set(Reader *reader) {
    if (skip(reader, "["))
        return read_brackets(reader);
    if (skip(reader, ".")) {
        add_class(reader->regex, &line_ends, true);
        return true;
    }
    int32_t character;
    if (!read_character(reader, &character))
        return false;
    if (character != WAS_CLASS)
        add_range(reader->regex, (Range){character, character});
    return true;
}

/* ---- Terms */

static bool read_choice(Reader *reader, int32_t *term);

/* What follows the opening of a group. */
static bool read_group_body(Reader *reader, int32_t *term) {
    if (++reader->depth > MAX_GROUP_DEPTH)
        return refuse(reader, "groups are nested too deeply");
    if (!read_choice(reader, term))
        return false;
    reader->depth--;
    return skip(reader, ")") || refuse(reader, "a group is not closed");
}

static bool read_group(Reader *reader, int32_t *term) {
    if (sees(reader, "?<=") || sees(reader, "?<!"))
        return refuse(reader, "lookbehind is not supported");
    bool is_negative = skip(reader, "?!");
    if (is_negative || skip(reader, "?=")) {
        if (!read_group_body(reader, term))
            return false;
        *term = add_term(reader->regex, (Term){.kind = TERM_AHEAD, .first = *term, .second = is_negative});
        return true;
    }
    if (skip(reader, "?<") || skip(reader, "?P<")) {
        while (!at_end(reader) && !skip(reader, ">"))
            reader->at++;
    } else if (!skip(reader, "?:") && sees(reader, "?")) {
        return refuse(reader, "flags are not supported");
    }
    return read_group_body(reader, term);
}

/* False, with nothing read, where there is none: a brace that begins no count is itself. */
static bool read_quantifier(Reader *reader, Range *times) {
    *times = (Range){sees(reader, "+"), sees(reader, "?") ? 1 : UNBOUNDED};
    if (skip(reader, "*") || skip(reader, "+") || skip(reader, "?"))
        return true;
    Reader ahead = *reader;
    if (!skip(&ahead, "{") || !read_digits(&ahead, 10, 1, MAX_REGEX_BYTES, &times->low))
        return false;
    if (!skip(&ahead, ","))
        times->high = times->low;
    else if (!read_digits(&ahead, 10, 1, MAX_REGEX_BYTES, &times->high))
        times->high = UNBOUNDED;
    if (!skip(&ahead, "}"))
        return false;
    *reader = ahead;
    return true;
}

static bool read_atom(Reader *reader, int32_t *term) {
    Range times;
    if (read_quantifier(reader, &times))
        return refuse(reader, "there is nothing to repeat");
    if (skip(reader, "("))
        return read_group(reader, term);

    Term atom = {.kind = TERM_SET, .first = reader->regex->range_count};
    if (skip(reader, "^"))
        atom.kind = TERM_BEGIN;
    else if (skip(reader, "$"))
        atom.kind = TERM_END;
    else if (!read_set(reader))
        return false;
    atom.second = reader->regex->range_count;
    *term = add_term(reader->regex, atom);
    return true;
}

static bool read_sequence(Reader *reader, int32_t *term) {
    *term = add_term(reader->regex, (Term){.kind = TERM_EMPTY});
    while (!at_end(reader) && !sees(reader, "|") && !sees(reader, ")")) {
        int32_t atom;
        Range times;
        if (!read_atom(reader, &atom))
            return false;
        if (read_quantifier(reader, &times)) {
            if (times.low > MIN(times.high, MAX_REPEAT))
                return refuse(reader, "a count is out of order or too large");
            skip(reader, "?"); /* a lazy repeat matches the same texts */
            atom = add_term(reader->regex, (Term){.kind = TERM_REPEAT, .first = atom, .times = times});
        }
        *term = add_term(reader->regex, (Term){.kind = TERM_BOTH, .first = *term, .second = atom});
    }
    return true;
}

static bool read_choice(Reader *reader, int32_t *term) {
    if (!read_sequence(reader, term))
        return false;
    while (skip(reader, "|")) {
        int32_t other;
        if (!read_sequence(reader, &other))
            return false;
        *term = add_term(reader->regex, (Term){.kind = TERM_EITHER, .first = *term, .second = other});
    }
    return true;
}

bool regex_parse(Span text, bool is_whole, Regex *regex, Error *error) {
    Reader reader = {.text = text, .regex = regex, .error = error};
    if (!read_choice(&reader, &regex->root))
        return false;
    if (is_whole) {
        int32_t end = add_term(regex, (Term){.kind = TERM_END});
        regex->root = add_term(regex, (Term){.kind = TERM_BOTH, .first = regex->root, .second = end});
    }
    return at_end(&reader) || refuse(&reader, "a parenthesis closes no group");
}
