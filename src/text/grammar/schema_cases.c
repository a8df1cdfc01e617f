/* Expanding a demand into cases: following $ref, gathering allOf and not, and trying each way through anyOf.
 */
#include <stdlib.h>

#include "text/grammar/schema.h"

enum {
    SCHEMA_COST = 192,
    MAX_SHORTCUTS = 4, /* from one $ref straight to another */
    NO_VISIT = -1,
};

/* ---- Lists */

static void schemas_append(Schemas *schemas, const json_t *schema) {
    schemas->items = array_reserve(schemas->items, &schemas->capacity, schemas->count + 1, sizeof(json_t *));
    schemas->items[schemas->count++] = schema;
}

/* Until 2019, what stood beside a $ref did not count. */
static bool ignores_siblings(const Compiler *compiler) {
    const char *dialect = json_member_string(compiler->root, "$schema");
    return dialect && memmem(dialect, strnlen(dialect, 64), "/draft-0", strlen("/draft-0"));
}

static const json_t *target_of(Compiler *compiler, const json_t *schema) {
    const char *reference = json_member_string(schema, "$ref");
    return reference && budget_spend(compiler->budget, strlen(reference))
               ? schema_resolve(compiler->root, reference)
               : NULL;
}

static size_t count_assertions(const json_t *schema) {
    json_auto_t *assertions = schema_assertions(schema, TYPE_ANY);
    return json_object_size(assertions) + json_is_true(json_member(schema, "nullable"));
}

static bool says_nothing(const json_t *schema) {
    return json_is_true(schema) ||
           (json_is_object(schema) && !json_member(schema, "type") && count_assertions(schema) == 0);
}

void schemas_add(Compiler *compiler, Schemas *schemas, const json_t *schema) {
    if (!schema)
        return;
    /* So all references to one schema are the same demand. */
    for (int i = 0; i < MAX_SHORTCUTS; i++) {
        const json_t *target = target_of(compiler, schema);
        if (!target || count_assertions(schema) > 1)
            break;
        schema = target;
    }
    budget_spend(compiler->budget, 64 + schemas->count);
    for (size_t i = 0; i < schemas->count; i++)
        if (schemas->items[i] == schema)
            return;
    if (!says_nothing(schema))
        schemas_append(schemas, schema);
}

void schemas_free(Schemas *schemas) {
    free(schemas->items);
    *schemas = (Schemas){0};
}

void demand_free(Demand *demand) {
    schemas_free(&demand->schemas);
    int_list_free(&demand->denied);
}

static void cases_append(Cases *cases, Case plain) {
    cases->items = array_reserve(cases->items, &cases->capacity, cases->count + 1, sizeof plain);
    cases->items[cases->count++] = plain;
}

void vetoes_free(Cases *vetoes) {
    free(vetoes->items);
    *vetoes = (Cases){0};
}

void cases_free(Cases *cases) {
    for (size_t i = 0; i < cases->count; i++)
        demand_free(&cases->items[i].demand);
    vetoes_free(cases);
}

int32_t schema_group(Compiler *compiler, const Schemas *schemas) {
    size_t known = interner_count(&compiler->groups);
    size_t group = interner_add(&compiler->groups, schemas->items, schemas->count * sizeof(json_t *));
    if (group == known) {
        compiler->vetoes =
            array_reserve(compiler->vetoes, &compiler->veto_capacity, known + 1, sizeof(Cases *));
        compiler->vetoes[group] = NULL;
    }
    return group;
}

/* ---- Expansion. The lists only grow on the way to a case, and are cut back to try another. */

typedef struct Expansion {
    Compiler *compiler;
    Reading reading;
    Cases *cases;
    Suspect suspect;
    bool has_denials; /* in some case */
    int depth;

    Case so_far;
    Schemas visited;
    IntList parents; /* [visited]: the visit that led to each */
    IntList choices; /* visits whose schema has anyOf */
} Expansion;

static bool visit(Expansion *expansion, const json_t *schema, int32_t parent);

static void deny(Expansion *expansion, const json_t *schema) {
    AUTO_SCHEMAS group = {0};
    schemas_add(expansion->compiler, &group, schema);
    if (group.count == 0) {
        expansion->so_far.types = 0;
    } else if (expansion->reading == READ_STRICTLY) {
        int_list_append(&expansion->so_far.demand.denied, schema_group(expansion->compiler, &group));
    }
}

