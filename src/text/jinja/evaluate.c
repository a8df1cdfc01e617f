/* The value of each kind of expression. */
#include "text/jinja/interpreter.h"

static Value look_up(Run *run, const Scope *scope, Text name) {
    static const Value no_object = {.kind = VALUE_ABSENT};
    for (; scope; scope = scope->outer) {
        const Dict *variables = &scope->variables;
        jinja_spend(run, variables->count / 8);
        for (size_t i = 0; i < variables->count; i++)
            if (text_equal(variables->entries[i].key.text, name))
                return variables->entries[i].value;
    }
    const Builtin *function = jinja_find_function(name);
    return function ? (Value){.kind = VALUE_BUILTIN, .builtin = {function, &no_object}}
                    : value_undefined(name);
}

static Value evaluate_list(Run *run, Scope *scope, ValueKind kind, const Expression *items) {
    Value list = value_empty(kind);
    for (; items; items = items->next)
        jinja_append(run, &list, jinja_evaluate(run, scope, items));
    return list;
}

static Value evaluate_dict(Run *run, Scope *scope, const Expression *items) {
    Value dict = jinja_dict_new(run);
    for (; items; items = items->next->next) {
        Value key = jinja_evaluate(run, scope, items);
        jinja_dict_set(run, dict.dict, key, jinja_evaluate(run, scope, items->next));
    }
    return dict;
}

static void spread_keywords(Run *run, Dict *keywords, Value source) {
    if (source.kind != VALUE_DICT)
        jinja_raise_type(run, "a mapping after '**'", source);
    for (size_t i = 0; i < source.dict->count; i++) {
        const Entry *entry = &source.dict->entries[i];
        jinja_dict_set(run, keywords, value_string(jinja_string(run, entry->key)), entry->value);
    }
}

Arguments jinja_evaluate_arguments(Run *run, Scope *scope, const Expression *items) {
    Value positional = value_empty(VALUE_LIST);
    Dict keywords = {0};
    for (const Expression *item = items; item; item = item->next) {
        if (item->kind == EXPRESSION_KEYWORD) {
            jinja_dict_set(run, &keywords, value_string(item->name), jinja_evaluate(run, scope, item->right));
        } else if (item->kind == EXPRESSION_SPREAD_KEYWORDS) {
            spread_keywords(run, &keywords, jinja_evaluate(run, scope, item->right));
        } else if (item->kind == EXPRESSION_SPREAD) {
            List more = jinja_items(run, jinja_evaluate(run, scope, item->right));
            positional = jinja_operate(run, OPERATOR_ADD, positional, value_list(VALUE_LIST, more));
        } else {
            jinja_append(run, &positional, jinja_evaluate(run, scope, item));
        }
    }
    return (Arguments){positional.list, keywords};
}

static Value evaluate_comparison(Run *run, Scope *scope, Value left, const Expression *links) {
    for (; links; links = links->next) {
        Value right = jinja_evaluate(run, scope, links->right);
        if (!jinja_is_true(jinja_operate(run, links->operation, left, right)))
            return value_boolean(false);
        left = right;
    }
    return value_boolean(true);
}

/* The kinds that start by evaluating their left. */
static Value apply(Run *run, Scope *scope, const Expression *node) {
    Value left = jinja_evaluate(run, scope, node->left);
    switch (node->kind) {
    case EXPRESSION_ATTRIBUTE:
        return jinja_attribute(run, left, node->name);
    case EXPRESSION_SUBSCRIPT:
        return jinja_subscript(run, left, jinja_evaluate(run, scope, node->right));
    case EXPRESSION_SLICE: {
        const Value *parts = evaluate_list(run, scope, VALUE_LIST, node->items).list.items;
        return jinja_slice(run, left, parts[0], parts[1], parts[2]);
    }
    case EXPRESSION_CALL:
        return jinja_call(run, left, jinja_evaluate_arguments(run, scope, node->items));
    case EXPRESSION_BUILTIN: {
        const Builtin *builtin =
            node->builtin ? node->builtin : jinja_applied(run, node->applied, node->name);
        return jinja_call_builtin(run, builtin, left, jinja_evaluate_arguments(run, scope, node->items));
    }
    case EXPRESSION_SIGN:
        if (!value_is_number(left))
            jinja_raise_type(run, "a number after a sign", left);
        return jinja_operate(run, OPERATOR_MULTIPLY, left, node->constant);
    case EXPRESSION_NOT:
        return value_boolean(!jinja_is_true(left));
    case EXPRESSION_AND:
        return jinja_is_true(left) ? jinja_evaluate(run, scope, node->right) : left;
    case EXPRESSION_OR:
        return jinja_is_true(left) ? left : jinja_evaluate(run, scope, node->right);
    case EXPRESSION_COMPARISON:
        return evaluate_comparison(run, scope, left, node->items);
    case EXPRESSION_CONSTANT:
    case EXPRESSION_NAME:
    case EXPRESSION_LIST:
    case EXPRESSION_TUPLE:
    case EXPRESSION_DICT:
    case EXPRESSION_CAPTURED:
    case EXPRESSION_BINARY:
    case EXPRESSION_CONDITIONAL:
    case EXPRESSION_KEYWORD:
    case EXPRESSION_SPREAD:
    case EXPRESSION_SPREAD_KEYWORDS:
        break;
    }
    return jinja_operate(run, node->operation, left, jinja_evaluate(run, scope, node->right));
}

static Value evaluate(Run *run, Scope *scope, const Expression *node) {
    switch (node->kind) {
    case EXPRESSION_CONSTANT:
        return node->constant;
    case EXPRESSION_NAME:
        return look_up(run, scope, node->name);
    case EXPRESSION_CAPTURED:
        return scope->captured;
    case EXPRESSION_LIST:
        return evaluate_list(run, scope, VALUE_LIST, node->items);
    case EXPRESSION_TUPLE:
        return evaluate_list(run, scope, VALUE_TUPLE, node->items);
    case EXPRESSION_DICT:
        return evaluate_dict(run, scope, node->items);
    case EXPRESSION_CONDITIONAL: {
        bool holds = jinja_is_true(jinja_evaluate(run, scope, node->condition));
        return jinja_evaluate(run, scope, holds ? node->left : node->right);
    }
    case EXPRESSION_ATTRIBUTE:
    case EXPRESSION_SUBSCRIPT:
    case EXPRESSION_SLICE:
    case EXPRESSION_CALL:
    case EXPRESSION_BUILTIN:
    case EXPRESSION_SIGN:
    case EXPRESSION_NOT:
    case EXPRESSION_AND:
    case EXPRESSION_OR:
    case EXPRESSION_BINARY:
    case EXPRESSION_COMPARISON:
    case EXPRESSION_KEYWORD:
    case EXPRESSION_SPREAD:
    case EXPRESSION_SPREAD_KEYWORDS:
        break;
    }
    return apply(run, scope, node);
}

Value jinja_evaluate(Run *run, Scope *scope, const Expression *expression) {
    int outer_line = run->line;
    run->line = expression->line;
    jinja_descend(run);
    Value value = evaluate(run, scope, expression);
    jinja_ascend(run);
    run->line = outer_line;
    return value;
}
