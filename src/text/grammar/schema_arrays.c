/* The keywords of arrays. */
#include "text/grammar/schema.h"

/* Before the draft of 2020, a list in "items" was the prefix. */
static const json_t *prefix_of(const json_t *schema) {
    const json_t *items = json_member(schema, "items");
    return json_is_array(items) ? items : json_member(schema, "prefixItems");
}

static size_t prefix_length(const Schemas *array) {
    size_t length = 0;
    for (size_t i = 0; i < array->count; i++)
        length = MAX(length, json_array_size(prefix_of(array->items[i])));
    return length;
}

static void add_item_schemas(Compiler *compiler, const Schemas *array, size_t index, Schemas *item) {
    for (size_t i = 0; i < array->count && budget_spend(compiler->budget, 8); i++) {
        const json_t *schema = array->items[i], *own = json_array_get(prefix_of(schema), index);
        const char *rest = json_is_array(json_member(schema, "items")) ? "additionalItems" : "items";
        schemas_add(compiler, item, own ? own : json_member(schema, rest));
    }
}

/* ---- Items that all differ. Only what has one spelling for each value can be told apart. */

static bool add_plain_values(Compiler *compiler, const Case *plain, Automaton *texts) {
    static const char one_spelling[] =
        "^(null|true|false|[\"<][^]*|0|-?[1-9]\\d*|-?\\d{1,9}\\.\\d{0,5}[1-9])$";
    Budget *budget = compiler->budget;
    int types = schema_case_types(plain);
    AUTO_AUTOMATON more = {0};
    json_auto_t *values = json_array();
    if (schemas_with_list(&plain->demand.schemas)) {
        if (!schema_listed_values(compiler, plain, values))
            return false;
    } else {
        if (types & TYPE_NUMBER && !schema_numbers(compiler, plain, &more))
            return false;
        json_t *const words[] = {json_null(), json_true(), json_false()};
        for (size_t i = 0; i < COUNT_OF(words) && plain->demand.denied.count == 0; i++)
            if (schema_type_of(words[i]) & types)
                json_array_append(values, words[i]);
    }
    Automaton spellings = automaton_of_spellings(compiler->grammar, values);
    if (more.nodes)
        automaton_unite(&spellings, automaton_take(&more), budget);
    automaton_intersect(&spellings, automaton_of_known_regex(one_spelling, budget), budget);
    automaton_unite(texts, spellings, budget);
    return true;
}

static bool compile_distinct_item(Compiler *compiler, const Schemas *array, const json_t *blamed,
                                  Rule *rule) {
    AUTO_DEMAND item = {0};
    AUTO_CASES cases = {0};
    add_item_schemas(compiler, array, 0, &item.schemas);
    if (!schema_expand(compiler, &item, &cases, NULL))
        return false;
    bool has_free_strings = false, has_containers = prefix_length(array) > 0;
    for (size_t i = 0; i < cases.count; i++) {
        int types = schema_case_types(&cases.items[i]);
        has_free_strings |= types & TYPE_STRING && !schemas_with_list(&cases.items[i].demand.schemas);
        has_containers |= types != TYPE_ANY && types & (TYPE_ARRAY | TYPE_OBJECT);
    }
    if (has_containers)
        return refuse(compiler, blamed, "uniqueItems",
                      "it cannot be enforced for arrays, objects or a prefix of items");

    if (has_free_strings) {
        AUTO_STRINGS strings = {0};
        if (!schema_strings_of_cases(compiler, &cases, &strings))
            return false;
        *rule = notation_string_rest(compiler->grammar, &strings.automaton, strings.max_length,
                                     strings.any_characters);
        return true;
    }
    AUTO_AUTOMATON texts = automaton_of_list(NULL, compiler->budget);
    for (size_t i = 0; i < cases.count; i++)
        if (!add_plain_values(compiler, &cases.items[i], &texts))
            return false;
    *rule = notation_spelt(compiler->grammar, &texts);
    return true;
}

/* ---- Arrays */

