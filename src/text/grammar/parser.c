/* The threads of a grammar, and how a byte moves them. */
#include "text/grammar/parser.h"

#include <stdlib.h>

#include "text/grammar/spelling.h"

enum {
    FORGOTTEN = -1, /* in place of a List */
    DONE_FRAME = 0, /* below every stack; as a thread, it says that the text is complete */
    FRAME_COST = 8,
    MAX_STEP_WORK = 100000,
    /* Deep stacks get fewer threads, which bounds the memory of one state. */
    MAX_STATE_FRAMES = 65536,
    MIN_THREADS = 16,
};

/* It has no padding, and unused bytes are zero: it is compared as bytes. */
typedef struct Frame {
    Rule rule;
    int32_t parent; /* where to go on when the rule is finished */
    int32_t depth;
    int32_t position; /* a byte, a part, a count of repeats, or a node */
    int32_t room;     /* the characters that a text may still have, or UNBOUNDED */
    /* Of a RULE_DISTINCT, its items so far. Of an item, what is left of those that begin as it does. */
    List rivals;
    List spoken;     /* only of such an item: its characters so far, the last one first */
    int16_t owed;    /* continuation bytes of a character whose edge is already taken */
    int16_t spelled; /* bytes of a character whose edge is not yet known */
    char spelling[MAX_SPELLING];
} Frame;

static Frame frame_at(const Parser *parser, int32_t number) {
    Frame frame;
    memcpy(&frame, parser->frames.keys.data + number * sizeof frame, sizeof frame);
    return frame;
}

static int32_t add_frame(Parser *parser, Frame frame) {
    int32_t number = interner_add(&parser->frames, &frame, sizeof frame);
    if ((size_t)number == parser->visits.count)
        int_list_append(&parser->visits, 0);
    parser->work += FRAME_COST;
    return number;
}

static const Definition *definition_of(const Parser *parser, const Frame *frame) {
    return &parser->grammar->definitions[frame->rule];
}

static bool is_between_characters(const Frame *frame) {
    return frame->owed == 0 && frame->spelled == 0;
}

/* Valid until the next state is added. */
static const int32_t *threads_of(const Parser *parser, State state, size_t *count) {
    const int32_t *threads = interner_key(&parser->states, state, count);
    *count /= sizeof *threads;
    return threads;
}

static State add_state(Parser *parser, const int32_t *threads, size_t count) {
    size_t known = interner_count(&parser->states);
    State state = interner_add(&parser->states, threads, count * sizeof *threads);
    if ((size_t)state == known) {
        parser->steps = array_reserve(parser->steps, &parser->step_capacity, known + 1, sizeof(Steps));
        memset(parser->steps[state].next, 0xFF, sizeof parser->steps->next); /* UNKNOWN_STATE */
    }
    return state;
}

Parser parser_make(const Grammar *grammar) {
    Parser parser = {.grammar = grammar};
    add_frame(&parser, (Frame){.rule = NEVER}); /* DONE_FRAME */
    add_state(&parser, NULL, 0);                /* DEAD_STATE */
    return parser;
}

void parser_free(Parser *parser) {
    interner_free(&parser->frames);
    interner_free(&parser->states);
    interner_free(&parser->words.cells);
    free(parser->steps);
    int_list_free(&parser->pending);
    int_list_free(&parser->threads);
    int_list_free(&parser->visits);
}

size_t parser_bytes(const Parser *parser) {
    return interner_bytes(&parser->frames) + interner_bytes(&parser->states) +
           interner_bytes(&parser->words.cells) + interner_count(&parser->states) * sizeof(Steps);
}

/* `copies` holds the number in `to` of each frame that is there already. */
static int32_t copy_stack(const Parser *from, int32_t top, Parser *to, int32_t *copies) {
    for (int32_t number = top; number != DONE_FRAME && !copies[number];
         number = frame_at(from, number).parent)
        int_list_append(&to->pending, number);
    while (to->pending.count > 0) {
        int32_t number = to->pending.items[--to->pending.count];
        Frame frame = frame_at(from, number);
        frame.parent = copies[frame.parent];
        frame.rivals = words_copy(&from->words, frame.rivals, &to->words);
        frame.spoken = words_copy(&from->words, frame.spoken, &to->words);
        copies[number] = add_frame(to, frame);
    }
    return copies[top];
}

