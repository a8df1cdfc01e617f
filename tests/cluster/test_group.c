/* What messages and silences mean for a group, in simulated time; and who may join one. */
#include "unit.h"

#include <stdlib.h>

#include "cluster/compatibility.h"
#include "cluster/group.h"

enum {
    HOSTS = 3,
    HOST_RANKS = 2,
    TASKS_AT_START = 10,
};

static const double stall_s = 4, start_s = 120, look_s = 0.05;

typedef struct World {
    Group group;
    Fault fault;
    Progress ranks[HOSTS * HOST_RANKS];
} World;

static World *new_world(int host, bool is_serving) {
    World *world = allocate(1, sizeof *world);
    world->group = (Group){.host = host,
                           .hosts = HOSTS,
                           .host_ranks = HOST_RANKS,
                           .start_timeout_s = start_s,
                           .stall_timeout_s = stall_s,
                           .fault = &world->fault,
                           .state = CLUSTER_FORMED};
    for (size_t rank = 0; rank < COUNT_OF(world->ranks); rank++)
        world->group.ranks[rank] = &world->ranks[rank];
    if (is_serving)
        group_serve(&world->group, TASKS_AT_START);
    return world;
}

static void hear(World *world, int host, MessageKind kind, const void *bytes, size_t length) {
    group_receive(&world->group, host, &(Message){kind, bytes, length});
}

static void confirm(World *world, int host, uint64_t task, uint64_t digest) {
    hear(world, host, MESSAGE_CONFIRM, &(Confirmation){task, digest}, sizeof(Confirmation));
}

static void hear_farewell(World *world, int host, MessageKind kind, FaultCause cause, int rank) {
    hear(world, host, kind, &(Farewell){(int32_t)cause, rank, "its words"}, sizeof(Farewell));
}

static void assert_fault(const World *world, FaultCause cause, int rank) {
    assert_true(fault_is_raised(&world->fault));
    assert_int_equal(world->fault.cause, cause);
    assert_int_equal(world->fault.rank, rank);
}

/* Looks every `gap_s`, hearing nothing. Returns how many looks it took for a fault, or 0. */
static int looks_until_lost(World *world, int host, double gap_s) {
    for (int looks = 1; looks < 10000; looks++) {
        group_pass_time(&world->group, host, gap_s, false);
        if (fault_is_raised(&world->fault))
            return looks;
    }
    return 0;
}

static void a_silent_host_is_lost_before_the_ranks_would_stall(void **state) {
    AUTO_FREE World *world = new_world(LEADER, true);
    for (int i = 0; i < 1000; i++)
        group_pass_time(&world->group, 2, look_s, i % 50 == 49);
    assert_float_equal(looks_until_lost(world, 2, look_s) * look_s, 0.75 * stall_s, 1.5 * look_s);
    assert_fault(world, FAULT_HOST_LOST, 4);
}

static void start_up_allows_a_longer_silence(void **state) {
    AUTO_FREE World *world = new_world(1, false);
    assert_float_equal(looks_until_lost(world, LEADER, look_s) * look_s, 0.75 * start_s, 1.5 * look_s);
    assert_fault(world, FAULT_HOST_LOST, 0);
}

static void a_pause_of_this_host_is_not_held_against_another(void **state) {
    AUTO_FREE World *world = new_world(LEADER, true);
    assert_in_range(looks_until_lost(world, 1, 3600), 20, 21);
}

static void a_task_is_finished_only_when_every_follower_has_confirmed_it(void **state) {
    AUTO_FREE World *world = new_world(LEADER, true);
    confirm(world, 1, TASKS_AT_START, 7);
    confirm(world, 1, TASKS_AT_START + 1, 8);
    assert_int_equal(group_confirmed(&world->group), TASKS_AT_START);
    confirm(world, 2, TASKS_AT_START, 7);
    assert_int_equal(group_confirmed(&world->group), TASKS_AT_START + 1);
    confirm(world, 2, TASKS_AT_START + 1, 9);
    assert_int_equal(group_dissenter(&world->group, TASKS_AT_START, 7), NO_RANK);
    assert_int_equal(group_dissenter(&world->group, TASKS_AT_START + 1, 8), 4);
    assert_false(fault_is_raised(&world->fault));
}