static void note_suspect(Expansion *expansion, const json_t *schema) {
    static const char *const keywords[] = {"oneOf", "not", "if"};
    for (size_t i = 0; i < COUNT_OF(keywords) && !expansion->suspect.schema; i++)
        if (json_member(schema, keywords[i]))
            expansion->suspect = (Suspect){.schema = schema, .keyword = keywords[i]};
}

static bool follow_reference(Expansion *expansion, const json_t *schema, int32_t self) {
    Compiler *compiler = expansion->compiler;
    const json_t *target = target_of(compiler, schema);
    if (target)
        return visit(expansion, target, self);
    return schema_check_budget(compiler, schema, "$ref") &&
           refuse(compiler, schema, "$ref", "\"%.200s\" is not a JSON pointer to a part of this schema",
                  json_member_string(schema, "$ref"));
}

static bool take_keywords(Expansion *expansion, const json_t *schema, int32_t self) {
    bool refers = json_member(schema, "$ref") != NULL;
    if (refers && expansion->reading == READ_LOOSELY && ignores_siblings(expansion->compiler))
        return follow_reference(expansion, schema, self);
    if (json_member(schema, "type") || schema_has_list(schema) || schema_hinted_types(schema))
        schemas_append(&expansion->so_far.demand.schemas, schema);
    budget_spend(expansion->compiler->budget, schema_list_size(schema));
    expansion->so_far.types &= schema_declared_types(schema) & schema_listed_types(schema, SIZE_MAX);
    if (json_member(schema, "not"))
        deny(expansion, json_member(schema, "not"));
    if (json_member(schema, "anyOf"))
        int_list_append(&expansion->choices, self);
    if (refers && !follow_reference(expansion, schema, self))
        return false;
    const json_t *parts = json_member(schema, "allOf");
    for (size_t i = 0; i < json_array_size(parts); i++)
        if (!visit(expansion, json_array_get(parts, i), self))
            return false;
    return true;
}

/* A schema adds nothing the second time. One that leads to itself has no value that way. */
static bool was_visited(Expansion *expansion, const json_t *schema, int32_t parent) {
    budget_spend(expansion->compiler->budget, expansion->visited.count);
    for (; parent != NO_VISIT; parent = expansion->parents.items[parent])
        if (expansion->visited.items[parent] == schema)
            expansion->so_far.types = 0;
    for (size_t i = 0; i < expansion->visited.count; i++)
        if (expansion->visited.items[i] == schema)
            return true;
    return false;
}

static bool check_schema(Expansion *expansion, const json_t *schema) {
    Compiler *compiler = expansion->compiler;
    if (!json_is_object(schema))
        return refuse(compiler, schema, NULL, "must be an object or a boolean");
    if (expansion->depth >= MAX_SCHEMA_DEPTH)
        return refuse(compiler, schema, NULL, "is nested too deeply");
    for (const char *const *keyword = (const char *[]){"anyOf", "oneOf", NULL}; *keyword; keyword++)
        if (json_array_size(json_member(schema, *keyword)) > MAX_ALTERNATIVES)
            return refuse(compiler, schema, *keyword, "it has more than %d alternatives", MAX_ALTERNATIVES);
    budget_spend(compiler->budget, SCHEMA_COST);
    return schema_check_budget(compiler, schema, NULL) &&
           schema_check_keywords(compiler, schema, expansion->reading);
}

static bool visit(Expansion *expansion, const json_t *schema, int32_t parent) {
    if (json_is_false(schema))
        expansion->so_far.types = 0;
    if (!budget_spend(expansion->compiler->budget, 1) || json_is_boolean(schema))
        return schema_check_budget(expansion->compiler, NULL, NULL);
    if (!check_schema(expansion, schema))
        return false;
    note_suspect(expansion, schema);
    schema = schema_rewrite(expansion->compiler, schema);
    if (was_visited(expansion, schema, parent))
        return true;
    schemas_append(&expansion->visited, schema);
    int_list_append(&expansion->parents, parent);
    expansion->depth++;
    bool is_taken = take_keywords(expansion, schema, expansion->visited.count - 1);
    expansion->depth--;
    return is_taken;
}

static void add_case(Expansion *expansion) {
    const Demand *demand = &expansion->so_far.demand;
    Case plain = {.types = expansion->so_far.types};
    for (size_t i = 0; i < demand->schemas.count; i++)
        schemas_append(&plain.demand.schemas, demand->schemas.items[i]);
    int_list_extend(&plain.demand.denied, demand->denied.items, demand->denied.count);
    int_list_sort(&plain.demand.denied);
    budget_spend(expansion->compiler->budget, 64 + 8 * (demand->schemas.count + demand->denied.count));
    expansion->has_denials |= demand->denied.count > 0;
    cases_append(expansion->cases, plain);
}

