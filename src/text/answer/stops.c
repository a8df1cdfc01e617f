/* Stop strings in a chat's answer. The reasoning, its tags and the blanks after them pass by the matcher. */
#include <stdlib.h>

#include "text/answer/format.h"

typedef enum Part {
    PART_START, /* reasoning may yet begin */
    PART_REASONING,
    PART_GAP,
    PART_ANSWER,
} Part;

struct AnswerStops {
    StopMatcher *matcher;
    Part part;
    size_t matched;      /* bytes of the tag that would end this part */
    Buffer held;         /* those bytes; in PART_START, also the blanks before them */
    int end_of_thinking; /* the index of a stop string that is THINK_CLOSE, or NO_STOP */
};

AnswerStops *answer_stops_new(const StopStrings *strings, AnswerStyle style, const Tokenizer *tokenizer,
                              const TokenList *prompt) {
    static const Part first_parts[] = {
        [REASONING_NONE] = PART_ANSWER, [REASONING_OPTIONAL] = PART_START, [REASONING_OPEN] = PART_REASONING};
    AnswerStops *stops = allocate(1, sizeof *stops);
    stops->matcher = stop_matcher_new(strings);
    stops->part =
        strings->count > 0 ? first_parts[answer_reasoning_after(style, tokenizer, prompt)] : PART_ANSWER;
    stops->end_of_thinking = NO_STOP;
    for (size_t i = 0; i < strings->count; i++)
        if (span_is(span_of_buffer(&strings->strings[i]), THINK_CLOSE))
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
    if (byte == THINK_OPEN[stops->matched])
        stops->matched++;
    else if (stops->matched > 0 || !is_blank(byte))
        return false;
    buffer_append_byte(&stops->held, byte);
    if (stops->matched == strlen(THINK_OPEN)) {
        release_held(stops, released);
        stops->part = PART_REASONING;
    }
    return true;
}

/* Leaves the closing tag held. Its first byte occurs in it only once. */
static void read_reasoning(AnswerStops *stops, char byte, Buffer *released) {
    if (byte != THINK_CLOSE[stops->matched])
        release_held(stops, released);
    bool is_in_tag = byte == THINK_CLOSE[stops->matched];
    buffer_append_byte(is_in_tag ? &stops->held : released, byte);
    stops->matched += is_in_tag;
    if (stops->matched == strlen(THINK_CLOSE))
        stops->part = PART_GAP;
}

/* False, without taking it, if the byte is the answer's. */
static bool read_before_answer(AnswerStops *stops, char byte, Buffer *released) {
    switch (stops->part) {
    case PART_START:
        return read_start(stops, byte, released);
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
