/* The lock over the shared-memory transport, with a thread for each rank. */
#include "unit.h"

#include "tpd/comm.h"

enum {
    RANKS = 3,
    ROUNDS = 300,
};

typedef struct Rank {
    Comm *comm;
    bool (*work)(Comm *comm, Error *error);
    pthread_t thread;
    bool has_succeeded;
    Error error;
} Rank;

typedef struct Team {
    Fault fault;
    CommGroup *group;
    Rank ranks[RANKS];
} Team;

static void *run_rank(void *argument) {
    Rank *rank = argument;
    rank->has_succeeded = comm_connect(rank->comm, &rank->error) && rank->work(rank->comm, &rank->error);
    return NULL;
}

static void team_start(Team *team, bool (*work)(Comm *comm, Error *error)) {
    Error error;
    assert_succeeds(team->group = comm_group_shared_memory(RANKS, 2 * sizeof(float), &error), error);
    for (int i = 0; i < RANKS; i++) {
        team->ranks[i] = (Rank){.comm = comm_new(team->group, i, &team->fault), .work = work};
        assert_succeeds(thread_start(&team->ranks[i].thread, "rank", run_rank, &team->ranks[i], &error),
                        error);
    }
}

static void team_join(Team *team) {
    for (int i = 0; i < RANKS; i++)
        pthread_join(team->ranks[i].thread, NULL);
}

static void team_free(Team *team) {
    for (int i = 0; i < RANKS; i++) {
        comm_disconnect(team->ranks[i].comm);
        comm_free(team->ranks[i].comm);
    }
    comm_group_free(team->group);
}

static bool exchange_many(Comm *comm, Error *error) {
    /* In rank order the 1 is absorbed before the large values cancel; in another it may survive. */
    static const float order_sensitive[RANKS] = {1e30F, 1, -1e30F};
    int rank = comm_rank(comm);
    for (int round = 0; round < ROUNDS; round++) {
        float sums[2] = {(float)(round + rank), order_sensitive[rank]};
        uint16_t own = (uint16_t)(round * RANKS + rank), all[RANKS], parts[RANKS], received[RANKS];
        for (int other = 0; other < RANKS; other++)
            parts[other] = (uint16_t)(own + 7 * other);
        if (!comm_all_reduce(comm, sums, 2, TYPE_F32, NULL, error) ||
            !comm_all_gather(comm, &own, all, 1, TYPE_BF16, NULL, error) ||
            !comm_all_to_all(comm, parts, received, 1, TYPE_BF16, NULL, error))
            return false;
        if (sums[0] != (float)(RANKS * round + 3) || sums[1] != 0)
            return fail(error, ERROR_FAULT, "round %d summed to %g and %g", round, sums[0], sums[1]);
        for (int other = 0; other < RANKS; other++)
            if (all[other] != round * RANKS + other || received[other] != all[other] + 7 * rank)
                return fail(error, ERROR_FAULT, "round %d brought %d and %d from rank %d", round, all[other],
                            received[other], other);
    }
    return true;
}

static void sums_are_taken_in_rank_order_and_rounds_never_mix(void **state) {
    Team team = {0};
    team_start(&team, exchange_many);
    team_join(&team);
    for (int i = 0; i < RANKS; i++)
        assert_succeeds(team.ranks[i].has_succeeded, team.ranks[i].error);
    team_free(&team);
}

static bool sum_without_rank_0(Comm *comm, Error *error) {
    return comm_rank(comm) == 0 || comm_all_reduce(comm, &(float){1}, 1, TYPE_F32, NULL, error);
}