void parser_keep_only(Parser *parser, State *states, size_t count) {
    Parser fresh = parser_make(parser->grammar);
    AUTO_FREE int32_t *copies = allocate(interner_count(&parser->frames), sizeof *copies);
    for (size_t i = 0; i < count; i++) {
        size_t thread_count;
        const int32_t *threads = threads_of(parser, states[i], &thread_count);
        fresh.threads.count = 0;
        for (size_t j = 0; j < thread_count; j++)
            int_list_append(&fresh.threads, copy_stack(parser, threads[j], &fresh, copies));
        states[i] = add_state(&fresh, fresh.threads.items, fresh.threads.count);
    }
    parser_free(parser);
    *parser = fresh;
}

/* ---- Making a state: `pending` is followed until each way waits for a byte */

static Frame first_frame(const Parser *parser, Rule rule, int32_t parent) {
    const Definition *definition = &parser->grammar->definitions[rule];
    return (Frame){.rule = rule,
                   .parent = parent,
                   .depth = frame_at(parser, parent).depth + 1,
                   .position = definition->start,
                   .room = definition->maximum,
                   .rivals = definition->kind == RULE_DISTINCT ? EMPTY_LIST : NO_LIST};
}

static void enter(Parser *parser, Rule rule, int32_t parent) {
    if (parser->grammar->definitions[rule].productive)
        int_list_append(&parser->pending, add_frame(parser, first_frame(parser, rule, parent)));
}

static void enter_distinct_item(Parser *parser, Frame list) {
    const Rule *parts = parser->grammar->parts.items + definition_of(parser, &list)->first;
    Rule before = parts[list.position++ == 0 ? DISTINCT_OPENER : DISTINCT_SEPARATOR];
    Frame item = first_frame(parser, parts[DISTINCT_ITEM], add_frame(parser, list));
    item.rivals = list.rivals;
    item.spoken = EMPTY_LIST;
    enter(parser, before, add_frame(parser, item));
}

/* Goes on after a text that its automaton accepts. An item that must be unique is noted, or if it is not,
 * ends nothing. */
static void finish_text(Parser *parser, const Frame *frame) {
    if (frame->spoken == NO_LIST) {
        int_list_append(&parser->pending, frame->parent);
        return;
    }
    if (frame->rivals == FORGOTTEN || words_include_empty(&parser->words, frame->rivals, &parser->work))
        return;
    Frame list = frame_at(parser, frame->parent);
    list.rivals = frame->spoken == FORGOTTEN
                      ? FORGOTTEN
                      : words_add_reversed(&parser->words, list.rivals, frame->spoken, &parser->work);
    int_list_append(&parser->pending, add_frame(parser, list));
}

/* Adds what follows from the frame without a byte. Returns whether the frame itself can read one. */
static bool expand(Parser *parser, Frame frame) {
    const Definition *definition = definition_of(parser, &frame);
    const IntList *parts = &parser->grammar->parts;
    bool may_finish = false, may_read = false;
    switch (definition->kind) {
    case RULE_CHOICE:
        for (int32_t i = definition->count; i-- > 0;)
            enter(parser, parts->items[definition->first + i], frame.parent);
        break;
    case RULE_SEQUENCE:
        may_finish = definition->count == 0;
        if (!may_finish) {
            /* The last part needs no frame of ours, so the members of an object do not deepen the stack. */
            Rule part = parts->items[definition->first + frame.position++];
            enter(parser, part,
                  frame.position == definition->count ? frame.parent : add_frame(parser, frame));
        }
        break;
    case RULE_REPEAT:
        may_finish = frame.position >= definition->minimum;
        if (frame.position < definition->maximum) {
            frame.position += !may_finish || definition->maximum != UNBOUNDED; /* counts while it matters */
            enter(parser, parts->items[definition->first], add_frame(parser, frame));
        }
        break;
    case RULE_DISTINCT:
        may_finish = frame.position >= definition->minimum;
        if (frame.position < definition->maximum)
            enter_distinct_item(parser, frame);
        break;
    case RULE_BYTES:
    case RULE_LITERAL:
        may_finish = frame.position == definition->count;
        may_read = !may_finish;
        break;
    case RULE_TEXT:
    case RULE_UNTIL:
    case RULE_MARKED: {
        const Node *node = &parser->grammar->texts.nodes[frame.position];
        bool is_accepted = is_between_characters(&frame) && node->distance == 0;
        if (is_accepted)
            finish_text(parser, &frame);
        may_read = !is_accepted || node->edge_count > 0;
        break;
    }
    case RULE_STRING:
        may_read = true;
        break;
    }
    if (may_finish)
        int_list_append(&parser->pending, frame.parent);
    return may_read;
}

