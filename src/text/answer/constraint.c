/* The grammar of an answer that must be tool calls or follow a schema. It allows only what the parser reads
 * back as such. */
#include <stdlib.h>
#include <strings.h>

#include "text/answer/harmony.h"
#include "text/answer/strict.h"
#include "text/answer/values.h"
#include "text/grammar/schema.h"

typedef struct RuleList {
    Rule *rules;
    size_t count;
    size_t capacity;
} RuleList;

static void add_rule(RuleList *list, Rule rule) {
    list->rules = array_reserve(list->rules, &list->capacity, list->count + 1, sizeof *list->rules);
    list->rules[list->count++] = rule;
}

static void rule_list_free(RuleList *list) {
    free_pointer(&list->rules);
}

#define AUTO_RULES CLEANUP(rule_list_free) RuleList

PRINTF(2) static Rule formatted(Grammar *grammar, const char *format, ...) {
    AUTO_BUFFER text = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    return grammar_literal(grammar, text.data);
}

/* ---- Arguments in XML */

/* Any text but the tags that end a value, and the header of another call. A model that goes straight on to
 * the next tag has ended the value too; otherwise that parameter would be swallowed. */
static Rule xml_text(Grammar *grammar) {
    if (grammar->common[COMMON_XML_TEXT] == NEVER) {
        AUTO_AUTOMATON texts =
            automaton_of_known_regex(XML_PARAMETER_CLOSE "|(^|\\n)(" XML_PARAMETER_OPEN "|" XML_FUNCTION_CLOSE
                                                         ")|" XML_FUNCTION_OPEN "[^>\\n]*>(\\n|$)",
                                     &grammar->budget);
        automaton_complement(&texts, &grammar->budget);
        Rule close = grammar_optional(grammar, grammar_literal(grammar, XML_PARAMETER_CLOSE));
        grammar->common[COMMON_XML_TEXT] = GRAMMAR_SEQUENCE(grammar, grammar_text(grammar, &texts), close);
    }
    return grammar->common[COMMON_XML_TEXT];
}

/* With the closing tag. */
static bool xml_value(Grammar *grammar, const json_t *root, const json_t *schema, Rule *rule, Error *error) {
    Spelling spelling = value_constrained_form(root, schema).spelling;
    if (spelling == SPELLING_TEXT) {
        *rule = xml_text(grammar);
        return true;
    }
    if (spelling == SPELLING_CHOICE) {
        const json_t *values = json_member(value_resolve(root, schema), "enum");
        AUTO_RULES options = {0};
        for (size_t i = 0; i < json_array_size(values); i++)
            add_rule(&options, grammar_literal(grammar, json_string_value(json_array_get(values, i))));
        *rule = grammar_choice(grammar, options.rules, options.count);
    } else if (!grammar_schema(grammar, schema, root, rule, error)) {
        return false;
    }
    *rule = GRAMMAR_SEQUENCE(grammar, *rule, grammar_literal(grammar, "\n" XML_PARAMETER_CLOSE));
    return true;
}

/* The required names as a set. Each must have a schema. */
static bool collect_required(const json_t *object, json_t *required, Error *error) {
    const json_t *names = json_member(object, "required");
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = span_of_json(json_array_get(names, i)).data;
        if (!json_object_get(json_member(object, "properties"), name))
            return fail(error, ERROR_INVALID, "required names \"%.200s\", which is not in properties", name);
        json_object_set_new(required, name, json_true());
    }
    return true;
}

/* The parameters come in the schema's order. */
static bool xml_arguments(Grammar *grammar, const json_t *root, Rule *rule, Error *error) {
    static const char *const enforced[] = {"type", "properties", "required", "additionalProperties", NULL};
    const json_t *object = value_resolve(root, root);
    if (!value_has_only(object, enforced, error))
        return fail_in(error, "at the top of this model's calls");
    json_auto_t *required = json_object();
    if (!collect_required(object, required, error))
        return false;

    AUTO_RULES parts = {0};
    const char *key;
    json_t *schema;
    json_object_foreach (json_member(object, "properties"), key, schema) {
        if (strpbrk(key, ">\n") || strlen(key) > MAX_NAME_BYTES)
            return fail(error, ERROR_INVALID, "this model's calls cannot name the property \"%.200s\"", key);
        Rule value;
        if (!xml_value(grammar, root, schema, &value, error))
            return false;
        Rule parameter = GRAMMAR_SEQUENCE(grammar, formatted(grammar, XML_PARAMETER_OPEN "%s>\n", key), value,
                                          grammar_literal(grammar, "\n"));
        add_rule(&parts, json_object_get(required, key) ? parameter : grammar_optional(grammar, parameter));
    }
    add_rule(&parts, grammar_literal(grammar, XML_FUNCTION_CLOSE));
    *rule = grammar_sequence(grammar, parts.rules, parts.count);
    return true;
}