static void the_fault_flag_ends_a_wait_and_each_link_is_aborted_once(void **state) {
    Team team = {0};
    team_start(&team, sum_without_rank_0);
    pthread_join(team.ranks[0].thread, NULL);
    fault_raise(&team.fault, FAULT_STALL, 0, "a test");
    for (int i = 1; i < RANKS; i++) {
        pthread_join(team.ranks[i].thread, NULL);
        assert_false(team.ranks[i].has_succeeded);
        comm_disconnect(team.ranks[i].comm); /* must leave the link to the abort */
        assert_int_equal(comm_abort(team.ranks[i].comm, 10), ABORT_RETURNED);
        assert_int_equal(comm_abort(team.ranks[i].comm, 10), ABORT_NOT_NEEDED);
    }
    team_free(&team);
}

static bool sum_different_counts(Comm *comm, Error *error) {
    return comm_all_reduce(comm, (float[2]){0}, comm_rank(comm) == 1 ? 2 : 1, TYPE_F32, NULL, error);
}

static bool sum_too_much(Comm *comm, Error *error) {
    return comm_all_reduce(comm, (float[3]){0}, 3, TYPE_F32, NULL, error);
}

static bool sum_halves(Comm *comm, Error *error) {
    return comm_all_reduce(comm, (uint16_t[1]){0}, 1, TYPE_F16, NULL, error);
}

static void a_collective_that_cannot_be_right_is_an_error_on_every_rank(void **state) {
    static const struct {
        bool (*work)(Comm *comm, Error *error);
        const char *words;
    } cases[] = {
        {sum_different_counts, "different collectives"},
        {sum_too_much, "does not fit"},
        {sum_halves, "only f32"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Team team = {0};
        team_start(&team, cases[i].work);
        team_join(&team);
        for (int rank = 0; rank < RANKS; rank++) {
            assert_false(team.ranks[rank].has_succeeded);
            assert_contains(team.ranks[rank].error.message, cases[i].words);
        }
        team_free(&team);
    }
}

static void a_lone_rank_needs_no_mailbox(void **state) {
    Error error;
    Fault fault = {0};
    CommGroup *group = comm_group_shared_memory(1, 0, &error);
    Comm *comm = comm_new(group, 0, &fault);
    float values[2] = {1, 2}, gathered[2] = {0};
    assert_false(comm_all_reduce(comm, values, 2, TYPE_F32, NULL, &error));
    assert_succeeds(comm_connect(comm, &error), error);
    assert_succeeds(comm_all_reduce(comm, values, 2, TYPE_F32, NULL, &error), error);
    assert_succeeds(comm_all_gather(comm, values, gathered, 2, TYPE_F32, NULL, &error), error);
    assert_memory_equal(gathered, ((float[]){1, 2}), sizeof gathered);

    assert_true(comm_poll(comm, &error));
    comm_drill_async_error(comm);
    assert_false(comm_poll(comm, &error));
    comm_disconnect(comm);
    assert_int_equal(comm_abort(comm, 10), ABORT_NOT_NEEDED);
    comm_free(comm);
    comm_group_free(group);
}

static int selected_device;

static void select_device(int index) {
    selected_device = index;
}

static void whoever_aborts_takes_the_ranks_device_first(void **state) {
    Error error;
    Fault fault = {0};
    CommGroup *group = comm_group_shared_memory(1, 0, &error);
    Comm *comm = comm_new(group, 0, &fault);
    comm_set_device(comm, select_device, 3);
    assert_succeeds(comm_connect(comm, &error), error);
    assert_int_equal(selected_device, 0);
    assert_int_equal(comm_abort(comm, 10), ABORT_RETURNED);
    assert_int_equal(selected_device, 3);
    comm_free(comm);
    comm_group_free(group);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sums_are_taken_in_rank_order_and_rounds_never_mix),
        cmocka_unit_test(the_fault_flag_ends_a_wait_and_each_link_is_aborted_once),
        cmocka_unit_test(a_collective_that_cannot_be_right_is_an_error_on_every_rank),
        cmocka_unit_test(a_lone_rank_needs_no_mailbox),
        cmocka_unit_test(whoever_aborts_takes_the_ranks_device_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
