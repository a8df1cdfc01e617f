/* What a prepared request still holds. */
#include "api/generation.h"
#include "unit.h"

static void test_a_chat_is_released_by_the_thread_that_read_it(void **state) {
    (void)state;
    const ServedModel model = {.name = "tiny"};
    AUTO_BUFFER notes = {0};
    json_auto_t *document =
        json_loads("{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}], \"top_p\": 2}", 0, NULL);
    CLEANUP(generation_free) Generation generation = {0};
    Problem problem;
    assert_false(generation_prepare(&generation, &openai_chat, &model, 1, document, &notes, &problem));
    assert_string_equal(problem.parameter, "top_p");
    assert_null(generation.request.source);
    assert_null(generation.request.variables);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_a_chat_is_released_by_the_thread_that_read_it)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
