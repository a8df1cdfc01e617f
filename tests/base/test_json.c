#include "unit.h"

static const JsonLimits limits = {.max_depth = 4, .max_nodes = 16};

static void assert_reads_as(const char *text, size_t length, const char *expected) {
    Error error;
    json_auto_t *value = json_parse(text, length ? length : strlen(text), limits, &error);
    assert_succeeds(value, error);
    AUTO_BUFFER written = {0};
    buffer_append_json(&written, value);
    assert_string_equal(written.data, expected);
}

static void assert_refused(const char *text, const char *reason) {
    Error error;
    assert_null(json_parse(text, strlen(text), limits, &error));
    assert_contains(error.message, reason);
}

static void reads_numbers_that_python_writes(void **state) {
    assert_reads_as("[1000000000000000019884624838656, -5, 0.1, NaN]", 0, "[1e30,-5,0.1,null]");
    assert_reads_as("[-Infinity, \"Infinity\"]", 0, "[-1.79769313486232e308,\"Infinity\"]");
}

static void replaces_lone_surrogates_and_keeps_pairs(void **state) {
    assert_reads_as("\"\\ud83d \\ud83d\\ude00 \\\\ud83d \\u0000\"", 0, "\"\uFFFD 😀 \\\\ud83d \\u0000\"");
}

static void reads_byte_order_marks_and_utf16(void **state) {
    assert_reads_as("\xEF\xBB\xBF[1]", 0, "[1]");
    assert_reads_as("\xFF\xFE\"\0\xE9\0\x3D\xD8\x00\xDE\"\0", 12, "\"é😀\"");
    assert_reads_as("\xFE\xFF\0[\0]", 6, "[]");
    /* Lone surrogates, and the single byte that `echo >>` adds. */
    assert_reads_as("\xFF\xFE\"\0\x3D\xD8x\0\x00\xDE\"\0\n", 13, "\"\uFFFDx\uFFFD\"");
}

static void names_the_line_and_the_mistake(void **state) {
    assert_refused("{\n\"a\": 1,\n}", "line 3");
    assert_refused("{\n\"a\": 1,\n}", "trailing comma");
    assert_refused("{\n// note\n}", "no comments");
    assert_refused("", "invalid JSON");
}

static void enforces_limits_outside_strings_only(void **state) {
    assert_refused("[[[[[1]]]]]", "nested");
    assert_refused("[0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0]", "values");
    assert_reads_as("\"[[[[[[\"", 0, "\"[[[[[[\"");
}

static void repairs_utf8_as_python_does(void **state) {
    static const char broken[] = "a\xF0\x9F\x98 \xED\xA0\x80\xC3\xA9\xE2";
    AUTO_BUFFER text = {0};
    buffer_append_utf8(&text, broken, strlen(broken));
    assert_string_equal(text.data, "a\uFFFD \uFFFD\uFFFD\uFFFDé\uFFFD");
}

static void typed_members_keep_their_defaults_or_name_their_range(void **state) {
    json_auto_t *object = json_pack("{sf sf sn}", "whole", 16.0, "part", 0.5, "null");
    Error error;
    int value = 7;
    assert_true(json_read_integer(object, "null", 1, 9, &value, &error));
    assert_true(json_read_integer(object, "absent", 1, 9, &value, &error));
    assert_false(json_read_integer(object, "part", 0, 9, &value, &error));
    assert_false(json_read_integer(object, "whole", 1, 9, &value, &error));
    assert_string_equal(error.message, "whole must be an integer from 1 to 9");
    assert_int_equal(value, 7);
    assert_true(json_read_integer(object, "whole", 1, 16, &value, &error));
    assert_int_equal(value, 16);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_numbers_that_python_writes),
        cmocka_unit_test(replaces_lone_surrogates_and_keeps_pairs),
        cmocka_unit_test(reads_byte_order_marks_and_utf16),
        cmocka_unit_test(names_the_line_and_the_mistake),
        cmocka_unit_test(enforces_limits_outside_strings_only),
        cmocka_unit_test(repairs_utf8_as_python_does),
        cmocka_unit_test(typed_members_keep_their_defaults_or_name_their_range),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
