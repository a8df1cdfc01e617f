/* Blame for a failure of the loop. */
#include <unistd.h>

#include "daemon/quarantine.h"
#include "unit.h"

static bool is_blamed_after(Ending ending, uint64_t last_attended) {
    static Quarantine quarantine;
    Error error;
    ConnectionStore earlier = {.journal = journal_create(&error), .is_keeping = true};
    quarantine_open(&quarantine, &earlier, ENDING_CLEAN);
    quarantine_attend(&quarantine, 513);
    quarantine_attend(&quarantine, last_attended);

    size_t damaged;
    ConnectionStore later = {.journal =
                                 journal_recover(dup(journal_descriptor(earlier.journal)), &damaged, &error),
                             .is_keeping = true};
    quarantine_open(&quarantine, &later, ending);
    assert_int_equal(*journal_attended(later.journal), 0);
    journal_close(earlier.journal);
    journal_close(later.journal);
    return quarantine_blames(&quarantine, 512, 256);
}

static void test_only_the_request_that_the_loop_failed_at_is_blamed(void **state) {
    (void)state;
    assert_true(is_blamed_after(ENDING_CRASH, 513));
    assert_true(is_blamed_after(ENDING_FAULT, 513));
    assert_false(is_blamed_after(ENDING_KILLED, 513));
    assert_false(is_blamed_after(ENDING_CRASH, 0));
    assert_false(is_blamed_after(ENDING_CRASH, 768));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_only_the_request_that_the_loop_failed_at_is_blamed)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
