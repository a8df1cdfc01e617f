/* The methods of Python's str. */
#include "text/jinja/builtin.h"

Value jinja_join(Run *run, List items, Text separator) {
    size_t mark = jinja_mark(run);
    for (size_t i = 0; i < items.count; i++) {
        if (i > 0)
            jinja_emit(run, separator);
        jinja_emit_value(run, items.items[i]);
    }
    return value_string(jinja_take(run, mark));
}

Value jinja_replace(Run *run, Text text, Text old, Text replacement, int64_t limit) {
    size_t mark = jinja_mark(run);
    for (int64_t done = 0; done != limit; done++) {
        ptrdiff_t at = jinja_find(run, text, old);
        /* An empty string is found before each character, and at the end. */
        if (old.length == 0 && done > 0)
            at = text.length > 0 ? (ptrdiff_t)jinja_character_offset(run, text, 1) : -1;
        if (at < 0)
            break;
        jinja_emit(run, text_range(text, 0, at));
        jinja_emit(run, replacement);
        text = text_from(text, at + old.length);
    }
    jinja_emit(run, text);
    return value_string(jinja_take(run, mark));
}

Value jinja_split_lines(Run *run, Text text, bool keep_ends) {
    Value lines = value_empty(VALUE_LIST);
    size_t start = 0;
    jinja_spend_bytes(run, text.length);
    for (size_t at = 0; at < text.length;) {
        size_t end = at;
        if (!jinja_is_line_break(jinja_next_character(text, &at)))
            continue;
        at += text_starts_with(text_from(text, end), text_of("\r\n"));
        jinja_append(run, &lines, value_string(text_range(text, start, keep_ends ? at : end)));
        start = at;
    }
    if (start < text.length)
        jinja_append(run, &lines, value_string(text_from(text, start)));
    return lines;
}

Value jinja_trim(Run *run, Value string, Sides sides, Value characters) {
    Text set = value_is_given(characters) ? jinja_string(run, characters) : text_of("");
    string.text = jinja_strip(run, string.text, sides, value_is_given(characters) ? &set : NULL);
    return string;
}

static Value method_strip(const Call *call) {
    return jinja_trim(call->run, call->self, call->builtin->variant, call->parameters[0]);
}

static Value method_change_case(const Call *call) {
    return value_string(jinja_change_case(call->run, call->self.text, call->builtin->variant));
}

static Value method_has_case(const Call *call) {
    return value_boolean(jinja_has_case(call->run, call->self.text, call->builtin->variant));
}

static Value consists_of(const Call *call, bool (*belongs)(int32_t)) {
    Text text = call->self.text;
    jinja_spend(call->run, text.length);
    for (size_t at = 0; at < text.length;)
        if (!belongs(jinja_next_character(text, &at)))
            return value_boolean(false);
    return value_boolean(text.length > 0);
}

static Value method_isalnum(const Call *call) {
    return consists_of(call, jinja_is_letter_or_digit);
}

static Value method_isalpha(const Call *call) {
    return consists_of(call, jinja_is_letter);
}

static Value method_isdigit(const Call *call) {
    return consists_of(call, jinja_is_digit);
}

static Value method_isspace(const Call *call) {
    return consists_of(call, jinja_is_space);
}

/* The part that a method's second and third parameters, start and end, select. */
static Text searched_part(const Call *call) {
    if (!value_is_given(call->parameters[1]) && !value_is_given(call->parameters[2]))
        return call->self.text;
    return jinja_slice(call->run, call->self, call->parameters[1], call->parameters[2], ABSENT).text;
}

static bool has_affix(const Call *call, Text text, Text affix) {
    jinja_spend_bytes(call->run, affix.length);
    return call->builtin->variant == SIDE_LEFT ? text_starts_with(text, affix) : text_ends_with(text, affix);
}

static Value method_has_affix(const Call *call) {
    const Value *given = &call->parameters[0];
    List affixes = given->kind == VALUE_TUPLE ? given->list : (List){given, 1};
    Text text = searched_part(call);
    for (size_t i = 0; i < affixes.count; i++)
        if (has_affix(call, text, jinja_string(call->run, affixes.items[i])))
            return value_boolean(true);
    return value_boolean(false);
}

