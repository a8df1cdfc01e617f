/* Values as text, byte for byte as Python's str(), repr() and json.dumps() write them. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/jinja/value.h"

/* The fewest digits that read back as the same number, with an exponent outside 1e-4 to 1e16. */
static void emit_real(Run *run, double real, const char *infinity, const char *not_a_number) {
    if (!isfinite(real)) {
        jinja_emit_format(run, "%s%s", real < 0 ? "-" : "", isnan(real) ? not_a_number : infinity);
        return;
    }
    char scientific[32];
    int decimals = -1;
    do {
        jinja_spend(run, 16);
        snprintf(scientific, sizeof scientific, "%.*e", ++decimals, real);
    } while (decimals < 16 && strtod(scientific, NULL) != real);

    int exponent = (int)strtol(strchr(scientific, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        jinja_emit_string(run, scientific);
    else
        jinja_emit_format(run, "%.*f", MAX(decimals - exponent, 1), real);
}

/* Emits a backslash and a letter, if `character` is one of `characters`. */
static bool emit_short_escape(Run *run, int32_t character, const char *characters, const char *letters) {
    const char *found = character > 0 && character < 0x80 ? strchr(characters, character) : NULL;
    if (found)
        jinja_emit(run, (Text){(char[]){'\\', letters[found - characters]}, 2});
    return found != NULL;
}

static void emit_string_repr(Run *run, Text text) {
    bool use_double = memchr(text.data, '\'', text.length) && !memchr(text.data, '"', text.length);
    int32_t quote = use_double ? '"' : '\'';
    jinja_emit_character(run, quote);
    for (size_t at = 0; at < text.length;) {
        int32_t character = jinja_next_character(text, &at);
        if (emit_short_escape(run, character, "\\\n\r\t", "\\nrt"))
            continue;
        if (character == quote)
            jinja_emit_string(run, "\\'");
        else if (jinja_is_printable(character))
            jinja_emit_character(run, character);
        else if (character <= 0xFF)
            jinja_emit_format(run, "\\x%02x", character);
        else if (character <= 0xFFFF)
            jinja_emit_format(run, "\\u%04x", character);
        else
            jinja_emit_format(run, "\\U%08x", character);
    }
    jinja_emit_character(run, quote);
}

static void emit_list_repr(Run *run, List list, const char *open, const char *close) {
    jinja_emit_string(run, open);
    for (size_t i = 0; i < list.count; i++) {
        jinja_emit_string(run, i > 0 ? ", " : "");
        jinja_emit_repr(run, list.items[i]);
    }
    jinja_emit_string(run, close);
}

static void emit_dict_repr(Run *run, const Dict *dict, const char *open, const char *close) {
    jinja_emit_string(run, open);
    for (size_t i = 0; i < dict->count; i++) {
        jinja_emit_string(run, i > 0 ? ", " : "");
        jinja_emit_repr(run, dict->entries[i].key);
        jinja_emit_string(run, ": ");
        jinja_emit_repr(run, dict->entries[i].value);
    }
    jinja_emit_string(run, close);
}

void jinja_emit_repr(Run *run, Value value) {
    jinja_descend(run);
    switch (value.kind) {
    case VALUE_UNDEFINED:
        jinja_emit_string(run, "Undefined");
        break;
    case VALUE_NONE:
        jinja_emit_string(run, "None");
        break;
    case VALUE_BOOLEAN:
        jinja_emit_string(run, value.integer ? "True" : "False");
        break;
    case VALUE_INTEGER:
        jinja_emit_format(run, "%" PRId64, value.integer);
        break;
    case VALUE_REAL:
        emit_real(run, value.real, "inf", "nan");
        break;
    case VALUE_STRING:
        jinja_emit_string(run, value.is_markup ? "Markup(" : "");
        emit_string_repr(run, value.text);
        jinja_emit_string(run, value.is_markup ? ")" : "");
        break;
    case VALUE_LIST:
        emit_list_repr(run, value.list, "[", "]");
        break;
    case VALUE_TUPLE:
        emit_list_repr(run, value.list, "(", value.list.count == 1 ? ",)" : ")");
        break;
    case VALUE_DICT:
        emit_dict_repr(run, value.dict, "{", "}");
        break;
    case VALUE_NAMESPACE:
        emit_dict_repr(run, value.dict, "<Namespace {", "}>");
        break;
    case VALUE_ABSENT:
    case VALUE_VIEW:
    case VALUE_GENERATOR:
    case VALUE_LOOP:
    case VALUE_MACRO:
    case VALUE_BUILTIN:
        /* Python names the type, mostly with an address, which no prompt can depend on */
        jinja_emit_format(run, "<%s>", jinja_type_name(value));
    }
    jinja_ascend(run);
}

void jinja_emit_value(Run *run, Value value) {
    if (value.kind == VALUE_STRING)
        jinja_emit(run, value.text);
    else if (value.kind != VALUE_UNDEFINED)
        jinja_emit_repr(run, value);
}

Text jinja_to_text(Run *run, Value value) {
    if (value.kind == VALUE_STRING)
        return value.text;
    size_t mark = jinja_mark(run);
    jinja_emit_value(run, value);
    return jinja_take(run, mark);
}

Value jinja_escape(Run *run, Value value) {
    static const char *const entities[0x80] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['"'] = "&#34;", ['\''] = "&#39;"};
    if (value.is_markup)
        return value;
    Text text = jinja_to_text(run, value);
    size_t mark = jinja_mark(run);
    for (size_t at = 0; at < text.length; at++) {
        unsigned char byte = text.data[at];
        jinja_emit(run,
                   byte < 0x80 && entities[byte] ? text_of(entities[byte]) : text_range(text, at, at + 1));
    }
    return (Value){.kind = VALUE_STRING, .is_markup = true, .text = jinja_take(run, mark)};
}

/* ---- JSON */

static void emit_json_escape(Run *run, int32_t character) {
    if (character > 0xFFFF)
        jinja_emit_format(run, "\\u%04x\\u%04x", 0xD7C0 + (character >> 10), 0xDC00 + (character & 0x3FF));
    else if (!emit_short_escape(run, character, "\"\\\b\f\n\r\t", "\"\\bfnrt"))
        jinja_emit_format(run, "\\u%04x", character);
}

static void emit_json_string(Run *run, Text text, bool ascii_only) {
    jinja_emit_string(run, "\"");
    size_t copied = 0;
    for (size_t at = 0; at < text.length;) {
        size_t before = at;
        int32_t character = jinja_next_character(text, &at);
        if (character < ' ' || character == '"' || character == '\\' || (ascii_only && character > '~')) {
            jinja_emit(run, text_range(text, copied, before));
            emit_json_escape(run, character);
            copied = at;
        }
    }
    jinja_emit(run, text_from(text, copied));
    jinja_emit_string(run, "\"");
}

static void emit_json(Run *run, Value value, const JsonStyle *style, int level);

static void emit_json_key(Run *run, Value key, const JsonStyle *style) {
    if (key.kind != VALUE_STRING && key.kind != VALUE_NONE && !value_is_number(key))
        jinja_raise_type(run, "a string or number as a JSON key", key);
    const char *quote = key.kind == VALUE_STRING ? "" : "\"";
    jinja_emit_string(run, quote);
    emit_json(run, key, style, 0);
    jinja_emit_string(run, quote);
    jinja_emit(run, style->key_separator);
}

static void emit_json_line(Run *run, const JsonStyle *style, int level) {
    if (!style->has_lines)
        return;
    jinja_emit_string(run, "\n");
    jinja_emit_repeated(run, style->indent, level);
}

static void emit_json_container(Run *run, Value value, const JsonStyle *style, int level) {
    bool is_object = value.kind == VALUE_DICT;
    List members = is_object ? jinja_dict_pairs(run, value.dict) : value.list;
    if (is_object && style->sort_keys)
        members = jinja_sort(run, members, jinja_items(run, value), false);

    jinja_emit_string(run, is_object ? "{" : "[");
    for (size_t i = 0; i < members.count; i++) {
        Value member = members.items[i];
        if (i > 0)
            jinja_emit(run, style->item_separator);
        emit_json_line(run, style, level + 1);
        if (is_object)
            emit_json_key(run, member.list.items[0], style);
        emit_json(run, is_object ? member.list.items[1] : member, style, level + 1);
    }
    if (members.count > 0)
        emit_json_line(run, style, level);
    jinja_emit_string(run, is_object ? "}" : "]");
}

static void emit_json(Run *run, Value value, const JsonStyle *style, int level) {
    jinja_descend(run);
    switch (value.kind) {
    case VALUE_NONE:
        jinja_emit_string(run, "null");
        break;
    case VALUE_BOOLEAN:
        jinja_emit_string(run, value.integer ? "true" : "false");
        break;
    case VALUE_INTEGER:
        jinja_emit_repr(run, value);
        break;
    case VALUE_REAL:
        emit_real(run, value.real, "Infinity", "NaN");
        break;
    case VALUE_STRING:
        emit_json_string(run, value.text, style->ascii_only);
        break;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_DICT:
        emit_json_container(run, value, style, level);
        break;
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_VIEW:
    case VALUE_GENERATOR:
    case VALUE_NAMESPACE:
    case VALUE_LOOP:
    case VALUE_MACRO:
    case VALUE_BUILTIN:
        jinja_raise_type(run, "a value that JSON can hold", value);
    }
    jinja_ascend(run);
}

void jinja_emit_json(Run *run, Value value, const JsonStyle *style) {
    emit_json(run, value, style, 0);
}
