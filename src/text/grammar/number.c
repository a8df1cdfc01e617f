/* Automata for JSON numbers. One with limits has no exponent, so it can be compared digit by digit. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/grammar/automaton.h"

enum {
    WHOLE_DIGITS = 20, /* enough for 64 bits; a longer bound raises it */
    FRACTION_DIGITS = 24,
};

static const char number_characters[] = "-.0123456789";

typedef struct Decimal {
    bool negative;
    char whole[320];
    char fraction[352]; /* without trailing zeroes */
} Decimal;

/* Exact for a whole number, and otherwise the shortest text that reads back as the same double. */
static Decimal decimal_of(long double value) {
    Decimal decimal = {.negative = value < 0};
    value = fabsl(value);
    snprintf(decimal.whole, sizeof decimal.whole, "%.0Lf", floorl(value));
    if (value == floorl(value))
        return decimal;
    char text[sizeof decimal.fraction];
    int digits = MAX(1, -(int)log10l(value));
    do
        snprintf(text, sizeof text, "%.*f", digits++, (double)value);
    while (strtod(text, NULL) != (double)value);
    snprintf(decimal.fraction, sizeof decimal.fraction, "%s", strchr(text, '.') + 1);
    return decimal;
}

/* The least allowed value. Rounding keeps order, so no text at or above it is read as one below. */
static long double least_allowed(NumberBound bound, bool integer) {
    long double least = integer ? ceill(bound.value) : (double)bound.value;
    if (least > bound.value || (least == bound.value && !bound.exclusive))
        return least;
    return integer && fabsl(least) < 0x1p64L ? least + 1 : nextafter((double)least, INFINITY);
}

/* ---- Bounds */

/* How the digits so far compare with those of a bound. It is the key of a node. */
typedef struct Comparison {
    int32_t negative;
    int32_t in_fraction;
    int32_t digits; /* of this part, while they matter */
    int32_t order;  /* of the magnitudes: -1, 0 or 1 */
} Comparison;

static Comparison compare_next(Comparison so_far, char character, const Decimal *bound) {
    const char *part = so_far.in_fraction ? bound->fraction : bound->whole;
    bool part_goes_on = part[so_far.digits] != '\0';
    if (character == '-') {
        so_far.negative = true;
    } else if (character == '.') {
        so_far =
            (Comparison){so_far.negative, true, 0, !so_far.in_fraction && part_goes_on ? -1 : so_far.order};
    } else if (!so_far.in_fraction && !part_goes_on) {
        so_far.order = 1;
    } else if (!so_far.in_fraction || so_far.order == 0) {
        int other = part_goes_on ? part[so_far.digits++] : '0';
        if (so_far.order == 0)
            so_far.order = (character > other) - (character < other);
        if (so_far.in_fraction && so_far.order != 0)
            so_far.digits = 0;
    }
    return so_far;
}

static int final_order(Comparison so_far, const Decimal *bound) {
    if (!so_far.in_fraction)
        so_far = compare_next(so_far, '.', bound);
    if (so_far.negative != bound->negative)
        return so_far.negative ? -1 : 1;
    int order = so_far.order == 0 && bound->fraction[so_far.digits] ? -1 : so_far.order;
    return so_far.negative ? -order : order;
}

/* Well-formed numbers are accepted when they equal the bound or lie on its `side`: 1 above, -1 below. */
static Automaton automaton_of_bound(const Decimal *bound, int side, Budget *budget) {
    Comparison so_far = {0};
    Explorer explorer = explorer_start(&so_far, sizeof so_far, budget);
    while (explorer_next(&explorer)) {
        memcpy(&so_far, explorer.key.items, sizeof so_far);
        explorer_accept(&explorer, final_order(so_far, bound) != -side);
        for (const char *character = number_characters; *character; character++) {
            Comparison next = compare_next(so_far, *character, bound);
            explorer_edge(&explorer, (Range){*character, *character}, &next, sizeof next);
        }
    }
    return explorer_finish(&explorer);
}

/* ---- Multiples */

typedef struct Division {
    int32_t remainder; /* of the digits so far, read without the point */
    int32_t in_fraction;
    int32_t places; /* digits after the point */
} Division;

static Automaton automaton_of_multiples(double multiple, Budget *budget) {
    Decimal decimal = decimal_of(multiple);
    AUTO_FREE char *digits = string_format("%s%s", decimal.whole, decimal.fraction);
    /* A divisor that is cut here has too many remainders anyway, and spends the budget. */
    int32_t divisor = (int32_t)fmin(strtod(digits, NULL), 2 * MAX_AUTOMATON_NODES);
    int32_t places = strlen(decimal.fraction);

    Division so_far = {0};
    Explorer explorer = explorer_start(&so_far, sizeof so_far, budget);
    while (explorer_next(&explorer)) {
        memcpy(&so_far, explorer.key.items, sizeof so_far);
        int32_t remainder = so_far.remainder;
        for (int32_t place = so_far.places; place < places; place++)
            remainder = remainder * 10 % divisor;
        explorer_accept(&explorer, remainder == 0);
        for (const char *character = number_characters; *character; character++) {
            Division next = so_far;
            if (*character == '.') {
                next.in_fraction = true;
            } else if (so_far.in_fraction && so_far.places == places) {
                if (*character != '0')
                    continue;
            } else if (*character != '-') {
                next.remainder = (so_far.remainder * 10 + *character - '0') % divisor;
                next.places += so_far.in_fraction;
            }
            explorer_edge(&explorer, (Range){*character, *character}, &next, sizeof next);
        }
    }
    return explorer_finish(&explorer);
}

/* ---- The whole */

static Automaton automaton_of_syntax(bool integer, bool exponent, size_t whole_digits, Budget *budget) {
    AUTO_BUFFER regex = {0};
    buffer_printf(&regex, "^-?(0|[1-9]\\d{0,%zu})", whole_digits - 1);
    if (!integer)
        buffer_printf(&regex, "(\\.\\d{1,%d})?%s", FRACTION_DIGITS, exponent ? "([eE][-+]?\\d\\d?)?" : "");
    buffer_append_byte(&regex, '$');
    return automaton_of_known_regex(regex.data, budget);
}

Automaton automaton_of_numbers(NumberLimits limits, Budget *budget) {
    NumberBound mirrored = {-limits.maximum.value, limits.maximum.exclusive};
    bool has_minimum = isfinite(limits.minimum.value), has_maximum = isfinite(limits.maximum.value);
    long double least = has_minimum ? least_allowed(limits.minimum, limits.integer) : 0;
    long double most = has_maximum ? -least_allowed(mirrored, limits.integer) : 0;
    if (!isfinite(least) || !isfinite(most)) /* beyond the largest double */
        return automaton_of_known_regex("[]", budget);

    Decimal minimum = decimal_of(least), maximum = decimal_of(most);
    size_t whole_digits = MAX(WHOLE_DIGITS, MAX(strlen(minimum.whole), strlen(maximum.whole)));
    bool unlimited = !has_minimum && !has_maximum && limits.multiple == 0;
    Automaton automaton = automaton_of_syntax(limits.integer, unlimited, whole_digits, budget);
    if (has_minimum)
        automaton_intersect(&automaton, automaton_of_bound(&minimum, 1, budget), budget);
    if (has_maximum)
        automaton_intersect(&automaton, automaton_of_bound(&maximum, -1, budget), budget);
    if (limits.multiple != 0)
        automaton_intersect(&automaton, automaton_of_multiples(limits.multiple, budget), budget);
    return automaton;
}
