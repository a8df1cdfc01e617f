/* Constrained output: grammars made of JSON schemas and literal text, and the Constraints that hold a model
 * to them. docs/structured-output.md lists the keywords and the limits.
 *
 * A Grammar belongs to one thread. A TokenIndex may be shared by any number, and so may the caches in it.
 */
#pragma once

#include "tpd/text.h"

/* ---- The vocabulary, arranged for matching */

typedef struct TokenIndex TokenIndex;

/* Takes about 0.1 s. `vocabulary_size` is the model's: ids beyond the tokenizer's are never allowed.
 * There is one end token at least. The index must outlive its constraints; the tokenizer need not. */
TokenIndex *token_index_new(const Tokenizer *tokenizer, int32_t vocabulary_size, const int32_t *end_tokens,
                            size_t end_count);
void token_index_free(TokenIndex *index);

/* ---- Grammars */

typedef struct Grammar Grammar;
/* A set of texts. It lives as long as its grammar, and may be part of any number of later rules. */
typedef int32_t Rule;

Grammar *grammar_new(void);
/* Leaves a new grammar some ten milliseconds of work instead of half a second. */
void grammar_hurry(Grammar *grammar);
/* Building has failed for want of work to spend. */
bool grammar_is_exhausted(const Grammar *grammar);
void grammar_free(Grammar *grammar);

/* Exactly this UTF-8 text. A special token that it spells, such as [TOOL_CALLS], may stand for that part. */
Rule grammar_literal(Grammar *grammar, const char *text);
/* Any UTF-8 text up to and including the first `terminator`, which is 1 to 255 bytes of ASCII. A special
 * token is allowed only where it ends the terminator. */
Rule grammar_until(Grammar *grammar, const char *terminator);
/* Any UTF-8 text without special tokens, even none. */
Rule grammar_any_text(Grammar *grammar);
/* The texts that an ECMA-262 regular expression matches as a whole. */
bool grammar_regex(Grammar *grammar, const char *regex, Rule *rule, Error *error);
/* Nothing, or a little white space: what may come between the parts of a JSON text. */
Rule grammar_space(Grammar *grammar);

Rule grammar_sequence(Grammar *grammar, const Rule *parts, size_t count);
Rule grammar_choice(Grammar *grammar, const Rule *options, size_t count);
Rule grammar_optional(Grammar *grammar, Rule rule);
Rule grammar_repeat(Grammar *grammar, Rule rule); /* any number of times, even none */

#define RULE_LIST(...) (const Rule[]){__VA_ARGS__}, sizeof((const Rule[]){__VA_ARGS__}) / sizeof(Rule)
#define GRAMMAR_SEQUENCE(grammar, ...) grammar_sequence(grammar, RULE_LIST(__VA_ARGS__))
#define GRAMMAR_CHOICE(grammar, ...) grammar_choice(grammar, RULE_LIST(__VA_ARGS__))

/* Any JSON object. No JSON rule includes white space before or after its value. */
Rule grammar_json_object(Grammar *grammar);
/* A JSON value that `schema` accepts. Each $ref is looked up in `root`: the schema itself, or the one that it
 * is part of. A refusal is ERROR_INVALID, and names the keyword and its JSON pointer. */
bool grammar_schema(Grammar *grammar, const json_t *schema, const json_t *root, Rule *rule, Error *error);

/* Allows the texts of `rule`, and an end token exactly when the text is one of them. The grammar may be freed
 * afterwards. Equal grammars share their cached masks, so further constraints are cheap. */
Constraint *grammar_constraint(const Grammar *grammar, Rule rule, TokenIndex *index, Error *error);