static Pulse pulse_at(uint64_t count) {
    Pulse pulse = {0};
    for (int rank = 0; rank < MAX_RANKS; rank++)
        pulse.ranks[rank].begun = pulse.ranks[rank].finished = pulse.ranks[rank].entered = count;
    return pulse;
}

static void a_pulse_moves_only_the_ranks_that_its_sender_speaks_for(void **state) {
    AUTO_FREE World *leader = new_world(LEADER, true);
    AUTO_FREE World *follower = new_world(1, true);
    Pulse pulse = pulse_at(TASKS_AT_START + 1);
    hear(leader, 1, MESSAGE_PULSE, &pulse, sizeof pulse);
    hear(follower, LEADER, MESSAGE_PULSE, &pulse, sizeof pulse);
    for (int rank = 0; rank < HOSTS * HOST_RANKS; rank++) {
        assert_int_equal(leader->ranks[rank].entered > 0, rank / HOST_RANKS == 1);
        assert_int_equal(follower->ranks[rank].entered > 0, rank / HOST_RANKS != 1);
    }
}

static void an_unconfirmed_task_stays_outstanding_for_the_watchdog(void **state) {
    AUTO_FREE World *world = new_world(LEADER, true);
    Pulse pulse = pulse_at(TASKS_AT_START + 1);
    hear(world, 1, MESSAGE_PULSE, &pulse, sizeof pulse);
    assert_int_equal(world->ranks[2].begun - world->ranks[2].finished, 1);
    confirm(world, 1, TASKS_AT_START, 0);
    hear(world, 1, MESSAGE_PULSE, &pulse, sizeof pulse);
    assert_int_equal(world->ranks[2].begun - world->ranks[2].finished, 0);
}

static void a_fault_of_the_ranks_is_shared_and_any_other_loses_the_host(void **state) {
    AUTO_FREE World *shared = new_world(LEADER, true);
    hear_farewell(shared, 2, MESSAGE_FAULT, FAULT_DEVICE, 5);
    assert_fault(shared, FAULT_DEVICE, 5);
    assert_contains(shared->fault.message, "its words");

    AUTO_FREE World *lost = new_world(LEADER, true);
    hear_farewell(lost, 2, MESSAGE_FAULT, FAULT_LOOP_HANG, NO_RANK);
    assert_fault(lost, FAULT_HOST_LOST, 4);
}

static void a_host_that_leaves_on_purpose_is_no_fault(void **state) {
    AUTO_FREE World *world = new_world(LEADER, true);
    hear(world, 1, MESSAGE_DRAIN, "", 0);
    assert_int_equal(world->group.state, CLUSTER_DRAINING);
    hear_farewell(world, 1, MESSAGE_LEAVE, 0, NO_RANK);
    hear(world, 2, MESSAGE_DRAIN, "", 0);
    assert_int_equal(world->group.state, CLUSTER_DISBANDED);
    group_lose(&world->group, 1, "the connection was closed");
    assert_int_equal(looks_until_lost(world, 2, look_s), 0);
}

static void a_message_that_makes_no_sense_loses_its_sender(void **state) {
    static const Confirmation skipping = {TASKS_AT_START + 1, 0};
    static const Farewell no_such_rank = {FAULT_STALL, HOSTS * HOST_RANKS, ""};
    static const Farewell no_such_cause = {FAULT_CAUSE_COUNT, 0, ""};
    const Message messages[] = {
        {MESSAGE_CONFIRM, (const char *)&skipping, sizeof skipping},
        {MESSAGE_FAULT, (const char *)&no_such_rank, sizeof no_such_rank},
        {MESSAGE_FAULT, (const char *)&no_such_cause, sizeof no_such_cause},
        {MESSAGE_PULSE, "short", 5},
        {MESSAGE_ORDER, "from a follower", 15},
        {MESSAGE_HELLO, "{}", 2},
        {MESSAGE_LEAVE + 1, "", 0},
    };
    for (size_t i = 0; i < COUNT_OF(messages); i++) {
        AUTO_FREE World *world = new_world(LEADER, true);
        group_receive(&world->group, 1, &messages[i]);
        assert_fault(world, FAULT_HOST_LOST, 2);
    }
}

