/* The stages of Qwen's XML calls, which become JSON as they are read:
 *
 *     <function=NAME>
 *     <parameter=KEY>
 *     VALUE
 *     </parameter>
 *     </function>
 *
 * Nothing in a value is escaped, and one line break at each of its ends belongs to the tags. */
#include "text/answer/parser.h"

enum {
    MAX_BLANKS_BETWEEN_TAGS = 16
};

static Stage read_between_parameters;

static void add_literal(AnswerParser *parser, const char *json) {
    parser_add_arguments(parser, span_of_string(json));
}

/* Passes on `draft.word` as part of a string, and empties it. */
static void add_escaped_word(AnswerParser *parser) {
    AUTO_BUFFER json = {0};
    scanner_escape(span_of_buffer(&parser->draft.word), &json);
    parser_add_arguments(parser, span_of_buffer(&json));
    buffer_truncate(&parser->draft.word, 0);
}

static void stream_as_string(AnswerParser *parser) {
    if (!parser->draft.is_streaming_value)
        add_literal(parser, "\"");
    parser->draft.is_streaming_value = true;
    add_escaped_word(parser);
}

static void end_value(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    AUTO_BUFFER json = {0};
    if (!draft->is_streaming_value && value_to_json(draft->form, span_of_buffer(&draft->word), &json)) {
        parser_add_arguments(parser, span_of_buffer(&json));
    } else {
        stream_as_string(parser);
        add_literal(parser, "\"");
    }
    buffer_truncate(&draft->word, 0);
    draft->is_streaming_value = false;
}

/* The closing tag counts only before another tag of the call, so that a value can quote it. */
static Match match_value_end(const AnswerParser *parser, size_t *length) {
    Span rest = parser->rest;
    size_t at = rest.data[0] == '\n';
    if (at == 0 && parser->draft.form.spelling == SPELLING_JSON)
        return MATCH_NO;
    Match close = parser_match_at(parser, at, XML_PARAMETER_CLOSE);
    if (close != MATCH_YES)
        return close;
    *length = at += strlen(XML_PARAMETER_CLOSE);
    while (at < MIN(rest.length, *length + MAX_BLANKS_BETWEEN_TAGS) && is_blank(rest.data[at]))
        at++;
    Match parameter = parser_match_at(parser, at, XML_PARAMETER_OPEN);
    Match function = parser_match_at(parser, at, XML_FUNCTION_CLOSE);
    Match call = parser_match_at(parser, at, parser->format->closer);
    return MAX(parameter, MAX(function, call));
}

static bool read_value(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    size_t length = 0;
    Match end = match_value_end(parser, &length);
    if (end == MATCH_YES) {
        parser_take(parser, length);
        end_value(parser);
        parser_go(parser, read_between_parameters);
    } else if (end == MATCH_NO) {
        buffer_append_span(&draft->word, parser_take(parser, 1));
        if (draft->is_streaming_value || value_must_be_string(draft->form, draft->word.length))
            stream_as_string(parser);
    }
    return end != MATCH_PERHAPS;
}

static bool read_value_start(AnswerParser *parser) {
    parser_accept(parser, "\n");
    return parser_go(parser, read_value);
}

static bool read_key(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    if (parser->rest.data[0] == '\n')
        return parser_abandon_call(parser);
    if (parser_accept(parser, ">") != MATCH_YES) {
        buffer_append_span(&draft->word, parser_take(parser, 1));
        return true;
    }
    const json_t *root = json_member(json_object_get(parser->functions, draft->name.data), "parameters");
    const json_t *schema =
        json_object_getn(value_properties(root), buffer_string(&draft->word), draft->word.length);
    draft->form = value_form(root, schema, answer_is_constrained(&parser->rules));

    bool is_first = parser->answer.calls[parser->answer.call_count - 1].arguments.length == strlen("{");
    add_literal(parser, is_first ? "\"" : ", \"");
    add_escaped_word(parser);
    add_literal(parser, "\": ");
    return parser_go(parser, read_value_start);
}

static bool read_between_parameters(AnswerParser *parser) {
    if (is_blank(parser->rest.data[0]))
        return parser_skip(parser);
    Match parameter = parser_accept(parser, XML_PARAMETER_OPEN);
    if (parameter != MATCH_NO)
        return parameter == MATCH_YES && parser_go(parser, read_key);
    Match close = parser_accept(parser, XML_FUNCTION_CLOSE);
    if (close == MATCH_NO)
        close = parser_match_at(parser, 0, parser->format->closer);
    if (close != MATCH_YES)
        return close == MATCH_NO && parser_abandon_call(parser);
    add_literal(parser, "}");
    parser_complete_call(parser);
    return parser_go(parser, parser_read_after_call);
}

static bool read_name(AnswerParser *parser) {
    Buffer *name = &parser->draft.name;
    if (answer_is_name_byte(parser->rest.data[0])) {
        buffer_append_span(name, parser_take(parser, 1));
        return true;
    }
    if (!answer_is_name(span_of_buffer(name)) || parser_accept(parser, ">") != MATCH_YES)
        return parser_abandon_call(parser);
    parser_begin_call(parser);
    add_literal(parser, "{");
    return parser_go(parser, read_between_parameters);
}

bool parser_read_xml_call(AnswerParser *parser) {
    if (is_blank(parser->rest.data[0]))
        return parser_skip(parser);
    Match open = parser_accept(parser, XML_FUNCTION_OPEN);
    if (open == MATCH_PERHAPS)
        return false;
    return open == MATCH_YES ? parser_go(parser, read_name) : parser_abandon_call(parser);
}
