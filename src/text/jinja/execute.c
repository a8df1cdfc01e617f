/* Running statements: assignments, loops, macros and blocks. */
#include "text/jinja/interpreter.h"

static void set_attribute(Run *run, Value object, Text name, Value value) {
    if (object.kind != VALUE_NAMESPACE)
        jinja_raise_type(run, "a namespace to assign to", object);
    size_t old_capacity = object.dict->capacity;
    jinja_dict_set(run, object.dict, value_string(name), value);
    bool points_nowhere = value.kind == VALUE_NONE || value_is_number(value);
    if (!points_nowhere || object.dict->capacity != old_capacity)
        run->escapes++;
}

/* Names are looked up in `scope` and bound there. */
static void assign(Run *run, Scope *scope, const Expression *target, Value value) {
    if (target->kind == EXPRESSION_NAME) {
        scope_set(run, scope, target->name, value);
        return;
    }
    if (target->kind == EXPRESSION_ATTRIBUTE) {
        set_attribute(run, jinja_evaluate(run, scope, target->left), target->name, value);
        return;
    }
    List values = jinja_items(run, value);
    size_t wanted = 0;
    for (const Expression *part = target->items; part; part = part->next, wanted++)
        if (wanted < values.count)
            assign(run, scope, part, values.items[wanted]);
    if (wanted != values.count)
        jinja_raise(run, "cannot unpack %zu values into %zu names", values.count, wanted);
}

static Value capture(Run *run, Scope *scope, const Statement *body) {
    size_t mark = jinja_mark(run);
    jinja_execute(run, scope, body);
    return value_string(jinja_take(run, mark));
}

static Value filtered_body(Run *run, Scope *outer, const Statement *block) {
    Scope *scope = scope_new(run, outer);
    scope->captured = capture(run, scope, block->body);
    return jinja_evaluate(run, scope, block->value);
}

/* ---- Loops */

/* One turn of a loop, in a scope of its own. */
typedef struct Turn {
    Arena mark;
    size_t escapes;
    Scope *scope;
} Turn;

static Turn begin_turn(Run *run, const Loop *loop, Value item) {
    Turn turn = {.mark = run->arena, .escapes = run->escapes};
    turn.scope = scope_new(run, loop->scope);
    assign(run, turn.scope, loop->statement->target, item);
    return turn;
}

static void end_turn(Run *run, const Turn *turn) {
    if (run->escapes == turn->escapes)
        jinja_release(&run->arena, turn->mark);
}

static List items_that_pass(Run *run, const Loop *loop) {
    Value passed = value_empty(VALUE_LIST);
    for (size_t i = 0; i < loop->items.count; i++) {
        Turn turn = begin_turn(run, loop, loop->items.items[i]);
        bool passes = jinja_is_true(jinja_evaluate(run, turn.scope, loop->statement->condition));
        end_turn(run, &turn);
        if (passes)
            jinja_append(run, &passed, loop->items.items[i]);
    }
    return passed.list;
}

static Flow run_loop(Run *run, Scope *scope, const Statement *statement, Value iterable, int depth) {
    Loop *loop = NEW(run, Loop, .items = jinja_items(run, iterable), .depth = depth, .statement = statement,
                     .scope = scope);
    if (statement->condition)
        loop->items = items_that_pass(run, loop);

    /* Jinja runs the else block unless some turn reached the end of the body. */
    bool completed = false;
    Flow flow = FLOW_NEXT;
    for (size_t i = 0; i < loop->items.count && flow != FLOW_BREAK; i++) {
        loop->index = i;
        Turn turn = begin_turn(run, loop, loop->items.items[i]);
        scope_set(run, turn.scope, text_of("loop"), (Value){.kind = VALUE_LOOP, .loop = loop});
        flow = jinja_execute(run, turn.scope, statement->body);
        completed |= flow == FLOW_NEXT;
        end_turn(run, &turn);
    }
    return completed ? FLOW_NEXT : jinja_execute(run, scope_new(run, scope), statement->otherwise);
}

static Value call_loop(Run *run, const Loop *loop, Arguments arguments) {
    if (!loop->statement->is_recursive || arguments.positional.count != 1)
        jinja_raise(run, "only a loop marked 'recursive' can be called, and with one argument");
    size_t mark = jinja_mark(run);
    run_loop(run, loop->scope, loop->statement, arguments.positional.items[0], loop->depth + 1);
    return value_string(jinja_take(run, mark));
}

/* ---- Macros */

static Value macro_of(const Statement *definition, Scope *scope) {
    return (Value){.kind = VALUE_MACRO, .macro = {definition, scope}};
}

/* Binds each parameter, and returns the positional arguments that are left over. */
static List bind_parameters(Run *run, Scope *scope, const Statement *macro, Arguments arguments) {
    List rest = arguments.positional;
    for (const Expression *parameter = macro->parameters; parameter; parameter = parameter->next) {
        Value value = jinja_dict_get(run, &arguments.keywords, value_string(parameter->name));
        if (rest.count > 0 && value.kind != VALUE_ABSENT)
            jinja_raise(run, "'%.*s' is given twice", SHOW(parameter->name));
        if (rest.count > 0) {
            value = rest.items[0];
            rest = (List){rest.items + 1, rest.count - 1};
        } else if (value.kind == VALUE_ABSENT) {
            value = parameter->right ? jinja_evaluate(run, scope, parameter->right)
                                     : value_undefined(parameter->name);
        }
        scope_set(run, scope, parameter->name, value);
    }
    return rest;
}

