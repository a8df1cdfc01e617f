/* From a regular expression to an automaton: Thompson's construction, then the subset construction.
 *
 * A lookahead gets an automaton of its own. A thread that passes it takes on a debt: a node of that
 * automaton, which reads the rest of the text beside the thread, and must accept it. */
#include <stdlib.h>

#include "text/grammar/regex.h"

enum {
    MATCH_STEP = 0,
    NO_DEBTS = 0,
    STEP_COST = 16,
    DEBT_COST = 8,
};

typedef enum StepKind {
    STEP_MATCH,
    STEP_READ,
    STEP_FORK,
    STEP_BEGIN,
    STEP_END,
    STEP_AHEAD,
} StepKind;

typedef struct Step {
    StepKind kind;
    int32_t next;
    int32_t other; /* a fork's second way, the term whose set is read, or the lookahead's term */
} Step;

/* What the programs of one expression share. */
typedef struct Lookaheads {
    Automaton all;   /* their automata, one after another */
    int32_t *starts; /* [terms][2], by whether it is the start of the text: a node plus one, or 0 */
} Lookaheads;

typedef struct Thread {
    int32_t step;
    int32_t debts;
} Thread;

/* A thread's number is that of its step, or `step_count` plus its place among the `debtors`. */
typedef struct Program {
    const Regex *regex;
    Lookaheads *lookaheads;
    Budget *budget;
    Step *steps;
    size_t step_count;
    size_t step_capacity;
    Interner debts;   /* sorted lists of nodes */
    Interner debtors; /* of Thread */
    IntList visits;   /* [threads]: the last closure that came to each */
    int32_t visit;
    IntList pending; /* where the next closure starts */
    IntList reached; /* the key of a node: whether it is the start, then the threads that wait there */
} Program;

static int32_t add_step(Program *program, StepKind kind, int32_t next, int32_t other) {
    program->steps =
        array_reserve(program->steps, &program->step_capacity, program->step_count + 1, sizeof(Step));
    program->steps[program->step_count] = (Step){.kind = kind, .next = next, .other = other};
    int_list_append(&program->visits, 0);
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
    case TERM_AHEAD:
        return add_step(program, STEP_AHEAD, next, index);
    case TERM_EMPTY:
        break;
    }
    return next;
}

/* ---- Threads and their debts */

static Thread thread_at(const Program *program, int32_t number) {
    if ((size_t)number < program->step_count)
        return (Thread){number, NO_DEBTS};
    size_t size;
    return *(const Thread *)interner_key(&program->debtors, number - program->step_count, &size);
}

static void go_to(Program *program, int32_t step, int32_t debts) {
    size_t number = step;
    if (debts != NO_DEBTS && budget_spend(program->budget, DEBT_COST))
        number =
            program->step_count + interner_add(&program->debtors, &(Thread){step, debts}, sizeof(Thread));
    if (number == program->visits.count)
        int_list_append(&program->visits, 0);
    int_list_append(&program->pending, number);
}

static IntList debts_of(const Program *program, Thread thread) {
    return interner_list(&program->debts, thread.debts);
}

static bool accepts_every_text(const Automaton *automaton, int32_t node) {
    const Edge *edge = automaton_seek(automaton, node, 0);
    return automaton->nodes[node].distance == 0 && automaton->nodes[node].edge_count == 1 &&
           edge->target == node && edge->range.low == 0 && edge->range.high == LAST_CHARACTER;
}

/* Sorts the nodes, and leaves out those that are paid. */
static int32_t add_debts(Program *program, IntList *nodes) {
    size_t count = 0;
    int_list_sort(nodes);
    for (size_t i = 0; i < nodes->count; i++)
        if (!accepts_every_text(&program->lookaheads->all, nodes->items[i]))
            nodes->items[count++] = nodes->items[i];
    budget_spend(program->budget, DEBT_COST * nodes->count);
    return count == 0 ? NO_DEBTS : interner_add(&program->debts, nodes->items, count * sizeof(int32_t));
}

typedef enum Scope {
    SCOPE_ANYWHERE,
    SCOPE_START,
    SCOPE_REST, /* at the start of what is left of a text */
} Scope;

static Automaton compile(const Regex *regex, int32_t term, Scope scope, Lookaheads *lookaheads,
                         Budget *budget);

