#include "unit.h"

#include <stdlib.h>

#include "tpd/text.h"

enum {
    MAX_STOPS = 4
};

typedef struct Case {
    const char *stops[MAX_STOPS];
    const char *text;
    const char *released;
} Case;

/* One at a time: the strings last until the next call. */
static StopMatcher *matcher_for(const char *const stops[MAX_STOPS]) {
    static Buffer buffers[MAX_STOPS];
    static StopStrings strings;
    stop_strings_free(&strings);
    size_t count = 0;
    for (; count < MAX_STOPS && stops[count]; count++) {
        buffer_truncate(&buffers[count], 0);
        buffer_append_string(&buffers[count], stops[count]);
    }
    strings = stop_strings_make(buffers, count);
    return stop_matcher_new(&strings);
}

static void assert_whole_characters(const Buffer *text) {
    json_auto_t *checked = json_stringn(buffer_string(text), text->length);
    assert_non_null(checked);
}

/* Bit i of `cuts` ends a piece after byte i. */
static void check_with_cuts(const Case *test, uint32_t cuts) {
    StopMatcher *matcher = matcher_for(test->stops);
    AUTO_BUFFER released = {0};
    size_t length = strlen(test->text);
    bool stopped = false;
    for (size_t start = 0, end = 1; end <= length; end++) {
        if (end == length || (cuts >> (end - 1) & 1)) {
            stopped = stop_matcher_push(matcher, test->text + start, end - start, &released);
            assert_whole_characters(&released);
            start = end;
        }
    }
    stop_matcher_flush(matcher, &released);
    stop_matcher_free(matcher);
    assert_string_equal(buffer_string(&released), test->released);
    assert_int_equal(stopped, strcmp(test->text, test->released) != 0);
}

static void every_way_of_cutting_the_text_gives_the_same_result(void **state) {
    static const Case cases[] = {
        {{NULL}, "né 😀", "né 😀"},      {{"END"}, "an END more", "an "},       {{"END"}, "ENDless", ""},
        {{"END"}, "EN END", "EN "},    {{"END"}, "ends in EN", "ends in EN"}, {{"aab"}, "aaaaab", "aaa"},
        {{"ababc"}, "abababc!", "ab"}, {{"abcd", "bc"}, "xabcd", "xa"}, /* the first to end */
        {{"bc", "abc"}, "xabcd", "x"},                                  /* and then the longest */
        {{"😁"}, "é😀😁!", "é😀"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        for (uint32_t cuts = 0; cuts < 1U << strlen(cases[i].text); cuts++)
            check_with_cuts(&cases[i], cuts);
}

static void write_binary(char *text, unsigned bits, size_t length) {
    for (size_t i = 0; i < length; i++)
        text[i] = (char)('a' + (bits >> i & 1));
    text[length] = '\0';
}

static void agrees_with_strstr_on_every_short_text(void **state) {
    char stop[6], text[11];
    for (unsigned stop_bits = 0; stop_bits < 1 << 5; stop_bits++) {
        write_binary(stop, stop_bits, 5);
        for (unsigned text_bits = 0; text_bits < 1 << 10; text_bits++) {
            write_binary(text, text_bits, 10);
            const char *found = strstr(text, stop);
            AUTO_FREE char *expected = strndup(text, found ? (size_t)(found - text) : sizeof text);
            check_with_cuts(&(Case){{stop}, text, expected}, UINT32_MAX);
        }
    }
}

static void holds_back_only_what_may_be_a_stop_string(void **state) {
    StopMatcher *matcher = matcher_for((const char *[MAX_STOPS]){"\n\nUser:"});
    AUTO_BUFFER released = {0};
    assert_false(stop_matcher_push(matcher, "Hi\n\n\nUs", 7, &released));
    assert_string_equal(released.data, "Hi\n");
    assert_false(stop_matcher_push(matcher, "a", 1, &released));
    assert_string_equal(released.data, "Hi\n\n\nUsa");
    stop_matcher_free(matcher);
}

/* Searching the held text again for each byte, or moving it, would take hours. */
static void a_huge_stop_string_that_nearly_matches_finishes(void **state) {
    const size_t length = 1 << 20;
    AUTO_FREE char *stop = allocate(length + 2, 1);
    memset(stop, 'a', length);
    stop[length] = 'b';
    StopMatcher *matcher = matcher_for((const char *[MAX_STOPS]){stop});
    AUTO_BUFFER released = {0};
    for (size_t i = 0; i < 3 * length; i++)
        assert_false(stop_matcher_push(matcher, "a", 1, &released));
    assert_true(stop_matcher_push(matcher, "b", 1, &released));
    assert_int_equal(released.length, 2 * length);
    stop_matcher_free(matcher);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_way_of_cutting_the_text_gives_the_same_result),
        cmocka_unit_test(agrees_with_strstr_on_every_short_text),
        cmocka_unit_test(holds_back_only_what_may_be_a_stop_string),
        cmocka_unit_test(a_huge_stop_string_that_nearly_matches_finishes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