/* Binds `caller`, and returns the keywords that name no parameter. */
static Value bind_other_keywords(Run *run, Scope *scope, const Dict *keywords) {
    Value others = jinja_dict_new(run);
    for (size_t i = 0; i < keywords->count; i++) {
        const Entry *keyword = &keywords->entries[i];
        if (text_is(keyword->key.text, "caller"))
            scope_set(run, scope, keyword->key.text, keyword->value);
        else if (jinja_dict_get(run, &scope->variables, keyword->key).kind == VALUE_ABSENT)
            jinja_dict_set(run, others.dict, keyword->key, keyword->value);
    }
    return others;
}

static Value call_macro(Run *run, const Statement *macro, Scope *home, Arguments arguments) {
    Scope *scope = scope_new(run, home);
    List varargs = bind_parameters(run, scope, macro, arguments);
    Value kwargs = bind_other_keywords(run, scope, &arguments.keywords);
    if (macro->takes_varargs)
        scope_set(run, scope, text_of("varargs"), value_list(VALUE_TUPLE, varargs));
    else if (varargs.count > 0)
        jinja_raise(run, "the macro '%.*s' has too many arguments", SHOW(macro->name));
    if (macro->takes_kwargs)
        scope_set(run, scope, text_of("kwargs"), kwargs);
    else if (kwargs.dict->count > 0)
        jinja_raise(run, "the macro '%.*s' has no parameter '%.*s'", SHOW(macro->name),
                    SHOW(kwargs.dict->entries[0].key.text));
    return capture(run, scope, macro->body);
}

Value jinja_call(Run *run, Value callee, Arguments arguments) {
    switch (callee.kind) {
    case VALUE_BUILTIN:
        return jinja_call_builtin(run, callee.builtin.function, *callee.builtin.self, arguments);
    case VALUE_MACRO:
        return call_macro(run, callee.macro.definition, callee.macro.scope, arguments);
    case VALUE_LOOP:
        return call_loop(run, callee.loop, arguments);
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE:
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
    case VALUE_REAL:
    case VALUE_STRING:
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_VIEW:
    case VALUE_GENERATOR:
    case VALUE_DICT:
    case VALUE_NAMESPACE:
        break;
    }
    jinja_raise_type(run, "something to call", callee);
}

static Value call_with_body(Run *run, Scope *scope, const Statement *block) {
    Value callee = jinja_evaluate(run, scope, block->value->left);
    Arguments arguments = jinja_evaluate_arguments(run, scope, block->value->items);
    jinja_dict_set(run, &arguments.keywords, value_string(block->name), macro_of(block, scope));
    return jinja_call(run, callee, arguments);
}

/* ---- Statements */

static Flow run_with(Run *run, Scope *outer, const Statement *statement) {
    Scope *scope = scope_new(run, outer);
    assign(run, scope, statement->target, jinja_evaluate(run, outer, statement->value));
    return jinja_execute(run, scope, statement->body);
}

static Flow execute(Run *run, Scope *scope, const Statement *statement) {
    switch (statement->kind) {
    case STATEMENT_OUTPUT:
        jinja_emit_value(run, jinja_evaluate(run, scope, statement->value));
        break;
    case STATEMENT_IF: {
        bool holds = jinja_is_true(jinja_evaluate(run, scope, statement->condition));
        return jinja_execute(run, scope, holds ? statement->body : statement->otherwise);
    }
    case STATEMENT_FOR:
        return run_loop(run, scope, statement, jinja_evaluate(run, scope, statement->value), 1);
    case STATEMENT_SET:
        assign(run, scope, statement->target, jinja_evaluate(run, scope, statement->value));
        break;
    case STATEMENT_SET_BLOCK:
        assign(run, scope, statement->target, filtered_body(run, scope, statement));
        break;
    case STATEMENT_FILTER_BLOCK:
        jinja_emit_value(run, filtered_body(run, scope, statement));
        break;
    case STATEMENT_WITH:
        return run_with(run, scope, statement);
    case STATEMENT_MACRO:
        scope_set(run, scope, statement->name, macro_of(statement, scope));
        break;
    case STATEMENT_CALL_BLOCK:
        jinja_emit_value(run, call_with_body(run, scope, statement));
        break;
    case STATEMENT_BREAK:
        return FLOW_BREAK;
    case STATEMENT_CONTINUE:
        return FLOW_CONTINUE;
    }
    return FLOW_NEXT;
}

Flow jinja_execute(Run *run, Scope *scope, const Statement *statements) {
    int outer_line = run->line;
    Flow flow = FLOW_NEXT;
    jinja_descend(run);
    for (; statements && flow == FLOW_NEXT; statements = statements->next) {
        run->line = statements->line;
        flow = execute(run, scope, statements);
    }
    jinja_ascend(run);
    run->line = outer_line;
    return flow;
}
