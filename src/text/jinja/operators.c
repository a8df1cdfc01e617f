/* The binary operators. Integers have 64 bits; where Python's would grow, the result is an error. */
#include <math.h>

#include "text/jinja/value.h"

const char *jinja_operator_symbol(Operator operation) {
    static const char *const symbols[] = {
        [OPERATOR_ADD] = "+",           [OPERATOR_SUBTRACT] = "-",
        [OPERATOR_MULTIPLY] = "*",      [OPERATOR_DIVIDE] = "/",
        [OPERATOR_FLOOR_DIVIDE] = "//", [OPERATOR_MODULO] = "%",
        [OPERATOR_POWER] = "**",        [OPERATOR_CONCATENATE] = "~",
        [OPERATOR_EQUAL] = "==",        [OPERATOR_NOT_EQUAL] = "!=",
        [OPERATOR_LESS] = "<",          [OPERATOR_LESS_OR_EQUAL] = "<=",
        [OPERATOR_GREATER] = ">",       [OPERATOR_GREATER_OR_EQUAL] = ">=",
        [OPERATOR_IN] = "in",           [OPERATOR_NOT_IN] = "not in",
    };
    return symbols[operation];
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent > 0; exponent /= 2) {
        if (exponent % 2 == 1 && __builtin_mul_overflow(*result, base, result))
            return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base))
            return true;
    }
    return false;
}

/* Python's quotient rounds down, so its remainder has the divisor's sign. */
static bool division_overflows(Operator operation, int64_t a, int64_t b, int64_t *result) {
    if (b == -1)
        return __builtin_sub_overflow(0, operation == OPERATOR_MODULO ? 0 : a, result);
    bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    *result = operation == OPERATOR_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    return false;
}

static Value integer_arithmetic(Run *run, Operator operation, int64_t a, int64_t b) {
    int64_t result;
    bool overflows = operation == OPERATOR_ADD        ? __builtin_add_overflow(a, b, &result)
                     : operation == OPERATOR_SUBTRACT ? __builtin_sub_overflow(a, b, &result)
                     : operation == OPERATOR_MULTIPLY ? __builtin_mul_overflow(a, b, &result)
                     : operation == OPERATOR_POWER    ? power_overflows(a, b, &result)
                                                      : division_overflows(operation, a, b, &result);
    if (overflows)
        jinja_raise(run, "the result of '%s' does not fit in 64 bits", jinja_operator_symbol(operation));
    return value_integer(result);
}

