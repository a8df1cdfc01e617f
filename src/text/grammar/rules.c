/* Building a grammar's rules, and finding those that some text matches. */
#include "text/grammar/rules.h"

#include <stdlib.h>

enum {
    GRAMMAR_BUDGET = 24000000,
    HURRIED_BUDGET = GRAMMAR_BUDGET / 50,
    RULE_COST = 64,
};

static bool is_productive(const Grammar *grammar, const Definition *definition) {
    if (definition->kind == RULE_BYTES || definition->kind == RULE_LITERAL)
        return true;
    if (definition->kind == RULE_TEXT || definition->kind == RULE_UNTIL || definition->kind == RULE_MARKED ||
        definition->kind == RULE_STRING) {
        int32_t distance = grammar->texts.nodes[definition->start].distance;
        return distance != UNBOUNDED && distance <= definition->maximum;
    }
    int32_t productive = 0;
    for (int32_t i = 0; i < definition->count; i++)
        productive += grammar->definitions[grammar->parts.items[definition->first + i]].productive;
    if (definition->kind == RULE_REPEAT)
        return definition->minimum == 0 || productive > 0;
    return definition->kind == RULE_CHOICE ? productive > 0 : productive == definition->count;
}

static Rule add_rule(Grammar *grammar, Definition definition) {
    budget_spend(&grammar->budget, RULE_COST + definition.count);
    definition.productive = is_productive(grammar, &definition);
    grammar->definitions = array_reserve(grammar->definitions, &grammar->rule_capacity,
                                         grammar->rule_count + 1, sizeof definition);
    grammar->definitions[grammar->rule_count] = definition;
    return grammar->rule_count++;
}

static Definition with_parts(Grammar *grammar, RuleKind kind, const Rule *parts, size_t count) {
    Definition definition = {.kind = kind, .first = grammar->parts.count, .count = count};
    for (size_t i = 0; i < count; i++)
        int_list_append(&grammar->parts, parts[i]);
    return definition;
}

static Definition with_bytes(Grammar *grammar, RuleKind kind, const char *text) {
    Definition definition = {.kind = kind, .first = grammar->bytes.length, .count = strlen(text)};
    buffer_append_string(&grammar->bytes, text);
    return definition;
}

static Definition with_automaton(Grammar *grammar, Definition definition, const Automaton *automaton) {
    definition.start = automaton_append(&grammar->texts, automaton);
    definition.maximum = UNBOUNDED;
    for (size_t i = 0; i < automaton->node_count; i++)
        if (automaton->nodes[i].distance != UNBOUNDED)
            definition.farthest = MAX(definition.farthest, automaton->nodes[i].distance);
    return definition;
}

Grammar *grammar_new(void) {
    Grammar *grammar = allocate(1, sizeof *grammar);
    grammar->budget.left = GRAMMAR_BUDGET;
    add_rule(grammar, (Definition){.kind = RULE_CHOICE});   /* NEVER */
    add_rule(grammar, (Definition){.kind = RULE_SEQUENCE}); /* NOTHING */
    return grammar;
}

void grammar_hurry(Grammar *grammar) {
    grammar->budget.left = HURRIED_BUDGET;
}

bool grammar_is_exhausted(const Grammar *grammar) {
    return budget_is_spent(&grammar->budget);
}

void grammar_free(Grammar *grammar) {
    if (!grammar)
        return;
    free(grammar->definitions);
    int_list_free(&grammar->parts);
    buffer_free(&grammar->bytes);
    automaton_free(&grammar->texts);
    free(grammar);
}

Grammar *grammar_copy(const Grammar *grammar) {
    Grammar *copy = allocate(1, sizeof *copy);
    const Automaton *texts = &grammar->texts;
    copy->definitions = duplicate(grammar->definitions, grammar->rule_count, sizeof(Definition));
    copy->rule_count = copy->rule_capacity = grammar->rule_count;
    copy->parts.items = duplicate(grammar->parts.items, grammar->parts.count, sizeof(Rule));
    copy->parts.count = copy->parts.capacity = grammar->parts.count;
    buffer_append_span(&copy->bytes, span_of_buffer(&grammar->bytes));
    copy->texts.nodes = duplicate(texts->nodes, texts->node_count, sizeof(Node));
    copy->texts.node_count = copy->texts.node_capacity = texts->node_count;
    copy->texts.edges = duplicate(texts->edges, texts->edge_count, sizeof(Edge));
    copy->texts.edge_count = copy->texts.edge_capacity = texts->edge_count;
    return copy;
}

size_t grammar_memory(const Grammar *grammar) {
    return grammar->rule_count * sizeof(Definition) + grammar->parts.count * sizeof(Rule) +
           grammar->bytes.length + grammar->texts.node_count * sizeof(Node) +
           grammar->texts.edge_count * sizeof(Edge);
}

