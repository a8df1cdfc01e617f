/* What comparing with jinja2 cannot show: the limits, linear cost, and sharing between threads. */
#include "unit.h"

#include "text/jinja/jinja.h"

static const JinjaLimits small = {.steps = 1000000, .memory = 1 << 20, .output = 100000};

static bool render(const char *source, const json_t *messages, JinjaLimits limits, Buffer *output,
                   Error *error) {
    JinjaTemplate *compiled = jinja_compile(source, strlen(source), error);
    assert_succeeds(compiled, *error);
    JinjaInput input = {&(JinjaVariable){"messages", messages}, 1, 0, limits};
    bool rendered = jinja_render(compiled, &input, output, error);
    jinja_free(compiled);
    return rendered;
}

static json_t *conversation(int count, int length) {
    json_t *messages = json_array();
    AUTO_FREE char *content = string_format("%*s", length, "x");
    for (int i = 0; i < count; i++)
        json_array_append_new(messages, json_pack("{ssss}", "role", "user", "content", content));
    return messages;
}

static void a_runaway_template_meets_a_limit_and_leaves_the_output_alone(void **state) {
    static const struct {
        const char *source;
        const char *message;
    } cases[] = {
        {"{% for a in range(2000) %}{% for b in range(2000) %}{% endfor %}{% endfor %}", "steps"},
        {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"},
        {"{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion"},
        {"{% set n = namespace() %}{% set n.n = n %}{{ n }}", "recursion"},
        {"{% set n = namespace(t='a') %}{% for a in range(99) %}{% set n.t = n.t + n.t %}{% endfor %}",
         "memory"},
        {"{{ [1] * 9223372036854775807 }}", "memory"},
        {"{{ 'ab' * 9223372036854775807 }}", "text exceeds"},
        {"{% for a in range(2000) %}{{ 'a' * 100 }}{% endfor %}", "text exceeds"},
        {"{{ 2 ** 64 }}", "64 bits"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        AUTO_BUFFER output = {0};
        Error error;
        buffer_append_string(&output, "before");
        assert_false(render(cases[i].source, NULL, small, &output, &error));
        assert_contains(error.message, cases[i].message);
        assert_string_equal(output.data, "before");
    }
}

/* Copying the text or the list at each turn would exceed these limits hundreds of times over. */
static void accumulating_ten_megabytes_takes_linear_work_and_memory(void **state) {
    json_auto_t *messages = conversation(5000, 2000);
    AUTO_BUFFER output = {0};
    Error error;
    const char *source = "{% set n = namespace(text='', seen=[]) %}{% for m in messages %}"
                         "{% set n.text = n.text + m.content ~ messages[loop.index0:][0].role %}"
                         "{% set n.seen = n.seen + [m] %}{% endfor %}{{ n.text }}";
    JinjaLimits limits = {.steps = 5000000, .memory = 64 << 20, .output = 16 << 20};
    assert_succeeds(render(source, messages, limits, &output, &error), error);
    assert_int_equal(output.length, 5000 * 2004);
}

static void a_loop_gives_back_the_memory_of_each_turn(void **state) {
    json_auto_t *messages = conversation(100, 50000);
    AUTO_BUFFER output = {0};
    Error error;
    const char *source = "{% set n = namespace(size=0) %}{% for m in messages %}"
                         "{% set n.size = n.size + (m.content + '!') | length %}{% endfor %}{{ n.size }}";
    assert_succeeds(render(source, messages, small, &output, &error), error);
    assert_string_equal(output.data, "5000100");
}

typedef struct Renderer {
    const JinjaTemplate *compiled;
    const json_t *messages;
    Buffer output;
} Renderer;

static void *render_often(void *argument) {
    Renderer *renderer = argument;
    JinjaInput input = {&(JinjaVariable){"messages", renderer->messages}, 1, 0, small};
    Error error;
    for (int i = 0; i < 200; i++)
        jinja_render(renderer->compiled, &input, &renderer->output, &error);
    return NULL;
}

static void threads_share_a_template_and_its_input(void **state) {
    const char *source = "{% for m in messages %}{{ 'a' 'b' + m.role ~ m | tojson }}{% endfor %}";
    const char *expected = "abuser{\"role\": \"user\", \"content\": \"x\"}";
    Error error;
    JinjaTemplate *compiled = jinja_compile(source, strlen(source), &error);
    json_auto_t *messages = conversation(1, 1);
    Renderer renderers[4];
    pthread_t threads[COUNT_OF(renderers)];
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        renderers[i] = (Renderer){.compiled = compiled, .messages = messages};
        assert_succeeds(thread_start(&threads[i], "renderer", render_often, &renderers[i], &error), error);
    }
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(renderers[i].output.length, 200 * strlen(expected));
        for (size_t at = 0; at < renderers[i].output.length; at += strlen(expected))
            assert_memory_equal(renderers[i].output.data + at, expected, strlen(expected));
        buffer_free(&renderers[i].output);
    }
    jinja_free(compiled);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_runaway_template_meets_a_limit_and_leaves_the_output_alone),
        cmocka_unit_test(accumulating_ten_megabytes_takes_linear_work_and_memory),
        cmocka_unit_test(a_loop_gives_back_the_memory_of_each_turn),
        cmocka_unit_test(threads_share_a_template_and_its_input),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