/* Ends a case whose schemas from `first` on leave no object. Otherwise n conditions on one property would
 * make 2^n cases. */
static void drop_contradiction(Expansion *expansion, size_t first) {
    Case *plain = &expansion->so_far;
    const Schemas *schemas = &plain->demand.schemas;
    for (size_t i = first; i < schemas->count && plain->types == TYPE_OBJECT; i++)
        for (size_t j = 0; j < first && budget_spend(expansion->compiler->budget, 8); j++)
            if (schema_excludes_objects(expansion->compiler, schemas->items[j], schemas->items[i], 0))
                plain->types = 0;
}

/* Tries each alternative of the choices from `next` on. */
static bool choose(Expansion *expansion, size_t next) {
    if (expansion->so_far.types == 0)
        return true;
    if (next == expansion->choices.count) {
        add_case(expansion);
        return true;
    }
    const Expansion before = *expansion;
    int32_t owner = expansion->choices.items[next];
    const json_t *options = json_member(expansion->visited.items[owner], "anyOf");
    if (++expansion->depth > MAX_SCHEMA_DEPTH)
        return refuse(expansion->compiler, expansion->visited.items[owner], NULL, "is nested too deeply");
    for (size_t i = 0; i < json_array_size(options); i++) {
        if (!visit(expansion, json_array_get(options, i), owner))
            return false;
        drop_contradiction(expansion, before.so_far.demand.schemas.count);
        if (!choose(expansion, next + 1))
            return false;
        expansion->so_far.types = before.so_far.types;
        expansion->so_far.demand.schemas.count = before.so_far.demand.schemas.count;
        expansion->so_far.demand.denied.count = before.so_far.demand.denied.count;
        expansion->visited.count = expansion->parents.count = before.visited.count;
        expansion->choices.count = before.choices.count;
    }
    expansion->depth--;
    return true;
}

static bool expand(Compiler *compiler, const Demand *demand, Reading reading, Cases *cases,
                   Suspect *suspect) {
    Expansion expansion = {
        .compiler = compiler, .reading = reading, .cases = cases, .so_far.types = TYPE_ANY};
    int_list_extend(&expansion.so_far.demand.denied, demand->denied.items, demand->denied.count);
    bool is_expanded = true;
    for (size_t i = 0; i < demand->schemas.count && is_expanded; i++)
        is_expanded = visit(&expansion, demand->schemas.items[i], NO_VISIT);
    is_expanded = is_expanded && choose(&expansion, 0);
    if (suspect && expansion.has_denials)
        *suspect = expansion.suspect;
    demand_free(&expansion.so_far.demand);
    schemas_free(&expansion.visited);
    int_list_free(&expansion.parents);
    int_list_free(&expansion.choices);
    return is_expanded;
}

bool schema_expand(Compiler *compiler, const Demand *demand, Cases *cases, Suspect *suspect) {
    return expand(compiler, demand, READ_STRICTLY, cases, suspect);
}

/* ---- Vetoes */

static bool expand_group(Compiler *compiler, int32_t group) {
    if (compiler->vetoes[group])
        return true;
    size_t size;
    const json_t *const *schemas = interner_key(&compiler->groups, group, &size);
    AUTO_DEMAND demand = {0};
    for (size_t i = 0; i < size / sizeof(json_t *); i++)
        schemas_append(&demand.schemas, schemas[i]);
    Cases *cases = compiler->vetoes[group] = allocate(1, sizeof *cases);
    return expand(compiler, &demand, READ_LOOSELY, cases, NULL);
}

bool schema_find_vetoes(Compiler *compiler, const Case *plain, int types, Cases *vetoes) {
    for (size_t i = 0; i < plain->demand.denied.count; i++) {
        int32_t group = plain->demand.denied.items[i];
        if (!expand_group(compiler, group))
            return false;
        const Cases *cases = compiler->vetoes[group];
        budget_spend(compiler->budget, 4 * (1 + cases->count));
        for (size_t j = 0; j < cases->count && !budget_is_spent(compiler->budget); j++)
            if (cases->items[j].types & types)
                cases_append(vetoes, cases->items[j]);
    }
    return schema_check_budget(compiler, NULL, NULL);
}

bool schema_check_vetoes(Compiler *compiler, const Case *plain, size_t count) {
    const Schemas *schemas = &plain->demand.schemas;
    return count <= MAX_VETOES || refuse(compiler, schemas->count > 0 ? schemas->items[0] : NULL, NULL,
                                         "overlaps more than %d schemas that it must not match", MAX_VETOES);
}
