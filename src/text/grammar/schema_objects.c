/* The keywords of objects.
 *
 * The named properties come in a fixed order, and each is written or left out. A Stage between two of them
 * remembers what still matters: how many were written, and which vetoes the object has yet to fail. It fails
 * one by lacking a property that the veto requires, or by a value that the veto does not allow. */
#include <stdlib.h>

#include "text/grammar/schema.h"

enum {
    MAX_SINGLE_DENIALS = 4,
    MAX_WAYS = MAX_SINGLE_DENIALS + 2,
    STAGE_COST = 32,
    NO_STAGE = -1,
};

typedef uint64_t VetoSet;

/* A way to write a property. */
typedef struct Way {
    Rule member;
    VetoSet fails;
} Way;

typedef struct Property {
    const char *name;
    bool is_required;
    Demand value;
    VetoSet absence_fails;
    Way ways[MAX_WAYS]; /* the first is any valid value */
    int way_count;
    VetoSet rest_can_fail; /* this property and those after it */
} Property;

typedef struct Object {
    const Schemas *schemas;
    json_t *names; /* in order, with whether each is required */
    Property *properties;
    size_t count;
    Cases vetoes;
    Rule other; /* a member whose key is not named, or NEVER */
    Range size; /* with the ends that cannot matter at 0 and UNBOUNDED */
} Object;

static void object_free(Object *object) {
    for (size_t i = 0; i < object->count; i++)
        demand_free(&object->properties[i].value);
    free(object->properties);
    json_decref(object->names);
    vetoes_free(&object->vetoes);
}

/* ---- Names */

/* Adds the properties in order, then required names that are none. */
static bool list_names(Compiler *compiler, const Schemas *schemas, bool are_binding, json_t *names) {
    const char *name;
    json_t *value;
    size_t index;
    for (size_t i = 0; i < schemas->count; i++)
        json_object_foreach (json_member(schemas->items[i], "properties"), name, value)
            if (budget_spend(compiler->budget, 32 + strlen(name)) && !json_object_get(names, name))
                json_object_set_new(names, name, json_false());
    for (size_t i = 0; i < schemas->count; i++) {
        const json_t *required = json_member(schemas->items[i], "required");
        json_array_foreach (required, index, value) {
            name = json_string_value(value);
            if (!name || strlen(name) != json_string_length(value))
                return refuse(compiler, schemas->items[i], "required", "it must be a list of names");
            if (budget_spend(compiler->budget, 32 + strlen(name)) &&
                (are_binding || !json_object_get(names, name)))
                json_object_set_new(names, name, json_boolean(are_binding));
        }
        if (!schema_check_budget(compiler, schemas->items[i], "properties"))
            return false;
    }
    return true;
}

static bool list_properties(Compiler *compiler, Object *object) {
    if (!list_names(compiler, object->schemas, true, object->names))
        return false;
    /* What a veto names must not be written unawares, as one of the other keys. */
    for (size_t i = 0; i < object->vetoes.count && schema_wants_other_keys(object->schemas); i++)
        if (!list_names(compiler, &object->vetoes.items[i].demand.schemas, false, object->names))
            return false;

    object->properties = allocate(json_object_size(object->names), sizeof(Property));
    const char *name;
    json_t *is_required;
    json_object_foreach (object->names, name, is_required) {
        Property *property = &object->properties[object->count++];
        *property = (Property){.name = name, .is_required = json_is_true(is_required)};
        if (!schema_for_key(compiler, object->schemas, name, &property->value.schemas))
            return false;
    }
    return true;
}

/* ---- Vetoes */

static bool excludes_some(Compiler *compiler, const Schemas *ours, const Schemas *theirs) {
    for (size_t j = 0; j < theirs->count; j++) {
        if (json_is_false(theirs->items[j]))
            return true;
        for (size_t i = 0; i < ours->count; i++)
            if (schema_excludes(compiler, ours->items[i], theirs->items[j], 0))
                return true;
    }
    return false;
}

/* Whether every object that can be written fails the veto. */
static bool is_moot(Compiler *compiler, const Object *object, const Schemas *veto, bool *moot) {
    json_auto_t *names = json_object();
    if (!list_names(compiler, veto, true, names))
        return false;
    const char *name;
    json_t *is_required;
    *moot = false;
    json_object_foreach (names, name, is_required)
        *moot |= json_is_true(is_required) && !json_object_get(object->names, name);
    for (size_t i = 0; i < object->count && !*moot; i++) {
        const Property *property = &object->properties[i];
        AUTO_SCHEMAS theirs = {0};
        if (property->is_required && !schema_for_key(compiler, veto, property->name, &theirs))
            return false;
        *moot = excludes_some(compiler, &property->value.schemas, &theirs);
    }
    return true;
}

