/* The filters that read and round numbers. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/jinja/builtin.h"

/* The text as strtod and strtoll want it: no spaces around it, no underscores, and a NUL after it. */
static const char *numeral_of(Run *run, Text text) {
    text = jinja_strip(run, text, SIDE_BOTH, NULL);
    if (memchr(text.data, '\0', text.length))
        return "";
    text = jinja_replace(run, text, text_of("_"), text_of(""), -1).text;
    Room *room = NULL;
    return jinja_extend(run, &room, text.data, text.length, "", 1);
}

static bool read_real(Run *run, Value value, double *real) {
    jinja_require_defined(run, value);
    if (value_is_number(value))
        *real = jinja_real(run, value);
    if (value.kind != VALUE_STRING)
        return value_is_number(value);
    const char *numeral = numeral_of(run, value.text);
    char *end;
    *real = strtod(numeral, &end);
    return end != numeral && *end == '\0' && !strpbrk(numeral, "xX(");
}

static Value filter_float(const Call *call) {
    double real;
    return read_real(call->run, call->self, &real) ? value_real(real)
                                                   : value_or(call->parameters[0], value_real(0));
}

static Value filter_int(const Call *call) {
    Run *run = call->run;
    if (value_is_whole(call->self))
        return value_integer(call->self.integer);
    int64_t base = call_integer(call, 1, 10);
    if (call->self.kind == VALUE_STRING && base >= 2 && base <= 36) {
        const char *numeral = numeral_of(run, call->self.text);
        char *end;
        errno = 0;
        int64_t integer = strtoll(numeral, &end, (int)base);
        if (end != numeral && *end == '\0' && errno == 0)
            return value_integer(integer);
    }
    double real;
    if (!read_real(run, call->self, &real) || !isfinite(real))
        return value_or(call->parameters[0], value_integer(0));
    if (fabs(real) >= 0x1p63)
        jinja_raise(run, "the result of 'int' does not fit in 64 bits");
    return value_integer((int64_t)real);
}

static Value filter_abs(const Call *call) {
    double real = jinja_real(call->run, call->self);
    if (call->self.kind == VALUE_REAL)
        return value_real(fabs(real));
    return jinja_operate(call->run, OPERATOR_MULTIPLY, call->self, value_integer(real < 0 ? -1 : 1));
}

static Value filter_round(const Call *call) {
    Run *run = call->run;
    double real = jinja_real(run, call->self);
    int digits = (int)MAX(-18, MIN(call_integer(call, 0, 0), 300));
    double scale = pow(10, digits);
    Text method = value_is_given(call->parameters[1]) ? call_string(call, 1) : text_of("common");
    if (text_is(method, "ceil") || text_is(method, "floor"))
        return value_real((text_is(method, "ceil") ? ceil(real * scale) : floor(real * scale)) / scale + 0.0);
    if (!text_is(method, "common"))
        jinja_raise(run, "'round' has no method '%.*s'", SHOW(method));

    if (digits < 0) {
        double unit = pow(10, -digits), rounded = nearbyint(real / unit) * unit;
        return value_is_whole(call->self) && fabs(rounded) < 0x1p63 ? value_integer((int64_t)rounded)
                                                                    : value_real(rounded);
    }
    if (value_is_whole(call->self))
        return value_integer(call->self.integer);
    /* printf rounds the exact binary value, as Python does; scaling first would round twice. */
    char decimal[640];
    jinja_spend(run, 16 + digits);
    snprintf(decimal, sizeof decimal, "%.*f", digits, real);
    return value_real(strtod(decimal, NULL));
}

const Builtin jinja_number_filters[] = {
    {"abs", filter_abs, 0, {0}, 0},
    {"float", filter_float, 0, {"default"}, 0},
    {"int", filter_int, 0, {"default", "base"}, 0},
    {"round", filter_round, 0, {"precision", "method"}, 0},
    {0},
};
