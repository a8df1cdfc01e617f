/* Finding a builtin by name, and matching a call's arguments to its parameters. */
#include "text/jinja/builtin.h"

static const Builtin *find(const Builtin *table, Text name) {
    for (; table->name && name.length > 0; table++)
        if (table->name[0] == name.data[0] && text_is(name, table->name))
            return table;
    return NULL;
}

const Builtin *jinja_find_applied(AppliedKind kind, Text name) {
    if (kind == APPLIED_TEST)
        return find(jinja_tests, name);
    const Builtin *const tables[] = {jinja_text_filters, jinja_number_filters, jinja_collection_filters};
    const Builtin *filter = NULL;
    for (size_t i = 0; i < COUNT_OF(tables) && !filter; i++)
        filter = find(tables[i], name);
    return filter;
}

const Builtin *jinja_applied(Run *run, AppliedKind kind, Text name) {
    const Builtin *builtin = jinja_find_applied(kind, name);
    if (!builtin)
        jinja_raise(run, "the %s '%.*s' is not supported", kind == APPLIED_TEST ? "test" : "filter",
                    SHOW(name));
    return builtin;
}

const Builtin *jinja_find_function(Text name) {
    return find(jinja_functions, name);
}

const Builtin *jinja_find_method(ValueKind kind, Text name) {
    switch (kind) {
    case VALUE_STRING:
        return find(jinja_string_methods, name);
    case VALUE_LIST:
    case VALUE_TUPLE:
        return find(jinja_list_methods, name);
    case VALUE_DICT:
        return find(jinja_dict_methods, name);
    case VALUE_LOOP:
        return find(jinja_loop_methods, name);
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE:
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
    case VALUE_REAL:
    case VALUE_VIEW:
    case VALUE_GENERATOR:
    case VALUE_NAMESPACE:
    case VALUE_MACRO:
    case VALUE_BUILTIN:
        break;
    }
    return NULL;
}

static void bind_keyword(Call *call, const Entry *keyword) {
    const Builtin *builtin = call->builtin;
    for (size_t i = 0; i < MAX_PARAMETERS && builtin->parameters[i]; i++) {
        if (text_is(keyword->key.text, builtin->parameters[i]) && call->parameters[i].kind == VALUE_ABSENT) {
            call->parameters[i] = keyword->value;
            return;
        }
    }
    jinja_raise(call->run, "'%s' has an unknown or repeated argument '%.*s'", builtin->name,
                SHOW(keyword->key.text));
}

static void bind_parameters(Call *call) {
    const Builtin *builtin = call->builtin;
    const Arguments *arguments = &call->arguments;
    for (size_t i = 0; i < arguments->positional.count; i++) {
        if (i == MAX_PARAMETERS || !builtin->parameters[i])
            jinja_raise(call->run, "'%s' has too many arguments", builtin->name);
        call->parameters[i] = arguments->positional.items[i];
    }
    for (size_t i = 0; i < arguments->keywords.count; i++)
        bind_keyword(call, &arguments->keywords.entries[i]);
    for (int i = 0; i < builtin->required; i++)
        if (call->parameters[i].kind == VALUE_ABSENT)
            jinja_raise(call->run, "'%s' needs the argument '%s'", builtin->name, builtin->parameters[i]);
}

Value jinja_call_builtin(Run *run, const Builtin *builtin, Value self, Arguments arguments) {
    Call call = {.run = run, .builtin = builtin, .self = self, .arguments = arguments};
    if (builtin->required != VARIADIC)
        bind_parameters(&call);
    jinja_descend(run);
    Value result = builtin->function(&call);
    jinja_ascend(run);
    return result;
}
