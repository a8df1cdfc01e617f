/* The filters that give text. Most take any value and write it as a string first. */
#include "text/jinja/builtin.h"

static Text self_text(const Call *call) {
    return jinja_to_text(call->run, call->self);
}

static Value filter_string(const Call *call) {
    return call->self.kind == VALUE_STRING ? call->self : value_string(self_text(call));
}

static Value filter_safe(const Call *call) {
    Value result = filter_string(call);
    result.is_markup = true;
    return result;
}

static Value filter_escape(const Call *call) {
    return jinja_escape(call->run, call->self);
}

static Value filter_trim(const Call *call) {
    return jinja_trim(call->run, filter_string(call), SIDE_BOTH, call->parameters[0]);
}

static Value filter_change_case(const Call *call) {
    return value_string(jinja_change_case(call->run, self_text(call), call->builtin->variant));
}

static Value filter_center(const Call *call) {
    Value width = value_or(call->parameters[0], value_integer(80));
    const Builtin *method = jinja_find_method(VALUE_STRING, text_of("center"));
    return jinja_call_builtin(call->run, method, filter_string(call), (Arguments){.positional = {&width, 1}});
}

static Value filter_replace(const Call *call) {
    Run *run = call->run;
    return jinja_replace(run, self_text(call), jinja_to_text(run, call->parameters[0]),
                         jinja_to_text(run, call->parameters[1]), call_integer(call, 2, -1));
}

static Value filter_format(const Call *call) {
    Arguments arguments = call->arguments;
    Value values = arguments.keywords.count > 0 ? (Value){.kind = VALUE_DICT, .dict = &arguments.keywords}
                                                : value_list(VALUE_TUPLE, arguments.positional);
    return jinja_format_percent(call->run, self_text(call), values);
}

/* An indent is given as itself or as a number of spaces. */
static Text indent_of(Run *run, Value width) {
    if (width.kind == VALUE_STRING)
        return width.text;
    size_t mark = jinja_mark(run);
    jinja_emit_repeated(run, text_of(" "), jinja_integer(run, width));
    return jinja_take(run, mark);
}

static Value filter_indent(const Call *call) {
    Run *run = call->run;
    Text indent = indent_of(run, value_or(call->parameters[0], value_integer(4)));
    Value text = jinja_operate(run, OPERATOR_CONCATENATE, value_string(jinja_string(run, call->self)),
                               value_string(text_of("\n")));
    List lines = jinja_split_lines(run, text.text, false).list;
    size_t mark = jinja_mark(run);
    for (size_t i = 0; i < lines.count; i++) {
        Text line = lines.items[i].text;
        jinja_emit_string(run, i > 0 ? "\n" : "");
        if (i == 0 ? call_flag(call, 1) : line.length > 0 || call_flag(call, 2))
            jinja_emit(run, indent);
        jinja_emit(run, line);
    }
    return value_string(jinja_take(run, mark));
}

static Value filter_truncate(const Call *call) {
    Run *run = call->run;
    Value ending = value_or(call->parameters[2], value_string(text_of("...")));
    int64_t limit = call_integer(call, 0, 255), ending_length = (int64_t)jinja_length(run, ending);
    if (limit < ending_length)
        jinja_raise(run, "'truncate' has a length shorter than its ending");
    if ((int64_t)jinja_length(run, call->self) - limit <= call_integer(call, 3, 5))
        return call->self;
    Text text = jinja_string(run, call->self);
    text.length = jinja_character_offset(run, text, limit - ending_length);
    ptrdiff_t space = call_flag(call, 1) ? -1 : jinja_find_last(run, text, text_of(" "));
    return jinja_operate(run, OPERATOR_ADD, value_string(space < 0 ? text : text_range(text, 0, space)),
                         ending);
}

static Value filter_wordcount(const Call *call) {
    Text text = self_text(call);
    int64_t count = 0;
    bool in_word = false;
    jinja_spend(call->run, text.length);
    for (size_t at = 0; at < text.length;) {
        int32_t character = jinja_next_character(text, &at);
        bool is_word = character == '_' || jinja_is_letter_or_digit(character);
        count += is_word && !in_word;
        in_word = is_word;
    }
    return value_integer(count);
}

/* transformers' version, which neither escapes HTML nor sorts unless asked. */
static Value filter_tojson(const Call *call) {
    Run *run = call->run;
    bool has_lines = value_is_given(call->parameters[1]);
    JsonStyle style = {
        .ascii_only = call_flag(call, 0),
        .sort_keys = call_flag(call, 3),
        .has_lines = has_lines,
        .indent = has_lines ? indent_of(run, call->parameters[1]) : text_of(""),
        .item_separator = text_of(has_lines ? "," : ", "),
        .key_separator = text_of(": "),
    };
    if (value_is_given(call->parameters[2])) {
        List separators = jinja_items(run, call->parameters[2]);
        if (separators.count != 2)
            jinja_raise(run, "'tojson' needs two separators");
        style.item_separator = jinja_string(run, separators.items[0]);
        style.key_separator = jinja_string(run, separators.items[1]);
    }
    size_t mark = jinja_mark(run);
    jinja_emit_json(run, call->self, &style);
    return value_string(jinja_take(run, mark));
}

static Value filter_default(const Call *call) {
    bool is_missing =
        call->self.kind == VALUE_UNDEFINED || (call_flag(call, 1) && !jinja_is_true(call->self));
    return is_missing ? value_or(call->parameters[0], value_string(text_of(""))) : call->self;
}

const Builtin jinja_text_filters[] = {
    {"capitalize", filter_change_case, 0, {0}, CASE_CAPITALIZED},
    {"center", filter_center, 0, {"width"}, 0},
    {"d", filter_default, 0, {"default_value", "boolean"}, 0},
    {"default", filter_default, 0, {"default_value", "boolean"}, 0},
    {"e", filter_escape, 0, {0}, 0},
    {"escape", filter_escape, 0, {0}, 0},
    {"format", filter_format, VARIADIC, {0}, 0},
    {"indent", filter_indent, 0, {"width", "first", "blank"}, 0},
    {"lower", filter_change_case, 0, {0}, CASE_LOWER},
    {"replace", filter_replace, 2, {"old", "new", "count"}, 0},
    {"safe", filter_safe, 0, {0}, 0},
    {"string", filter_string, 0, {0}, 0},
    {"title", filter_change_case, 0, {0}, CASE_JINJA_TITLE},
    {"tojson", filter_tojson, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}, 0},
    {"trim", filter_trim, 0, {"chars"}, 0},
    {"truncate", filter_truncate, 0, {"length", "killwords", "end", "leeway"}, 0},
    {"upper", filter_change_case, 0, {0}, CASE_UPPER},
    {"wordcount", filter_wordcount, 0, {0}, 0},
    {0},
};
