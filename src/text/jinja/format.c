/* Python's two ways to fill in a string: `format % values` and `format.format(values)`. Both know alignment,
 * zero padding, signs, width, precision and the types s, r, d, x, f, e and g. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>

#include "text/jinja/value.h"

enum {
    MAX_WIDTH = 10000
};

typedef struct Field {
    char fill;
    char align; /* '<', '>', '^', or '=' to pad after the sign */
    bool plus;
    int width;
    int precision; /* or -1 */
    char type;
} Field;

/* Removes and returns the first byte, if it is one of `bytes`. Otherwise 0. */
static char take_one_of(Text *text, const char *bytes) {
    if (text->length == 0 || text->data[0] == '\0' || !strchr(bytes, text->data[0]))
        return 0;
    char byte = text->data[0];
    *text = text_from(*text, 1);
    return byte;
}

static int take_number(Run *run, Text *text) {
    int number = 0;
    for (char digit; (digit = take_one_of(text, "0123456789"));)
        if ((number = number * 10 + digit - '0') > MAX_WIDTH)
            jinja_raise(run, "a number in a format exceeds %d", MAX_WIDTH);
    return number;
}

/* Removes the text up to and including the first of `ends`, and returns what came before it. */
static Text take_until(Run *run, Text *text, const char *ends, char *end) {
    Text before = {text->data, 0};
    for (; !(*end = take_one_of(text, ends)) && text->length > 0; before.length++)
        *text = text_from(*text, 1);
    jinja_spend_bytes(run, before.length);
    return before;
}

static void take_size_and_type(Run *run, Text *text, Field *field) {
    field->width = take_number(run, text);
    field->precision = take_one_of(text, ".") ? take_number(run, text) : -1;
    field->type = take_one_of(text, "srdixfeg");
}

static void emit_unsigned(Run *run, Value value, const Field *field) {
    int precision = field->precision < 0 ? 6 : field->precision;
    double size = fabs(jinja_real(run, value));
    jinja_spend(run, precision);
    if (field->type == 'f') {
        jinja_emit_format(run, "%.*f", precision, size);
    } else if (field->type == 'e') {
        jinja_emit_format(run, "%.*e", precision, size);
    } else if (field->type == 'g') {
        jinja_emit_format(run, "%.*g", precision, size);
    } else if (value.kind == VALUE_REAL) {
        jinja_emit_format(run, "%.0f", trunc(size));
    } else {
        uint64_t whole = value.integer < 0 ? -(uint64_t)value.integer : (uint64_t)value.integer;
        jinja_emit_format(run, field->type == 'x' ? "%.*" PRIx64 : "%.*" PRIu64, MAX(field->precision, 1),
                          whole);
    }
}

static void emit_field(Run *run, Value value, const Field *field) {
    bool is_text = field->type == 's' || field->type == 'r';
    const char *sign = is_text ? "" : signbit(jinja_real(run, value)) ? "-" : field->plus ? "+" : "";
    size_t mark = jinja_mark(run);
    if (field->type == 's')
        jinja_emit_value(run, value);
    else if (field->type == 'r')
        jinja_emit_repr(run, value);
    else
        emit_unsigned(run, value, field);
    Text body = jinja_take(run, mark);
    if (is_text && field->precision >= 0)
        body.length = jinja_character_offset(run, body, field->precision);

    int64_t padding = MAX(field->width - (int64_t)(jinja_count_characters(run, body) + strlen(sign)), 0);
    int64_t before = field->align == '<' ? 0 : field->align == '^' ? padding / 2 : padding;
    Text fill = {&field->fill, 1};
    jinja_emit_string(run, field->align == '=' ? sign : "");
    jinja_emit_repeated(run, fill, before);
    jinja_emit_string(run, field->align == '=' ? "" : sign);
    jinja_emit(run, body);
    jinja_emit_repeated(run, fill, padding - before);
}

static Value positional_value(Run *run, List values, size_t index) {
    if (index >= values.count)
        jinja_raise(run, "the format needs more values");
    return values.items[index];
}

static Value named_value(Run *run, const Dict *values, Text name) {
    Value value = jinja_dict_get(run, values, value_string(name));
    if (value.kind == VALUE_ABSENT)
        jinja_raise(run, "the format has no value for '%.*s'", SHOW(name));
    return value;
}