/* ---- Calls */

static bool json_arguments(Grammar *grammar, const json_t *root, Rule *rule, Error *error) {
    if (json_object_size(root) == 0) {
        *rule = grammar_literal(grammar, "{}");
        return true;
    }
    /* Arguments are an object, even where the schema forgets to say so. */
    json_auto_t *object = json_copy((json_t *)root);
    json_object_set_new(object, "type", json_string("object"));
    return grammar_schema(grammar, object, object, rule, error);
}

static int compare_keys(const void *left, const void *right) {
    const char *a = *(const char *const *)left, *b = *(const char *const *)right;
    return strcasecmp(a, b) ?: strcmp(a, b);
}

/* A deep copy. */
static json_t *with_sorted_keys(json_t *value) {
    if (!json_is_object(value) && !json_is_array(value))
        return json_incref(value);
    json_t *copy = json_is_array(value) ? json_array() : json_object();
    for (size_t i = 0; i < json_array_size(value); i++)
        json_array_append_new(copy, with_sorted_keys(json_array_get(value, i)));
    AUTO_FREE const char **keys = allocate(json_object_size(value), sizeof *keys);
    size_t count = 0;
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        keys[count++] = json_object_iter_key(at);
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        json_object_set_new(copy, keys[i], with_sorted_keys(json_object_get(value, keys[i])));
    return copy;
}

/* Gemma is shown its parameters in alphabetical order, and writes them so. */
static bool gemma_arguments(Grammar *grammar, const json_t *root, Rule *rule, Error *error) {
    json_auto_t *sorted = with_sorted_keys((json_t *)root);
    grammar_set_notation(grammar, NOTATION_GEMMA);
    bool is_made = json_arguments(grammar, sorted, rule, error);
    grammar_set_notation(grammar, NOTATION_JSON);
    return is_made;
}

static const json_t *function_at(const AnswerRules *rules, size_t index) {
    return json_member(json_array_get(rules->tools, index), "function");
}

static bool tool_arguments(Grammar *grammar, const AnswerRules *rules, size_t index, Rule *rule,
                           Error *error) {
    const json_t *schema = json_member(function_at(rules, index), "parameters");
    const json_t *type = json_member(value_resolve(schema, schema), "type");
    CallBody body = answer_format(rules->style.calls)->body;
    bool is_made = type && !span_is(span_of_json(type), "object")
                       ? fail(error, ERROR_INVALID, "type must be \"object\"")
                   : body == BODY_XML   ? xml_arguments(grammar, schema, rule, error)
                   : body == BODY_GEMMA ? gemma_arguments(grammar, schema, rule, error)
                                        : json_arguments(grammar, schema, rule, error);
    return is_made || fail_in(error, "tools[%zu].function.parameters", index);
}

/* The end of a header in Harmony, before JSON. */
static Rule json_message(Grammar *grammar) {
    return GRAMMAR_CHOICE(grammar, grammar_literal(grammar, HARMONY_MESSAGE),
                          grammar_literal(grammar, " json" HARMONY_MESSAGE),
                          grammar_literal(grammar, " " HARMONY_CONSTRAIN "json" HARMONY_MESSAGE));
}

static Rule harmony_call(Grammar *grammar, const char *name, Rule arguments) {
    Rule recipient = formatted(grammar, " " HARMONY_RECIPIENT HARMONY_FUNCTIONS "%s", name);
    Rule channel = grammar_literal(grammar, HARMONY_CHANNEL "commentary");
    Rule header = GRAMMAR_CHOICE(grammar, GRAMMAR_SEQUENCE(grammar, channel, recipient),
                                 GRAMMAR_SEQUENCE(grammar, recipient, channel));
    return GRAMMAR_SEQUENCE(grammar, header, json_message(grammar), arguments);
}

