/* The keys that a client may present. */
#pragma once

#include "tpd/base.h"

enum {
    MAX_KEY_BYTES = 512
};

/* All zeroes is no keys. */
typedef struct Keys {
    char (*padded)[MAX_KEY_BYTES + 1];
    size_t count;
} Keys;

/* One key to a line; empty lines and lines that start with # are skipped. A NULL path is no keys. */
bool keys_read(Keys *keys, const char *path, Error *error);
void keys_free(Keys *keys);
/* Takes the same time whatever the keys are, and whichever matches. */
bool keys_accept(const Keys *keys, const char *credential);