static State finish_state(Parser *parser) {
    IntList *threads = &parser->threads;
    uint64_t work_limit = parser->work + MAX_STEP_WORK;
    size_t frame_count = 0;
    threads->count = 0;
    parser->visit++;
    while (parser->pending.count > 0) {
        if (threads->count == MAX_THREADS ||
            (threads->count >= MIN_THREADS && frame_count > MAX_STATE_FRAMES) ||
            (threads->count > 0 && parser->work > work_limit))
            break;
        int32_t number = parser->pending.items[--parser->pending.count];
        if (parser->visits.items[number] == parser->visit)
            continue;
        parser->visits.items[number] = parser->visit;
        Frame frame = frame_at(parser, number);
        if (number == DONE_FRAME || expand(parser, frame)) {
            int_list_append(threads, number);
            frame_count += frame.depth;
        }
    }
    parser->pending.count = 0;
    return threads->count > 0 ? add_state(parser, threads->items, threads->count) : DEAD_STATE;
}

State parser_start(Parser *parser, Rule rule) {
    enter(parser, rule, DONE_FRAME);
    return finish_state(parser);
}

/* ---- Reading a byte */

/* An edge for one of the characters, after which the text can still end within its room. */
static const Edge *find_edge(const Automaton *texts, const Frame *frame, const Candidates *candidates) {
    const Edge *end = automaton_edges_end(texts, frame->position);
    for (const Range *range = candidates->ranges; range < candidates->ranges + candidates->count; range++)
        for (const Edge *edge = automaton_seek(texts, frame->position, range->low);
             edge < end && edge->range.low <= range->high; edge++)
            if (texts->nodes[edge->target].distance < frame->room)
                return edge;
    return NULL;
}

/* Whether more texts go on with one of the characters than the item's `rivals` that do so have used up. */
static bool has_unused_text(Parser *parser, const Frame *frame, const Candidates *candidates,
                            int32_t rivals) {
    const Automaton *texts = &parser->grammar->texts;
    const Edge *end = automaton_edges_end(texts, frame->position);
    int32_t room = frame->room - (frame->room != UNBOUNDED);
    int64_t count = 0;
    for (const Range *range = candidates->ranges; range < candidates->ranges + candidates->count; range++) {
        for (const Edge *edge = automaton_seek(texts, frame->position, range->low);
             edge < end && edge->range.low <= range->high && count <= rivals; edge++) {
            Range both = {MAX(range->low, edge->range.low), MIN(range->high, edge->range.high)};
            count += (int64_t)range_size(both) *
                     automaton_count(texts, edge->target, room, rivals + 1, &parser->work);
        }
    }
    return count > rivals;
}

