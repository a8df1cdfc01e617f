/* The CPU backend's thread pool, with more threads than most machines that run this have cores. */
#include "unit.h"

#include "device/cpu/thread_pool.h"

enum {
    THREADS = 6,
    MAX_TASKS = 97,
};

/* Plain memory, so that ThreadSanitizer checks the pool's ordering as well. */
static void count_run(void *runs, int index, int thread) {
    ((int *)runs)[index]++;
}

static void every_task_runs_once_whether_workers_spin_or_sleep(void **state) {
    Progress progress = {0};
    Fault fault = {0};
    Error error;
    ThreadPool *pool = thread_pool_new(THREADS, &progress, &fault, &error);
    assert_succeeds(pool, error);
    for (int round = 0; round < 2000; round++) {
        int runs[MAX_TASKS] = {0}, count = round * 31 % MAX_TASKS;
        progress.ticks = 0;
        thread_pool_run(pool, count_run, runs, count);
        for (int i = 0; i < MAX_TASKS; i++)
            assert_int_equal(runs[i], i < count);
        assert_int_equal(progress.ticks, count);
        if (round % 100 == 0)
            sleep_seconds(0.002);
    }
    thread_pool_free(pool);
}

static void wait_for_all_threads(void *arrived, int index, int thread) {
    atomic_fetch_or((atomic_int *)arrived, 1 << thread);
    for (unsigned attempts = 0; atomic_load((atomic_int *)arrived) != (1 << THREADS) - 1;)
        back_off(&attempts);
}

static void sleeping_workers_are_woken_and_have_distinct_numbers(void **state) {
    Progress progress = {0};
    Fault fault = {0};
    Error error;
    ThreadPool *pool = thread_pool_new(THREADS, &progress, &fault, &error);
    sleep_seconds(0.02);
    atomic_int arrived = 0;
    thread_pool_run(pool, wait_for_all_threads, &arrived, THREADS);
    assert_int_equal(arrived, (1 << THREADS) - 1);
    thread_pool_free(pool);
}

static void raise_fault(void *fault, int index, int thread) {
    fault_raise(fault, FAULT_STALL, NO_RANK, "elsewhere");
}

static void a_fault_ends_a_run_early(void **state) {
    Progress progress = {0};
    Fault fault = {0};
    Error error;
    ThreadPool *pool = thread_pool_new(1, &progress, &fault, &error);
    thread_pool_run(pool, raise_fault, &fault, MAX_TASKS);
    assert_int_equal(progress.ticks, 1);
    thread_pool_free(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once_whether_workers_spin_or_sleep),
        cmocka_unit_test(sleeping_workers_are_woken_and_have_distinct_numbers),
        cmocka_unit_test(a_fault_ends_a_run_early),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
