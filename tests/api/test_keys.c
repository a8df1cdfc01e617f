/* Key files as people type and save them. */
#include <string.h>

#include "api/keys.h"
#include "unit.h"

static bool parse(Keys *keys, const char *text, Error *error) {
    return keys_parse(keys, &(Buffer){.data = (char *)text, .length = strlen(text)}, "keys", error);
}

static void test_every_way_of_typing_two_keys_gives_those_two(void **state) {
    static const char *const files[] = {
        "one\ntwo",
        "\xEF\xBB\xBFone\r\n\r\ntwo\r\n\x1A",
        "# team\rone\rtwo\r",
        "one # Ann's\n\ttwo\t#team\n",
        "one\xC2\xA0\n\xE2\x80\x8Btwo\xE3\x80\x80# team\n\xC2\xA0# team\n\xC2\xA0\n",
        "one\xA0\ntwo # caf\xE9\x85 team\n",
        "one\n\xEF\xBB\xBF# team\n\xEF\xBB\xBFtwo\n",
        "one\xE2\x80\xA8two\xC2\x85\f",
    };
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        CLEANUP(keys_free) Keys keys = {0};
        assert_true(parse(&keys, files[i], &(Error){0}));
        assert_int_equal(keys.count, 2);
        assert_true(keys_accept(&keys, "one") && keys_accept(&keys, "two"));
        assert_false(keys_accept(&keys, "") || keys_accept(&keys, "team") || keys_accept(&keys, "# team") ||
                     keys_accept(&keys, "\xC2\xA0# team") || keys_accept(&keys, "\xC2\xA0"));
    }
}

static void test_a_whole_line_that_was_a_key_still_is(void **state) {
    static const char *const lines[] = {"a#b",        "two words", "key # remark",
                                        "\"quoted\"", "cl\xE9",    "c\xC2\xA0"};
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        CLEANUP(keys_free) Keys keys = {0};
        assert_true(parse(&keys, lines[i], &(Error){0}) && keys_accept(&keys, lines[i]));
        assert_false(keys_accept(&keys, "a") || keys_accept(&keys, "two") || keys_accept(&keys, "quoted"));
    }
}

static void test_a_comment_is_the_name(void **state) {
    AUTO_FREE char *text =
        string_format("a #\tAnn\xC2\xA0 Lee \r\nb\n\nc #\nd # caf\xE9\ne # %062d\xC3\xA9\n", 0);
    CLEANUP(keys_free) Keys keys = {0};
    assert_true(parse(&keys, text, &(Error){0}));
    assert_string_equal(keys_accept(&keys, "a"), "Ann Lee");
    assert_string_equal(keys_accept(&keys, "b"), "line-2");
    assert_string_equal(keys_accept(&keys, "c"), "line-4");
    assert_string_equal(keys_accept(&keys, "d"), "caf\xC3\xA9");
    assert_int_equal(strlen(keys_accept(&keys, "e")), 62);
}

static void assert_refused(const char *text, const char *reason) {
    CLEANUP(keys_free) Keys keys = {0};
    Error error;
    assert_false(parse(&keys, text, &error));
    assert_non_null(strstr(error.message, reason));
}

static void test_a_line_that_cannot_be_a_key_is_named(void **state) {
    AUTO_FREE char *too_long = string_format("one # %600d\r\n\r%0513d\n", 0, 0);
    assert_refused(too_long, "keys, line 3: the key is longer");
    assert_refused("one\nt\x1B[Dwo\n", "keys, line 2: the key has a control character");
    assert_refused(" # one\n", "has no key");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_way_of_typing_two_keys_gives_those_two),
        cmocka_unit_test(test_a_whole_line_that_was_a_key_still_is),
        cmocka_unit_test(test_a_comment_is_the_name),
        cmocka_unit_test(test_a_line_that_cannot_be_a_key_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
