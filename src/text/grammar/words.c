/* Lists as chains of interned cells. */
#include "text/grammar/words.h"

enum {
    FIRST_CELL = EMPTY_LIST + 1,
    CELL_COST = 8, /* of making one */
};

typedef struct Cell {
    int32_t head; /* a List, or the complement of a character, which is negative */
    List tail;
} Cell;

static Cell cell_at(const Words *words, List list) {
    size_t size;
    return *(const Cell *)interner_key(&words->cells, list - FIRST_CELL, &size);
}

static List prepend(Words *words, int32_t head, List tail) {
    return FIRST_CELL + interner_add(&words->cells, &(Cell){head, tail}, sizeof(Cell));
}

List words_prepend_character(Words *words, int32_t character, List word) {
    return prepend(words, ~character, word);
}

List words_add_reversed(Words *words, List list, List word, uint64_t *work) {
    List reversed = EMPTY_LIST;
    for (; word != EMPTY_LIST; word = cell_at(words, word).tail, *work += CELL_COST)
        reversed = prepend(words, cell_at(words, word).head, reversed);
    return prepend(words, reversed, list);
}

bool words_include_empty(const Words *words, List list, uint64_t *work) {
    for (; list != EMPTY_LIST; list = cell_at(words, list).tail, ++*work)
        if (cell_at(words, list).head == EMPTY_LIST)
            return true;
    return false;
}

static bool starts_within(const Words *words, List word, Range range) {
    int32_t first = word == EMPTY_LIST ? -1 : ~cell_at(words, word).head;
    return first >= range.low && first <= range.high;
}

int32_t words_count_starting(const Words *words, List list, Range first_characters, uint64_t *work) {
    int32_t count = 0;
    for (; list != EMPTY_LIST; list = cell_at(words, list).tail, ++*work)
        count += starts_within(words, cell_at(words, list).head, first_characters);
    return count;
}

List words_after(Words *words, List list, int32_t character, uint64_t *work) {
    List rests = EMPTY_LIST;
    for (; list != EMPTY_LIST; list = cell_at(words, list).tail, ++*work) {
        List word = cell_at(words, list).head;
        if (starts_within(words, word, (Range){character, character})) {
            rests = prepend(words, cell_at(words, word).tail, rests);
            *work += CELL_COST;
        }
    }
    return rests;
}

List words_copy(const Words *from, List list, Words *to) {
    AUTO_INTS heads = {0};
    for (; list >= FIRST_CELL; list = cell_at(from, list).tail)
        int_list_append(&heads, words_copy(from, cell_at(from, list).head, to));
    while (heads.count > 0)
        list = prepend(to, heads.items[--heads.count], list);
    return list;
}
