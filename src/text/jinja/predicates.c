/* What Jinja calls tests: the names that may follow `is`. */
#include "text/jinja/builtin.h"

/* Sets of kinds, one bit for each. */
#define KIND(name) (1 << VALUE_##name)
enum {
    NUMBERS = KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL),
    /* Jinja's undefined value has a length, items and a call operator, if only to complain. */
    SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(BUILTIN),
};

static Value test_kind(const Call *call) {
    return value_boolean(call->builtin->variant & (1 << call->self.kind));
}

static Value test_boolean_value(const Call *call) {
    return value_boolean(call->self.kind == VALUE_BOOLEAN && call->self.integer == call->builtin->variant);
}

static Value test_operator(const Call *call) {
    return jinja_operate(call->run, call->builtin->variant, call->self, call->parameters[0]);
}

/* The row's variant is the remainder that passes; the divisor is 2 unless given. */
static Value test_remainder(const Call *call) {
    Value divisor = value_or(call->parameters[0], value_integer(2));
    Value rest = jinja_operate(call->run, OPERATOR_MODULO, call->self, divisor);
    return value_boolean(jinja_equal(call->run, rest, value_integer(call->builtin->variant)));
}

static Value test_case(const Call *call) {
    return value_boolean(
        jinja_has_case(call->run, jinja_to_text(call->run, call->self), call->builtin->variant));
}

static Value test_escaped(const Call *call) {
    return value_boolean(call->self.is_markup);
}

static Value test_sameas(const Call *call) {
    Value a = call->self, b = call->parameters[0];
    if (a.kind != b.kind)
        return value_boolean(false);
    if (a.kind == VALUE_DICT)
        return value_boolean(a.dict == b.dict);
    if (value_has_items(a))
        return value_boolean(a.list.items == b.list.items && a.list.count == b.list.count);
    return value_boolean(jinja_equal(call->run, a, b));
}

const Builtin jinja_tests[] = {
    {"!=", test_operator, 1, {"other"}, OPERATOR_NOT_EQUAL},
    {"<", test_operator, 1, {"other"}, OPERATOR_LESS},
    {"<=", test_operator, 1, {"other"}, OPERATOR_LESS_OR_EQUAL},
    {"==", test_operator, 1, {"other"}, OPERATOR_EQUAL},
    {">", test_operator, 1, {"other"}, OPERATOR_GREATER},
    {">=", test_operator, 1, {"other"}, OPERATOR_GREATER_OR_EQUAL},
    {"boolean", test_kind, 0, {0}, KIND(BOOLEAN)},
    {"callable", test_kind, 0, {0}, CALLABLES},
    {"defined", test_kind, 0, {0}, ~KIND(UNDEFINED)},
    {"divisibleby", test_remainder, 1, {"num"}, 0},
    {"eq", test_operator, 1, {"other"}, OPERATOR_EQUAL},
    {"equalto", test_operator, 1, {"other"}, OPERATOR_EQUAL},
    {"escaped", test_escaped, 0, {0}, 0},
    {"even", test_remainder, 0, {0}, 0},
    {"false", test_boolean_value, 0, {0}, false},
    {"float", test_kind, 0, {0}, KIND(REAL)},
    {"ge", test_operator, 1, {"other"}, OPERATOR_GREATER_OR_EQUAL},
    {"greaterthan", test_operator, 1, {"other"}, OPERATOR_GREATER},
    {"gt", test_operator, 1, {"other"}, OPERATOR_GREATER},
    {"in", test_operator, 1, {"seq"}, OPERATOR_IN},
    {"integer", test_kind, 0, {0}, KIND(INTEGER)},
    {"iterable", test_kind, 0, {0}, ITERABLES},
    {"le", test_operator, 1, {"other"}, OPERATOR_LESS_OR_EQUAL},
    {"lessthan", test_operator, 1, {"other"}, OPERATOR_LESS},
    {"lower", test_case, 0, {0}, CASE_LOWER},
    {"lt", test_operator, 1, {"other"}, OPERATOR_LESS},
    {"mapping", test_kind, 0, {0}, KIND(DICT)},
    {"ne", test_operator, 1, {"other"}, OPERATOR_NOT_EQUAL},
    {"none", test_kind, 0, {0}, KIND(NONE)},
    {"number", test_kind, 0, {0}, NUMBERS},
    {"odd", test_remainder, 0, {0}, 1},
    {"sameas", test_sameas, 1, {"other"}, 0},
    {"sequence", test_kind, 0, {0}, SEQUENCES},
    {"string", test_kind, 0, {0}, KIND(STRING)},
    {"true", test_boolean_value, 0, {0}, true},
    {"undefined", test_kind, 0, {0}, KIND(UNDEFINED)},
    {"upper", test_case, 0, {0}, CASE_UPPER},
    {0},
};
