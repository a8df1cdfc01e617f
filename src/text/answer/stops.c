/* Stop strings in a chat's answer. The reasoning, its tags and the blanks after them pass by the matcher. */
#include <stdlib.h>

#include "text/answer/harmony.h"

typedef enum Part {
    PART_START,  /* reasoning may yet begin */
    PART_HEADER, /* in Harmony, in place of PART_START and PART_GAP */
    PART_REASONING,
    PART_GAP,
    PART_ANSWER,
} Part;

struct AnswerStops {
    StopMatcher *matcher;
    const Thought *thought;
    bool has_headers;
    Part part;
    size_t matched;      /* bytes of the tag that would end this part */
    Buffer held;         /* those bytes; in PART_START, also the blanks before them */
    int end_of_thinking; /* the index of a stop string that closes the reasoning, or NO_STOP */
};

AnswerStops *answer_stops_new(const StopStrings *strings, AnswerStyle style, const Tokenizer *tokenizer,
                              const TokenList *prompt) {
    static const Part first_parts[] = {
        [REASONING_NONE] = PART_ANSWER, [REASONING_OPTIONAL] = PART_START, [REASONING_OPEN] = PART_REASONING};
    AnswerStops *stops = allocate(1, sizeof *stops);
    stops->matcher = stop_matcher_new(strings);
    stops->part =
        strings->count > 0 ? first_parts[answer_reasoning_after(style, tokenizer, prompt)] : PART_ANSWER;
    stops->thought = answer_thought(style);
    stops->has_headers = style.calls == CALLS_HARMONY;
    if (stops->has_headers && stops->part == PART_START)
        stops->part = PART_HEADER;
    stops->end_of_thinking = NO_STOP;
    for (size_t i = 0; i < strings->count; i++)
        if (span_is(span_of_buffer(&strings->strings[i]), stops->thought->close))
            stops->end_of_thinking = (int)i;
    return stops;
}

void answer_stops_free(AnswerStops *stops) {
    if (!stops)
        return;
    stop_matcher_free(stops->matcher);
    buffer_free(&stops->held);
    free(stops);
}

bool answer_stops_apply(const AnswerStops *stops) {
    return stops->part != PART_REASONING;
}

static void release_held(AnswerStops *stops, Buffer *released) {
    buffer_append_span(released, span_of_buffer(&stops->held));
    buffer_truncate(&stops->held, 0);
    stops->matched = 0;
}

/* False if the byte shows that there is no reasoning. */
static bool read_start(AnswerStops *stops, char byte, Buffer *released) {
    if (byte == stops->thought->open[stops->matched])
        stops->matched++;
    else if (stops->matched > 0 || !is_blank(byte))
        return false;
    buffer_append_byte(&stops->held, byte);
    if (stops->matched == strlen(stops->thought->open)) {
        release_held(stops, released);
        stops->part = PART_REASONING;
    }
    return true;
}

/* False if the byte shows that there is no header. */
static bool read_header(AnswerStops *stops, char byte, Buffer *released) {
    buffer_append_byte(&stops->held, byte);
    HeaderState state = harmony_header_state(span_of_buffer(&stops->held));
    if (state == HEADER_NONE)
        buffer_truncate(&stops->held, stops->held.length - 1);
    if (state == HEADER_WHOLE) {
        stops->part = harmony_is_reasoning(span_of_buffer(&stops->held)) ? PART_REASONING : PART_ANSWER;
        release_held(stops, released);
    }
    return state != HEADER_NONE;
}

/* Leaves the closing tag held. */
static void read_reasoning(AnswerStops *stops, char byte, Buffer *released) {
    if (byte != stops->thought->close[stops->matched])
        release_held(stops, released);
    bool is_in_tag = byte == stops->thought->close[stops->matched];
    buffer_append_byte(is_in_tag ? &stops->held : released, byte);
    stops->matched += is_in_tag;
    if (stops->matched == strlen(stops->thought->close))
        stops->part = PART_GAP;
}

/* False, without taking it, if the byte is the answer's. */
static bool read_before_answer(AnswerStops *stops, char byte, Buffer *released) {
    switch (stops->part) {
    case PART_START:
        return read_start(stops, byte, released);
    case PART_HEADER:
        return read_header(stops, byte, released);
    case PART_REASONING:
        read_reasoning(stops, byte, released);
        return true;
    case PART_GAP:
        if (is_blank(byte))
            buffer_append_byte(released, byte);
        return is_blank(byte);
    case PART_ANSWER:
        break;
    }
    return false;
}

static int read_answer(AnswerStops *stops, Span text, bool may_stop, Buffer *released) {
    if (!may_stop) {
        buffer_append_span(released, text);
        return NO_STOP;
    }
    bool has_stopped = stop_matcher_push(stops->matcher, text.data, text.length, released);
    return has_stopped ? (int)stop_matcher_found(stops->matcher) : NO_STOP;
}

int answer_stops_push(AnswerStops *stops, const char *text, size_t length, bool may_stop, Buffer *released) {
    size_t at = 0;
    for (; at < length && read_before_answer(stops, text[at], released); at++) {
        if (stops->part != PART_GAP || stops->matched == 0)
            continue;
        if (may_stop && stops->end_of_thinking != NO_STOP)
            return stops->end_of_thinking;
        release_held(stops, released);
        stops->part = stops->has_headers ? PART_HEADER : PART_GAP;
    }
    if (at == length)
        return NO_STOP;
    stops->part = PART_ANSWER;
    AUTO_BUFFER rest = stops->held;
    stops->held = (Buffer){0};
    buffer_append(&rest, text + at, length - at);
    return read_answer(stops, span_of_buffer(&rest), may_stop, released);
}

void answer_stops_flush(AnswerStops *stops, Buffer *released) {
    release_held(stops, released);
    stop_matcher_flush(stops->matcher, released);
}
