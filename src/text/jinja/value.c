/* Making values, checking their types, and looking at them as truths and collections. */
#include "text/jinja/value.h"

const char *jinja_type_name(Value value) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_REAL] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_VIEW] = "a range or view",
        [VALUE_GENERATOR] = "a generator",
        [VALUE_DICT] = "a mapping",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_BUILTIN] = "a function",
    };
    return names[value.kind];
}

void jinja_require_defined(Run *run, Value value) {
    if (value.kind == VALUE_UNDEFINED)
        jinja_raise(run, "'%.*s' is undefined", SHOW(value.text));
}

void jinja_raise_type(Run *run, const char *expected, Value found) {
    jinja_require_defined(run, found);
    jinja_raise(run, "expected %s, not %s", expected, jinja_type_name(found));
}

int64_t jinja_integer(Run *run, Value value) {
    if (!value_is_whole(value))
        jinja_raise_type(run, "an integer", value);
    return value.integer;
}

double jinja_real(Run *run, Value value) {
    if (!value_is_number(value))
        jinja_raise_type(run, "a number", value);
    return value.kind == VALUE_REAL ? value.real : (double)value.integer;
}

Text jinja_string(Run *run, Value value) {
    if (value.kind != VALUE_STRING)
        jinja_raise_type(run, "a string", value);
    return value.text;
}

static Value from_array(Run *run, const json_t *array) {
    size_t count = json_array_size(array);
    Value *items = jinja_allocate(run, count, sizeof *items);
    for (size_t i = 0; i < count; i++)
        items[i] = jinja_from_json(run, json_array_get(array, i));
    return value_list(VALUE_LIST, (List){items, count});
}

static Value from_object(Run *run, const json_t *json) {
    json_t *object = (json_t *)json; /* jansson's iterators only read, but are not declared so */
    Value result = jinja_dict_new(run);
    Dict *dict = result.dict;
    dict->capacity = json_object_size(object);
    dict->entries = jinja_allocate(run, dict->capacity, sizeof *dict->entries);
    for (void *member = json_object_iter(object); member; member = json_object_iter_next(object, member)) {
        Value key = value_string(text_of(json_object_iter_key(member)));
        dict->entries[dict->count++] = (Entry){key, jinja_from_json(run, json_object_iter_value(member))};
    }
    return result;
}

Value jinja_from_json(Run *run, const json_t *json) {
    if (!json || json_is_null(json))
        return NONE;
    if (json_is_boolean(json))
        return value_boolean(json_is_true(json));
    if (json_is_integer(json))
        return value_integer(json_integer_value(json));
    if (json_is_real(json))
        return value_real(json_real_value(json));
    if (json_is_string(json))
        return value_string((Text){json_string_value(json), json_string_length(json)});
    jinja_descend(run);
    Value result = json_is_array(json) ? from_array(run, json) : from_object(run, json);
    jinja_ascend(run);
    return result;
}

void jinja_append(Run *run, Value *list, Value item) {
    List *old = &list->list;
    old->items = jinja_extend(run, &list->room, old->items, old->count * sizeof item, &item, sizeof item);
    old->count++;
}

Value jinja_pair(Run *run, Value first, Value second) {
    Value items[] = {first, second};
    return value_list(VALUE_TUPLE, (List){jinja_copy(run, items, sizeof items), 2});
}

Value jinja_dict_new(Run *run) {
    return (Value){.kind = VALUE_DICT, .dict = NEW(run, Dict, 0)};
}

static Entry *find_entry(Run *run, const Dict *dict, Value key) {
    for (size_t i = 0; i < dict->count; i++)
        if (jinja_equal(run, dict->entries[i].key, key))
            return &dict->entries[i];
    return NULL;
}

Value jinja_dict_get(Run *run, const Dict *dict, Value key) {
    const Entry *entry = find_entry(run, dict, key);
    return entry ? entry->value : ABSENT;
}

void jinja_dict_set(Run *run, Dict *dict, Value key, Value value) {
    if (key.kind == VALUE_LIST || key.kind == VALUE_DICT)
        jinja_raise(run, "%s cannot be a key", jinja_type_name(key));
    Entry *entry = find_entry(run, dict, key);
    if (entry) {
        entry->value = value;
        return;
    }
    if (dict->count == dict->capacity) {
        dict->capacity = 2 * dict->capacity + 4;
        Entry *entries = jinja_allocate(run, dict->capacity, sizeof *entries);
        for (size_t i = 0; i < dict->count; i++)
            entries[i] = dict->entries[i];
        dict->entries = entries;
    }
    dict->entries[dict->count++] = (Entry){key, value};
}

List jinja_dict_pairs(Run *run, const Dict *dict) {
    Value pairs = value_empty(VALUE_LIST);
    for (size_t i = 0; i < dict->count; i++)
        jinja_append(run, &pairs, jinja_pair(run, dict->entries[i].key, dict->entries[i].value));
    return pairs.list;
}

bool jinja_is_true(Value value) {
    switch (value.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
        return value.integer != 0;
    case VALUE_REAL:
        return value.real != 0;
    case VALUE_STRING:
        return value.text.length > 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_VIEW:
        return value.list.count > 0;
    case VALUE_DICT:
        return value.dict->count > 0;
    case VALUE_GENERATOR:
    case VALUE_NAMESPACE:
    case VALUE_LOOP:
    case VALUE_MACRO:
    case VALUE_BUILTIN:
        break;
    }
    return true;
}

size_t jinja_length(Run *run, Value value) {
    switch (value.kind) {
    case VALUE_UNDEFINED:
        return 0;
    case VALUE_STRING:
        return jinja_count_characters(run, value.text);
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_VIEW:
        return value.list.count;
    case VALUE_DICT:
        return value.dict->count;
    case VALUE_LOOP:
        return value.loop->items.count;
    case VALUE_ABSENT:
    case VALUE_NONE:
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
    case VALUE_REAL:
    case VALUE_GENERATOR:
    case VALUE_NAMESPACE:
    case VALUE_MACRO:
    case VALUE_BUILTIN:
        break;
    }
    jinja_raise(run, "%s has no length", jinja_type_name(value));
}

List jinja_items(Run *run, Value value) {
    if (value_has_items(value))
        return value.list;
    if (value.kind != VALUE_UNDEFINED && value.kind != VALUE_STRING && value.kind != VALUE_DICT)
        jinja_raise(run, "%s is not iterable", jinja_type_name(value));

    size_t count = jinja_length(run, value);
    Value *items = jinja_allocate(run, count, sizeof *items);
    jinja_spend(run, count);
    for (size_t i = 0, at = 0; i < count; i++) {
        size_t start = at;
        if (value.kind == VALUE_DICT) {
            items[i] = value.dict->entries[i].key;
        } else {
            jinja_next_character(value.text, &at);
            items[i] = value_string(text_range(value.text, start, at));
        }
    }
    return (List){items, count};
}