static void a_meeting_waits_for_all_and_settles_on_what_all_can_do(void **state) {
    AUTO_FREE World *world = new_world(LEADER, false);
    Agreement agreed = {{"the leader's"}, .tasks = 5,        .blocks = 100,   .context = 1600,
                        .drafts = 15,     .has_cache = true, .capability = 90};
    hear(world, 1, MESSAGE_MEET, &(Agreement){{"other"}, 8, 50, 800, 0, true, 80}, sizeof agreed);
    assert_false(group_agree(&world->group, &agreed));
    hear(world, 2, MESSAGE_MEET, &(Agreement){{"other"}, 6, 70, 1120, 15, false, 90}, sizeof agreed);
    assert_true(group_agree(&world->group, &agreed));
    assert_string_equal(agreed.id.bytes, "the leader's");
    assert_true(agreed.tasks == 8 && agreed.blocks == 50 && agreed.context == 800 && agreed.drafts == 0);
    assert_false(group_agree(&world->group, &agreed));
    assert_false(agreed.has_cache);
    assert_int_equal(agreed.capability, MIXED_CAPABILITIES);
}

/* NULL if it is accepted. */
static const char *refusal_of(const char *hello) {
    static Error error;
    json_auto_t *leader =
        json_loads("{\"terms\": {\"version\": \"1\", \"model\": {\"layers\": 2}}}", 0, NULL);
    json_auto_t *follower = json_loads(hello, 0, NULL);
    assert_non_null(follower);
    return compatibility_check(leader, follower, HOSTS, &error) ? NULL : error.message;
}

static void only_equal_terms_and_a_followers_index_are_accepted(void **state) {
    assert_null(refusal_of("{\"host\": 2, \"terms\": {\"model\": {\"layers\": 2}, \"version\": \"1\"}}"));
    assert_string_equal(
        refusal_of(
            "{\"host\": 1, \"terms\": {\"version\": \"2\", \"model\": {\"layers\": 2, \"experts\": 8}}}"),
        "version is \"2\" on host 1 and \"1\" on the leader; model: experts is 8 on host 1 and absent on the "
        "leader");
    assert_string_equal(
        refusal_of("{\"host\": 3, \"terms\": {\"version\": \"1\", \"model\": {\"layers\": 2}}}"),
        "its cluster.host must be from 1 to 2");
    assert_non_null(refusal_of("[]"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_silent_host_is_lost_before_the_ranks_would_stall),
        cmocka_unit_test(start_up_allows_a_longer_silence),
        cmocka_unit_test(a_pause_of_this_host_is_not_held_against_another),
        cmocka_unit_test(a_task_is_finished_only_when_every_follower_has_confirmed_it),
        cmocka_unit_test(a_pulse_moves_only_the_ranks_that_its_sender_speaks_for),
        cmocka_unit_test(an_unconfirmed_task_stays_outstanding_for_the_watchdog),
        cmocka_unit_test(a_fault_of_the_ranks_is_shared_and_any_other_loses_the_host),
        cmocka_unit_test(a_host_that_leaves_on_purpose_is_no_fault),
        cmocka_unit_test(a_message_that_makes_no_sense_loses_its_sender),
        cmocka_unit_test(a_meeting_waits_for_all_and_settles_on_what_all_can_do),
        cmocka_unit_test(only_equal_terms_and_a_followers_index_are_accepted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
