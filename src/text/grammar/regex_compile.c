/* From a regular expression to an automaton: Thompson's construction, then the subset construction. */
#include <stdlib.h>

#include "text/grammar/regex.h"

enum {
    MATCH_STEP = 0,
    STEP_COST = 16,
};

typedef enum StepKind {
    STEP_MATCH,
    STEP_READ,
    STEP_FORK,
    STEP_BEGIN,
    STEP_END,
} StepKind;

typedef struct Step {
    StepKind kind;
    int32_t next;
    int32_t other;  /* a fork's second way, or the term whose set is read */
    uint32_t visit; /* the last closure that came here */
} Step;

typedef struct Program {
    const Regex *regex;
    Budget *budget;
    Step *steps;
    size_t step_count;
    size_t step_capacity;
    uint32_t visit;
    IntList pending; /* where the next closure starts */
    IntList reached; /* the key of a node: whether it is the start, then the steps that wait there */
} Program;

static int32_t add_step(Program *program, StepKind kind, int32_t next, int32_t other) {
    program->steps =
        array_reserve(program->steps, &program->step_capacity, program->step_count + 1, sizeof(Step));
    program->steps[program->step_count] = (Step){.kind = kind, .next = next, .other = other};
    return program->step_count++;
}

static int32_t emit(Program *program, int32_t index, int32_t next);

static int32_t emit_repeat(Program *program, const Term *term, int32_t next) {
    int32_t entry = next;
    if (term->times.high == UNBOUNDED) {
        entry = add_step(program, STEP_FORK, next, next);
        int32_t body = emit(program, term->first, entry);
        program->steps[entry].other = body;
    } else {
        for (int32_t i = term->times.low; i < term->times.high && !budget_is_spent(program->budget); i++)
            entry = add_step(program, STEP_FORK, emit(program, term->first, entry), next);
    }
    for (int32_t i = 0; i < term->times.low && !budget_is_spent(program->budget); i++)
        entry = emit(program, term->first, entry);
    return entry;
}

/* The first step of a term that goes on to `next`. */
static int32_t emit(Program *program, int32_t index, int32_t next) {
    const Term *term = &program->regex->terms[index];
    if (!budget_spend(program->budget, STEP_COST))
        return next;
    switch (term->kind) {
    case TERM_SET:
        return add_step(program, STEP_READ, next, index);
    case TERM_BOTH:
        return emit(program, term->first, emit(program, term->second, next));
    case TERM_EITHER: {
        int32_t first = emit(program, term->first, next);
        return add_step(program, STEP_FORK, first, emit(program, term->second, next));
    }
    case TERM_REPEAT:
        return emit_repeat(program, term, next);
    case TERM_BEGIN:
        return add_step(program, STEP_BEGIN, next, 0);
    case TERM_END:
        return add_step(program, STEP_END, next, 0);
    case TERM_EMPTY:
        break;
    }
    return next;
}

/* Follows `pending` as far as it goes without reading, into `reached`. Returns whether it found a match;
 * no other step then matters, since any text may follow one. */
static bool close_over(Program *program, bool at_start, bool at_end) {
    program->visit++;
    program->reached.count = 0;
    int_list_append(&program->reached, at_start ? -2 : -1); /* sorts before every step */
    while (program->pending.count > 0) {
        int32_t index = program->pending.items[--program->pending.count];
        Step *step = &program->steps[index];
        if (step->visit == program->visit)
            continue;
        step->visit = program->visit;
        budget_spend(program->budget, 2);
        if (step->kind == STEP_FORK)
            int_list_append(&program->pending, step->other);
        if (step->kind == STEP_FORK || (step->kind == STEP_BEGIN && at_start) ||
            (step->kind == STEP_END && at_end))
            int_list_append(&program->pending, step->next);
        else if (step->kind != STEP_BEGIN)
            int_list_append(&program->reached, index);
    }
    bool matched = program->steps[MATCH_STEP].visit == program->visit;
    if (matched) {
        program->reached.count = 1;
        int_list_append(&program->reached, MATCH_STEP);
    }
    int_list_sort(&program->reached);
    return matched;
}

