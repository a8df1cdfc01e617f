/* The keys of objects: which may be written, and which schemas the value of each has. */
#include <stdlib.h>

#include "text/grammar/schema.h"

enum {
    MAX_KEY_PATTERNS = 64
};

/* `matches` is valid until the next call. */
static bool compile_pattern(Compiler *compiler, const json_t *schema, const char *pattern,
                            const Automaton **matches) {
    const json_t *known = json_object_get(compiler->pattern_numbers, pattern);
    size_t number = known ? (size_t)json_integer_value(known) : json_object_size(compiler->pattern_numbers);
    compiler->patterns =
        array_reserve(compiler->patterns, &compiler->pattern_capacity, number + 1, sizeof(Automaton));
    *matches = &compiler->patterns[number];
    budget_spend(compiler->budget, 8 + strlen(pattern));
    Error problem;
    if (!known && !automaton_of_regex(span_of_string(pattern), false, &compiler->patterns[number],
                                      compiler->budget, &problem))
        return refuse(compiler, schema, "patternProperties", "\"%.200s\": %s", pattern, problem.message);
    if (!known)
        json_object_set_new(compiler->pattern_numbers, pattern, json_integer(number));
    return schema_check_budget(compiler, schema, "patternProperties");
}

bool schema_for_key(Compiler *compiler, const Schemas *object, const char *key, Schemas *value) {
    for (size_t i = 0; i < object->count; i++) {
        const json_t *schema = object->items[i],
                     *own = json_object_get(json_member(schema, "properties"), key);
        bool is_additional = !own;
        budget_spend(compiler->budget, 16 + strlen(key));
        schemas_add(compiler, value, own);
        const char *pattern;
        json_t *matched;
        json_object_foreach (json_member(schema, "patternProperties"), pattern, matched) {
            const Automaton *matches;
            budget_spend(compiler->budget, strlen(key));
            if (!compile_pattern(compiler, schema, pattern, &matches))
                return false;
            if (automaton_accepts(matches, span_of_string(key))) {
                schemas_add(compiler, value, matched);
                is_additional = false;
            }
        }
        if (is_additional)
            schemas_add(compiler, value, json_member(schema, "additionalProperties"));
    }
    return schema_check_budget(compiler, object->count > 0 ? object->items[0] : NULL, NULL);
}

bool schema_allowed_keys(Compiler *compiler, const Schemas *object, Strings *keys) {
    AUTO_DEMAND demand = {0};
    AUTO_CASES cases = {0};
    for (size_t i = 0; i < object->count; i++)
        schemas_add(compiler, &demand.schemas, json_member(object->items[i], "propertyNames"));
    return schema_expand(compiler, &demand, &cases, NULL) && schema_strings_of_cases(compiler, &cases, keys);
}

/* Whoever lists properties or patterns wants no invented keys, unless the schema says so. */
static bool wants_unmatched_keys(const Schemas *object) {
    for (size_t i = 0; i < object->count; i++)
        if (json_is_false(json_member(object->items[i], "additionalProperties")))
            return false;
    return schemas_having(object, "additionalProperties") ||
           (!schemas_having(object, "properties") && !schemas_having(object, "patternProperties"));
}

bool schema_wants_other_keys(const Schemas *object) {
    return wants_unmatched_keys(object) || schemas_having(object, "patternProperties");
}

/* ---- Keys that no schema names. They are split into regions, by which of the patterns they match. */

typedef struct Region {
    Automaton keys;
    uint64_t matches; /* a bit for each pattern, in the order of the schemas */
} Region;

typedef struct Regions {
    Region *items;
    size_t count;
    size_t capacity;
} Regions;

static void regions_free(Regions *regions) {
    for (size_t i = 0; i < regions->count; i++)
        automaton_free(&regions->items[i].keys);
    free(regions->items);
}