static bool move_in_text(Parser *parser, Frame *frame, char byte) {
    if (frame->owed > 0) {
        frame->owed--;
        return utf8_is_continuation(byte);
    }
    frame->spelling[frame->spelled++] = byte;
    Span bytes = {frame->spelling, frame->spelled};
    Candidates candidates = definition_of(parser, frame)->kind == RULE_STRING ? spelling_read_json(bytes)
                                                                              : spelling_read_utf8(bytes);
    const Edge *edge = find_edge(&parser->grammar->texts, frame, &candidates);
    if (!edge || frame->rivals == FORGOTTEN)
        return false;
    int32_t rivals = 0;
    for (int i = 0; i < candidates.count && frame->rivals != NO_LIST; i++)
        rivals += words_count_starting(&parser->words, frame->rivals, candidates.ranges[i], &parser->work);
    if (rivals > 0 && !has_unused_text(parser, frame, &candidates, rivals))
        return false;

    /* Taking the edge as soon as it is certain saves a state for each start of a character. */
    Range range = candidates.ranges[0];
    bool is_recorded = frame->spoken != NO_LIST && frame->spoken != FORGOTTEN;
    bool is_certain = candidates.owed > 0 && edge->range.low <= range.low && edge->range.high >= range.high;
    if (candidates.complete || (is_certain && !is_recorded && rivals == 0)) {
        if (is_recorded)
            frame->spoken = words_prepend_character(&parser->words, range.low, frame->spoken);
        if (frame->rivals != NO_LIST)
            frame->rivals = words_after(&parser->words, frame->rivals, range.low, &parser->work);
        frame->position = edge->target;
        frame->room -= frame->room != UNBOUNDED;
        frame->owed = candidates.owed;
        frame->spelled = 0;
        memset(frame->spelling, 0, sizeof frame->spelling);
    }
    return true;
}

static void move_thread(Parser *parser, int32_t thread, char byte) {
    Frame frame = frame_at(parser, thread);
    const Definition *definition = definition_of(parser, &frame);
    if (definition->kind == RULE_BYTES || definition->kind == RULE_LITERAL) {
        if (grammar_bytes_of(parser->grammar, definition).data[frame.position++] == byte)
            int_list_append(&parser->pending, add_frame(parser, frame));
    } else if (definition->kind == RULE_STRING && byte == '"' && is_between_characters(&frame)) {
        if (parser->grammar->texts.nodes[frame.position].distance == 0)
            finish_text(parser, &frame);
    } else if (thread != DONE_FRAME && move_in_text(parser, &frame, byte)) {
        int_list_append(&parser->pending, add_frame(parser, frame));
    }
}

State parser_step(Parser *parser, State state, uint8_t byte) {
    if (parser->steps[state].next[byte] == UNKNOWN_STATE) {
        uint64_t before = parser->work;
        size_t count;
        const int32_t *threads = threads_of(parser, state, &count);
        parser->work += count;
        while (count-- > 0) /* `pending` is a stack, and the threads keep their order */
            move_thread(parser, threads[count], (char)byte);
        State next = finish_state(parser);
        parser->steps[state].next[byte] = next;
        parser->steps[state].cost[byte] =
            MIN(divide_up((int64_t)(parser->work - before), COST_UNIT), UINT16_MAX);
    }
    return parser->steps[state].next[byte];
}

bool parser_can_step(Parser *parser, State state, uint8_t byte) {
    size_t count;
    const int32_t *threads = threads_of(parser, state, &count);
    for (size_t i = 0; i < count && parser->pending.count == 0; i++)
        move_thread(parser, threads[i], (char)byte);
    bool moved = parser->pending.count > 0;
    parser->pending.count = 0;
    return moved;
}

State parser_read(Parser *parser, State state, Span text) {
    for (size_t at = 0; at < text.length; at++)
        state = parser_step(parser, state, text.data[at]);
    return state;
}

/* ---- Special tokens */

static bool allows_special(RuleKind kind) {
    return kind == RULE_LITERAL || kind == RULE_UNTIL || kind == RULE_MARKED;
}

static bool has_line(Span lines, Span text) {
    for (size_t start = 0, end; start < lines.length; start = end + 1) {
        end = start + strcspn(lines.data + start, "\n");
        if (end - start == text.length && memcmp(lines.data + start, text.data, text.length) == 0)
            return true;
    }
    return false;
}