static void pass_lookahead(Program *program, Thread thread, bool at_start) {
    Step step = program->steps[thread.step];
    int32_t *start = &program->lookaheads->starts[2 * step.other + at_start];
    if (*start == 0) {
        const Term *term = &program->regex->terms[step.other];
        AUTO_AUTOMATON rest = compile(program->regex, term->first, at_start ? SCOPE_START : SCOPE_REST,
                                      program->lookaheads, program->budget);
        if (term->second)
            automaton_complement(&rest, program->budget);
        *start = automaton_append(&program->lookaheads->all, &rest) + 1;
    }
    AUTO_INTS nodes = debts_of(program, thread);
    int_list_append(&nodes, *start - 1);
    go_to(program, step.next, add_debts(program, &nodes));
}

/* ---- The subset construction */

/* Follows `pending` as far as it goes without reading, into `reached`. After a match without debts no other
 * thread matters, since any text may follow one. */
static void close_over(Program *program, bool at_start, bool at_end) {
    program->visit++;
    program->reached.count = 0;
    int_list_append(&program->reached, at_start ? -2 : -1); /* sorts before every thread */
    while (program->pending.count > 0) {
        int32_t number = program->pending.items[--program->pending.count];
        if (program->visits.items[number] == program->visit || !budget_spend(program->budget, 2))
            continue;
        program->visits.items[number] = program->visit;
        Thread thread = thread_at(program, number);
        const Step *step = &program->steps[thread.step];
        if (step->kind == STEP_FORK)
            go_to(program, step->other, thread.debts);
        if (step->kind == STEP_FORK || (step->kind == STEP_BEGIN && at_start) ||
            (step->kind == STEP_END && at_end))
            go_to(program, step->next, thread.debts);
        else if (step->kind == STEP_AHEAD)
            pass_lookahead(program, thread, at_start);
        else if (step->kind != STEP_BEGIN)
            int_list_append(&program->reached, number);
    }
    if (program->visits.items[MATCH_STEP] == program->visit) {
        program->reached.count = 1;
        int_list_append(&program->reached, MATCH_STEP);
    }
    int_list_sort(&program->reached);
}

static bool matches_at_end(Program *program, const IntList *key, bool at_start) {
    for (size_t i = 1; i < key->count; i++)
        int_list_append(&program->pending, key->items[i]);
    close_over(program, at_start, true);
    for (size_t i = 1; i < program->reached.count; i++) {
        Thread thread = thread_at(program, program->reached.items[i]);
        AUTO_INTS nodes = debts_of(program, thread);
        bool matches = thread.step == MATCH_STEP;
        for (size_t j = 0; j < nodes.count; j++)
            matches &= program->lookaheads->all.nodes[nodes.items[j]].distance == 0;
        if (matches)
            return true;
    }
    return false;
}

/* The ranges that a step reads. */
static const Range *ranges_of(const Program *program, const Step *step, size_t *count) {
    static const Range everything = {0, LAST_CHARACTER};
    const Term *set = &program->regex->terms[step->kind == STEP_READ ? step->other : 0];
    *count = step->kind == STEP_READ ? set->second - set->first : step->kind == STEP_MATCH;
    budget_spend(program->budget, *count + 1);
    return step->kind == STEP_READ && *count > 0 ? program->regex->ranges + set->first : &everything;
}

static void add_borders(const Program *program, IntList *borders, Range range) {
    budget_spend(program->budget, 8); /* for the sort */
    int_list_append(borders, range.low);
    int_list_append(borders, range.high + 1);
}

/* The characters at which some thread of the node, or one of its debts, starts or stops reading. */
static IntList find_borders(const Program *program, const IntList *key) {
    const Automaton *all = &program->lookaheads->all;
    IntList borders = {0};
    int_list_append(&borders, 0);
    int_list_append(&borders, LAST_CHARACTER + 1);
    for (size_t i = 1; i < key->count && !budget_is_spent(program->budget); i++) {
        Thread thread = thread_at(program, key->items[i]);
        size_t count;
        const Range *ranges = ranges_of(program, &program->steps[thread.step], &count);
        for (size_t j = 0; j < count; j++)
            add_borders(program, &borders, ranges[j]);
        AUTO_INTS nodes = debts_of(program, thread);
        for (size_t j = 0; j < nodes.count; j++)
            for (const Edge *edge = automaton_seek(all, nodes.items[j], 0);
                 edge < automaton_edges_end(all, nodes.items[j]); edge++)
                add_borders(program, &borders, edge->range);
    }
    int_list_sort(&borders);
    return borders;
}

