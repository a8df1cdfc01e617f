/* Blame, over a simulated series of processes. */
#include <setjmp.h>
#include <unistd.h>

#include "daemon/quarantine.h"
#include "unit.h"

static const uint64_t POISON = UINT64_C(7) << 32, SOUND = UINT64_C(8) << 32;

static jmp_buf crash;
static Journal *journal;
static Quarantine *quarantine;

static int start_unit(void **state) {
    journal = journal_create(&(Error){0});
    quarantine = quarantine_open(journal, ENDING_CLEAN);
    return 0;
}

static int stop_unit(void **state) {
    quarantine_close(quarantine);
    journal_close(journal);
    return 0;
}

static void restart(Ending ending) {
    Journal *next = journal_recover(dup(journal_descriptor(journal)), &(size_t){0}, &(Error){0});
    stop_unit(NULL);
    journal = next;
    quarantine = quarantine_open(journal, ending);
    quarantine_begin(quarantine, clock_seconds());
}

static uint64_t new_request(uint64_t content) {
    return quarantine_name(content, quarantine_next_arrival(quarantine), 0);
}

static void end_in_step(Ending ending, uint64_t first, uint64_t second) {
    FlightRecord *flight = journal_flight(journal);
    flight->steps[0].count = 2;
    flight->steps[0].ids[0] = first;
    flight->steps[0].ids[1] = second;
    flight->begun = 1;
    restart(ending);
}

static bool is_refused(uint64_t content) {
    return quarantine_refuses(quarantine, new_request(content), clock_seconds());
}

static bool is_suspect(uint64_t name) {
    return quarantine_suspects(quarantine, name, clock_seconds());
}

static void test_copies_collect_one_strike_for_each_fault(void **state) {
    for (int faults = 0; faults < STRIKE_LIMIT; faults++) {
        assert_false(is_refused(POISON));
        end_in_step(ENDING_FAULT, new_request(POISON), new_request(POISON));
        assert_true(is_suspect(new_request(POISON)));
    }
    restart(ENDING_CLEAN);
    assert_true(is_refused(POISON));
    assert_false(is_refused(SOUND));
    assert_false(quarantine_refuses(quarantine, new_request(POISON), clock_seconds() + QUARANTINE_S + 1));
}

static void test_progress_acquits_a_request_but_not_its_copies(void **state) {
    uint64_t bystander = new_request(SOUND);
    for (int faults = 0; faults < STRIKE_LIMIT; faults++) {
        end_in_step(ENDING_FAULT, bystander, new_request(POISON));
        quarantine_acquit(quarantine, bystander);
        quarantine_acquit(quarantine, new_request(POISON));
        assert_false(is_suspect(bystander));
    }
    assert_true(is_refused(POISON));
    assert_false(is_refused(SOUND));
}

static void test_two_culprits_that_take_turns_are_caught(void **state) {
    for (int faults = 0; faults < 2 * STRIKE_LIMIT; faults++) {
        uint64_t name = new_request(faults % 2 ? POISON : SOUND);
        end_in_step(ENDING_FAULT, name, name);
    }
    assert_true(is_refused(POISON) && is_refused(SOUND));
}

static void test_a_common_prompt_is_not_convicted_by_chance(void **state) {
    for (uint64_t faults = 0; faults < 30; faults++) {
        uint64_t name = new_request(faults % 3 ? (100 + faults) << 32 : SOUND);
        end_in_step(ENDING_FAULT, name, name);
        assert_false(is_refused(SOUND));
    }
}

static void test_five_kills_in_a_row_convict_and_single_ones_never(void **state) {
    uint64_t name = new_request(POISON);
    for (int kills = 0; kills < 10; kills++) {
        end_in_step(ENDING_KILLED, name, name);
        end_in_step(ENDING_CLEAN, name, name);
        assert_false(is_suspect(name));
    }
    for (int kills = 0; kills < 5; kills++) {
        assert_false(is_refused(POISON));
        quarantine_enter(quarantine, name);
        restart(ENDING_KILLED);
    }
    assert_true(is_refused(POISON));
}