static Field take_percent_field(Run *run, Text *format) {
    Field field = {.fill = ' ', .align = '>'};
    bool zeroes = false;
    for (char flag; (flag = take_one_of(format, "-+0"));) {
        field.plus |= flag == '+';
        zeroes |= flag == '0';
        if (flag == '-')
            field.align = '<';
    }
    take_size_and_type(run, format, &field);
    if (!field.type)
        jinja_raise(run, "unsupported format before '%.*s'", SHOW(*format));
    if (zeroes && field.align == '>' && !strchr("sr", field.type)) {
        field.fill = '0';
        field.align = '=';
    }
    return field;
}

Value jinja_format_percent(Run *run, Text format, Value arguments) {
    List values = arguments.kind == VALUE_TUPLE ? arguments.list : (List){&arguments, 1};
    size_t mark = jinja_mark(run), used = 0;
    while (format.length > 0) {
        char end;
        jinja_emit(run, take_until(run, &format, "%", &end));
        if (!end)
            break;
        if (take_one_of(&format, "%")) {
            jinja_emit_string(run, "%");
            continue;
        }
        Value value = arguments.kind == VALUE_DICT && take_one_of(&format, "(")
                          ? named_value(run, arguments.dict, take_until(run, &format, ")", &end))
                          : positional_value(run, values, used++);
        Field field = take_percent_field(run, &format);
        emit_field(run, value, &field);
    }
    if (used < values.count && arguments.kind != VALUE_DICT && arguments.kind != VALUE_LIST)
        jinja_raise(run, "the format has no place for some of its values");
    return value_string(jinja_take(run, mark));
}

static Field parse_brace_field(Run *run, Text specification, Value value) {
    Text rest = specification;
    Field field = {.fill = ' '};
    if (rest.length >= 2 && rest.data[1] && strchr("<>^=", rest.data[1])) {
        field.fill = rest.data[0];
        rest = text_from(rest, 1);
    }
    field.align = take_one_of(&rest, "<>^=");
    field.plus = take_one_of(&rest, "+");
    if (take_one_of(&rest, "0"))
        field.fill = '0';
    take_size_and_type(run, &rest, &field);
    if (rest.length > 0)
        jinja_raise(run, "unsupported format '%.*s'", SHOW(specification));
    if (!field.align)
        field.align = (char)(!value_is_number(value) ? '<' : field.fill == '0' ? '=' : '>');
    if (!field.type && value.kind == VALUE_REAL && field.precision >= 0)
        field.type = 'g';
    if (!field.type)
        field.type = value.kind == VALUE_INTEGER ? 'd' : 's';
    return field;
}

/* `inside` is "name!conversion:specification", each part optional. */
static void emit_brace_field(Run *run, Text inside, List positional, const Dict *keywords, size_t *used) {
    char end;
    Text name = take_until(run, &inside, "!:", &end);
    Value value = name.length == 0 ? positional_value(run, positional, (*used)++)
                  : isdigit((unsigned char)name.data[0])
                      ? positional_value(run, positional, take_number(run, &name))
                      : named_value(run, keywords, name);
    if (name.length > 0 && strchr(".[", name.data[0]))
        jinja_raise(run, "unsupported format '%.*s'", SHOW(name));
    if (end == '!') {
        size_t mark = jinja_mark(run);
        if (text_is(take_until(run, &inside, ":", &end), "r"))
            jinja_emit_repr(run, value);
        else
            jinja_emit_value(run, value);
        value = value_string(jinja_take(run, mark));
    }
    Field field = parse_brace_field(run, inside, value);
    emit_field(run, value, &field);
}

Value jinja_format_braces(Run *run, Text format, List positional, const Dict *keywords) {
    size_t mark = jinja_mark(run), used = 0;
    while (format.length > 0) {
        char brace, end;
        jinja_emit(run, take_until(run, &format, "{}", &brace));
        if (!brace)
            break;
        if (take_one_of(&format, brace == '{' ? "{" : "}")) {
            jinja_emit_character(run, brace);
            continue;
        }
        Text inside = take_until(run, &format, "}", &end);
        if (brace == '}' || !end)
            jinja_raise(run, "the format has an unmatched '%c'", brace);
        emit_brace_field(run, inside, positional, keywords, &used);
    }
    return value_string(jinja_take(run, mark));
}
