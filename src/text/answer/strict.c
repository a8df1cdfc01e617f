/* The headers of calls, as the grammar and as the parser see them. */
#include "text/answer/strict.h"

#include <ctype.h>

#include "text/grammar/rules.h"

#define BLANKS "[ \\t\\r\\n]*"

/* The regular expressions before and after the name. */
static const char *const headers[][2] = {
    [BODY_OBJECT] = {"\"name\"" BLANKS ":" BLANKS "\"",
                     "\"" BLANKS "," BLANKS "\"(arguments|parameters)\"" BLANKS ":"},
    [BODY_NAMED] = {"\\[TOOL_CALLS\\]" BLANKS, "(\\[CALL_ID\\][^\\[]*)?\\[ARGS\\]"},
    [BODY_XML] = {XML_FUNCTION_OPEN, ">\\n"},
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

bool strict_has_header(const Format *format, Span text, Span name) {
    if (format->body == BODY_NAMED)
        return ends_without_blanks(text, MISTRAL_ARGUMENTS);
    AUTO_FREE char *arguments =
        string_format("\"name\":\"%.*s\",\"arguments\":", (int)name.length, name.data);
    AUTO_FREE char *parameters =
        string_format("\"name\":\"%.*s\",\"parameters\":", (int)name.length, name.data);
    return ends_without_blanks(text, arguments) || ends_without_blanks(text, parameters);
}

static Automaton texts_without_headers(const char *const *header, const StrictTool *tools, size_t count,
                                       Budget *budget) {
    AUTO_BUFFER regex = {0};
    buffer_append_string(&regex, header[0]);
    for (size_t i = 0; i < count; i++) {
        buffer_append_byte(&regex, i == 0 ? '(' : '|');
        for (const char *byte = tools[i].name; *byte; byte++)
            buffer_printf(&regex, "%s%c", ispunct((uint8_t)*byte) ? "\\" : "", *byte);
    }
    buffer_printf(&regex, ")%s", header[1]);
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
    AUTO_AUTOMATON texts = texts_without_headers(headers[body], tools, count, &grammar->budget);
    Rule text = grammar_marked_text(grammar, &texts, markers.texts);
    Rule before = header_part(grammar, headers[body][0], markers.texts);
    Rule after = header_part(grammar, headers[body][1], markers.texts);
    if (body != BODY_XML)
        after = GRAMMAR_SEQUENCE(grammar, after, grammar_space(grammar));

    AUTO_FREE Rule *calls = allocate(count, sizeof *calls);
    for (size_t i = 0; i < count; i++)
        calls[i] =
            GRAMMAR_SEQUENCE(grammar, grammar_bytes(grammar, tools[i].name), after, tools[i].arguments);
    Rule call = GRAMMAR_SEQUENCE(grammar, before, grammar_choice(grammar, calls, count), text);
    return GRAMMAR_SEQUENCE(grammar, text, grammar_repeat(grammar, call));
}
