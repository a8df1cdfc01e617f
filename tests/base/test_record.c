/* Records, as an earlier and a later build would read them. */
#include "tpd/record.h"
#include "unit.h"

static const char stored[] = "\x0b\0\0\0"
                             "\x34\x12"
                             "\0\0\xc0\x3f"
                             "\3\0abc"
                             "\1\0\0\0"
                             "\7";

static void test_the_bytes_are_little_endian_and_unpadded(void **state) {
    AUTO_BUFFER bytes = {0};
    size_t start = record_begin(&bytes);
    record_put(&bytes, 0x1234, 2);
    record_put_float(&bytes, 1.5F);
    record_put_text(&bytes, "abc");
    record_end(&bytes, start);
    assert_int_equal(bytes.length, 15);
    assert_memory_equal(bytes.data, stored, bytes.length);
}

static void test_unread_fields_are_skipped_and_missing_ones_are_zero(void **state) {
    Record series = {stored, sizeof stored - 1}, record;
    assert_true(record_next(&series, &record));
    assert_int_equal(record_take(&record, 2), 0x1234);
    assert_true(record_next(&series, &record));
    assert_int_equal(record_take(&record, 1), 7);
    char text[4] = "old";
    record_take_text(&record, text, sizeof text);
    assert_true(record_take(&record, 8) == 0 && text[0] == '\0');
    assert_false(record_next(&series, &record));
}

static void test_a_text_is_cut_to_fit_and_a_part_of_a_record_is_none(void **state) {
    Record record = {stored + 10, 6};
    char text[3];
    record_take_text(&record, text, sizeof text);
    assert_string_equal(text, "ab");
    assert_int_equal(record_take(&record, 1), 1);
    for (size_t length = 0; length < 15; length++)
        assert_false(record_next(&(Record){stored, length}, &record));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_bytes_are_little_endian_and_unpadded),
        cmocka_unit_test(test_unread_fields_are_skipped_and_missing_ones_are_zero),
        cmocka_unit_test(test_a_text_is_cut_to_fit_and_a_part_of_a_record_is_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
