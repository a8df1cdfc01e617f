/* The rules for strings and keys, in the grammar's present notation. */
#pragma once

#include "text/grammar/rules.h"

/* A string is these three in turn. JSON's closing quote is part of the second. */
Rule notation_open_string(Grammar *grammar);
Rule notation_string_rest(Grammar *grammar, const Automaton *texts, int32_t max_length, bool any_characters);
Rule notation_close_string(Grammar *grammar);
Rule notation_quote(Grammar *grammar, Rule rest);
/* It came from notation_string_rest(), and not from notation_spelt(). */
bool notation_is_string_rest(const Grammar *grammar, Rule rule);

/* A key is this text, which may be empty, and then one of the two rules. */
const char *notation_key_quote(const Grammar *grammar);
Rule notation_key_rest(Grammar *grammar, const Automaton *keys, int32_t max_length, bool any_characters);
Rule notation_named_key_rest(Grammar *grammar, const char *name);

/* A new list of the ways to write each of the values. */
json_t *notation_spellings(Grammar *grammar, const json_t *values);
Rule notation_spelt(Grammar *grammar, const Automaton *spellings);