static void test_a_worker_is_blamed_for_a_crash_but_not_for_a_fault(void **state) {
    uint64_t arrival = quarantine_next_arrival(quarantine), name = quarantine_name(POISON, arrival, 0);
    quarantine_enter(quarantine, name);
    restart(ENDING_FAULT);
    quarantine_enter(quarantine, name);
    quarantine_leave(quarantine, name);
    restart(ENDING_CRASH);
    assert_false(quarantine_suspects_worker(quarantine, arrival));
    quarantine_enter(quarantine, name);
    restart(ENDING_CRASH);
    assert_true(quarantine_suspects_worker(quarantine, arrival));
    assert_false(quarantine_suspects_worker(quarantine, arrival + 1));
}

static void end_the_process(Constraint *constraint, int32_t token) {
    longjmp(crash, 1);
}

static void free_nothing(Constraint *constraint) {
}

static void test_a_constraint_is_blamed_outside_any_step(void **state) {
    static Constraint inner = {.advance = end_the_process, .free = free_nothing};
    const uint64_t name = new_request(POISON);
    Constraint *constraint = quarantine_watch_constraint(quarantine, name, &inner);
    if (!setjmp(crash))
        constraint->advance(constraint, 0);
    constraint->free(constraint);
    restart(ENDING_CRASH);
    assert_true(is_suspect(name));
}

static bool is_blamed_after(Ending ending, bool is_attended) {
    uint64_t name = new_request(POISON);
    quarantine_attend(quarantine, name);
    quarantine_attend(quarantine, is_attended ? name : 0);
    restart(ending);
    bool is_blamed = is_suspect(name);
    quarantine_acquit(quarantine, name);
    return is_blamed;
}

static void test_only_the_request_that_the_loop_failed_at_is_blamed(void **state) {
    assert_true(is_blamed_after(ENDING_CRASH, true));
    assert_true(is_blamed_after(ENDING_FAULT, true));
    assert_false(is_blamed_after(ENDING_KILLED, true));
    assert_false(is_blamed_after(ENDING_CRASH, false));
}

static void test_blame_works_in_a_full_journal(void **state) {
    static const char block[JOURNAL_BLOCK_BYTES];
    JournalEntry *hog = journal_add(journal, 1);
    while (journal_append(hog, 0, block, sizeof block))
        continue;
    quarantine_keep_drill(quarantine, &(Drill){DRILL_POISON, PHASE_DECODE, .rank = 1, .token = 7});
    restart(ENDING_CLEAN);
    Drill drill;
    assert_true(quarantine_kept_drill(quarantine, &drill));
    assert_true(drill.kind == DRILL_POISON && drill.phase == PHASE_DECODE && drill.rank == 1 &&
                drill.token == 7);
}

static uint64_t content_of(const char *body) {
    json_auto_t *document = json_loads(body, 0, NULL);
    return quarantine_content_of_document(document);
}

static void test_a_document_is_known_by_its_prompt_alone(void **state) {
    uint64_t content = content_of("{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}]}");
    assert_true(content ==
                content_of("{\"seed\":1,\"messages\":[{\"content\":\"\\u0061\",\"role\":\"user\"}]}"));
    assert_true(content != content_of("{\"messages\": [{\"role\": \"user\", \"content\": \"b\"}]}"));
    content = content_of("{\"prompt\": [[1, 2], [3]]}");
    assert_true(content == content_of("{\"n\":2,\"prompt\":[[1,2],[3]]}"));
    assert_true(content != content_of("{\"prompt\": [[1], [2, 3]]}"));
    assert_true(content != content_of("{\"prompt\": [[1, 2], [4]]}"));
}

#define IN_UNIT(test) cmocka_unit_test_setup_teardown(test, start_unit, stop_unit)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_UNIT(test_copies_collect_one_strike_for_each_fault),
        IN_UNIT(test_progress_acquits_a_request_but_not_its_copies),
        IN_UNIT(test_two_culprits_that_take_turns_are_caught),
        IN_UNIT(test_a_common_prompt_is_not_convicted_by_chance),
        IN_UNIT(test_five_kills_in_a_row_convict_and_single_ones_never),
        IN_UNIT(test_a_worker_is_blamed_for_a_crash_but_not_for_a_fault),
        IN_UNIT(test_a_constraint_is_blamed_outside_any_step),
        IN_UNIT(test_only_the_request_that_the_loop_failed_at_is_blamed),
        IN_UNIT(test_blame_works_in_a_full_journal),
        cmocka_unit_test(test_a_document_is_known_by_its_prompt_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
