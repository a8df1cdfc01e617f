/* Writing and reading records. */
#include "tpd/record.h"

#include <endian.h>
#include <string.h>

enum {
    LENGTH_BYTES = 4,
    TEXT_LENGTH_BYTES = 2,
};

size_t record_begin(Buffer *bytes) {
    record_put(bytes, 0, LENGTH_BYTES);
    return bytes->length;
}

size_t record_begin_kind(Buffer *bytes, uint8_t kind) {
    size_t start = record_begin(bytes);
    record_put(bytes, kind, 1);
    return start;
}

void record_end(Buffer *bytes, size_t start) {
    uint32_t length = htole32((uint32_t)(bytes->length - start));
    memcpy(bytes->data + start - LENGTH_BYTES, &length, LENGTH_BYTES);
}

void record_put(Buffer *bytes, uint64_t value, size_t size) {
    uint64_t stored = htole64(value);
    buffer_append(bytes, &stored, size);
}

void record_put_float(Buffer *bytes, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    record_put(bytes, bits, sizeof bits);
}

void record_put_text(Buffer *bytes, const char *text) {
    size_t length = strnlen(text, UINT16_MAX);
    record_put(bytes, length, TEXT_LENGTH_BYTES);
    buffer_append(bytes, text, length);
}

/* Passes over `size` bytes, or all that are left, and copies those that `room` allows. Returns how many. */
static size_t take_bytes(Record *record, size_t size, void *bytes, size_t room) {
    size = MIN(size, record->left);
    if (size == 0)
        return 0;
    memcpy(bytes, record->at, MIN(size, room));
    *record = (Record){record->at + size, record->left - size};
    return MIN(size, room);
}

uint64_t record_take(Record *record, size_t size) {
    uint64_t stored = 0;
    take_bytes(record, size, &stored, sizeof stored);
    return le64toh(stored);
}

float record_take_float(Record *record) {
    uint32_t bits = (uint32_t)record_take(record, sizeof bits);
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

void record_take_text(Record *record, char *text, size_t size) {
    size_t length = record_take(record, TEXT_LENGTH_BYTES);
    text[take_bytes(record, length, text, size - 1)] = '\0';
}

bool record_next(Record *series, Record *record) {
    Record rest = *series;
    size_t length = record_take(&rest, LENGTH_BYTES);
    if (series->left < LENGTH_BYTES || length > rest.left)
        return false;
    *record = (Record){rest.at, length};
    *series = (Record){rest.at + length, rest.left - length};
    return true;
}