static bool one_call(Grammar *grammar, const AnswerRules *rules, size_t index, Rule *rule, Error *error) {
    const Format *format = answer_format(rules->style.calls);
    const char *name = json_member_string(function_at(rules, index), "name");
    Rule arguments;
    if (!tool_arguments(grammar, rules, index, &arguments, error))
        return false;
    switch (format->body) {
    case BODY_OBJECT:
        *rule = GRAMMAR_SEQUENCE(
            grammar, formatted(grammar, "{\"name\": \"%s\", \"%s\": ", name, format->arguments_key),
            arguments, grammar_literal(grammar, "}"));
        break;
    case BODY_NAMED:
        *rule = GRAMMAR_SEQUENCE(grammar, formatted(grammar, "%s" MISTRAL_ARGUMENTS, name), arguments);
        break;
    case BODY_XML:
        *rule = GRAMMAR_SEQUENCE(grammar, formatted(grammar, XML_FUNCTION_OPEN "%s>\n", name), arguments);
        break;
    case BODY_GEMMA:
        *rule = GRAMMAR_SEQUENCE(grammar, formatted(grammar, GEMMA_CALL "%s", name), arguments);
        break;
    case BODY_HARMONY:
        *rule = harmony_call(grammar, name, arguments);
        break;
    }
    return true;
}

static bool all_calls(Grammar *grammar, const AnswerRules *rules, Rule *rule, Error *error) {
    const Format *format = answer_format(rules->style.calls);
    AUTO_RULES options = {0};
    for (size_t i = 0; i < json_array_size(rules->tools); i++) {
        const char *name = json_member_string(function_at(rules, i), "name");
        if ((rules->choice == TOOLS_NAMED && strcmp(name, rules->function) != 0) ||
            (rules->allowed && !json_object_get(rules->allowed, name)))
            continue;
        Rule option = 0;
        if (!one_call(grammar, rules, i, &option, error))
            return false;
        add_rule(&options, option);
    }
    Rule calls = grammar_choice(grammar, options.rules, options.count);
    if (!rules->single_call && format->between) {
        Rule another = GRAMMAR_SEQUENCE(grammar, grammar_literal(grammar, format->between), calls);
        calls = GRAMMAR_SEQUENCE(grammar, calls, grammar_repeat(grammar, another));
    }
    Rule start = format->is_bare ? grammar_optional(grammar, grammar_literal(grammar, format->opener))
                                 : grammar_literal(grammar, format->before_first);
    *rule = GRAMMAR_SEQUENCE(grammar, start, calls, grammar_literal(grammar, format->after_last));
    return true;
}

/* ---- The whole answer */

static bool text_with_strict_calls(Grammar *grammar, const AnswerRules *rules, Rule *rule, Error *error) {
    AUTO_FREE StrictTool *tools = allocate(json_array_size(rules->tools), sizeof *tools);
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(rules->tools); i++) {
        if (!strict_applies(rules, function_at(rules, i)))
            continue;
        if (count == MAX_ALTERNATIVES)
            return fail(error, ERROR_INVALID, "tools[%zu]: at most %d tools can be strict", i,
                        MAX_ALTERNATIVES);
        tools[count].name = json_member_string(function_at(rules, i), "name");
        if (!tool_arguments(grammar, rules, i, &tools[count++].arguments, error))
            return false;
    }
    *rule = strict_text(grammar, rules, tools, count);
    return true;
}

/* What may follow the reasoning. With a schema and tools that the model is free to call, either will do. */
typedef struct Ending {
    Rule calls;
    Rule content;
} Ending;

static bool compile_ending(Grammar *grammar, const AnswerRules *rules, Ending *ending, Error *error) {
    *ending = (Ending){NEVER, NEVER};
    if (answer_allows_calls(rules) && !all_calls(grammar, rules, &ending->calls, error))
        return false;
    return answer_forces_call(rules) ||
           (rules->pattern
                ? grammar_regex(grammar, rules->pattern, &ending->content, error)
                : grammar_schema(grammar, rules->schema, rules->schema, &ending->content, error)) ||
           fail_in(error, "response_format");
}

