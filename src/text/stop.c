/* Stop strings in a stream of text. Each has a Knuth-Morris-Pratt automaton, so no byte is read twice and the
 * result does not depend on how the text is cut into pieces. The one that ends first wins. */
#include <stdlib.h>

#include "text/utf8.h"
#include "tpd/text.h"

typedef struct Stop {
    char *text;
    size_t length;
    size_t *borders; /* [i]: the length of the longest proper prefix of text[0..i] that also ends it */
    size_t matched;  /* the stream ends with this much of `text` */
} Stop;

struct StopMatcher {
    Stop *stops;
    size_t count;
    Buffer recent;     /* the end of the stream */
    size_t held_start; /* what comes before this in `recent` has been released */
    bool stopped;
};

static size_t advance(const Stop *stop, size_t matched, char byte) {
    while (matched > 0 && stop->text[matched] != byte)
        matched = stop->borders[matched - 1];
    return matched + (stop->text[matched] == byte);
}

StopMatcher *stop_matcher_new(const Buffer *stops, size_t count) {
    StopMatcher *matcher = allocate(1, sizeof *matcher);
    matcher->stops = allocate(count, sizeof *matcher->stops);
    matcher->count = count;
    for (size_t i = 0; i < count; i++) {
        Stop *stop = &matcher->stops[i];
        stop->text = duplicate(stops[i].data, stops[i].length, 1);
        stop->length = stops[i].length;
        stop->borders = allocate(stop->length, sizeof *stop->borders);
        for (size_t at = 1; at < stop->length; at++)
            stop->borders[at] = advance(stop, stop->borders[at - 1], stop->text[at]);
    }
    return matcher;
}

void stop_matcher_free(StopMatcher *matcher) {
    if (!matcher)
        return;
    for (size_t i = 0; i < matcher->count; i++) {
        free(matcher->stops[i].text);
        free(matcher->stops[i].borders);
    }
    free(matcher->stops);
    buffer_free(&matcher->recent);
    free(matcher);
}

/* Returns how many of the stream's last bytes belong to a stop string, or may yet. */
static size_t read_byte(StopMatcher *matcher, char byte) {
    size_t partial = 0, whole = 0;
    for (Stop *stop = matcher->stops; stop < matcher->stops + matcher->count; stop++) {
        stop->matched = advance(stop, stop->matched, byte);
        partial = MAX(partial, stop->matched);
        if (stop->matched == stop->length)
            whole = MAX(whole, stop->length);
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
    for (size_t i = 0; i < matcher->count; i++)
        matcher->stops[i].matched = 0;
}

size_t stop_matcher_found(const StopMatcher *matcher) {
    size_t found = 0, longest = 0;
    for (size_t i = 0; i < matcher->count; i++) {
        const Stop *stop = &matcher->stops[i];
        if (stop->matched == stop->length && stop->length > longest) {
            found = i;
            longest = stop->length;
        }
    }
    return found;
}
