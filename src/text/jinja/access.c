/* Attributes, subscripts and slices. Jinja tries `a.b` as an attribute and then as a key, and `a['b']` the
 * other way round. So `schema.items` is the method even where a JSON schema has such a key. */
#include "text/jinja/builtin.h"

static Value loop_attribute(const Loop *loop, Text name) {
    int64_t index = (int64_t)loop->index, count = (int64_t)loop->items.count;
    const struct {
        const char *name;
        int64_t value;
    } numbers[] = {
        {"index0", index},           {"index", index + 1},
        {"length", count},           {"revindex0", count - index - 1},
        {"revindex", count - index}, {"depth", loop->depth},
        {"depth0", loop->depth - 1},
    };
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (text_is(name, numbers[i].name))
            return value_integer(numbers[i].value);
    if (text_is(name, "first"))
        return value_boolean(index == 0);
    if (text_is(name, "last"))
        return value_boolean(index == count - 1);
    if (text_is(name, "previtem") && index > 0)
        return loop->items.items[index - 1];
    if (text_is(name, "nextitem") && index < count - 1)
        return loop->items.items[index + 1];
    return ABSENT;
}

static Value own_attribute(Run *run, Value object, Text name) {
    const Builtin *method = jinja_find_method(object.kind, name);
    if (method)
        return (Value){.kind = VALUE_BUILTIN, .builtin = {method, jinja_copy(run, &object, sizeof object)}};
    if (object.kind == VALUE_LOOP)
        return loop_attribute(object.loop, name);
    if (object.kind == VALUE_NAMESPACE)
        return jinja_dict_get(run, object.dict, value_string(name));
    return ABSENT;
}

static bool is_indexable(Value object) {
    return object.kind == VALUE_STRING || (value_has_items(object) && object.kind != VALUE_GENERATOR);
}

/* `count` characters or items from `first` on, without copying. */
static Value part_of(Run *run, Value object, size_t first, size_t count) {
    if (object.kind == VALUE_STRING) {
        object.text = text_from(object.text, jinja_character_offset(run, object.text, first));
        object.text.length = jinja_character_offset(run, object.text, count);
    } else {
        object.list = (List){object.list.items + first, count};
    }
    return object;
}

static Value own_item(Run *run, Value object, Value key) {
    if (object.kind == VALUE_DICT)
        return jinja_dict_get(run, object.dict, key);
    if (!is_indexable(object) || !value_is_whole(key))
        return ABSENT;
    int64_t length = (int64_t)jinja_length(run, object);
    int64_t index = key.integer < 0 ? key.integer + length : key.integer;
    if (index < 0 || index >= length)
        return ABSENT;
    return object.kind == VALUE_STRING ? part_of(run, object, index, 1) : object.list.items[index];
}

Value jinja_attribute(Run *run, Value object, Text name) {
    jinja_require_defined(run, object);
    Value found = own_attribute(run, object, name);
    if (found.kind == VALUE_ABSENT)
        found = own_item(run, object, value_string(name));
    return value_or(found, value_undefined(name));
}

Value jinja_subscript(Run *run, Value object, Value key) {
    jinja_require_defined(run, object);
    Value found = own_item(run, object, key);
    if (found.kind == VALUE_ABSENT && key.kind == VALUE_STRING)
        found = own_attribute(run, object, key.text);
    return found.kind == VALUE_ABSENT ? value_undefined(jinja_to_text(run, key)) : found;
}

/* Counts a negative bound from the end, and keeps the result between `low` and `low + length`. */
static int64_t slice_bound(Run *run, Value bound, int64_t length, int64_t low, int64_t fallback) {
    if (!value_is_given(bound))
        return fallback;
    int64_t index = jinja_integer(run, bound);
    if (index < 0)
        index += length;
    return MAX(low, MIN(index, low + length));
}

Value jinja_slice(Run *run, Value object, Value start, Value stop, Value step) {
    if (!is_indexable(object))
        jinja_raise_type(run, "a string or list to slice", object);
    int64_t length = (int64_t)jinja_length(run, object);
    int64_t stride = value_is_given(step) ? jinja_integer(run, step) : 1;
    if (stride == 0)
        jinja_raise(run, "a slice's step cannot be zero");
    stride = MAX(-length - 1, MIN(stride, length + 1));
    bool forward = stride > 0;
    int64_t from = slice_bound(run, start, length, forward ? 0 : -1, forward ? 0 : length - 1);
    int64_t to = slice_bound(run, stop, length, forward ? 0 : -1, forward ? length : -1);
    if (stride == 1)
        return part_of(run, object, from, MAX(to - from, 0));

    List items = jinja_items(run, object);
    Value picked = value_empty(object.kind == VALUE_STRING ? VALUE_LIST : object.kind);
    for (int64_t i = from; forward ? i < to : i > to; i += stride)
        jinja_append(run, &picked, items.items[i]);
    return object.kind == VALUE_STRING ? jinja_join(run, picked.list, text_of("")) : picked;
}
