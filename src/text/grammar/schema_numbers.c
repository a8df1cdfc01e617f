/* The keywords of numbers. */
#include <math.h>

#include "text/grammar/schema.h"

static const NumberLimits unlimited = {.minimum.value = -INFINITY, .maximum.value = INFINITY};

long double schema_exact_number(const json_t *number) {
    return json_is_integer(number) ? (long double)json_integer_value(number) : json_real_value(number);
}

/* `side` is 1 for a minimum and -1 for a maximum. */
static void tighten(NumberBound *bound, const json_t *value, bool is_exclusive, int side) {
    if (!json_is_number(value))
        return;
    long double limit = schema_exact_number(value);
    if (side * limit > side * bound->value || (limit == bound->value && is_exclusive))
        *bound = (NumberBound){limit, is_exclusive};
}

static void add_bounds(NumberLimits *limits, const json_t *schema) {
    /* In draft 4 and OpenAPI 3.0, these two are flags on the others. */
    const json_t *above = json_member(schema, "exclusiveMinimum"),
                 *below = json_member(schema, "exclusiveMaximum");
    tighten(&limits->minimum, json_member(schema, "minimum"), json_is_true(above), 1);
    tighten(&limits->minimum, above, true, 1);
    tighten(&limits->maximum, json_member(schema, "maximum"), json_is_true(below), -1);
    tighten(&limits->maximum, below, true, -1);
}

static NumberLimits bounds_of(const Schemas *schemas) {
    NumberLimits limits = unlimited;
    for (size_t i = 0; i < schemas->count; i++)
        add_bounds(&limits, schemas->items[i]);
    return limits;
}

static double multiple_of(const json_t *schema) {
    return json_number_value(json_member(schema, "multipleOf"));
}

bool schema_includes_number(const json_t *schema, const json_t *number, Reading reading) {
    NumberLimits limits = unlimited;
    add_bounds(&limits, schema);
    long double value = schema_exact_number(number);
    double quotient = multiple_of(schema) > 0 ? (double)value / multiple_of(schema) : 0;
    /* A quotient that is nearly whole may be whole in decimal arithmetic. */
    double tolerance = reading == READ_LOOSELY ? 1e-9 * fabs(quotient) : 0;
    return (limits.minimum.exclusive ? value > limits.minimum.value : value >= limits.minimum.value) &&
           (limits.maximum.exclusive ? value < limits.maximum.value : value <= limits.maximum.value) &&
           !(fabs(quotient - round(quotient)) > tolerance);
}

/* ---- Vetoes */

/* Adds the numbers on the wrong side of either bound. */
static void add_outside(Automaton *numbers, NumberLimits limits, Budget *budget) {
    NumberLimits below = unlimited, above = unlimited;
    below.maximum = (NumberBound){limits.minimum.value, !limits.minimum.exclusive};
    above.minimum = (NumberBound){limits.maximum.value, !limits.maximum.exclusive};
    if (isfinite(limits.minimum.value))
        automaton_unite(numbers, automaton_of_numbers(below, budget), budget);
    if (isfinite(limits.maximum.value))
        automaton_unite(numbers, automaton_of_numbers(above, budget), budget);
}

static Automaton unlisted_numbers(const json_t *schema, Budget *budget) {
    Automaton numbers = automaton_of_length(0, budget);
    for (size_t i = 0; i < schema_list_size(schema) && budget_spend(budget, 8); i++) {
        const json_t *value = schema_list_item(schema, i);
        if (!json_is_number(value))
            continue;
        NumberBound only = {schema_exact_number(value), false};
        Automaton others = automaton_of_list(NULL, budget);
        add_outside(&others, (NumberLimits){.minimum = only, .maximum = only}, budget);
        automaton_intersect(&numbers, others, budget);
    }
    return numbers;
}

/* Those that surely fail the veto. They have few enough digits that rounding to a double changes nothing. */
static Automaton numbers_against(const Case *veto, Budget *budget) {
    static const char fractions[] = "^-?\\d{1,9}\\.\\d{0,5}[1-9]0*$", integers[] = "^-?(0|[1-9]\\d{0,14})$";
    const Schemas *schemas = &veto->demand.schemas;
    Automaton numbers = automaton_of_list(NULL, budget);
    add_outside(&numbers, bounds_of(schemas), budget);
    if (!(veto->types & TYPE_FRACTION))
        automaton_unite(&numbers, automaton_of_known_regex(fractions, budget), budget);
    if (schemas_with_list(schemas))
        automaton_unite(&numbers, unlisted_numbers(schemas_with_list(schemas), budget), budget);
    for (size_t i = 0; i < schemas->count; i++) {
        NumberLimits multiples = unlimited;
        multiples.integer = true;
        multiples.multiple = multiple_of(schemas->items[i]);
        if (multiples.multiple < 1 || multiples.multiple != floor(multiples.multiple))
            continue;
        Automaton others = automaton_of_known_regex(integers, budget);
        automaton_subtract(&others, automaton_of_numbers(multiples, budget), budget);
        automaton_unite(&others, automaton_of_known_regex(fractions, budget), budget);
        automaton_unite(&numbers, others, budget);
    }
    return numbers;
}

/* ---- Rules */

static int number_types(const Case *plain) {
    return plain->types & TYPE_FRACTION ? TYPE_NUMBER : TYPE_INTEGER;
}

bool schema_numbers(Compiler *compiler, const Case *plain, Automaton *numbers) {
    Budget *budget = compiler->budget;
    const Schemas *schemas = &plain->demand.schemas;
    NumberLimits limits = bounds_of(schemas);
    limits.integer = number_types(plain) == TYPE_INTEGER;
    *numbers = automaton_of_numbers(limits, budget);
    for (size_t i = 0; i < schemas->count; i++) {
        if (!json_member(schemas->items[i], "multipleOf"))
            continue;
        limits.multiple = multiple_of(schemas->items[i]);
        if (limits.multiple <= 0)
            return refuse(compiler, schemas->items[i], "multipleOf", "it must be above zero");
        automaton_intersect(numbers, automaton_of_numbers(limits, budget), budget);
        if (!schema_check_budget(compiler, schemas->items[i], "multipleOf"))
            return false;
    }
    AUTO_VETOES vetoes = {0};
    if (!schema_find_vetoes(compiler, plain, number_types(plain), &vetoes))
        return false;
    for (size_t i = 0; i < vetoes.count && !budget_is_spent(budget); i++)
        automaton_intersect(numbers, numbers_against(&vetoes.items[i], budget), budget);
    return true;
}

bool schema_number(Compiler *compiler, const Case *plain, Rule *rule) {
    json_t *remembered = schema_remembered_rule(compiler, plain, number_types(plain));
    if (json_integer_value(remembered) == NEVER) {
        AUTO_AUTOMATON numbers = {0};
        if (!schema_numbers(compiler, plain, &numbers))
            return false;
        json_integer_set(remembered, grammar_text(compiler->grammar, &numbers));
    }
    *rule = json_integer_value(remembered);
    return true;
}
