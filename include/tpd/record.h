/* Records: bytes that a later build must be able to read, whatever has become of the structs.
 *
 * A record is a 32-bit length and then its fields, which are little-endian and have no padding. A field that
 * lies beyond the record's end reads as zero, and what is not read is skipped. So a format grows by adding
 * fields at the end for which zero means "as before". Any thread. */
#pragma once

#include "tpd/base.h"

/* Returns what record_end() needs. */
size_t record_begin(Buffer *bytes);
/* The same, in a series of several kinds: its first byte tells which. */
size_t record_begin_kind(Buffer *bytes, uint8_t kind);
void record_end(Buffer *bytes, size_t start);
/* The lowest `size` bytes of the value; 8 at most. */
void record_put(Buffer *bytes, uint64_t value, size_t size);
void record_put_float(Buffer *bytes, float value);
void record_put_text(Buffer *bytes, const char *text); /* after a 16-bit length */

/* What is left to read of a record, or of a series of them. */
typedef struct Record {
    const char *at;
    size_t left;
} Record;

/* False, with nothing taken, when no whole record is left. */
bool record_next(Record *series, Record *record);
uint64_t record_take(Record *record, size_t size);
float record_take_float(Record *record);
/* Cuts the text to fit `size` bytes with its NUL. */
void record_take_text(Record *record, char *text, size_t size);