/* The ranges that a step reads. */
static const Range *ranges_of(const Program *program, const Step *step, size_t *count) {
    static const Range everything = {0, LAST_CHARACTER};
    const Term *set = &program->regex->terms[step->other];
    *count = step->kind == STEP_READ ? set->second - set->first : step->kind == STEP_MATCH;
    budget_spend(program->budget, *count + 1);
    return step->kind == STEP_READ && *count > 0 ? program->regex->ranges + set->first : &everything;
}

/* The characters at which some step of the node starts or stops reading. */
static IntList find_borders(const Program *program, const IntList *key) {
    IntList borders = {0};
    int_list_append(&borders, 0);
    int_list_append(&borders, LAST_CHARACTER + 1);
    for (size_t i = 1; i < key->count && !budget_is_spent(program->budget); i++) {
        size_t count;
        const Range *ranges = ranges_of(program, &program->steps[key->items[i]], &count);
        budget_spend(program->budget, 8 * count); /* for the sort */
        for (size_t j = 0; j < count; j++) {
            int_list_append(&borders, ranges[j].low);
            int_list_append(&borders, ranges[j].high + 1);
        }
    }
    int_list_sort(&borders);
    return borders;
}

static void read_character(Program *program, const IntList *key, int32_t character) {
    for (size_t i = 1; i < key->count; i++) {
        const Step *step = &program->steps[key->items[i]];
        size_t count;
        const Range *ranges = ranges_of(program, step, &count);
        for (size_t j = 0; j < count && ranges[j].low <= character; j++)
            if (character <= ranges[j].high)
                int_list_append(&program->pending, step->next);
    }
}

/* The texts in which `term` matches: at their start, or with `anywhere` at any place. */
static Automaton compile(const Regex *regex, int32_t term, bool anywhere, Budget *budget) {
    Program program = {.regex = regex, .budget = budget};
    int32_t entry = emit(&program, term, add_step(&program, STEP_MATCH, MATCH_STEP, 0));
    int_list_append(&program.pending, entry);
    close_over(&program, true, false);

    IntList *reached = &program.reached;
    Explorer explorer = explorer_start(reached->items, reached->count * sizeof(int32_t), budget);
    while (explorer_next(&explorer)) {
        for (size_t i = 1; i < explorer.key.count; i++)
            int_list_append(&program.pending, explorer.key.items[i]);
        explorer_accept(&explorer, close_over(&program, explorer.automaton.node_count == 1, true));

        AUTO_INTS borders = find_borders(&program, &explorer.key);
        for (size_t i = 0; i + 1 < borders.count && !budget_is_spent(budget); i++) {
            read_character(&program, &explorer.key, borders.items[i]);
            if (anywhere)
                int_list_append(&program.pending, entry);
            close_over(&program, false, false);
            if (reached->count > 1)
                explorer_edge(&explorer, (Range){borders.items[i], borders.items[i + 1] - 1}, reached->items,
                              reached->count * sizeof(int32_t));
        }
    }
    free(program.steps);
    int_list_free(&program.pending);
    int_list_free(reached);
    return explorer_finish(&explorer);
}

bool automaton_of_regex(Span text, Automaton *automaton, Budget *budget, Error *error) {
    CLEANUP(regex_free) Regex regex = {0};
    if (!regex_parse(text, &regex, error))
        return false;
    *automaton = compile(&regex, regex.root, regex.required.count + regex.forbidden.count == 0, budget);
    for (size_t i = 0; i < regex.required.count; i++)
        automaton_intersect(automaton, compile(&regex, regex.required.items[i], false, budget), budget);
    for (size_t i = 0; i < regex.forbidden.count; i++) {
        Automaton others = compile(&regex, regex.forbidden.items[i], false, budget);
        automaton_complement(&others, budget);
        automaton_intersect(automaton, others, budget);
    }
    return true;
}

Automaton automaton_of_known_regex(const char *regex, Budget *budget) {
    Automaton automaton;
    Error error;
    if (!automaton_of_regex(span_of_string(regex), &automaton, budget, &error))
        abort();
    return automaton;
}
