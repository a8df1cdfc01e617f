/* Text in and out: the tokenizer, streaming detokenisation, stop strings and chat templates.
 *
 * A loaded Tokenizer or ChatTemplate never changes, so any number of threads may share it. A Detokenizer or
 * StopMatcher belongs to one reply. Its state follows from the tokens alone, so replaying them rebuilds it.
 */
#pragma once

#include <time.h>

#include "tpd/base.h"

/* ---- Tokenizer */

typedef struct Tokenizer Tokenizer;

/* Reads tokenizer.json and tokenizer_config.json from a model folder. Refuses by name any part that it
 * does not implement. */
Tokenizer *tokenizer_load(const char *folder, Error *error);
void tokenizer_free(Tokenizer *tokenizer);

/* One more than the largest id. A model's vocabulary may be padded beyond it; such ids have no text. */
int32_t tokenizer_size(const Tokenizer *tokenizer);
/* The id of tokenizer_config.json's eos_token, or -1. */
int32_t tokenizer_end_token(const Tokenizer *tokenizer);
bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id);

/* Appends the ids of UTF-8 `text`. `add_special` adds what the post-processor adds, such as a BOS; a
 * rendered chat template already has it. Bytes that are not UTF-8 are read as U+FFFD. */
bool tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t length, bool add_special,
                      TokenList *tokens, Error *error);

/* The bytes that a token stands for in the middle of a text; perhaps only part of a character. */
const char *tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id, size_t *length);

/* ---- Detokenizer: every piece that it appends is valid UTF-8. */

typedef struct Detokenizer {
    const Tokenizer *tokenizer;
    bool skip_special;
    bool at_start; /* true at the start of a text, where SentencePiece drops a leading space */
    char held[4];  /* the first bytes of a character that the next token may complete */
    size_t held_length;
} Detokenizer;

void detokenizer_push(Detokenizer *detokenizer, int32_t id, Buffer *text);
/* Ends the text: an unfinished character becomes U+FFFD. */
void detokenizer_flush(Detokenizer *detokenizer, Buffer *text);

/* ---- Stop strings */

/* What the matchers of one request share. All zeroes has no string. */
typedef struct StopStrings {
    const Buffer *strings; /* borrowed; none is empty */
    size_t count;
    uint32_t **borders; /* [string][i]: the longest proper prefix of its bytes 0..i that also ends them */
} StopStrings;

StopStrings stop_strings_make(const Buffer *strings, size_t count);
void stop_strings_free(StopStrings *stops);

typedef struct StopMatcher StopMatcher;

StopMatcher *stop_matcher_new(const StopStrings *stops); /* which outlive it */
void stop_matcher_free(StopMatcher *matcher);
/* Appends to `released` the text that can no longer be part of a stop string, in whole characters.
 * Returns true once one has matched; it and what follows are never released. */
bool stop_matcher_push(StopMatcher *matcher, const char *text, size_t length, Buffer *released);
/* Ends the text: releases what was held back. */
void stop_matcher_flush(StopMatcher *matcher, Buffer *released);
/* The index of the string that stopped the text. */
size_t stop_matcher_found(const StopMatcher *matcher);

/* ---- Chat templates */

enum {
    MAX_TEMPLATE_BYTES = 4 << 20
};

typedef struct ChatTemplate ChatTemplate;

/* Compiles the folder's template, wherever transformers would find it, and reads the special tokens that it
 * may name. A folder without one loads too; rendering then fails with a message for the client. */
ChatTemplate *chat_template_load(const char *folder, Error *error);
/* The same with the template in `file` instead of the folder's, unless `file` is NULL. */
ChatTemplate *chat_template_load_with(const char *folder, const char *file, Error *error);
void chat_template_free(ChatTemplate *chat);
/* The source of one of its templates has this text in it. */
bool chat_template_mentions(const ChatTemplate *chat, const char *text);

typedef struct ChatInput {
    const json_t *messages;
    const json_t *tools;     /* or NULL */
    const json_t *variables; /* an object of further template variables, or NULL */
    bool add_generation_prompt;
    time_t now; /* for strftime_now() */
} ChatInput;

/* Renders as transformers' apply_chat_template does, with bounded time and memory. */
bool chat_template_render(const ChatTemplate *chat, const ChatInput *input, Buffer *prompt, Error *error);
