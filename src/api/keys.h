/* The keys that a client may present. */
#pragma once

#include "tpd/base.h"

enum {
    MAX_KEY_BYTES = 512,
    MAX_KEY_NAME_BYTES = 63,
    MAX_KEY_FILE_BYTES = 1 << 20,
};

typedef struct Key {
    char padded[MAX_KEY_BYTES + 1];
    char name[MAX_KEY_NAME_BYTES + 1];
} Key;

/* All zeroes is no keys. */
typedef struct Keys {
    size_t count;  /* one for each line that has a key */
    Key *accepted; /* see keys_parse() */
    size_t accepted_count, capacity;
} Keys;

/* One key to a line, without the blanks around it or a # comment. The comment is the key's name; without one
 * that is "line-N". A key with such a blank or comment is also accepted as the whole line, which is what
 * version 0.1.0 took it for. `name` is for messages. */
bool keys_parse(Keys *keys, const Buffer *text, const char *name, Error *error);
/* A NULL path is no keys. */
bool keys_read(Keys *keys, const char *path, Error *error);
void keys_free(Keys *keys);
/* The key's name, or NULL. Takes the same time whatever the keys are, and whichever matches. */
const char *keys_accept(const Keys *keys, const char *credential);
