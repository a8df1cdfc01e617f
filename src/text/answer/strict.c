/* The headers of calls, as the grammar and as the parser see them. */
#include "text/answer/strict.h"

#include <ctype.h>

#include "text/answer/harmony.h"

#define BLANKS "[ \\t\\r\\n]*"

/* Regular expressions. */
typedef struct Header {
    const char *before; /* the name */
    const char *after;
    const char *ahead; /* the start of the arguments, where nothing else ends the name */
} Header;

static const Header headers[] = {
    [BODY_OBJECT] = {"\"name\"" BLANKS ":" BLANKS "\"",
                     "\"" BLANKS "," BLANKS "\"(arguments|parameters)\"" BLANKS ":", ""},
    [BODY_NAMED] = {"\\[TOOL_CALLS\\]" BLANKS, "(\\[CALL_ID\\][^\\[]*)?\\[ARGS\\]", ""},
    [BODY_XML] = {XML_FUNCTION_OPEN, ">\\n", ""},
    [BODY_GEMMA] = {GEMMA_CALL, "", "\\{"},
    [BODY_HARMONY] = {"to=functions\\.", "(( |<\\|channel\\|>|<\\|constrain\\|>)[a-z]*)*<\\|message\\|>", ""},
};

bool strict_applies(const AnswerRules *rules, const json_t *function) {
    return json_is_true(json_member(function, "strict")) && answer_allows_calls(rules) &&
           !answer_is_wholly_constrained(rules);
}

static bool ends_without_blanks(Span text, const char *ending) {
    size_t left = strlen(ending);
    for (size_t at = text.length; at > 0 && left > 0; at--)
        if (!is_blank(text.data[at - 1]) && text.data[at - 1] != ending[--left])
            return false;
    return left == 0;
}

static bool has_harmony_header(Span text, Span name) {
    AUTO_FREE char *start =
        string_format(HARMONY_RECIPIENT HARMONY_FUNCTIONS "%.*s", (int)name.length, name.data);
    const char *found = memmem(text.data, text.length, start, strlen(start));
    if (!found)
        return false;
    AUTO_FREE char *regex = string_format("^%s$", headers[BODY_HARMONY].after);
    AUTO_AUTOMATON rests = automaton_of_known_regex(regex, &(Budget){INT32_MAX});
    text = span_slice(text, found - text.data + strlen(start), text.length);
    while (text.length > 0 && is_blank(text.data[text.length - 1]))
        text.length--;
    return automaton_accepts(&rests, text);
}

bool strict_has_header(const Format *format, Span text, Span name) {
    if (format->body == BODY_HARMONY)
        return has_harmony_header(text, name);
    if (format->body == BODY_NAMED)
        return ends_without_blanks(text, MISTRAL_ARGUMENTS);
    AUTO_FREE char *arguments =
        string_format("\"name\":\"%.*s\",\"arguments\":", (int)name.length, name.data);
    AUTO_FREE char *parameters =
        string_format("\"name\":\"%.*s\",\"parameters\":", (int)name.length, name.data);
    return ends_without_blanks(text, arguments) || ends_without_blanks(text, parameters);
}

static Automaton texts_without_headers(const Header *header, const StrictTool *tools, size_t count,
                                       Budget *budget) {
    AUTO_BUFFER regex = {0};
    buffer_append_string(&regex, header->before);
    for (size_t i = 0; i < count; i++) {
        buffer_append_byte(&regex, i == 0 ? '(' : '|');
        for (const char *byte = tools[i].name; *byte; byte++)
            buffer_printf(&regex, "%s%c", ispunct((uint8_t)*byte) ? "\\" : "", *byte);
    }
    buffer_printf(&regex, ")%s%s", header->after, header->ahead);
    Automaton texts = automaton_of_known_regex(regex.data, budget);
    automaton_complement(&texts, budget);
    return texts;
}

static Rule header_part(Grammar *grammar, const char *regex, const char *const *markers) {
    AUTO_FREE char *whole = string_format("^%s$", regex);
    AUTO_AUTOMATON texts = automaton_of_known_regex(whole, &grammar->budget);
    return grammar_marked_text(grammar, &texts, markers);
}

Rule strict_text(Grammar *grammar, const AnswerRules *rules, const StrictTool *tools, size_t count) {
    CallBody body = answer_format(rules->style.calls)->body;
    const Markers markers = answer_markers(rules);
    AUTO_AUTOMATON texts = texts_without_headers(&headers[body], tools, count, &grammar->budget);
    Rule text = grammar_marked_text(grammar, &texts, markers.texts);
    Rule before = header_part(grammar, headers[body].before, markers.texts);
    Rule after = header_part(grammar, headers[body].after, markers.texts);
    if (body != BODY_XML && body != BODY_GEMMA)
        after = GRAMMAR_SEQUENCE(grammar, after, grammar_space(grammar));

    AUTO_FREE Rule *calls = allocate(count, sizeof *calls);
    for (size_t i = 0; i < count; i++)
        calls[i] =
            GRAMMAR_SEQUENCE(grammar, grammar_bytes(grammar, tools[i].name), after, tools[i].arguments);
    Rule call = GRAMMAR_SEQUENCE(grammar, before, grammar_choice(grammar, calls, count), text);
    return GRAMMAR_SEQUENCE(grammar, text, grammar_repeat(grammar, call));
}