#define SAME_ARRAY(items, count)                                                                             \
    (left->count == right->count &&                                                                          \
     (left->count == 0 || memcmp(left->items, right->items, left->count * sizeof *left->items) == 0))

bool grammar_equals(const Grammar *left, const Grammar *right) {
    return SAME_ARRAY(bytes.data, bytes.length) && SAME_ARRAY(definitions, rule_count) &&
           SAME_ARRAY(parts.items, parts.count) && SAME_ARRAY(texts.nodes, texts.node_count) &&
           SAME_ARRAY(texts.edges, texts.edge_count);
}

/* ---- Text */

Rule grammar_bytes(Grammar *grammar, const char *text) {
    return add_rule(grammar, with_bytes(grammar, RULE_BYTES, text));
}

Rule grammar_literal(Grammar *grammar, const char *text) {
    return add_rule(grammar, with_bytes(grammar, RULE_LITERAL, text));
}

Rule grammar_text(Grammar *grammar, const Automaton *automaton) {
    return add_rule(grammar, with_automaton(grammar, (Definition){.kind = RULE_TEXT}, automaton));
}

Rule grammar_marked_text(Grammar *grammar, const Automaton *automaton, const char *const *markers) {
    AUTO_BUFFER lines = {0};
    for (; *markers; markers++)
        buffer_printf(&lines, "%s\n", *markers);
    return add_rule(
        grammar, with_automaton(grammar, with_bytes(grammar, RULE_MARKED, buffer_string(&lines)), automaton));
}

bool grammar_regex(Grammar *grammar, const char *regex, Rule *rule, Error *error) {
    AUTO_AUTOMATON automaton = {0};
    if (!automaton_of_regex(span_of_string(regex), true, &automaton, &grammar->budget, error))
        return false;
    *rule = grammar_text(grammar, &automaton);
    return true;
}

Rule grammar_bounded_text(Grammar *grammar, RuleKind kind, const Automaton *automaton, int32_t max_length,
                          bool any_characters) {
    Definition definition = with_automaton(grammar, (Definition){.kind = kind}, automaton);
    definition.maximum = max_length;
    definition.any_characters = any_characters;
    return add_rule(grammar, definition);
}

Rule grammar_until(Grammar *grammar, const char *terminator) {
    AUTO_AUTOMATON automaton = automaton_until(span_of_string(terminator), &grammar->budget);
    return add_rule(grammar,
                    with_automaton(grammar, with_bytes(grammar, RULE_UNTIL, terminator), &automaton));
}

Rule grammar_any_text(Grammar *grammar) {
    AUTO_AUTOMATON automaton = automaton_of_length(0, &grammar->budget);
    return grammar_text(grammar, &automaton);
}

/* ---- Rules of rules */

Rule grammar_sequence(Grammar *grammar, const Rule *parts, size_t count) {
    return add_rule(grammar, with_parts(grammar, RULE_SEQUENCE, parts, count));
}

Rule grammar_choice(Grammar *grammar, const Rule *options, size_t count) {
    return count == 1 ? options[0] : add_rule(grammar, with_parts(grammar, RULE_CHOICE, options, count));
}

Rule grammar_optional(Grammar *grammar, Rule rule) {
    return GRAMMAR_CHOICE(grammar, NOTHING, rule);
}

Rule grammar_counted(Grammar *grammar, Rule rule, Range times) {
    Definition definition = with_parts(grammar, RULE_REPEAT, &rule, 1);
    definition.minimum = times.low;
    definition.maximum = times.high;
    return add_rule(grammar, definition);
}

Rule grammar_distinct(Grammar *grammar, Rule item, Rule opener, Rule separator, Range times) {
    Definition definition = with_parts(grammar, RULE_DISTINCT, RULE_LIST(item, opener, separator));
    definition.minimum = times.low;
    definition.maximum = times.high;
    return add_rule(grammar, definition);
}

Rule grammar_repeat(Grammar *grammar, Rule rule) {
    return grammar_counted(grammar, rule, (Range){0, UNBOUNDED});
}

Rule grammar_forward(Grammar *grammar) {
    return add_rule(grammar, with_parts(grammar, RULE_CHOICE, RULE_LIST(NEVER)));
}

void grammar_define(Grammar *grammar, Rule forward, Rule rule) {
    Definition *definition = &grammar->definitions[forward];
    grammar->parts.items[definition->first] = rule;
    definition->productive = is_productive(grammar, definition);
}

void grammar_settle(Grammar *grammar, Rule first) {
    for (bool changed = true; changed && !budget_is_spent(&grammar->budget);) {
        changed = false;
        for (size_t rule = first; rule < grammar->rule_count; rule++) {
            Definition *definition = &grammar->definitions[rule];
            budget_spend(&grammar->budget, definition->productive ? 1 : 1 + definition->count);
            if (!definition->productive && is_productive(grammar, definition)) {
                definition->productive = true;
                changed = true;
            }
        }
    }
}
