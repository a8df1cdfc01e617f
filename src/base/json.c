/* JSON as it is really written. One pass rewrites what jansson would refuse and enforces the limits; line
 * numbers survive it, so jansson's messages still point at the right place. */
#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>

#include "tpd/base.h"

enum {
    MAX_FILE_BYTES = 256 << 20,
    SAFE_DIGITS = 18, /* of which any integer fits jansson's */
    NODE_BYTES = 80,  /* what jansson allocates for a value, or for a member of an object */
};

/* The length of the longest prefix that is, or could grow into, one character. At least 1. */
static size_t scan_character(const uint8_t *bytes, size_t length, bool *valid) {
    uint8_t lead = bytes[0];
    size_t needed = lead < 0x80   ? 1
                    : lead < 0xC2 ? 0
                    : lead < 0xE0 ? 2
                    : lead < 0xF0 ? 3
                    : lead < 0xF5 ? 4
                                  : 0;
    /* The second byte's range excludes overlong forms, surrogates and values past U+10FFFF. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    size_t seen = 1;
    for (; seen < needed && seen < length && bytes[seen] >= low && bytes[seen] <= high; seen++) {
        low = 0x80;
        high = 0xBF;
    }
    *valid = seen == needed;
    return seen;
}

void buffer_append_utf8(Buffer *buffer, const char *bytes, size_t length) {
    size_t copied = 0;
    for (size_t at = 0; at < length;) {
        bool valid;
        size_t seen = scan_character((const uint8_t *)bytes + at, length - at, &valid);
        if (!valid) {
            buffer_append(buffer, bytes + copied, at - copied);
            buffer_append_string(buffer, "\uFFFD");
            copied = at + seen;
        }
        at += seen;
    }
    buffer_append(buffer, length > 0 ? bytes + copied : "", length - copied);
}

static bool is_surrogate(int32_t unit) {
    return (unit & ~0x7FF) == 0xD800;
}

static bool is_surrogate_pair(int32_t first, int32_t second) {
    return (first & ~0x3FF) == 0xD800 && (second & ~0x3FF) == 0xDC00;
}

/* From text that starts with a byte-order mark. Half a character at the end is dropped. */
static bool decode_utf16(const char *bytes, size_t length, Buffer *text, Error *error) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (converter == (iconv_t)-1)
        return fail(error, ERROR_INVALID, "cannot read UTF-16 here: %m; save the text as UTF-8");
    size_t room = length / 2 * 3;
    text->data = allocate(text->capacity = room + 1, 1);
    char *in = (char *)bytes, *out = text->data;
    while (iconv(converter, &in, &length, &out, &room) == (size_t)-1 && errno == EILSEQ) {
        out = stpcpy(out, "\uFFFD"); /* for a lone surrogate */
        room -= 3;
        in += 2;
        length -= 2;
    }
    text->length = (size_t)(out - text->data);
    iconv_close(converter);
    return true;
}

typedef struct Rewriter {
    const char *unwritten; /* from here to `at`, the text stays as it is */
    const char *at;
    const char *end;
    Buffer *output;
    bool has_nan;
} Rewriter;

static bool looking_at(const Rewriter *rewriter, const char *word) {
    size_t length = strlen(word);
    return (size_t)(rewriter->end - rewriter->at) >= length && memcmp(rewriter->at, word, length) == 0;
}

/* Puts `replacement` in the place of the next `length` bytes. */
static void substitute(Rewriter *rewriter, size_t length, const char *replacement) {
    buffer_append(rewriter->output, rewriter->unwritten, rewriter->at - rewriter->unwritten);
    buffer_append_string(rewriter->output, replacement);
    rewriter->unwritten = rewriter->at += length;
}

static bool replace(Rewriter *rewriter, const char *word, const char *replacement) {
    if (!looking_at(rewriter, word))
        return false;
    substitute(rewriter, strlen(word), replacement);
    return true;
}

static void keep(Rewriter *rewriter, size_t length) {
    rewriter->at += MIN(length, (size_t)(rewriter->end - rewriter->at));
}

