/* The filters that take lists and dictionaries. */
#include "text/jinja/builtin.h"

static List self_items(const Call *call) {
    return jinja_items(call->run, call->self);
}

/* A step of a path is an index if it is all digits. */
static Value path_step(Text step) {
    int64_t index = 0;
    for (size_t i = 0; i < step.length; i++) {
        if (step.data[i] < '0' || step.data[i] > '9' || i > 15)
            return value_string(step);
        index = index * 10 + step.data[i] - '0';
    }
    return step.length > 0 ? value_integer(index) : value_string(step);
}

/* Follows a path such as "function.name". `fallback`, if given, stands in for whatever is undefined. */
static Value follow(Run *run, Value item, Value path, Value fallback) {
    while (value_is_given(path)) {
        Value key = path;
        ptrdiff_t dot = path.kind == VALUE_STRING ? jinja_find(run, path.text, text_of(".")) : -1;
        if (path.kind == VALUE_STRING)
            key = path_step(dot < 0 ? path.text : text_range(path.text, 0, dot));
        path = dot < 0 ? ABSENT : value_string(text_from(path.text, dot + 1));
        item = jinja_subscript(run, item, key);
        if (item.kind == VALUE_UNDEFINED && value_is_given(fallback))
            item = fallback;
    }
    return item;
}

/* What lies at `path` in each item, in lower case unless `keep_case`. */
static List keys_of(Run *run, List items, Value path, bool keep_case) {
    Value keys = value_empty(VALUE_LIST);
    for (size_t i = 0; i < items.count; i++) {
        Value key = follow(run, items.items[i], path, ABSENT);
        if (key.kind == VALUE_STRING && !keep_case)
            key = value_string(jinja_change_case(run, key.text, CASE_LOWER));
        jinja_append(run, &keys, key);
    }
    return keys.list;
}

static Value filter_length(const Call *call) {
    return value_integer((int64_t)jinja_length(call->run, call->self));
}

static Value filter_list(const Call *call) {
    return value_list(VALUE_LIST, self_items(call));
}

static Value filter_end(const Call *call) {
    List list = self_items(call);
    if (list.count == 0)
        return value_undefined(text_of(call->builtin->name));
    return list.items[call->builtin->variant == SIDE_LEFT ? 0 : list.count - 1];
}

static Value filter_reverse(const Call *call) {
    if (call->self.kind == VALUE_STRING)
        return jinja_slice(call->run, call->self, ABSENT, ABSENT, value_integer(-1));
    Value reversed = jinja_slice(call->run, filter_list(call), ABSENT, ABSENT, value_integer(-1));
    return call->self.kind == VALUE_GENERATOR ? reversed : value_list(VALUE_GENERATOR, reversed.list);
}

static Value filter_join(const Call *call) {
    Run *run = call->run;
    Text separator = jinja_to_text(run, value_or(call->parameters[0], value_string(text_of(""))));
    return jinja_join(run, keys_of(run, self_items(call), call->parameters[1], true), separator);
}

static Value filter_sum(const Call *call) {
    List terms = keys_of(call->run, self_items(call), call->parameters[0], true);
    Value sum = value_or(call->parameters[1], value_integer(0));
    for (size_t i = 0; i < terms.count; i++)
        sum = jinja_operate(call->run, OPERATOR_ADD, sum, terms.items[i]);
    return sum;
}

/* The row's variant is the Order that wins. */
static Value filter_extreme(const Call *call) {
    List list = self_items(call), keys = keys_of(call->run, list, call->parameters[1], call_flag(call, 0));
    if (list.count == 0)
        return value_undefined(text_of(call->builtin->name));
    size_t best = 0;
    for (size_t i = 1; i < list.count; i++)
        if (jinja_order(call->run, keys.items[i], keys.items[best]) == (Order)call->builtin->variant)
            best = i;
    return list.items[best];
}

static Value filter_unique(const Call *call) {
    Run *run = call->run;
    List list = self_items(call), keys = keys_of(run, list, call->parameters[1], call_flag(call, 0));
    Value seen = value_empty(VALUE_LIST), result = value_empty(VALUE_GENERATOR);
    for (size_t i = 0; i < list.count; i++) {
        if (jinja_contains(run, seen, keys.items[i]))
            continue;
        jinja_append(run, &seen, keys.items[i]);
        jinja_append(run, &result, list.items[i]);
    }
    return result;
}

static Value filter_sort(const Call *call) {
    Run *run = call->run;
    List list = self_items(call);
    /* Several paths may be given, between commas. Stable sorts from the last to the first honour them all. */
    for (Value paths = call->parameters[2];;) {
        ptrdiff_t comma = paths.kind == VALUE_STRING ? jinja_find_last(run, paths.text, text_of(",")) : -1;
        Value path = comma < 0 ? paths : value_string(text_from(paths.text, comma + 1));
        list = jinja_sort(run, list, keys_of(run, list, path, call_flag(call, 1)), call_flag(call, 0));
        if (comma < 0)
            return value_list(VALUE_LIST, list);
        paths.text.length = comma;
    }
}

static List self_pairs(const Call *call) {
    if (call->self.kind != VALUE_DICT)
        jinja_raise_type(call->run, "a mapping", call->self);
    return jinja_dict_pairs(call->run, call->self.dict);
}

static Value filter_items(const Call *call) {
    return value_list(VALUE_GENERATOR,
                      call->self.kind == VALUE_UNDEFINED ? self_items(call) : self_pairs(call));
}

