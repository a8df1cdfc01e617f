/* The rules for JSON's white space, objects and arrays, and for any value at all. */
#include <math.h>

#include "text/grammar/rules.h"

Rule grammar_space(Grammar *grammar) {
    if (grammar->common[COMMON_SPACE] == NEVER) {
        /* Enough for indented JSON; a model that was allowed more could write white space for ever. */
        AUTO_AUTOMATON automaton = automaton_of_known_regex("^( ?|\\n\\n?[ \\t]{0,40})$", &grammar->budget);
        grammar->common[COMMON_SPACE] = grammar_text(grammar, &automaton);
    }
    return grammar->common[COMMON_SPACE];
}

Rule grammar_object(Grammar *grammar, const Member *members, size_t count, Member other, bool may_be_empty) {
    Rule space = grammar_space(grammar), quote = grammar_bytes(grammar, "\"");
    Rule open = grammar_bytes(grammar, "{"), close = grammar_bytes(grammar, "}");
    Rule colon = grammar_bytes(grammar, ":"), comma = grammar_bytes(grammar, ",");

    /* Built from the back. `keys` is the rest of the object from inside the quote of a key that may come
     * next, and `end` is the closing brace while no required member is missing. */
    Rule member = GRAMMAR_SEQUENCE(grammar, other.key_rest, space, colon, space, other.value, space);
    Rule more = grammar_repeat(grammar, GRAMMAR_SEQUENCE(grammar, comma, space, quote, member));
    Rule keys = GRAMMAR_SEQUENCE(grammar, member, more, close), end = close;
    for (size_t i = count; i-- > 0;) {
        Rule after = GRAMMAR_CHOICE(grammar, end, GRAMMAR_SEQUENCE(grammar, comma, space, quote, keys));
        member = GRAMMAR_SEQUENCE(grammar, members[i].key_rest, space, colon, space, members[i].value, space,
                                  after);
        keys = members[i].required ? member : GRAMMAR_CHOICE(grammar, member, keys);
        end = members[i].required ? NEVER : end;
    }
    Rule body = GRAMMAR_CHOICE(grammar, may_be_empty ? end : NEVER, GRAMMAR_SEQUENCE(grammar, quote, keys));
    return GRAMMAR_SEQUENCE(grammar, open, space, body);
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

Rule grammar_any_string_rest(Grammar *grammar) {
    AUTO_AUTOMATON automaton = automaton_of_length(0, &grammar->budget);
    return grammar_string_rest(grammar, &automaton, UNBOUNDED, true);
}

Rule grammar_json_object(Grammar *grammar) {
    Member any = {.value = grammar_any_value(grammar)};
    any.key_rest = grammar_any_string_rest(grammar);
    return grammar_object(grammar, NULL, 0, any, true);
}

Rule grammar_any_value(Grammar *grammar) {
    if (grammar->common[COMMON_VALUE] != NEVER)
        return grammar->common[COMMON_VALUE];
    Rule value = grammar->common[COMMON_VALUE] = grammar_forward(grammar);

    NumberLimits unlimited = {.minimum.value = -INFINITY, .maximum.value = INFINITY};
    AUTO_AUTOMATON numbers = automaton_of_numbers(unlimited, &grammar->budget);
    AUTO_AUTOMATON words = automaton_of_known_regex("^(true|false|null)$", &grammar->budget);
    Rule string = GRAMMAR_SEQUENCE(grammar, grammar_bytes(grammar, "\""), grammar_any_string_rest(grammar));
    Rule array = grammar_array(grammar, &(IntList){0}, value, (Range){0, UNBOUNDED});
    grammar_define(grammar, value,
                   GRAMMAR_CHOICE(grammar, grammar_text(grammar, &words), grammar_text(grammar, &numbers),
                                  string, array, grammar_json_object(grammar)));
    grammar_settle(grammar, value);
    return value;
}