static void move_thread(Program *program, Thread thread, int32_t character) {
    AUTO_INTS nodes = debts_of(program, thread);
    for (size_t i = 0; i < nodes.count; i++) {
        nodes.items[i] = automaton_next(&program->lookaheads->all, nodes.items[i], character);
        if (nodes.items[i] == NO_NODE)
            return;
    }
    go_to(program, program->steps[thread.step].next, add_debts(program, &nodes));
}

static void read_character(Program *program, const IntList *key, int32_t character) {
    for (size_t i = 1; i < key->count; i++) {
        Thread thread = thread_at(program, key->items[i]);
        size_t count;
        const Range *ranges = ranges_of(program, &program->steps[thread.step], &count);
        for (size_t j = 0; j < count && ranges[j].low <= character; j++)
            if (character <= ranges[j].high)
                move_thread(program, thread, character);
    }
}

static void program_free(Program *program) {
    free(program->steps);
    interner_free(&program->debts);
    interner_free(&program->debtors);
    int_list_free(&program->visits);
    int_list_free(&program->pending);
    int_list_free(&program->reached);
}

/* The texts in which `term` matches. */
static Automaton compile(const Regex *regex, int32_t term, Scope scope, Lookaheads *lookaheads,
                         Budget *budget) {
    CLEANUP(program_free) Program program = {.regex = regex, .lookaheads = lookaheads, .budget = budget};
    interner_add(&program.debts, NULL, 0); /* NO_DEBTS */
    int32_t entry = emit(&program, term, add_step(&program, STEP_MATCH, MATCH_STEP, 0));
    go_to(&program, entry, NO_DEBTS);
    close_over(&program, scope != SCOPE_REST, false);

    IntList *reached = &program.reached;
    Explorer explorer = explorer_start(reached->items, reached->count * sizeof(int32_t), budget);
    while (explorer_next(&explorer)) {
        bool at_start = scope != SCOPE_REST && explorer.automaton.node_count == 1;
        explorer_accept(&explorer, matches_at_end(&program, &explorer.key, at_start));

        AUTO_INTS borders = find_borders(&program, &explorer.key);
        for (size_t i = 0; i + 1 < borders.count && !budget_is_spent(budget); i++) {
            Range range = range_trim((Range){borders.items[i], borders.items[i + 1] - 1});
            read_character(&program, &explorer.key, range.low);
            if (scope == SCOPE_ANYWHERE)
                go_to(&program, entry, NO_DEBTS);
            close_over(&program, false, false);
            if (reached->count > 1)
                explorer_edge(&explorer, range, reached->items, reached->count * sizeof(int32_t));
        }
    }
    return explorer_finish(&explorer);
}

static bool compile_text(Span text, bool is_whole, Automaton *automaton, Budget *budget, Error *error) {
    CLEANUP(regex_free) Regex regex = {0};
    if (!regex_parse(text, is_whole, &regex, error))
        return false;
    Lookaheads lookaheads = {.starts = allocate(2 * regex.term_count, sizeof(int32_t))};
    *automaton = compile(&regex, regex.root, is_whole ? SCOPE_START : SCOPE_ANYWHERE, &lookaheads, budget);
    automaton_free(&lookaheads.all);
    free(lookaheads.starts);
    return true;
}

bool automaton_of_regex(Span text, bool is_whole, Automaton *automaton, Budget *budget, Error *error) {
    if (text.length > MAX_REGEX_BYTES)
        return fail(error, ERROR_INVALID, "it is longer than %d bytes", MAX_REGEX_BYTES);
    return compile_text(text, is_whole, automaton, budget, error);
}

Automaton automaton_of_known_regex(const char *regex, Budget *budget) {
    Automaton automaton;
    Error error;
    if (!compile_text(span_of_string(regex), false, &automaton, budget, &error))
        abort();
    return automaton;
}