/* The value of the \uXXXX that starts `offset` bytes ahead, or -1. */
static int32_t escaped_unit(const Rewriter *rewriter, ptrdiff_t offset) {
    if (rewriter->end - rewriter->at < offset + 6 || memcmp(rewriter->at + offset, "\\u", 2) != 0)
        return -1;
    char digits[5] = {0};
    memcpy(digits, rewriter->at + offset + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (int32_t)strtol(digits, NULL, 16) : -1;
}

static void rewrite_string(Rewriter *rewriter) {
    keep(rewriter, 1);
    while (rewriter->at < rewriter->end && *rewriter->at != '"') {
        const char *plain = rewriter->at;
        while (plain < rewriter->end && *plain != '"' && *plain != '\\')
            plain++;
        int32_t unit = escaped_unit(rewriter, 0);
        if (plain > rewriter->at) {
            keep(rewriter, plain - rewriter->at);
        } else if (!is_surrogate(unit)) {
            keep(rewriter, 2);
        } else if (is_surrogate_pair(unit, escaped_unit(rewriter, 6))) {
            keep(rewriter, 12);
        } else {
            substitute(rewriter, 6, "\\ufffd");
        }
    }
    keep(rewriter, 1);
}

static bool is_in_number(char byte) {
    return (byte >= '0' && byte <= '9') || byte == '+' || byte == '-' || byte == '.' || byte == 'e' ||
           byte == 'E';
}

/* An integer that is too large becomes a real. */
static void rewrite_number(Rewriter *rewriter) {
    const char *after = rewriter->at;
    while (after < rewriter->end && is_in_number(*after))
        after++;
    size_t length = after - rewriter->at;
    keep(rewriter, length);
    if (length <= SAFE_DIGITS)
        return;

    substitute(rewriter, 0, "");
    char *unparsed;
    errno = 0;
    (void)strtoll(rewriter->output->data + rewriter->output->length - length, &unparsed, 10);
    if (errno == ERANGE && *unparsed == '\0')
        substitute(rewriter, 0, ".0");
}

static bool rewrite(Rewriter *rewriter, JsonLimits limits, Error *error) {
    size_t depth = 0, nodes = 0;
    while (rewriter->at < rewriter->end) {
        char next = *rewriter->at;
        bool opens = next == '[' || next == '{';
        if (opens && ++depth > limits.max_depth)
            return fail(error, ERROR_INVALID, "JSON is nested more than %zu deep", limits.max_depth);
        if ((opens || next == ',') && ++nodes > limits.max_nodes)
            return fail(error, ERROR_INVALID, "JSON has more than %zu values", limits.max_nodes);
        if ((next == ']' || next == '}') && depth > 0)
            depth--;

        if (next == '"')
            rewrite_string(rewriter);
        else if (next == '-' || isdigit((unsigned char)next))
            rewrite_number(rewriter);
        else if (next == 'N' && replace(rewriter, "NaN", "null"))
            rewriter->has_nan = true;
        else if (!(next == 'I' && replace(rewriter, "Infinity", "1.7976931348623157e308")))
            keep(rewriter, 1);
    }
    substitute(rewriter, 0, "");
    return true;
}

/* Names the mistakes that people carry over from other formats. */
static const char *hint_for(const Buffer *text, size_t after_mistake) {
    if (!text->data || strspn(text->data, " \t\r\n") == text->length)
        return "; it is empty";
    if (after_mistake == 0 || after_mistake > text->length)
        return "";
    size_t at = after_mistake - 1;
    char mistake = text->data[at];
    if (mistake == '/' || mistake == '#')
        return "; JSON has no comments";
    if (mistake == '`')
        return "; remove the Markdown fence around it";
    while (at > 0 && isspace((unsigned char)text->data[at - 1]))
        at--;
    bool follows_comma = at > 0 && text->data[at - 1] == ',';
    return follows_comma && (mistake == '}' || mistake == ']') ? "; remove the trailing comma before it" : "";
}

static json_t *parse(const char *text, size_t length, JsonLimits limits, bool *has_nan, Error *error) {
    AUTO_BUFFER decoded = {0};
    AUTO_BUFFER rewritten = {0};
    Rewriter rewriter = {.at = text, .end = text + length, .output = &rewritten};
    if (looking_at(&rewriter, "\xFF\xFE") || looking_at(&rewriter, "\xFE\xFF")) {
        if (!decode_utf16(text, length, &decoded, error))
            return NULL;
        rewriter.at = decoded.data;
        rewriter.end = decoded.data + decoded.length;
    }
    rewriter.unwritten = rewriter.at;
    replace(&rewriter, "\xEF\xBB\xBF", "");
    if (!rewrite(&rewriter, limits, error))
        return NULL;
    *has_nan = rewriter.has_nan;

    json_error_t problem;
    json_t *value =
        json_loadb(buffer_string(&rewritten), rewritten.length, JSON_ALLOW_NUL | JSON_DECODE_ANY, &problem);
    if (!value)
        error_set(error, ERROR_INVALID, "invalid JSON on line %d: %s%s", problem.line, problem.text,
                  hint_for(&rewritten, problem.position));
    return value;
}

json_t *json_parse(const char *text, size_t length, JsonLimits limits, Error *error) {
    return parse(text, length, limits, &(bool){false}, error);
}

json_t *json_parse_file(const char *path, Error *error) {
    AUTO_BUFFER text = {0};
    if (!file_read(path, MAX_FILE_BYTES, &text, error))
        return NULL;
    if (strstr(text.data, "version https://git-lfs") == text.data) {
        error_set(error, ERROR_INVALID, "%s is a Git LFS pointer; run \"git lfs pull\"", path);
        return NULL;
    }
    bool has_nan;
    json_t *value = parse(text.data, text.length, (JsonLimits){128, 20000000}, &has_nan, error);
    if (!value)
        error_prefix(error, "%s", path);
    else if (has_nan)
        log_warning("%s has a NaN, which counts as null: its key gets the default", path);
    return value;
}

json_t *json_member(const json_t *object, const char *key) {
    json_t *member = json_object_get(object, key);
    return json_is_null(member) ? NULL : member;
}

const char *json_member_string(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

json_t *json_text(const char *bytes, size_t length) {
    AUTO_BUFFER text = {0};
    buffer_append_utf8(&text, bytes, length);
    return json_stringn_nocheck(text.data, text.length);
}

size_t json_memory(const json_t *value) {
    size_t bytes = value ? NODE_BYTES + json_string_length(value) : 0;
    for (size_t i = 0; i < json_array_size(value); i++)
        bytes += json_memory(json_array_get(value, i));
    const char *key;
    const json_t *member;
    json_object_foreach ((json_t *)value, key, member)
        bytes += NODE_BYTES + strlen(key) + json_memory(member);
    return bytes;
}

static int append_dumped(const char *bytes, size_t length, void *buffer) {
    buffer_append(buffer, bytes, length);
    return 0;
}

void buffer_append_json(Buffer *buffer, const json_t *value) {
    /* Fifteen digits print 0.1 as 0.1, and still hold any float exactly. */
    json_dump_callback(value, append_dumped, buffer,
                       JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
}