static bool takes_special(const Parser *parser, Frame frame, Span text) {
    const Definition *definition = definition_of(parser, &frame);
    if (!allows_special(definition->kind))
        return false;
    Span bytes = grammar_bytes_of(parser->grammar, definition);
    if (definition->kind == RULE_MARKED)
        return has_line(bytes, text);
    Span rest = span_slice(bytes, frame.position - definition->start, bytes.length);
    if (definition->kind == RULE_LITERAL)
        return span_starts_with(rest, text);
    return (rest.length == text.length && span_starts_with(rest, text)) ||
           (bytes.length == text.length && span_starts_with(bytes, text));
}

State parser_read_special(Parser *parser, State state, Span text) {
    size_t count;
    const int32_t *threads = threads_of(parser, state, &count);
    parser->threads.count = 0;
    for (size_t i = 0; i < count; i++)
        if (takes_special(parser, frame_at(parser, threads[i]), text))
            int_list_append(&parser->threads, threads[i]);
    if (parser->threads.count == 0)
        return DEAD_STATE;
    return parser_read(parser, add_state(parser, parser->threads.items, parser->threads.count), text);
}

bool parser_may_read_special(const Parser *parser, State state) {
    size_t count;
    const int32_t *threads = threads_of(parser, state, &count);
    for (size_t i = 0; i < count; i++)
        if (allows_special(parser->grammar->definitions[frame_at(parser, threads[i]).rule].kind))
            return true;
    return false;
}

/* ---- What a state says about the tokens that may follow */

bool parser_is_complete(const Parser *parser, State state) {
    size_t count;
    const int32_t *threads = threads_of(parser, state, &count);
    for (size_t i = 0; i < count; i++)
        if (threads[i] == DONE_FRAME)
            return true;
    return false;
}

static bool has_rivals(const Frame *frame) {
    return frame->rivals != NO_LIST && frame->rivals != EMPTY_LIST;
}

State parser_simplify(Parser *parser, State state, int32_t horizon) {
    size_t count;
    const int32_t *threads = threads_of(parser, state, &count);
    bool has_changed = false;
    parser->threads.count = 0;
    for (size_t i = 0; i < count; i++) {
        Frame frame = frame_at(parser, threads[i]);
        const Definition *definition = definition_of(parser, &frame);
        /* A string without escapes always has a second thread, for the mark that may close it. */
        bool is_lone_string =
            definition->kind == RULE_STRING ? count == 1 : definition->kind == RULE_TEXT && count == 2;
        bool has_room = is_lone_string && frame.room != UNBOUNDED &&
                        frame.room > horizon + definition->farthest && !has_rivals(&frame);
        bool changes = has_room || frame.spoken != NO_LIST;
        frame.room = has_room ? UNBOUNDED : frame.room;
        frame.spoken = frame.spoken == NO_LIST ? NO_LIST : FORGOTTEN;
        int_list_append(&parser->threads, changes ? add_frame(parser, frame) : threads[i]);
        has_changed |= changes;
    }
    return has_changed ? add_state(parser, parser->threads.items, count) : state;
}

static int32_t plain_room_of(const Parser *parser, Frame frame, int32_t limit) {
    const Definition *definition = definition_of(parser, &frame);
    if (has_rivals(&frame) && frame.room != UNBOUNDED)
        return -1;
    if ((definition->kind != RULE_STRING && definition->kind != RULE_TEXT) ||
        !is_between_characters(&frame) || !parser->grammar->texts.nodes[frame.position].is_open)
        return -1;
    if (frame.room >= limit + definition->farthest)
        return limit;
    return definition->any_characters ? MIN(frame.room, limit) : -1;
}

int32_t parser_plain_room(const Parser *parser, State state, int32_t limit) {
    size_t count;
    const int32_t *threads = threads_of(parser, state, &count);
    int32_t least = limit, most = -1;
    for (size_t i = 0; i < count; i++) {
        int32_t room = plain_room_of(parser, frame_at(parser, threads[i]), limit);
        least = MIN(least, room);
        most = MAX(most, room);
    }
    return most == limit || least >= 0 ? most : -1;
}