static void add_region(Regions *regions, Automaton keys, uint64_t matches) {
    if (keys.nodes[0].distance == UNBOUNDED) {
        automaton_free(&keys);
        return;
    }
    regions->items = array_reserve(regions->items, &regions->capacity, regions->count + 1, sizeof(Region));
    regions->items[regions->count++] = (Region){keys, matches};
}

static Automaton copy_of(const Automaton *automaton, Budget *budget) {
    Automaton copy = {0};
    automaton_append(&copy, automaton);
    budget_spend(budget, automaton->node_count + automaton->edge_count);
    return copy;
}

static void split(Regions *regions, const Automaton *pattern, uint64_t bit, Budget *budget) {
    CLEANUP(regions_free) Regions before = *regions;
    *regions = (Regions){0};
    for (size_t i = 0; i < before.count; i++) {
        const Region *region = &before.items[i];
        Automaton inside = copy_of(&region->keys, budget), outside = copy_of(&region->keys, budget);
        automaton_intersect(&inside, copy_of(pattern, budget), budget);
        if (inside.nodes[0].distance != UNBOUNDED)
            automaton_subtract(&outside, copy_of(pattern, budget), budget);
        add_region(regions, inside, region->matches | bit);
        add_region(regions, outside, region->matches);
    }
}

static bool split_by_patterns(Compiler *compiler, const Schemas *object, Regions *regions) {
    size_t count = 0;
    for (size_t i = 0; i < object->count; i++) {
        const json_t *schema = object->items[i];
        const char *pattern;
        json_t *matched;
        json_object_foreach (json_member(schema, "patternProperties"), pattern, matched) {
            if (count == MAX_KEY_PATTERNS)
                return refuse(compiler, schema, "patternProperties", "an object can have at most %d",
                              MAX_KEY_PATTERNS);
            const Automaton *matches;
            if (!compile_pattern(compiler, schema, pattern, &matches))
                return false;
            split(regions, matches, UINT64_C(1) << count++, compiler->budget);
            if (!schema_check_budget(compiler, schema, "patternProperties"))
                return false;
        }
    }
    return true;
}

static void add_region_schemas(Compiler *compiler, const Schemas *object, uint64_t matches, Schemas *value) {
    for (size_t i = 0; i < object->count; i++) {
        bool is_additional = true;
        const char *pattern;
        json_t *matched;
        json_object_foreach (json_member(object->items[i], "patternProperties"), pattern, matched) {
            if (matches & 1) {
                schemas_add(compiler, value, matched);
                is_additional = false;
            }
            matches >>= 1;
        }
        if (is_additional)
            schemas_add(compiler, value, json_member(object->items[i], "additionalProperties"));
    }
}

/* A named key is left out however it is escaped: a second value for it would replace the checked one. */
bool schema_other_member(Compiler *compiler, const Schemas *object, const Strings *allowed, json_t *named,
                         Rule *rule) {
    Grammar *grammar = compiler->grammar;
    json_auto_t *names = json_array();
    for (void *at = json_object_iter(named); at; at = json_object_iter_next(named, at))
        json_array_append_new(names, json_string(json_object_iter_key(at)));
    Automaton unnamed = copy_of(&allowed->automaton, compiler->budget);
    automaton_subtract(&unnamed, automaton_of_list(names, compiler->budget), compiler->budget);
    CLEANUP(regions_free) Regions regions = {0};
    add_region(&regions, unnamed, 0);
    if (!split_by_patterns(compiler, object, &regions))
        return false;

    AUTO_INTS members = {0};
    for (const Region *region = regions.items; region && region < regions.items + regions.count; region++) {
        if (region->matches == 0 && !wants_unmatched_keys(object))
            continue;
        AUTO_DEMAND demand = {0};
        Rule value;
        add_region_schemas(compiler, object, region->matches, &demand.schemas);
        if (!schema_compile(compiler, &demand, &value))
            return false;
        Rule key = notation_key_rest(grammar, &region->keys, allowed->max_length, false);
        int_list_append(&members, grammar_member(grammar, key, value));
    }
    *rule = grammar_choice(grammar, members.items, members.count);
    return true;
}
