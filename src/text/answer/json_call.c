/* The stages of calls whose arguments are JSON: an object that also holds the name, or a name and a marker.
 */
#include "text/answer/parser.h"
#include "text/answer/strict.h"

static Stage read_key_start;
static Stage read_after_member;

static bool is_whole(Scanned scanned) {
    return scanned == SCANNED_LAST || scanned == SCANNED_PAST;
}

/* Feeds the next byte to the scanner, whose copy grows in `draft.word`. */
static Scanned scan(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    Scanned scanned = scanner_push(&draft->scanner, parser->rest.data[0], &draft->word);
    if (scanned == SCANNED_PART || scanned == SCANNED_LAST)
        parser_skip(parser);
    return scanned;
}

static bool start_scanning(AnswerParser *parser, Stage *stage) {
    scanner_reset(&parser->draft.scanner);
    buffer_truncate(&parser->draft.word, 0);
    return parser_go(parser, stage);
}

/* Replaces the text with what the JSON string in `word` stands for. */
static bool decode_string(const Buffer *word, Buffer *text) {
    Error error;
    json_auto_t *string = json_parse(buffer_string(word), word->length, (JsonLimits){0, 0}, &error);
    buffer_truncate(text, 0);
    buffer_append_span(text, span_of_json(string));
    return json_is_string(string);
}

static bool stream_arguments(AnswerParser *parser) {
    Scanned scanned = scan(parser);
    if (scanned == SCANNED_INVALID)
        return parser_abandon_call(parser);
    parser_add_arguments(parser, span_of_buffer(&parser->draft.word));
    buffer_truncate(&parser->draft.word, 0);
    if (scanned == SCANNED_PART)
        return true;
    parser_complete_call(parser);
    return parser_go(parser,
                     parser->format->body == BODY_OBJECT ? read_after_member : parser_read_after_call);
}

/* At the brace that opens the arguments. */
static bool begin_call(AnswerParser *parser) {
    const Draft *draft = &parser->draft;
    if (parser_is_strict(parser) &&
        !strict_has_header(parser->format, span_of_buffer(&draft->text), span_of_buffer(&draft->name)))
        return parser_abandon_call(parser);
    parser_begin_call(parser);
    return start_scanning(parser, stream_arguments);
}

/* ---- {"name": ..., "arguments": ...}, in any order */

/* Without an opener, only a tool's name tells a call from an answer in JSON. */
static bool keep_name(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    return decode_string(&draft->word, &draft->name) && parser_has_name(parser) &&
           (!parser->format->is_bare || json_object_get(parser->functions, draft->name.data));
}

/* Arguments that came before the name, or as a string with JSON in it, or as null. */
static bool keep_arguments(Draft *draft) {
    AUTO_BUFFER inner = {0};
    Span json = span_of_buffer(decode_string(&draft->word, &inner) ? &inner : &draft->word);
    buffer_truncate(&draft->arguments, 0);
    return json.length == 0 || span_is(json, "null") ||
           (scanner_copy_value(json, &draft->arguments) && draft->arguments.data[0] == '{');
}

static bool read_value(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    Scanned scanned = scan(parser);
    if (!is_whole(scanned))
        return scanned == SCANNED_PART || parser_abandon_call(parser);
    bool is_sound = draft->member == MEMBER_NAME        ? keep_name(parser)
                    : draft->member == MEMBER_ARGUMENTS ? keep_arguments(draft)
                                                        : true;
    return is_sound ? parser_go(parser, read_after_member) : parser_abandon_call(parser);
}

static bool read_value_start(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    char next = parser->rest.data[0];
    if (is_blank(next))
        return parser_skip(parser);
    if (draft->member != MEMBER_ARGUMENTS || draft->name.length == 0 || next != '{')
        return start_scanning(parser, read_value);
    return begin_call(parser);
}