static double real_remainder(double a, double b) {
    double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static double real_arithmetic(Operator operation, double a, double b) {
    switch (operation) {
    case OPERATOR_ADD:
        return a + b;
    case OPERATOR_SUBTRACT:
        return a - b;
    case OPERATOR_MULTIPLY:
        return a * b;
    case OPERATOR_DIVIDE:
        return a / b;
    case OPERATOR_FLOOR_DIVIDE:
        return round((a - real_remainder(a, b)) / b);
    case OPERATOR_MODULO:
        return real_remainder(a, b);
    case OPERATOR_POWER:
    case OPERATOR_CONCATENATE:
    case OPERATOR_EQUAL:
    case OPERATOR_NOT_EQUAL:
    case OPERATOR_LESS:
    case OPERATOR_LESS_OR_EQUAL:
    case OPERATOR_GREATER:
    case OPERATOR_GREATER_OR_EQUAL:
    case OPERATOR_IN:
    case OPERATOR_NOT_IN:
        break;
    }
    return pow(a, b);
}

static Value number_arithmetic(Run *run, Operator operation, Value left, Value right) {
    bool divides = operation >= OPERATOR_DIVIDE && operation <= OPERATOR_MODULO;
    if (divides && !jinja_is_true(right))
        jinja_raise(run, "division by zero");
    if (value_is_whole(left) && value_is_whole(right) && operation != OPERATOR_DIVIDE &&
        (operation != OPERATOR_POWER || right.integer >= 0))
        return integer_arithmetic(run, operation, left.integer, right.integer);
    return value_real(real_arithmetic(operation, jinja_real(run, left), jinja_real(run, right)));
}

static Value join_strings(Run *run, Value left, Text right) {
    left.text.data =
        jinja_extend(run, &left.room, left.text.data, left.text.length, right.data, right.length);
    left.text.length += right.length;
    return left;
}

static Value join_lists(Run *run, Value left, List right) {
    left.list.items = jinja_extend(run, &left.room, left.list.items, left.list.count * sizeof(Value),
                                   right.items, right.count * sizeof(Value));
    left.list.count += right.count;
    return left;
}

static bool is_sequence(Value value) {
    return value.kind == VALUE_STRING || value.kind == VALUE_LIST || value.kind == VALUE_TUPLE;
}

static Value add_sequences(Run *run, Value left, Value right) {
    if (left.kind != VALUE_STRING)
        return join_lists(run, left, right.list);
    if (left.is_markup || right.is_markup)
        return join_strings(run, jinja_escape(run, left), jinja_escape(run, right).text);
    return join_strings(run, left, right.text);
}

static Value repeat(Run *run, Value sequence, int64_t times) {
    if (sequence.kind == VALUE_STRING) {
        size_t mark = jinja_mark(run);
        jinja_emit_repeated(run, sequence.text, times);
        return value_string(jinja_take(run, mark));
    }
    Value result = value_empty(sequence.kind);
    for (int64_t i = 0; i < times && sequence.list.count > 0; i++)
        result = join_lists(run, result, sequence.list);
    return result;
}

static Value arithmetic(Run *run, Operator operation, Value left, Value right) {
    if (value_is_number(left) && value_is_number(right))
        return number_arithmetic(run, operation, left, right);
    if (operation == OPERATOR_ADD && is_sequence(left) && left.kind == right.kind)
        return add_sequences(run, left, right);
    if (operation == OPERATOR_MULTIPLY && is_sequence(left) && value_is_whole(right))
        return repeat(run, left, right.integer);
    if (operation == OPERATOR_MULTIPLY && value_is_whole(left) && is_sequence(right))
        return repeat(run, right, left.integer);
    if (operation == OPERATOR_MODULO && left.kind == VALUE_STRING)
        return jinja_format_percent(run, left.text, right);
    jinja_require_defined(run, left);
    jinja_require_defined(run, right);
    jinja_raise(run, "cannot apply '%s' to %s and %s", jinja_operator_symbol(operation),
                jinja_type_name(left), jinja_type_name(right));
}

static Value concatenate(Run *run, Value left, Value right) {
    if (left.kind != VALUE_STRING || left.is_markup)
        left = value_string(jinja_to_text(run, left));
    return join_strings(run, left, jinja_to_text(run, right));
}

static Value order_is(Order order, Order wanted, bool or_equal) {
    return value_boolean(order == wanted || (or_equal && order == ORDER_EQUAL));
}

Value jinja_operate(Run *run, Operator operation, Value left, Value right) {
    switch (operation) {
    case OPERATOR_CONCATENATE:
        return concatenate(run, left, right);
    case OPERATOR_EQUAL:
    case OPERATOR_NOT_EQUAL:
        return value_boolean(jinja_equal(run, left, right) == (operation == OPERATOR_EQUAL));
    case OPERATOR_LESS:
    case OPERATOR_LESS_OR_EQUAL:
        return order_is(jinja_order(run, left, right), ORDER_LESS, operation != OPERATOR_LESS);
    case OPERATOR_GREATER:
    case OPERATOR_GREATER_OR_EQUAL:
        return order_is(jinja_order(run, left, right), ORDER_GREATER, operation != OPERATOR_GREATER);
    case OPERATOR_IN:
    case OPERATOR_NOT_IN:
        return value_boolean(jinja_contains(run, right, left) == (operation == OPERATOR_IN));
    case OPERATOR_ADD:
    case OPERATOR_SUBTRACT:
    case OPERATOR_MULTIPLY:
    case OPERATOR_DIVIDE:
    case OPERATOR_FLOOR_DIVIDE:
    case OPERATOR_MODULO:
    case OPERATOR_POWER:
        break;
    }
    return arithmetic(run, operation, left, right);
}
