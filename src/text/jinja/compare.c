/* Equality, order, membership and sorting, by Python's rules. */
#include "text/jinja/value.h"

static Order order_of(bool less, bool equal) {
    return less ? ORDER_LESS : equal ? ORDER_EQUAL : ORDER_GREATER;
}

static Order order_numbers(Run *run, Value a, Value b) {
    if (value_is_whole(a) && value_is_whole(b))
        return order_of(a.integer < b.integer, a.integer == b.integer);
    double left = jinja_real(run, a), right = jinja_real(run, b);
    return __builtin_isunordered(left, right) ? ORDER_NONE : order_of(left < right, left == right);
}

/* The index of the first items that differ, or the shorter length. */
static size_t common_prefix(Run *run, List a, List b) {
    size_t count = 0;
    jinja_descend(run);
    while (count < MIN(a.count, b.count) && jinja_equal(run, a.items[count], b.items[count]))
        count++;
    jinja_ascend(run);
    return count;
}

static bool dicts_equal(Run *run, const Dict *a, const Dict *b) {
    bool equal = a->count == b->count;
    jinja_descend(run);
    for (size_t i = 0; equal && i < a->count; i++)
        equal = jinja_equal(run, a->entries[i].value, jinja_dict_get(run, b, a->entries[i].key));
    jinja_ascend(run);
    return equal;
}

bool jinja_equal(Run *run, Value a, Value b) {
    jinja_spend(run, 1);
    if (value_is_number(a) && value_is_number(b))
        return order_numbers(run, a, b) == ORDER_EQUAL;
    if (a.kind != b.kind)
        return false;
    if (value_has_items(a))
        return a.list.count == b.list.count && common_prefix(run, a.list, b.list) == a.list.count;
    switch (a.kind) {
    case VALUE_STRING:
        if (a.text.length != b.text.length)
            return false;
        jinja_spend_bytes(run, a.text.length / 16); /* memcmp is fast, and mostly stops early */
        return text_equal(a.text, b.text);
    case VALUE_DICT:
        return a.dict == b.dict || dicts_equal(run, a.dict, b.dict);
    case VALUE_NAMESPACE:
        return a.dict == b.dict;
    case VALUE_LOOP:
        return a.loop == b.loop;
    case VALUE_MACRO:
        return a.macro.definition == b.macro.definition;
    case VALUE_BUILTIN:
        return a.builtin.function == b.builtin.function;
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE:
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
    case VALUE_REAL:
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_VIEW:
    case VALUE_GENERATOR:
        break;
    }
    return true;
}

Order jinja_order(Run *run, Value a, Value b) {
    jinja_require_defined(run, a);
    jinja_require_defined(run, b);
    if (value_is_number(a) && value_is_number(b))
        return order_numbers(run, a, b);
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        /* UTF-8 sorts as its code points do. */
        size_t shorter = MIN(a.text.length, b.text.length);
        jinja_spend_bytes(run, shorter);
        int sign = memcmp(a.text.data, b.text.data, shorter);
        return sign ? order_of(sign < 0, false)
                    : order_of(a.text.length < b.text.length, a.text.length == b.text.length);
    }
    if (a.kind != b.kind || (a.kind != VALUE_LIST && a.kind != VALUE_TUPLE))
        jinja_raise(run, "cannot compare %s with %s", jinja_type_name(a), jinja_type_name(b));

    size_t same = common_prefix(run, a.list, b.list);
    if (same == MIN(a.list.count, b.list.count))
        return order_of(a.list.count < b.list.count, a.list.count == b.list.count);
    jinja_descend(run);
    Order order = jinja_order(run, a.list.items[same], b.list.items[same]);
    jinja_ascend(run);
    return order;
}

bool jinja_contains(Run *run, Value container, Value item) {
    if (container.kind == VALUE_STRING)
        return jinja_find(run, container.text, jinja_string(run, item)) >= 0;
    if (container.kind == VALUE_DICT)
        return jinja_dict_get(run, container.dict, item).kind != VALUE_ABSENT;
    List list = jinja_items(run, container);
    for (size_t i = 0; i < list.count; i++)
        if (jinja_equal(run, list.items[i], item))
            return true;
    return false;
}

/* A merge sort, because qsort is neither stable nor safe to jump out of. */
static void sort_entries(Run *run, Entry *entries, Entry *spare, size_t count, Order goes_first) {
    if (count < 2)
        return;
    size_t half = count / 2;
    sort_entries(run, entries, spare, half, goes_first);
    sort_entries(run, entries + half, spare, count - half, goes_first);
    jinja_spend(run, count);
    for (size_t i = 0, left = 0, right = half; i < count; i++) {
        bool from_right = left == half || (right < count && jinja_order(run, entries[right].key,
                                                                        entries[left].key) == goes_first);
        spare[i] = entries[from_right ? right++ : left++];
    }
    memcpy(entries, spare, count * sizeof *entries);
}

List jinja_sort(Run *run, List items, List keys, bool reverse) {
    Entry *entries = jinja_allocate(run, 2 * items.count, sizeof *entries);
    for (size_t i = 0; i < items.count; i++)
        entries[i] = (Entry){keys.items[i], items.items[i]};
    sort_entries(run, entries, entries + items.count, items.count, reverse ? ORDER_GREATER : ORDER_LESS);
    Value *sorted = jinja_allocate(run, items.count, sizeof *sorted);
    for (size_t i = 0; i < items.count; i++)
        sorted[i] = entries[i].value;
    return (List){sorted, items.count};
}