static Value method_remove_affix(const Call *call) {
    Text text = call->self.text, affix = call_string(call, 0);
    if (!has_affix(call, text, affix))
        return call->self;
    return value_string(call->builtin->variant == SIDE_LEFT
                            ? text_from(text, affix.length)
                            : text_range(text, 0, text.length - affix.length));
}

/* Searches from the side that the method's row names. */
static ptrdiff_t search(const Call *call, Text text, Text part) {
    return call->builtin->variant == SIDE_LEFT ? jinja_find(call->run, text, part)
                                               : jinja_find_last(call->run, text, part);
}

static Value method_find(const Call *call) {
    Text whole = call->self.text, part = searched_part(call);
    ptrdiff_t at = search(call, part, call_string(call, 0));
    if (at < 0)
        return value_integer(-1);
    return value_integer(
        (int64_t)jinja_count_characters(call->run, text_range(whole, 0, part.data - whole.data + at)));
}

static Value method_index(const Call *call) {
    Value index = method_find(call);
    if (index.integer < 0)
        jinja_raise(call->run, "the string does not contain '%.*s'", SHOW(call->parameters[0].text));
    return index;
}

static Value method_count(const Call *call) {
    Text text = searched_part(call), part = call_string(call, 0);
    if (part.length == 0)
        return value_integer((int64_t)jinja_count_characters(call->run, text) + 1);
    int64_t count = 0;
    for (ptrdiff_t at; (at = jinja_find(call->run, text, part)) >= 0; count++)
        text = text_from(text, at + part.length);
    return value_integer(count);
}

static Text separator_of(const Call *call) {
    Text separator = call_string(call, 0);
    if (separator.length == 0)
        jinja_raise(call->run, "'%s' has an empty separator", call->builtin->name);
    return separator;
}

static Value split_at_separator(const Call *call, int64_t limit) {
    bool from_left = call->builtin->variant == SIDE_LEFT;
    Text text = call->self.text, separator = separator_of(call);
    Value parts = value_empty(VALUE_LIST);
    for (ptrdiff_t at; (int64_t)parts.list.count != limit && (at = search(call, text, separator)) >= 0;) {
        Text before = text_range(text, 0, at), after = text_from(text, at + separator.length);
        jinja_append(call->run, &parts, value_string(from_left ? before : after));
        text = from_left ? after : before;
    }
    jinja_append(call->run, &parts, value_string(text));
    return from_left ? parts : jinja_slice(call->run, parts, ABSENT, ABSENT, value_integer(-1));
}

static Value words_of(Run *run, Text text, int64_t limit) {
    Value words = value_empty(VALUE_LIST);
    while ((text = jinja_strip(run, text, SIDE_LEFT, NULL)).length > 0) {
        size_t end = (int64_t)words.list.count == limit ? text.length : 0;
        for (size_t at = end; at < text.length && !jinja_is_space(jinja_next_character(text, &at));)
            end = at;
        jinja_spend_bytes(run, end);
        jinja_append(run, &words, value_string(text_range(text, 0, end)));
        text = text_from(text, end);
    }
    return words;
}

static Value method_split(const Call *call) {
    int64_t limit = call_integer(call, 1, -1);
    if (value_is_given(call->parameters[0]))
        return split_at_separator(call, limit);
    Text text = call->self.text;
    if (call->builtin->variant == SIDE_LEFT || limit < 0)
        return words_of(call->run, text, limit);

    /* From the right, everything before the last `limit` words stays in one piece. */
    Value words = words_of(call->run, text, -1);
    if ((size_t)limit >= words.list.count)
        return words;
    size_t last_joined = words.list.count - limit - 1;
    Text word = words.list.items[last_joined].text;
    Value parts = value_empty(VALUE_LIST);
    jinja_append(call->run, &parts, value_string(text_range(text, 0, word.data + word.length - text.data)));
    for (size_t i = last_joined + 1; i < words.list.count; i++)
        jinja_append(call->run, &parts, words.list.items[i]);
    return parts;
}

static Value method_partition(const Call *call) {
    Text text = call->self.text, separator = separator_of(call);
    ptrdiff_t at = search(call, text, separator);
    if (at < 0) {
        at = call->builtin->variant == SIDE_LEFT ? (ptrdiff_t)text.length : 0;
        separator.length = 0;
    }
    Value parts = jinja_pair(call->run, value_string(text_range(text, 0, at)), value_string(separator));
    jinja_append(call->run, &parts, value_string(text_from(text, at + separator.length)));
    return parts;
}