static Rule harmony_answer(Grammar *grammar, const AnswerRules *rules, Reasoning reasoning, Ending ending) {
    const Thought *thought = answer_thought(rules->style);
    Rule next_turn = grammar_literal(grammar, thought->after_close);
    if (reasoning == REASONING_NONE) {
        Rule call = GRAMMAR_SEQUENCE(grammar, grammar_literal(grammar, HARMONY_END), next_turn, ending.calls);
        return GRAMMAR_CHOICE(grammar, call, ending.content);
    }
    Rule content = GRAMMAR_SEQUENCE(grammar, grammar_literal(grammar, HARMONY_CHANNEL "final"),
                                    json_message(grammar), ending.content);
    Rule analysis = GRAMMAR_SEQUENCE(grammar, grammar_until(grammar, thought->close), next_turn);
    if (reasoning == REASONING_OPTIONAL)
        analysis = grammar_optional(
            grammar, GRAMMAR_SEQUENCE(grammar, grammar_literal(grammar, thought->open), analysis));
    return GRAMMAR_SEQUENCE(grammar, analysis, GRAMMAR_CHOICE(grammar, ending.calls, content));
}

/* With the blanks that follow it. A pattern has to match those too, unless they are the usual ones. */
static Rule reasoning_rule(Grammar *grammar, const AnswerRules *rules, Reasoning reasoning) {
    const Thought *thought = answer_thought(rules->style);
    Rule blanks = rules->pattern ? NOTHING : grammar_space(grammar);
    if (reasoning == REASONING_NONE)
        return blanks;
    Rule after = GRAMMAR_CHOICE(grammar, grammar_literal(grammar, thought->after_close),
                                rules->pattern ? NEVER : blanks);
    Rule rest = GRAMMAR_SEQUENCE(grammar, grammar_until(grammar, thought->close), after);
    if (reasoning == REASONING_OPEN)
        return rest;
    return GRAMMAR_CHOICE(grammar, GRAMMAR_SEQUENCE(grammar, grammar_literal(grammar, thought->open), rest),
                          blanks);
}

static bool whole_answer(Grammar *grammar, const AnswerRules *rules, Reasoning reasoning, Rule *rule,
                         Error *error) {
    if (!answer_is_wholly_constrained(rules))
        return text_with_strict_calls(grammar, rules, rule, error);
    Ending ending;
    if (!compile_ending(grammar, rules, &ending, error))
        return false;
    *rule = rules->style.calls == CALLS_HARMONY
                ? harmony_answer(grammar, rules, reasoning, ending)
                : GRAMMAR_SEQUENCE(grammar, reasoning_rule(grammar, rules, reasoning),
                                   GRAMMAR_CHOICE(grammar, ending.calls, ending.content));
    return true;
}

bool answer_constraints(const AnswerRules *rules, const Tokenizer *tokenizer, const TokenList *prompt,
                        TokenIndex *index, Constraint **constraints, size_t count, Error *error) {
    Grammar *grammar = grammar_new();
    if (rules->is_hurried)
        grammar_hurry(grammar);
    Reasoning reasoning = answer_reasoning_after(rules->style, tokenizer, prompt);
    Rule whole = NEVER;
    bool is_made = whole_answer(grammar, rules, reasoning, &whole, error);
    for (size_t i = 0; is_made && i < count; i++) {
        constraints[i] = grammar_constraint(grammar, whole, index, error);
        is_made = constraints[i] != NULL;
    }
    if (!is_made && rules->is_hurried && grammar_is_exhausted(grammar))
        error->kind = ERROR_UNAVAILABLE;
    grammar_free(grammar);
    return is_made;
}

Constraint *answer_constraint(const AnswerRules *rules, const Tokenizer *tokenizer, const TokenList *prompt,
                              TokenIndex *index, Error *error) {
    Constraint *constraint = NULL;
    answer_constraints(rules, tokenizer, prompt, index, &constraint, 1, error);
    return constraint;
}
