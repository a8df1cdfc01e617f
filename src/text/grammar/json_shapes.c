/* The rules for JSON's white space, objects and arrays, and for any value at all. */
#include <math.h>

#include "text/grammar/notation.h"

Rule grammar_space(Grammar *grammar) {
    if (grammar->common[COMMON_SPACE] == NEVER) {
        /* Enough for indented JSON; a model that was allowed more could write white space for ever. */
        AUTO_AUTOMATON automaton = automaton_of_known_regex("^( ?|\\n\\n?[ \\t]{0,40})$", &grammar->budget);
        grammar->common[COMMON_SPACE] = grammar_text(grammar, &automaton);
    }
    return grammar->common[COMMON_SPACE];
}

/* A mark, the space after it, and then `sequel`. */
static Rule punctuation(Grammar *grammar, CommonRule common, const char *mark, const char *sequel) {
    if (grammar->common[common] == NEVER) {
        Rule first = grammar_bytes(grammar, mark), space = grammar_space(grammar);
        grammar->common[common] =
            GRAMMAR_SEQUENCE(grammar, first, space, *sequel ? grammar_bytes(grammar, sequel) : NOTHING);
    }
    return grammar->common[common];
}

static Rule next_key(Grammar *grammar) {
    return punctuation(grammar, COMMON_NEXT_KEY, ",", notation_key_quote(grammar));
}

static Rule object_end(Grammar *grammar) {
    if (grammar->common[COMMON_OBJECT_END] == NEVER)
        grammar->common[COMMON_OBJECT_END] = grammar_bytes(grammar, "}");
    return grammar->common[COMMON_OBJECT_END];
}

Rule grammar_member(Grammar *grammar, Rule key_rest, Rule value) {
    Rule space = grammar_space(grammar);
    return GRAMMAR_SEQUENCE(grammar, key_rest, space, punctuation(grammar, COMMON_COLON, ":", ""), value,
                            space);
}

Rule grammar_member_before(Grammar *grammar, Rule member, ObjectRest rest) {
    Rule after = GRAMMAR_SEQUENCE(grammar, next_key(grammar), rest.members);
    if (rest.may_end)
        after = GRAMMAR_CHOICE(grammar, object_end(grammar), after);
    return GRAMMAR_SEQUENCE(grammar, member, after);
}

Rule grammar_last_members(Grammar *grammar, Rule member, int32_t most) {
    if (member == NEVER || most == 0)
        return NEVER;
    Rule another = GRAMMAR_SEQUENCE(grammar, next_key(grammar), member);
    Rule more = grammar_counted(grammar, another, (Range){0, most == UNBOUNDED ? UNBOUNDED : most - 1});
    return GRAMMAR_SEQUENCE(grammar, member, more, object_end(grammar));
}

Rule grammar_object(Grammar *grammar, ObjectRest whole) {
    Rule body = GRAMMAR_SEQUENCE(grammar, grammar_bytes(grammar, notation_key_quote(grammar)), whole.members);
    if (whole.may_end)
        body = GRAMMAR_CHOICE(grammar, object_end(grammar), body);
    Rule space = grammar_space(grammar);
    return GRAMMAR_SEQUENCE(grammar, grammar_bytes(grammar, "{"), space, body);
}

Rule grammar_array(Grammar *grammar, const IntList *prefix, Rule rest, Range length) {
    if (length.low > length.high)
        return NEVER;
    Rule space = grammar_space(grammar), comma = grammar_bytes(grammar, ",");
    Rule open = grammar_bytes(grammar, "["), close = grammar_bytes(grammar, "]");

    /* The first item has no comma before it, so it is spelled out like those of the prefix. */
    int32_t spelled = MIN(MAX((int32_t)prefix->count, 1), length.high);
    Range times = {MAX(length.low - spelled, 0),
                   length.high == UNBOUNDED ? UNBOUNDED : length.high - spelled};
    Rule items = grammar_counted(grammar, GRAMMAR_SEQUENCE(grammar, comma, space, rest, space), times);
    for (int32_t i = spelled; i-- > 0;) {
        Rule item = (size_t)i < prefix->count ? prefix->items[i] : rest;
        items = i == 0 ? GRAMMAR_SEQUENCE(grammar, item, space, items)
                       : GRAMMAR_SEQUENCE(grammar, comma, space, item, space, items);
        if (i >= length.low)
            items = grammar_optional(grammar, items);
    }
    return GRAMMAR_SEQUENCE(grammar, open, space, items, close);
}

Rule grammar_distinct_array(Grammar *grammar, Rule item, Range length) {
    Definition text = grammar->definitions[item];
    uint64_t work = 0;
    int32_t texts = automaton_count(&grammar->texts, text.start, text.maximum, MAX_DISTINCT_ITEMS, &work);
    budget_spend(&grammar->budget, work);
    Range times = {MAX(length.low, 1), MIN(length.high, texts)};

    Rule space = grammar_space(grammar), comma = grammar_bytes(grammar, ",");
    bool is_string = notation_is_string_rest(grammar, item);
    Rule quote = is_string ? notation_open_string(grammar) : NOTHING;
    Rule unquote = is_string ? notation_close_string(grammar) : NOTHING;
    Rule separator = GRAMMAR_SEQUENCE(grammar, unquote, space, comma, space, quote);
    Rule items = times.low <= times.high ? grammar_distinct(grammar, item, quote, separator, times) : NEVER;
    items = GRAMMAR_SEQUENCE(grammar, items, unquote, space);
    items = length.low == 0 ? grammar_optional(grammar, items) : items;
    Rule open = grammar_bytes(grammar, "[");
    return GRAMMAR_SEQUENCE(grammar, open, space, items, grammar_bytes(grammar, "]"));
}

Rule grammar_json_object(Grammar *grammar) {
    Rule value = grammar_any_value(grammar);
    AUTO_AUTOMATON keys = automaton_of_length(0, &grammar->budget);
    Rule member = grammar_member(grammar, notation_key_rest(grammar, &keys, UNBOUNDED, true), value);
    return grammar_object(grammar, (ObjectRest){grammar_last_members(grammar, member, UNBOUNDED), true});
}

Rule grammar_any_value(Grammar *grammar) {
    if (grammar->common[COMMON_VALUE] != NEVER)
        return grammar->common[COMMON_VALUE];
    Rule value = grammar->common[COMMON_VALUE] = grammar_forward(grammar);

    NumberLimits unlimited = {.minimum.value = -INFINITY, .maximum.value = INFINITY};
    AUTO_AUTOMATON numbers = automaton_of_numbers(unlimited, &grammar->budget);
    AUTO_AUTOMATON words = automaton_of_known_regex("^(true|false|null)$", &grammar->budget);
    AUTO_AUTOMATON texts = automaton_of_length(0, &grammar->budget);
    Rule string = notation_quote(grammar, notation_string_rest(grammar, &texts, UNBOUNDED, true));
    Rule array = grammar_array(grammar, &(IntList){0}, value, (Range){0, UNBOUNDED});
    grammar_define(grammar, value,
                   GRAMMAR_CHOICE(grammar, grammar_text(grammar, &words), grammar_text(grammar, &numbers),
                                  string, array, grammar_json_object(grammar)));
    grammar_settle(grammar, value);
    return value;
}