static bool drop_moot_vetoes(Compiler *compiler, Object *object) {
    size_t kept = 0;
    for (size_t i = 0; i < object->vetoes.count; i++) {
        bool moot;
        if (!is_moot(compiler, object, &object->vetoes.items[i].demand.schemas, &moot))
            return false;
        if (!moot)
            object->vetoes.items[kept++] = object->vetoes.items[i];
    }
    object->vetoes.count = kept;
    return true;
}

static bool requires(Compiler *compiler, const Schemas *schemas, const char *name) {
    for (size_t i = 0; i < schemas->count; i++) {
        const json_t *required = json_member(schemas->items[i], "required");
        for (size_t j = 0; j < json_array_size(required) && budget_spend(compiler->budget, 2); j++)
            if (strcmp(json_string_value(json_array_get(required, j)), name) == 0)
                return true;
    }
    return false;
}

static bool demands_no_more(Compiler *compiler, const Schemas *theirs, const Schemas *ours) {
    size_t shared = 0;
    for (size_t j = 0; j < theirs->count; j++) {
        bool is_shared = false;
        for (size_t i = 0; i < ours->count && !is_shared; i++)
            is_shared = ours->items[i] == theirs->items[j] ||
                        schema_values_equal(ours->items[i], theirs->items[j], compiler->budget);
        shared += is_shared;
    }
    return shared == theirs->count;
}

/* ---- The ways to write a property */

/* With a value that fails each of the groups. */
static bool compile_way(Compiler *compiler, const Property *property, Rule key, IntList groups, Way *way) {
    Rule value;
    if (!schema_compile(compiler, &(Demand){property->value.schemas, groups}, &value))
        return false;
    way->member = grammar_member(compiler->grammar, key, value);
    return true;
}

/* Any value; one that fails all the vetoes that it can; and if those are few, one that fails each. */
static bool find_ways(Compiler *compiler, const Object *object, Property *property) {
    Rule key = notation_named_key_rest(compiler->grammar, property->name);
    Way *plain = &property->ways[property->way_count++], all = {0};
    if (!compile_way(compiler, property, key, (IntList){0}, plain))
        return false;
    AUTO_INTS groups = {0};
    for (size_t i = 0; i < object->vetoes.count; i++) {
        const Schemas *veto = &object->vetoes.items[i].demand.schemas;
        Way single = {.fails = (VetoSet)1 << i};
        AUTO_SCHEMAS theirs = {0};
        if (!schema_for_key(compiler, veto, property->name, &theirs))
            return false;
        property->absence_fails |= requires(compiler, veto, property->name) ? single.fails : 0;
        plain->fails |= excludes_some(compiler, &property->value.schemas, &theirs) ? single.fails : 0;
        if (plain->fails & single.fails || demands_no_more(compiler, &theirs, &property->value.schemas))
            continue;
        int32_t group = schema_group(compiler, &theirs);
        if (!compile_way(compiler, property, key, (IntList){&group, 1, 1}, &single))
            return false;
        if (!compiler->grammar->definitions[single.member].productive)
            continue;
        int_list_append(&groups, group);
        all.fails |= single.fails;
        if (groups.count <= MAX_SINGLE_DENIALS)
            property->ways[property->way_count++] = single;
    }
    if (groups.count <= 1)
        return true;
    property->way_count = groups.count <= MAX_SINGLE_DENIALS ? property->way_count : 1;
    int_list_sort(&groups);
    property->ways[property->way_count] = all;
    return compile_way(compiler, property, key, groups, &property->ways[property->way_count++]);
}

static bool compile_members(Compiler *compiler, Object *object) {
    AUTO_STRINGS keys = {0};
    bool wants_others = schema_wants_other_keys(object->schemas);
    bool limits_keys = schemas_having(object->schemas, "propertyNames") != NULL;
    if ((wants_others || limits_keys) && !schema_allowed_keys(compiler, object->schemas, &keys))
        return false;
    for (size_t i = 0; i < object->count; i++) {
        Property *property = &object->properties[i];
        if (limits_keys && !strings_include(&keys, span_of_string(property->name)))
            schemas_add(compiler, &property->value.schemas, json_false());
        if (!find_ways(compiler, object, property))
            return false;
    }
    VetoSet can_fail = 0;
    for (size_t i = object->count; i-- > 0;) {
        Property *property = &object->properties[i];
        can_fail |= property->is_required ? 0 : property->absence_fails;
        for (int way = 0; way < property->way_count; way++)
            can_fail |= property->ways[way].fails;
        property->rest_can_fail = can_fail;
    }
    return !wants_others ||
           schema_other_member(compiler, object->schemas, &keys, object->names, &object->other);
}

