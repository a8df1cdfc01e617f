/* The methods of lists, dictionaries and `loop`. */
#include "text/jinja/builtin.h"

static Value method_forbidden(const Call *call) {
    jinja_raise(call->run, "'%s' would change %s, which the sandbox forbids", call->builtin->name,
                jinja_type_name(call->self));
}

static Value method_copy(const Call *call) {
    return call->self;
}

static Value list_count(const Call *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list.count; i++)
        count += jinja_equal(call->run, call->self.list.items[i], call->parameters[0]);
    return value_integer(count);
}

static Value list_index(const Call *call) {
    for (size_t i = 0; i < call->self.list.count; i++)
        if (jinja_equal(call->run, call->self.list.items[i], call->parameters[0]))
            return value_integer((int64_t)i);
    jinja_raise(call->run, "the list does not contain the value given to 'index'");
}

const Builtin jinja_list_methods[] = {
    {"append", method_forbidden, VARIADIC, {0}, 0},
    {"copy", method_copy, 0, {0}, 0},
    {"count", list_count, 1, {"value"}, 0},
    {"extend", method_forbidden, VARIADIC, {0}, 0},
    {"index", list_index, 1, {"value"}, 0},
    {"insert", method_forbidden, VARIADIC, {0}, 0},
    {"pop", method_forbidden, VARIADIC, {0}, 0},
    {"remove", method_forbidden, VARIADIC, {0}, 0},
    {0},
};

static Value dict_get(const Call *call) {
    Value found = jinja_dict_get(call->run, call->self.dict, call->parameters[0]);
    return value_or(found, value_or(call->parameters[1], NONE));
}

static Value dict_items(const Call *call) {
    return value_list(VALUE_VIEW, jinja_dict_pairs(call->run, call->self.dict));
}

static Value dict_keys(const Call *call) {
    return value_list(VALUE_VIEW, jinja_items(call->run, call->self));
}

static Value dict_values(const Call *call) {
    Value values = value_empty(VALUE_VIEW);
    for (size_t i = 0; i < call->self.dict->count; i++)
        jinja_append(call->run, &values, call->self.dict->entries[i].value);
    return values;
}

const Builtin jinja_dict_methods[] = {
    {"copy", method_copy, 0, {0}, 0},
    {"get", dict_get, 1, {"key", "default"}, 0},
    {"items", dict_items, 0, {0}, 0},
    {"keys", dict_keys, 0, {0}, 0},
    {"pop", method_forbidden, VARIADIC, {0}, 0},
    {"setdefault", method_forbidden, VARIADIC, {0}, 0},
    {"update", method_forbidden, VARIADIC, {0}, 0},
    {"values", dict_values, 0, {0}, 0},
    {0},
};

static Value loop_changed(const Call *call) {
    Value now = value_list(VALUE_TUPLE, call->arguments.positional);
    if (jinja_equal(call->run, now, call->self.loop->last_changed))
        return value_boolean(false);
    call->self.loop->last_changed = now;
    call->run->escapes++;
    return value_boolean(true);
}

static Value loop_cycle(const Call *call) {
    List choices = call->arguments.positional;
    if (choices.count == 0)
        jinja_raise(call->run, "'cycle' needs something to cycle through");
    return choices.items[call->self.loop->index % choices.count];
}

const Builtin jinja_loop_methods[] = {
    {"changed", loop_changed, VARIADIC, {0}, 0},
    {"cycle", loop_cycle, VARIADIC, {0}, 0},
    {0},
};
