/* The stages of Qwen's XML calls, which become JSON as they are read:
 *
 *     <function=NAME>
 *     <parameter=KEY>
 *     VALUE
 *     </parameter>
 *     </function>
 *
 * Nothing in a value is escaped, and one line break at each of its ends belongs to the tags. */
#include "text/answer/tags.h"

static Stage read_between_parameters;

static void add_literal(AnswerParser *parser, const char *json) {
    parser_add_arguments(parser, span_of_string(json));
}

static void add_escaped(AnswerParser *parser, const Buffer *text) {
    AUTO_BUFFER json = {0};
    scanner_escape(span_of_buffer(text), &json);
    parser_add_arguments(parser, span_of_buffer(&json));
}

static void write_key(AnswerParser *parser) {
    bool is_first = parser->answer.calls[parser->answer.call_count - 1].arguments.length == strlen("{");
    add_literal(parser, is_first ? "\"" : ", \"");
    add_escaped(parser, &parser->draft.key);
    add_literal(parser, "\": ");
}

/* The key waits for its value, since an empty one may leave the parameter out. */
static void add_key(AnswerParser *parser) {
    if (!parser->rules.has_first_rules)
        write_key(parser);
}

/* Passes on `draft.word` as part of a string, and empties it. */
static void stream_as_string(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    if (!draft->value.is_streaming) {
        add_key(parser);
        add_literal(parser, "\"");
    }
    draft->value.is_streaming = true;
    add_escaped(parser, &draft->word);
    buffer_truncate(&draft->word, 0);
}

static void end_value(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    AUTO_BUFFER json = {0};
    if (draft->value.is_streaming || !value_to_json(draft->form, span_of_buffer(&draft->word), &json) ||
        (json.length == 0 && parser->rules.has_first_rules)) {
        stream_as_string(parser);
        add_literal(parser, "\"");
    } else if (json.length > 0) {
        add_key(parser);
        parser_add_arguments(parser, span_of_buffer(&json));
    }
    buffer_truncate(&draft->word, 0);
}

static bool read_value(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    ValueEnd end = parser_find_value_end(parser);
    switch (end.kind) {
    case VALUE_GOES_ON:
        buffer_append_span(&draft->word, parser_take(parser, 1));
        draft->value.has_text = true;
        if (draft->value.is_streaming || value_must_be_string(draft->form, draft->word.length))
            stream_as_string(parser);
        return true;
    case VALUE_ENDS:
        parser_take(parser, end.length);
        end_value(parser);
        return parser_go(parser, read_between_parameters);
    case VALUE_AMBIGUOUS:
        return parser_abandon_call(parser);
    case VALUE_UNDECIDED:
        break;
    }
    return false;
}

static bool read_value_start(AnswerParser *parser) {
    parser->draft.value = (ValueNotes){.is_inline = parser_accept(parser, "\n") != MATCH_YES};
    return parser_go(parser, read_value);
}

/* Only now is it more than a quotation of the first tags. */
static void begin_call(AnswerParser *parser) {
    if (parser->draft.phase == PHASE_BEGUN)
        return;
    parser_begin_call(parser);
    add_literal(parser, "{");
}

static bool enter_parameter(AnswerParser *parser, Tag tag) {
    Draft *draft = &parser->draft;
    begin_call(parser);
    buffer_truncate(&draft->key, 0);
    buffer_append_span(&draft->key, tag.word);
    json_object_setn_new_nocheck(draft->given, tag.word.data, tag.word.length, json_true());
    draft->form = draft->is_constrained
                      ? value_constrained_form(draft->schema, value_property(draft->schema, tag.word))
                      : value_free_form(draft->schema, tag.word);
    parser_take(parser, tag.end);
    if (parser->rules.has_first_rules)
        write_key(parser);
    return parser_go(parser, read_value_start);
}

static bool complete_call(AnswerParser *parser) {
    begin_call(parser);
    add_literal(parser, "}");
    parser_complete_call(parser);
    return parser_go(parser, parser_read_after_call);
}

static bool read_between_parameters(AnswerParser *parser) {
    if (is_blank(parser->rest.data[0]))
        return parser_skip(parser);
    Tag tag = tag_at(parser, 0);
    if (tag.kind == TAG_UNDECIDED)
        return false;
    if (tag.kind == TAG_OPEN_PARAMETER && !tag.is_broken)
        return enter_parameter(parser, tag);
    bool has_parameters = parser->draft.phase == PHASE_BEGUN;
    if (!tag_may_close_call(tag) && !(has_parameters && tag_is_beyond_call(tag)))
        return parser_abandon_call(parser);
    if (tag_may_close_call(tag) && !tag_is_exactly(tag, TAG_CLOSE_CALL))
        parser_take(parser, tag.end);
    return complete_call(parser);
}

void parser_end_xml_call(AnswerParser *parser) {
    if (parser->stage == read_between_parameters && parser->draft.phase == PHASE_BEGUN)
        complete_call(parser);
}

static bool read_name(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    if (answer_is_name_byte(parser->rest.data[0])) {
        buffer_append_span(&draft->name, parser_take(parser, 1));
        return true;
    }
    if (!parser_has_name(parser))
        return parser_abandon_call(parser);
    bool is_strict = parser_is_strict(parser);
    Match close = parser_accept(parser, is_strict ? ">\n" : ">");
    if (close != MATCH_YES)
        return close == MATCH_NO && parser_abandon_call(parser);
    draft->schema = json_member(json_object_get(parser->functions, draft->name.data), "parameters");
    draft->is_constrained = is_strict || answer_is_wholly_constrained(&parser->rules);
    draft->given = json_object();
    if (parser->rules.has_first_rules)
        begin_call(parser);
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
