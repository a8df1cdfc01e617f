/* Key files, and comparison in constant time. */
#include "api/keys.h"

#include <stdlib.h>
#include <string.h>

#include "tpd/api.h"

enum {
    MAX_KEY_FILE_BYTES = 1 << 20
};

static char *trim(char *line) {
    static const char blanks[] = " \t\r";
    line += strspn(line, blanks);
    for (size_t length = strlen(line); length > 0 && strchr(blanks, line[length - 1]);)
        line[--length] = '\0';
    return line;
}

bool keys_read(Keys *keys, const char *path, Error *error) {
    if (!path)
        return true;
    AUTO_BUFFER contents = {0};
    if (!file_read(path, MAX_KEY_FILE_BYTES, &contents, error))
        return false;
    char *rest = contents.data;
    if (strlen(rest) != contents.length)
        return fail(error, ERROR_INVALID, "%s has a NUL byte, as UTF-16 text does; save it as UTF-8", path);
    if (strncmp(rest, "\xEF\xBB\xBF", 3) == 0)
        rest += 3;

    size_t capacity = 0;
    while (rest) {
        const char *key = trim(strsep(&rest, "\n"));
        if (!*key || *key == '#')
            continue;
        if (strlen(key) > MAX_KEY_BYTES)
            return fail(error, ERROR_INVALID, "%s has a key longer than %d bytes", path, MAX_KEY_BYTES);
        keys->padded = array_reserve(keys->padded, &capacity, keys->count + 1, sizeof *keys->padded);
        memset(keys->padded[keys->count], 0, sizeof *keys->padded);
        memcpy(keys->padded[keys->count++], key, strlen(key));
    }
    if (keys->count == 0)
        return fail(error, ERROR_INVALID, "%s has no key; write one on each line", path);
    return true;
}

void keys_free(Keys *keys) {
    free(keys->padded);
    *keys = (Keys){0};
}

char *api_first_key(const char *path, Error *error) {
    CLEANUP(keys_free) Keys keys = {0};
    return keys_read(&keys, path, error) && keys.count > 0 ? string_copy(keys.padded[0]) : NULL;
}

bool keys_accept(const Keys *keys, const char *credential) {
    /* One that is too long fills the last byte, which is zero in every key. */
    char padded[MAX_KEY_BYTES + 1] = {0};
    memcpy(padded, credential, strnlen(credential, sizeof padded));
    bool accepted = false;
    for (size_t key = 0; key < keys->count; key++) {
        volatile unsigned difference = 0;
        for (size_t i = 0; i < sizeof padded; i++)
            difference |= (uint8_t)(keys->padded[key][i] ^ padded[i]);
        accepted |= difference == 0;
    }
    return accepted;
}