/* One way to fail every veto so far. */
typedef struct Shape {
    const Schemas *array;
    const json_t *unique; /* a schema with uniqueItems, or NULL */
    const Cases *vetoes;
    IntList denials; /* pairs: an item's index, and a group that it fails */
    IntList options; /* the rules of the ways that are finished */
} Shape;

static bool add_option(Compiler *compiler, Shape *shape, Range length) {
    Rule item;
    if (shape->unique && length.high > 1) {
        if (!compile_distinct_item(compiler, shape->array, shape->unique, &item))
            return false;
        int_list_append(&shape->options, grammar_distinct_array(compiler->grammar, item, length));
        return true;
    }
    size_t count = prefix_length(shape->array);
    for (size_t i = 0; i < shape->denials.count; i += 2)
        count = MAX(count, (size_t)shape->denials.items[i] + 1);
    AUTO_INTS prefix = {0};
    for (size_t index = 0; index <= count; index++) {
        AUTO_DEMAND demand = {0};
        add_item_schemas(compiler, shape->array, index, &demand.schemas);
        for (size_t i = 0; i < shape->denials.count; i += 2)
            if ((size_t)shape->denials.items[i] == index)
                int_list_append(&demand.denied, shape->denials.items[i + 1]);
        if (!schema_compile(compiler, &demand, &item))
            return false;
        if (index < count)
            int_list_append(&prefix, item);
    }
    int_list_append(&shape->options, grammar_array(compiler->grammar, &prefix, item, length));
    return true;
}

/* An array fails a veto by its length, or by one of its first items. */
static bool avoid_vetoes(Compiler *compiler, Shape *shape, size_t next, Range length) {
    if (!budget_spend(compiler->budget, 64) || length.low > length.high)
        return schema_check_budget(compiler, NULL, NULL);
    if (next == shape->vetoes->count)
        return add_option(compiler, shape, length);
    const Schemas *veto = &shape->vetoes->items[next].demand.schemas;
    Range vetoed = schemas_counts(veto, "minItems", "maxItems");
    if (!avoid_vetoes(compiler, shape, next + 1, (Range){length.low, MIN(length.high, vetoed.low - 1)}) ||
        (vetoed.high < UNBOUNDED - 1 &&
         !avoid_vetoes(compiler, shape, next + 1, (Range){MAX(length.low, vetoed.high + 1), length.high})))
        return false;

    length = (Range){MAX(length.low, vetoed.low),
                     MIN(length.high, shape->unique ? MIN(vetoed.high, 1) : vetoed.high)};
    size_t last = MAX(prefix_length(veto), prefix_length(shape->array));
    for (size_t index = 0; index <= last && !budget_is_spent(compiler->budget); index++) {
        AUTO_SCHEMAS item = {0};
        add_item_schemas(compiler, veto, index, &item);
        if (item.count == 0)
            continue;
        int_list_extend(&shape->denials, (int32_t[]){index, schema_group(compiler, &item)}, 2);
        if (!avoid_vetoes(compiler, shape, next + 1,
                          (Range){MAX(length.low, (int32_t)index + 1), length.high}))
            return false;
        shape->denials.count -= 2;
    }
    return true;
}

bool schema_array(Compiler *compiler, const Case *plain, Rule *rule) {
    AUTO_VETOES vetoes = {0};
    Shape shape = {.array = &plain->demand.schemas, .vetoes = &vetoes};
    for (size_t i = 0; i < shape.array->count; i++) {
        const json_t *schema = shape.array->items[i];
        if (json_is_array(json_member(schema, "items")) && json_member(schema, "prefixItems"))
            return refuse(compiler, schema, "items", "beside \"prefixItems\", it must be one schema");
        if (json_is_true(json_member(schema, "uniqueItems")))
            shape.unique = schema;
    }
    if (!schema_find_vetoes(compiler, plain, TYPE_ARRAY, &vetoes) ||
        !schema_check_vetoes(compiler, plain, vetoes.count))
        return false;
    bool is_compiled = avoid_vetoes(compiler, &shape, 0, schemas_counts(shape.array, "minItems", "maxItems"));
    *rule = grammar_choice(compiler->grammar, shape.options.items, shape.options.count);
    int_list_free(&shape.denials);
    int_list_free(&shape.options);
    return is_compiled;
}
