/* The characters that the start of a UTF-8 sequence or of a JSON escape may become. */
#include "text/grammar/spelling.h"

#include <ctype.h>

enum {
    ESCAPE_LENGTH = 6,
    FIRST_ASTRAL = 0x10000,
};

static Range clip(Range range, int32_t low, int32_t high) {
    return (Range){MAX(range.low, low), MIN(range.high, high)};
}

static void add_candidates(Candidates *candidates, Range range) {
    if (range.low <= range.high)
        candidates->ranges[candidates->count++] = range;
}

static Candidates exactly(int32_t character) {
    return (Candidates){.ranges = {{character, character}}, .count = 1, .complete = true};
}

Candidates spelling_read_utf8(Span bytes) {
    static const int32_t smallest[] = {[2] = 0x80, [3] = 0x800, [4] = FIRST_ASTRAL};
    uint8_t lead = bytes.data[0];
    if (lead < 0x80)
        return exactly(lead);
    Candidates candidates = {0};
    if (lead < 0xC2 || lead > 0xF4)
        return candidates;

    size_t length = utf8_length(bytes.data[0]);
    int32_t value = lead & (0x7F >> length);
    for (size_t i = 1; i < bytes.length; i++) {
        if (!utf8_is_continuation(bytes.data[i]))
            return candidates;
        value = value << 6 | (bytes.data[i] & 0x3F);
    }
    int missing = length - bytes.length;
    Range all = {value << 6 * missing, ((value + 1) << 6 * missing) - 1};
    Range valid = range_trim(clip(all, smallest[length], LAST_CHARACTER));
    add_candidates(&candidates, valid);
    candidates.complete = missing == 0;
    candidates.owed = valid.low == all.low && valid.high == all.high ? missing : 0;
    return candidates;
}

/* The UTF-16 units that the start of a \u escape may become; empty if it is malformed. */
static Range read_units(Span escape) {
    Range units = {0, 0};
    for (size_t i = 0; i < ESCAPE_LENGTH; i++) {
        int byte = i < escape.length ? (uint8_t)escape.data[i] : 0;
        if (i < escape.length && (i < 2 ? byte != "\\u"[i] : !isxdigit(byte)))
            return (Range){1, 0};
        int digit = isdigit(byte) ? byte - '0' : tolower(byte) - 'a' + 10;
        if (i >= 2)
            units = (Range){units.low * 16 + (byte ? digit : 0), units.high * 16 + (byte ? digit : 15)};
    }
    return units;
}

static int32_t pair_value(int32_t high, int32_t low) {
    return FIRST_ASTRAL + (high - FIRST_SURROGATE) * 0x400 + low - FIRST_LOW_SURROGATE;
}

static Candidates read_escape(Span bytes) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = bytes.length == 2 && bytes.data[1] ? strchr(letters, bytes.data[1]) : NULL;
    if (letter)
        return exactly(meanings[letter - letters]);

    Candidates candidates = {0};
    size_t split = MIN(bytes.length, ESCAPE_LENGTH);
    Range units = read_units(span_slice(bytes, 0, split));
    add_candidates(&candidates, range_trim(units));
    candidates.complete = bytes.length == (candidates.count > 0 ? ESCAPE_LENGTH : MAX_SPELLING);

    Range highs = clip(units, FIRST_SURROGATE, FIRST_LOW_SURROGATE - 1);
    Range lows =
        clip(read_units(span_slice(bytes, split, bytes.length)), FIRST_LOW_SURROGATE, LAST_SURROGATE);
    if (highs.low <= highs.high && lows.low <= lows.high)
        add_candidates(&candidates,
                       (Range){pair_value(highs.low, lows.low), pair_value(highs.high, lows.high)});
    return candidates;
}

Candidates spelling_read_json(Span bytes) {
    uint8_t lead = bytes.data[0];
    if (lead < ' ' || lead == '"')
        return (Candidates){0};
    return lead == '\\' ? read_escape(bytes) : spelling_read_utf8(bytes);
}
