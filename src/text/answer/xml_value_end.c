/* Where a value of an XML call ends. Nothing in it is escaped, so it may quote any tag, and the model may
 * misspell or forget the one that closes it. A tag therefore counts only by what follows it. Where the two
 * readings cannot be told apart, the call is given up and not guessed at. */
#include "text/answer/tags.h"

static const ValueEnd goes_on = {VALUE_GOES_ON, 0}, undecided = {VALUE_UNDECIDED, 0};

static Match match_if(bool holds) {
    return holds ? MATCH_YES : MATCH_NO;
}

static bool closes_call_exactly(Tag tag) {
    return tag_is_exactly(tag, TAG_CLOSE_FUNCTION) || tag_is_exactly(tag, TAG_CLOSE_CALL);
}

/* The tag opens a parameter that the function has and the call still lacks. */
static bool opens_missing_parameter(const AnswerParser *parser, Tag tag) {
    const Draft *draft = &parser->draft;
    return tag.kind == TAG_OPEN_PARAMETER && !tag.is_broken &&
           !json_object_getn(draft->given, tag.word.data, tag.word.length) &&
           value_may_be_named(draft->schema, tag.word);
}

/* From `tag` on there are at most two closing tags, and then the text ends or another call begins. */
static Match match_call_end(const AnswerParser *parser, Tag tag) {
    for (int count = 0; count < 2 && tag_may_close_call(tag); count++)
        tag = tag_after_blanks(parser, tag.end);
    return tag.kind == TAG_UNDECIDED ? MATCH_PERHAPS : match_if(tag_is_beyond_call(tag));
}

/* Whether what follows `close` shows that it closes the value. */
static Match match_sequel(const AnswerParser *parser, Tag close) {
    Tag next = tag_after_blanks(parser, close.end);
    if (opens_missing_parameter(parser, next))
        return MATCH_YES;
    if (tag_is_exactly(close, TAG_CLOSE_PARAMETER))
        return closes_call_exactly(next) || tag_is_exactly(next, TAG_OPEN_PARAMETER)
                   ? MATCH_YES
                   : match_call_end(parser, next);
    if (next.kind == TAG_UNDECIDED)
        return MATCH_PERHAPS;
    return closes_call_exactly(next) ? match_call_end(parser, next) : MATCH_NO;
}

/* Under a grammar, a value cannot hold what ends it. */
static ValueEnd constrained_end(const Draft *draft, Tag tag, size_t at, bool starts_line) {
    if (tag_is_exactly(tag, TAG_CLOSE_PARAMETER) && (at > 0 || draft->form.spelling != SPELLING_JSON))
        return (ValueEnd){VALUE_ENDS, tag.end};
    bool is_next = tag_is_exactly(tag, TAG_OPEN_PARAMETER) || tag_is_exactly(tag, TAG_CLOSE_FUNCTION);
    return starts_line && is_next ? (ValueEnd){VALUE_ENDS, at} : goes_on;
}

/* The value has no closing tag: `tag` is the next parameter, or the end of the call. */
static Match match_unclosed(const AnswerParser *parser, Tag tag, bool starts_line) {
    if (closes_call_exactly(tag))
        return match_call_end(parser, tag);
    if (!opens_missing_parameter(parser, tag))
        return MATCH_NO;
    return starts_line || parser->draft.value.is_inline ? MATCH_YES : parser_match_at(parser, tag.end, "\n");
}

/* </KEY> may as well be the end of markup in the value, unless it stands where the closing tag would. */
static bool may_close_value(const Draft *draft, Tag tag, bool starts_line) {
    return tag.kind == TAG_CLOSE_PARAMETER || tag_is_exactly(tag, TAG_CLOSE_FUNCTION) ||
           (tag_may_close_call(tag) && span_is(tag.word, buffer_string(&draft->key)) &&
            (starts_line || draft->value.is_inline));
}

/* A whole call inside the value, as in a file that documents them. */
static ValueEnd note_quoted_call(AnswerParser *parser, Tag function) {
    Match line_ends = parser_match_at(parser, function.end, "\n");
    Tag next = tag_after_blanks(parser, function.end);
    if (next.kind == TAG_UNDECIDED)
        return undecided;
    if (line_ends == MATCH_YES && (next.kind == TAG_OPEN_PARAMETER || next.kind == TAG_CLOSE_FUNCTION))
        parser->draft.value.is_in_quoted_call = parser->draft.value.has_tags = true;
    return goes_on;
}

/* By the first rules only the exact closing tag counts, and only just before another tag of the call. */
static ValueEnd first_rules_end(const AnswerParser *parser, size_t at) {
    enum {
        MAX_BLANKS = 16
    };
    bool may_close = at > 0 || parser->draft.form.spelling != SPELLING_JSON;
    Match match = may_close ? parser_match_at(parser, at, XML_PARAMETER_CLOSE) : MATCH_NO;
    size_t end = at + strlen(XML_PARAMETER_CLOSE), next = end;
    if (match == MATCH_YES) {
        while (next < MIN(parser->rest.length, end + MAX_BLANKS) && is_blank(parser->rest.data[next]))
            next++;
        Match parameter = parser_match_at(parser, next, XML_PARAMETER_OPEN);
        Match function = parser_match_at(parser, next, XML_FUNCTION_CLOSE);
        Match call = parser_match_at(parser, next, parser->format->closer);
        match = MAX(parameter, MAX(function, call));
    }
    return match == MATCH_YES ? (ValueEnd){VALUE_ENDS, end} : match == MATCH_NO ? goes_on : undecided;
}

ValueEnd parser_find_value_end(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    size_t at = parser->rest.data[0] == '\n';
    if (parser->rules.has_first_rules)
        return first_rules_end(parser, at);
    bool starts_line = at > 0 || !draft->value.has_text;
    Tag tag = tag_at(parser, at);
    if (tag.kind == TAG_NONE || tag.kind == TAG_UNDECIDED)
        return tag.kind == TAG_NONE ? goes_on : undecided;
    if (draft->is_constrained)
        return constrained_end(draft, tag, at, starts_line);
    if (draft->value.is_in_quoted_call) {
        draft->value.is_in_quoted_call = at > 0 || !tag_is_exactly(tag, TAG_CLOSE_FUNCTION);
        return goes_on;
    }
    if (tag.kind == TAG_OPEN_FUNCTION && starts_line)
        return note_quoted_call(parser, tag);

    Match closed = may_close_value(draft, tag, starts_line) ? match_sequel(parser, tag) : MATCH_NO;
    Match match = closed == MATCH_NO ? match_unclosed(parser, tag, starts_line) : closed;
    if (match == MATCH_PERHAPS)
        return undecided;
    if (match == MATCH_NO) {
        draft->value.has_tags |= tag_is_exactly(tag, TAG_CLOSE_PARAMETER);
        return goes_on;
    }
    /* A tag too many in a call that has one too few: some tag was taken for the wrong one. */
    draft->lacks_a_tag |= !tag_is_exactly(tag, TAG_CLOSE_PARAMETER);
    if (draft->lacks_a_tag && draft->value.has_tags)
        return (ValueEnd){VALUE_AMBIGUOUS, 0};
    return (ValueEnd){VALUE_ENDS, closed == MATCH_YES ? tag.end : at};
}
