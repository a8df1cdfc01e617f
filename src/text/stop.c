/* Stop strings in a stream of text. Each has a Knuth-Morris-Pratt automaton, so no byte is read twice and the
 * result does not depend on how the text is cut into pieces. The one that ends first wins. */
#include <stdlib.h>

#include "text/utf8.h"
#include "tpd/text.h"

struct StopMatcher {
    const StopStrings *stops;
    uint32_t *matched; /* [string]: the stream ends with this much of it */
    Buffer recent;     /* the end of the stream */
    size_t held_start; /* what comes before this in `recent` has been released */
    bool stopped;
};

static uint32_t advance(const StopStrings *stops, size_t index, uint32_t matched, char byte) {
    const char *text = stops->strings[index].data;
    while (matched > 0 && text[matched] != byte)
        matched = stops->borders[index][matched - 1];
    return matched + (text[matched] == byte);
}

StopStrings stop_strings_make(const Buffer *strings, size_t count) {
    StopStrings stops = {strings, count, allocate(count, sizeof *stops.borders)};
    for (size_t i = 0; i < count; i++) {
        uint32_t *borders = stops.borders[i] = allocate(strings[i].length, sizeof *borders);
        for (size_t at = 1; at < strings[i].length; at++)
            borders[at] = advance(&stops, i, borders[at - 1], strings[i].data[at]);
    }
    return stops;
}

void stop_strings_free(StopStrings *stops) {
    for (size_t i = 0; i < stops->count; i++)
        free(stops->borders[i]);
    free(stops->borders);
    *stops = (StopStrings){0};
}

StopMatcher *stop_matcher_new(const StopStrings *stops) {
    StopMatcher *matcher = allocate(1, sizeof *matcher);
    matcher->stops = stops;
    matcher->matched = allocate(stops->count, sizeof *matcher->matched);
    return matcher;
}

void stop_matcher_free(StopMatcher *matcher) {
    if (!matcher)
        return;
    free(matcher->matched);
    buffer_free(&matcher->recent);
    free(matcher);
}

/* Returns how many of the stream's last bytes belong to a stop string, or may yet. */
static size_t read_byte(StopMatcher *matcher, char byte) {
    const StopStrings *stops = matcher->stops;
    size_t partial = 0, whole = 0;
    for (size_t i = 0; i < stops->count; i++) {
        size_t matched = matcher->matched[i] = advance(stops, i, matcher->matched[i], byte);
        partial = MAX(partial, matched);
        if (matched == stops->strings[i].length)
            whole = MAX(whole, matched);
    }
    matcher->stopped = whole > 0;
    return matcher->stopped ? whole : partial;
}

static Span held_text(const StopMatcher *matcher) {
    return span_slice(span_of_buffer(&matcher->recent), matcher->held_start, matcher->recent.length);
}

static void release(StopMatcher *matcher, size_t length, Buffer *released) {
    buffer_append(released, held_text(matcher).data, length);
    matcher->held_start += length;
    /* Waiting for half keeps the copying linear behind a very long stop string. */
    if (matcher->held_start >= matcher->recent.length / 2) {
        buffer_drop_front(&matcher->recent, matcher->held_start);
        matcher->held_start = 0;
    }
}

bool stop_matcher_push(StopMatcher *matcher, const char *text, size_t length, Buffer *released) {
    if (matcher->stopped || length == 0)
        return matcher->stopped;
    size_t read = 0, suspect = 0;
    while (read < length && !matcher->stopped)
        suspect = read_byte(matcher, text[read++]);
    buffer_append(&matcher->recent, text, read);

    Span clear = held_text(matcher);
    clear.length -= suspect;
    release(matcher, clear.length - utf8_unfinished_length(clear), released);
    return matcher->stopped;
}

void stop_matcher_flush(StopMatcher *matcher, Buffer *released) {
    if (matcher->stopped)
        return;
    release(matcher, held_text(matcher).length, released);
    for (size_t i = 0; i < matcher->stops->count; i++)
        matcher->matched[i] = 0;
}

size_t stop_matcher_found(const StopMatcher *matcher) {
    size_t found = 0, longest = 0;
    for (size_t i = 0; i < matcher->stops->count; i++) {
        size_t length = matcher->stops->strings[i].length;
        if (matcher->matched[i] == length && length > longest) {
            found = i;
            longest = length;
        }
    }
    return found;
}