static Value method_splitlines(const Call *call) {
    return jinja_split_lines(call->run, call->self.text, call_flag(call, 0));
}

static Value method_replace(const Call *call) {
    return jinja_replace(call->run, call->self.text, call_string(call, 0), call_string(call, 1),
                         call_integer(call, 2, -1));
}

static Value method_join(const Call *call) {
    List items = jinja_items(call->run, call->parameters[0]);
    for (size_t i = 0; i < items.count; i++)
        jinja_string(call->run, items.items[i]);
    return jinja_join(call->run, items, call->self.text);
}

static Value method_format(const Call *call) {
    return jinja_format_braces(call->run, call->self.text, call->arguments.positional,
                               &call->arguments.keywords);
}

/* The row's variant is the side that gets the padding. */
static Value method_pad(const Call *call) {
    Run *run = call->run;
    int64_t width = MAX(call_integer(call, 0, 0), 0);
    int64_t padding = MAX(width - (int64_t)jinja_count_characters(run, call->self.text), 0);
    int64_t before = call->builtin->variant == SIDE_BOTH   ? padding / 2 + (padding & width & 1)
                     : call->builtin->variant == SIDE_LEFT ? padding
                                                           : 0;
    Text fill = value_is_given(call->parameters[1]) ? call_string(call, 1) : text_of(" ");
    size_t mark = jinja_mark(run);
    jinja_emit_repeated(run, fill, before);
    jinja_emit(run, call->self.text);
    jinja_emit_repeated(run, fill, padding - before);
    return value_string(jinja_take(run, mark));
}

const Builtin jinja_string_methods[] = {
    {"capitalize", method_change_case, 0, {0}, CASE_CAPITALIZED},
    {"center", method_pad, 1, {"width", "fillchar"}, SIDE_BOTH},
    {"count", method_count, 1, {"sub", "start", "end"}, 0},
    {"endswith", method_has_affix, 1, {"suffix", "start", "end"}, SIDE_RIGHT},
    {"find", method_find, 1, {"sub", "start", "end"}, SIDE_LEFT},
    {"format", method_format, VARIADIC, {0}, 0},
    {"index", method_index, 1, {"sub", "start", "end"}, SIDE_LEFT},
    {"isalnum", method_isalnum, 0, {0}, 0},
    {"isalpha", method_isalpha, 0, {0}, 0},
    {"isdigit", method_isdigit, 0, {0}, 0},
    {"islower", method_has_case, 0, {0}, CASE_LOWER},
    {"isspace", method_isspace, 0, {0}, 0},
    {"isupper", method_has_case, 0, {0}, CASE_UPPER},
    {"join", method_join, 1, {"iterable"}, 0},
    {"ljust", method_pad, 1, {"width", "fillchar"}, SIDE_RIGHT},
    {"lower", method_change_case, 0, {0}, CASE_LOWER},
    {"lstrip", method_strip, 0, {"chars"}, SIDE_LEFT},
    {"partition", method_partition, 1, {"sep"}, SIDE_LEFT},
    {"removeprefix", method_remove_affix, 1, {"prefix"}, SIDE_LEFT},
    {"removesuffix", method_remove_affix, 1, {"suffix"}, SIDE_RIGHT},
    {"replace", method_replace, 2, {"old", "new", "count"}, 0},
    {"rfind", method_find, 1, {"sub", "start", "end"}, SIDE_RIGHT},
    {"rindex", method_index, 1, {"sub", "start", "end"}, SIDE_RIGHT},
    {"rjust", method_pad, 1, {"width", "fillchar"}, SIDE_LEFT},
    {"rpartition", method_partition, 1, {"sep"}, SIDE_RIGHT},
    {"rsplit", method_split, 0, {"sep", "maxsplit"}, SIDE_RIGHT},
    {"rstrip", method_strip, 0, {"chars"}, SIDE_RIGHT},
    {"split", method_split, 0, {"sep", "maxsplit"}, SIDE_LEFT},
    {"splitlines", method_splitlines, 0, {"keepends"}, 0},
    {"startswith", method_has_affix, 1, {"prefix", "start", "end"}, SIDE_LEFT},
    {"strip", method_strip, 0, {"chars"}, SIDE_BOTH},
    {"title", method_change_case, 0, {0}, CASE_PYTHON_TITLE},
    {"upper", method_change_case, 0, {0}, CASE_UPPER},
    {0},
};
