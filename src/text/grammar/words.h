/* Lists of words, for arrays whose items must differ. A word is a list of characters. Lists are interned and
 * share their tails, so each is a number that a parser's frame can hold. */
#pragma once

#include "text/grammar/automaton.h"

typedef int32_t List;

enum {
    NO_LIST = 0,
    EMPTY_LIST = 1,
};

/* All zeroes is ready. */
typedef struct Words {
    Interner cells;
} Words;

/* Each function adds the cells that it visits to `*work`. */
List words_prepend_character(Words *words, int32_t character, List word);
List words_add_reversed(Words *words, List list, List word, uint64_t *work);
bool words_include_empty(const Words *words, List list, uint64_t *work);
int32_t words_count_starting(const Words *words, List list, Range first_characters, uint64_t *work);
/* The rest of each word that starts with the character. */
List words_after(Words *words, List list, int32_t character, uint64_t *work);
/* Of a word or a list of them. A number that is no list of cells stays as it is. */
List words_copy(const Words *from, List list, Words *to);
