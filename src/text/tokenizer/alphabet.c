/* GPT-2's byte-level alphabet. A byte that is printable in Latin-1 stands for itself; the 68 others take the
 * characters from U+0100 on, in order. */
#include "text/tokenizer/tokenizer.h"

static const struct {
    int32_t first_byte;
    int32_t last_byte;
    int32_t first_character;
} ranges[] = {
    {0x21, 0x7E, 0x21}, {0x00, 0x20, 0x100}, {0x7F, 0xA0, 0x121},
    {0xA1, 0xAC, 0xA1}, {0xAD, 0xAD, 0x143}, {0xAE, 0xFF, 0xAE},
};

static int32_t character_of(uint8_t byte) {
    size_t i = 0;
    while (byte < ranges[i].first_byte || byte > ranges[i].last_byte)
        i++;
    return ranges[i].first_character + byte - ranges[i].first_byte;
}

/* Or -1. */
static int32_t byte_of(int32_t character) {
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        int32_t byte = ranges[i].first_byte + character - ranges[i].first_character;
        if (byte >= ranges[i].first_byte && byte <= ranges[i].last_byte)
            return byte;
    }
    return -1;
}

void alphabet_encode(Span bytes, Buffer *spelling) {
    for (size_t at = 0; at < bytes.length; at++) {
        int32_t character = character_of((uint8_t)bytes.data[at]);
        if (character < 0x80) {
            buffer_append_byte(spelling, (char)character);
        } else {
            buffer_append_byte(spelling, (char)(0xC0 | character >> 6));
            buffer_append_byte(spelling, (char)(0x80 | (character & 0x3F)));
        }
    }
}

bool alphabet_decode(Span spelling, Buffer *bytes) {
    size_t length_before = bytes->length;
    for (size_t at = 0; at < spelling.length;) {
        int32_t byte = byte_of(utf8_next(spelling, &at));
        if (byte < 0) {
            buffer_truncate(bytes, length_before);
            return false;
        }
        buffer_append_byte(bytes, (char)byte);
    }
    return true;
}