static bool read_colon(AnswerParser *parser) {
    if (parser_accept(parser, ":") == MATCH_YES)
        return parser_go(parser, read_value_start);
    return is_blank(parser->rest.data[0]) ? parser_skip(parser) : parser_abandon_call(parser);
}

static bool read_key(AnswerParser *parser) {
    static const struct {
        const char *key;
        Member member;
    } members[] = {
        {"\"name\"", MEMBER_NAME},
        {"\"arguments\"", MEMBER_ARGUMENTS},
        {"\"parameters\"", MEMBER_ARGUMENTS},
        {"\"type\"", MEMBER_OTHER},
        {"\"id\"", MEMBER_OTHER},
    };
    Draft *draft = &parser->draft;
    Scanned scanned = scan(parser);
    if (!is_whole(scanned))
        return scanned == SCANNED_PART || parser_abandon_call(parser);
    draft->member = MEMBER_OTHER;
    if (draft->phase == PHASE_COMPLETE)
        return parser_go(parser, read_colon);
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        if (span_is(span_of_buffer(&draft->word), members[i].key)) {
            draft->member = members[i].member;
            return parser_go(parser, read_colon);
        }
    }
    /* To pass over it would lose what may be an argument in the wrong place. */
    return parser_abandon_call(parser);
}

static bool read_key_start(AnswerParser *parser) {
    char next = parser->rest.data[0];
    if (next == '"' || next == '\'')
        return start_scanning(parser, read_key);
    return is_blank(next) ? parser_skip(parser) : parser_abandon_call(parser);
}

static bool read_after_member(AnswerParser *parser) {
    Draft *draft = &parser->draft;
    if (is_blank(parser->rest.data[0]))
        return parser_skip(parser);
    if (parser_accept(parser, ",") == MATCH_YES)
        return parser_go(parser, read_key_start);
    if (draft->name.length == 0 || parser_accept(parser, "}") != MATCH_YES)
        return parser_abandon_call(parser);
    if (draft->phase == PHASE_HELD) {
        if (parser_is_strict(parser)) /* it had no header */
            return parser_abandon_call(parser);
        parser_begin_call(parser);
        parser_add_arguments(parser,
                             span_of_string(draft->arguments.length > 0 ? draft->arguments.data : "{}"));
        parser_complete_call(parser);
    }
    return parser_go(parser, parser_read_after_call);
}

bool parser_read_object_call(AnswerParser *parser) {
    char next = parser->rest.data[0];
    bool opens_list = next == '[' && parser->rules.style.calls == CALLS_MISTRAL_LIST;
    if (is_blank(next) || opens_list)
        return parser_skip(parser);
    return parser_accept(parser, "{") == MATCH_YES ? parser_go(parser, read_key_start)
                                                   : parser_abandon_call(parser);
}

/* ---- NAME[ARGS]{...}, or NAME[CALL_ID]ID[ARGS]{...} */

bool parser_read_json_arguments(AnswerParser *parser) {
    char next = parser->rest.data[0];
    if (is_blank(next))
        return parser_skip(parser);
    if (next != '{' || !parser_has_name(parser))
        return parser_abandon_call(parser);
    return begin_call(parser);
}

/* The model's own id is passed over: it often repeats an earlier one. */
static bool read_arguments_marker(AnswerParser *parser) {
    if (answer_is_name_byte(parser->rest.data[0]))
        return parser_skip(parser);
    Match marker = parser_accept(parser, MISTRAL_ARGUMENTS);
    return marker != MATCH_PERHAPS && parser_go(parser, parser_read_json_arguments);
}

bool parser_read_named_call(AnswerParser *parser) {
    char next = parser->rest.data[0];
    if (is_blank(next) && parser->draft.name.length == 0)
        return parser_skip(parser);
    if (!answer_is_name_byte(next))
        return parser_accept(parser, MISTRAL_CALL_ID) != MATCH_PERHAPS &&
               parser_go(parser, read_arguments_marker);
    buffer_append_span(&parser->draft.name, parser_take(parser, 1));
    return true;
}
