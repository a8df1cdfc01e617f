/* The global functions: Jinja's own, and the two that transformers adds. */
#include "text/jinja/builtin.h"

enum {
    MAX_RANGE = 100000 /* as in Jinja's sandbox */
};

/* Gemma's template makes two ranges for each message, which as lists of their own would outgrow the memory.
 */
static List naturals_between(Run *run, size_t start, size_t stop) {
    if (run->natural_count < stop) {
        Value *naturals = jinja_allocate(run, 2 * stop, sizeof *naturals);
        for (run->natural_count = 0; run->natural_count < 2 * stop; run->natural_count++)
            naturals[run->natural_count] = value_integer((int64_t)run->natural_count);
        run->naturals = naturals;
        run->escapes++;
    }
    return (List){run->naturals + start, stop - start};
}

static Value function_range(const Call *call) {
    bool has_start = value_is_given(call->parameters[1]);
    int64_t start = has_start ? call_integer(call, 0, 0) : 0;
    int64_t stop = jinja_integer(call->run, call->parameters[has_start ? 1 : 0]);
    int64_t step = call_integer(call, 2, 1);
    if (step == 0)
        jinja_raise(call->run, "a range's step cannot be zero");
    if (step == 1 && start >= 0 && start < stop && stop <= MAX_RANGE)
        return value_list(VALUE_VIEW, naturals_between(call->run, start, stop));
    Value range = value_empty(VALUE_VIEW);
    for (int64_t at = start; step > 0 ? at < stop : at > stop;) {
        if (range.list.count == MAX_RANGE)
            jinja_raise(call->run, "a range exceeds the limit of %d items", MAX_RANGE);
        jinja_append(call->run, &range, value_integer(at));
        if (__builtin_add_overflow(at, step, &at))
            break;
    }
    return range;
}

static void set_pairs(Run *run, Dict *dict, List pairs) {
    for (size_t i = 0; i < pairs.count; i++) {
        List pair = jinja_items(run, pairs.items[i]);
        if (pair.count != 2)
            jinja_raise(run, "expected a key and a value, not %zu items", pair.count);
        jinja_dict_set(run, dict, pair.items[0], pair.items[1]);
    }
}

/* The row's variant is the kind to make. */
static Value function_dict(const Call *call) {
    Run *run = call->run;
    Value result = jinja_dict_new(run);
    for (size_t i = 0; i < call->arguments.positional.count; i++) {
        Value source = call->arguments.positional.items[i];
        set_pairs(run, result.dict,
                  source.kind == VALUE_DICT ? jinja_dict_pairs(run, source.dict) : jinja_items(run, source));
    }
    set_pairs(run, result.dict, jinja_dict_pairs(run, &call->arguments.keywords));
    result.kind = call->builtin->variant;
    return result;
}

static Value function_raise_exception(const Call *call) {
    Text message = jinja_to_text(call->run, call->parameters[0]);
    call->run->line = 0; /* this message is for the client, who has no use for a line number */
    jinja_raise(call->run, "%.*s", SHOW(message));
}

/* Python's datetime.now() has no zone, and the clock here has no microseconds. */
static void emit_time_field(Run *run, const char *directive, const struct tm *local) {
    char field[128];
    char letter = directive[strlen(directive) - 1];
    if (letter == 'f')
        jinja_emit_string(run, "000000");
    else if (letter != 'z' && letter != 'Z')
        jinja_emit(run, (Text){field, strftime(field, sizeof field, directive, local)});
}

static Value function_strftime_now(const Call *call) {
    Run *run = call->run;
    Text format = call_string(call, 0);
    struct tm local;
    if (!localtime_r(&run->now, &local))
        jinja_raise(run, "the clock is out of range");
    size_t mark = jinja_mark(run);
    for (ptrdiff_t at; (at = jinja_find(run, format, text_of("%"))) >= 0;) {
        jinja_emit(run, text_range(format, 0, at));
        format = text_from(format, at);
        char directive[4] = {0};
        bool has_flag = format.length > 2 && strchr("-_0^#EO", format.data[1]);
        size_t length = MIN(format.length, has_flag ? 3U : 2U);
        emit_time_field(run, memcpy(directive, format.data, length), &local);
        format = text_from(format, length);
    }
    jinja_emit(run, format);
    return value_string(jinja_take(run, mark));
}

const Builtin jinja_functions[] = {
    {"dict", function_dict, VARIADIC, {0}, VALUE_DICT},
    {"namespace", function_dict, VARIADIC, {0}, VALUE_NAMESPACE},
    {"raise_exception", function_raise_exception, 1, {"message"}, 0},
    {"range", function_range, 1, {"start", "stop", "step"}, 0},
    {"strftime_now", function_strftime_now, 1, {"format"}, 0},
    {0},
};