/* Other keys may repeat each other, so only the first of them counts towards a least size. */
static bool read_size(Compiler *compiler, Object *object) {
    size_t required = 0;
    for (size_t i = 0; i < object->count; i++)
        required += object->properties[i].is_required;
    if (object->count - required > MAX_ALTERNATIVES)
        return refuse(compiler, schemas_having(object->schemas, "properties"), "properties",
                      "more than %d of them are optional", MAX_ALTERNATIVES);
    Range *size = &object->size;
    *size = schemas_counts(object->schemas, "minProperties", "maxProperties");
    if (object->other != NEVER && (size_t)size->low > object->count + 1)
        return refuse(compiler, schemas_having(object->schemas, "minProperties"), "minProperties",
                      "it can be enforced only up to one more than the named properties");
    size->low = (size_t)size->low <= required ? 0 : size->low;
    size->high = object->other == NEVER && (size_t)size->high >= object->count ? UNBOUNDED : size->high;
    return true;
}

/* ---- Stages */

/* It has no padding: it is compared as bytes. */
typedef struct Stage {
    VetoSet vetoes; /* not yet failed */
    int32_t index;  /* of the next property */
    int32_t size;   /* while it matters */
} Stage;

/* The stage after a property is left out (way -1) or written, or NO_STAGE if there is no point in that. */
static int32_t next_stage(const Object *object, Interner *stages, Stage stage, int way) {
    const Property *property = &object->properties[stage.index++];
    if (way < 0 && property->is_required)
        return NO_STAGE;
    stage.vetoes &= ~(way < 0 ? property->absence_fails : property->ways[0].fails);
    if (way > 0 && !(stage.vetoes & property->ways[way].fails))
        return NO_STAGE;
    if (way >= 0) {
        stage.vetoes &= ~property->ways[way].fails;
        stage.size += stage.size < object->size.low || object->size.high != UNBOUNDED;
    }
    VetoSet can_fail = (size_t)stage.index < object->count ? property[1].rest_can_fail : 0;
    if (stage.vetoes & ~can_fail || stage.size > object->size.high)
        return NO_STAGE;
    return interner_add(stages, &stage, sizeof stage);
}

static Stage stage_at(const Interner *stages, size_t number) {
    size_t size;
    return *(const Stage *)interner_key(stages, number, &size);
}

static ObjectRest rest_after_names(Grammar *grammar, const Object *object, Stage stage) {
    if (stage.vetoes || stage.size + 1 < object->size.low)
        return (ObjectRest){NEVER, false};
    int32_t most = object->size.high == UNBOUNDED ? UNBOUNDED : object->size.high - stage.size;
    return (ObjectRest){grammar_last_members(grammar, object->other, most), stage.size >= object->size.low};
}

static ObjectRest rest_from(Grammar *grammar, const Object *object, Interner *stages, Stage stage,
                            const ObjectRest *rests) {
    const Property *property = &object->properties[stage.index];
    Rule options[MAX_WAYS + 1];
    size_t count = 0;
    for (int way = 0; way < property->way_count; way++) {
        int32_t next = next_stage(object, stages, stage, way);
        if (next != NO_STAGE)
            options[count++] = grammar_member_before(grammar, property->ways[way].member, rests[next]);
    }
    int32_t without = next_stage(object, stages, stage, -1);
    if (without != NO_STAGE)
        options[count++] = rests[without].members;
    return (ObjectRest){grammar_choice(grammar, options, count),
                        without != NO_STAGE && rests[without].may_end};
}

/* Stages are found from the front, so each leads only to later ones, and rules are made from the back. */
static Rule compile_stages(Compiler *compiler, const Object *object) {
    CLEANUP(interner_free) Interner stages = {0};
    Stage first = {.vetoes =
                       object->vetoes.count == 0 ? 0 : UINT64_MAX >> (MAX_VETOES - object->vetoes.count)};
    interner_add(&stages, &first, sizeof first);
    for (size_t i = 0; i < interner_count(&stages) && budget_spend(compiler->budget, STAGE_COST); i++) {
        Stage stage = stage_at(&stages, i);
        for (int way = -1;
             (size_t)stage.index < object->count && way < object->properties[stage.index].way_count; way++)
            next_stage(object, &stages, stage, way);
    }
    AUTO_FREE ObjectRest *rests = allocate(interner_count(&stages), sizeof *rests);
    for (size_t i = interner_count(&stages); i-- > 0 && !budget_is_spent(compiler->budget);) {
        Stage stage = stage_at(&stages, i);
        rests[i] = (size_t)stage.index == object->count
                       ? rest_after_names(compiler->grammar, object, stage)
                       : rest_from(compiler->grammar, object, &stages, stage, rests);
    }
    return grammar_object(compiler->grammar, rests[0]);
}

bool schema_object(Compiler *compiler, const Case *plain, Rule *rule) {
    CLEANUP(object_free) Object object = {.schemas = &plain->demand.schemas, .names = json_object()};
    if (!schema_find_vetoes(compiler, plain, TYPE_OBJECT, &object.vetoes) ||
        !list_properties(compiler, &object) || !drop_moot_vetoes(compiler, &object) ||
        !schema_check_vetoes(compiler, plain, object.vetoes.count) || !compile_members(compiler, &object) ||
        !read_size(compiler, &object))
        return false;
    *rule = compile_stages(compiler, &object);
    return true;
}
