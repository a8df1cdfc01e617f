/* Finds added tokens, such as <|im_start|>, in text. */
#include <stdlib.h>
#include <utf8proc.h>

#include "text/tokenizer/tokenizer.h"

/* Links are indices into AddedTokens.nodes. Node 0 is unused, so that 0 means none. */
typedef struct TrieNode {
    char byte;
    uint32_t first_child;
    uint32_t next_sibling;
    AddedToken token; /* the one that ends here; its id is NO_TOKEN if none does */
} TrieNode;

static uint32_t find_sibling(const AddedTokens *added, uint32_t node, char byte) {
    while (node && added->nodes[node].byte != byte)
        node = added->nodes[node].next_sibling;
    return node;
}

void added_tokens_insert(AddedTokens *added, Span content, AddedToken token) {
    if (content.length == 0)
        return;
    added->count = MAX(added->count, 1);
    added->nodes =
        array_reserve(added->nodes, &added->capacity, added->count + content.length, sizeof(TrieNode));

    uint32_t *siblings = &added->first_nodes[(uint8_t)content.data[0]];
    uint32_t node = 0;
    for (size_t at = 0; at < content.length; at++) {
        node = find_sibling(added, *siblings, content.data[at]);
        if (!node) {
            node = (uint32_t)added->count++;
            added->nodes[node] =
                (TrieNode){.byte = content.data[at], .next_sibling = *siblings, .token.id = NO_TOKEN};
            *siblings = node;
        }
        siblings = &added->nodes[node].first_child;
    }
    added->nodes[node].token = token;
}

void added_tokens_free(AddedTokens *added) {
    free(added->nodes);
}

/* The longest token that begins at `start`, or NULL. */
static const AddedToken *longest_at(const AddedTokens *added, Span text, size_t start, size_t *end) {
    const AddedToken *longest = NULL;
    uint32_t node = added->first_nodes[(uint8_t)text.data[start]];
    for (size_t at = start + 1; node; at++) {
        if (added->nodes[node].token.id != NO_TOKEN) {
            longest = &added->nodes[node].token;
            *end = at;
        }
        node = at < text.length ? find_sibling(added, added->nodes[node].first_child, text.data[at]) : 0;
    }
    return longest;
}

static bool is_space(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Letters, marks, digits, the underscore and its kin, and the two joiners. */
static bool is_word_character(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || character == 0x200C || character == 0x200D;
}

static bool touches_word(Span text, size_t start, size_t end) {
    return (start > 0 && is_word_character(utf8_previous(text, &start))) ||
           (end < text.length && is_word_character(utf8_next(text, &end)));
}

static void take_in_spaces(const AddedToken *token, Span text, size_t from, Match *match) {
    for (size_t at = match->start; token->strip_left && at > from && is_space(utf8_previous(text, &at));)
        match->start = at;
    for (size_t at = match->end; token->strip_right && at < text.length && is_space(utf8_next(text, &at));)
        match->end = at;
}

int32_t added_tokens_find(const AddedTokens *added, Span text, size_t from, Match *match) {
    for (size_t start = from, end; start < text.length; start = end) {
        end = start + 1;
        const AddedToken *token = longest_at(added, text, start, &end);
        if (token && !(token->single_word && touches_word(text, start, end))) {
            *match = (Match){true, start, end};
            take_in_spaces(token, text, from, match);
            return token->id;
        }
    }
    *match = (Match){false, text.length, text.length};
    return NO_TOKEN;
}