static Value filter_dictsort(const Call *call) {
    Text by = value_is_given(call->parameters[1]) ? call_string(call, 1) : text_of("key");
    if (!text_is(by, "key") && !text_is(by, "value"))
        jinja_raise(call->run, "'dictsort' sorts by 'key' or 'value', not '%.*s'", SHOW(by));
    List pairs = self_pairs(call);
    List keys = keys_of(call->run, pairs, value_integer(text_is(by, "value")), call_flag(call, 0));
    return value_list(VALUE_LIST, jinja_sort(call->run, pairs, keys, call_flag(call, 2)));
}

static Value filter_batch(const Call *call) {
    Run *run = call->run;
    List list = self_items(call);
    int64_t size = call_integer(call, 0, 0);
    if (size <= 0)
        jinja_raise(run, "'batch' needs a positive size");
    Value batches = value_empty(VALUE_GENERATOR);
    for (size_t at = 0; at < list.count; at += size) {
        Value batch = value_list(VALUE_LIST, (List){list.items + at, MIN((size_t)size, list.count - at)});
        while (value_is_given(call->parameters[1]) && batch.list.count < (size_t)size)
            jinja_append(run, &batch, call->parameters[1]);
        jinja_append(run, &batches, batch);
    }
    return batches;
}

/* Removes and returns the first positional argument, or ABSENT. */
static Value shift(Arguments *arguments) {
    if (arguments->positional.count == 0)
        return ABSENT;
    arguments->positional.count--;
    return *arguments->positional.items++;
}

/* map and select take anything false, none included, as an empty list. */
static List lenient_items(const Call *call) {
    return jinja_is_true(call->self) ? self_items(call) : value_empty(VALUE_LIST).list;
}

static Value filter_map(const Call *call) {
    Run *run = call->run;
    Arguments arguments = call->arguments;
    Value name = shift(&arguments);
    Value path = jinja_dict_get(run, &arguments.keywords, value_string(text_of("attribute")));
    Value fallback = jinja_dict_get(run, &arguments.keywords, value_string(text_of("default")));
    if (name.kind == VALUE_ABSENT && path.kind == VALUE_ABSENT)
        jinja_raise(run, "'map' needs a filter or an attribute");

    List list = lenient_items(call);
    Value result = value_empty(VALUE_GENERATOR);
    for (size_t i = 0; i < list.count; i++) {
        Value item =
            name.kind == VALUE_ABSENT
                ? follow(run, list.items[i], path, fallback)
                : jinja_call_builtin(run, jinja_applied(run, APPLIED_FILTER, jinja_string(run, name)),
                                     list.items[i], arguments);
        jinja_append(run, &result, item);
    }
    return result;
}

/* The row's variant is the outcome of the test for the items to keep. */
static Value select_by(const Call *call, Value path, Arguments arguments) {
    Run *run = call->run;
    Value name = shift(&arguments);
    const Builtin *test =
        name.kind == VALUE_ABSENT ? NULL : jinja_applied(run, APPLIED_TEST, jinja_string(run, name));
    List list = lenient_items(call);
    Value result = value_empty(VALUE_GENERATOR);
    jinja_spend(run, list.count);
    for (size_t i = 0; i < list.count; i++) {
        Value subject = follow(run, list.items[i], path, ABSENT);
        if (jinja_is_true(test ? jinja_call_builtin(run, test, subject, arguments) : subject) ==
            call->builtin->variant)
            jinja_append(run, &result, list.items[i]);
    }
    return result;
}

static Value filter_select(const Call *call) {
    return select_by(call, ABSENT, call->arguments);
}

static Value filter_selectattr(const Call *call) {
    Arguments arguments = call->arguments;
    Value path = shift(&arguments);
    if (path.kind == VALUE_ABSENT)
        jinja_raise(call->run, "'%s' needs an attribute", call->builtin->name);
    return select_by(call, path, arguments);
}

const Builtin jinja_collection_filters[] = {
    {"batch", filter_batch, 1, {"linecount", "fill_with"}, 0},
    {"count", filter_length, 0, {0}, 0},
    {"dictsort", filter_dictsort, 0, {"case_sensitive", "by", "reverse"}, 0},
    {"first", filter_end, 0, {0}, SIDE_LEFT},
    {"items", filter_items, 0, {0}, 0},
    {"join", filter_join, 0, {"d", "attribute"}, 0},
    {"last", filter_end, 0, {0}, SIDE_RIGHT},
    {"length", filter_length, 0, {0}, 0},
    {"list", filter_list, 0, {0}, 0},
    {"map", filter_map, VARIADIC, {0}, 0},
    {"max", filter_extreme, 0, {"case_sensitive", "attribute"}, ORDER_GREATER},
    {"min", filter_extreme, 0, {"case_sensitive", "attribute"}, ORDER_LESS},
    {"reject", filter_select, VARIADIC, {0}, false},
    {"rejectattr", filter_selectattr, VARIADIC, {0}, false},
    {"reverse", filter_reverse, 0, {0}, 0},
    {"select", filter_select, VARIADIC, {0}, true},
    {"selectattr", filter_selectattr, VARIADIC, {0}, true},
    {"sort", filter_sort, 0, {"reverse", "case_sensitive", "attribute"}, 0},
    {"sum", filter_sum, 0, {"attribute", "start"}, 0},
    {"unique", filter_unique, 0, {"case_sensitive", "attribute"}, 0},
    {0},
};
