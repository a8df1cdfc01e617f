/* The threads that run constraints. */
#include <semaphore.h>
#include <stdlib.h>

#include "engine/mask_pool.h"
#include "unit.h"

enum {
    VOCABULARY = 32,
    MORE_THAN_THREADS = 12,
};

/* Its mask is the sum of the tokens that it has seen. */
typedef struct Summer {
    Constraint constraint;
    uint32_t sum;
    double token_s;
    sem_t *permits; /* each mask takes one; or NULL */
    atomic_int *freed;
} Summer;

static void add_token(Constraint *constraint, int32_t token) {
    Summer *summer = (Summer *)constraint;
    summer->sum += token;
    if (summer->token_s > 0)
        sleep_seconds(summer->token_s);
}

static void write_sum(Constraint *constraint, uint32_t *allowed) {
    const Summer *summer = (Summer *)constraint;
    if (summer->permits)
        sem_wait(summer->permits);
    allowed[0] = summer->sum;
}

static void count_freed(Constraint *constraint) {
    atomic_fetch_add(((Summer *)constraint)->freed, 1);
    free(constraint);
}

typedef struct Rig {
    Doorbell ready;
    MaskPool *pool;
    MaskMaker *maker;
    atomic_int freed;
} Rig;

static void rig_open(Rig *rig) {
    Error error;
    doorbell_init(&rig->ready);
    assert_succeeds(rig->pool = mask_pool_new(VOCABULARY, &rig->ready, &error), error);
    rig->maker = mask_pool_maker(rig->pool);
}

/* It has generated `count` ones. */
static Masker *open_summer(Rig *rig, Summer summer, int count) {
    summer.constraint = (Constraint){.advance = add_token, .write_mask = write_sum, .free = count_freed};
    summer.freed = &rig->freed;
    AUTO_TOKENS ones = {0};
    for (int i = 0; i < count; i++)
        token_list_append(&ones, 1);
    return rig->maker->open(rig->maker, duplicate(&summer, 1, sizeof summer), ones.ids, count);
}

static uint32_t wait_for_mask(Rig *rig, Masker *masker) {
    for (double deadline = clock_seconds() + 60; !rig->maker->mask(masker); doorbell_wait(&rig->ready, 60))
        assert_true(clock_seconds() < deadline);
    return *rig->maker->mask(masker);
}

static void a_mask_follows_the_replayed_tokens_and_each_later_one(void **state) {
    Rig rig = {0};
    rig_open(&rig);
    Masker *masker = open_summer(&rig, (Summer){.token_s = 0.001}, 20); /* several turns */
    for (int i = 0; i < 10; i++) {
        assert_int_equal(wait_for_mask(&rig, masker), 20 + 3 * i);
        rig.maker->advance(masker, (int32_t[]){3}, 1, 0);
    }
    rig.maker->close(masker);
    mask_pool_free(rig.pool);
    assert_int_equal(rig.freed, 1);
}

static void long_replays_give_way_to_a_newcomer_and_end_when_closed(void **state) {
    Rig rig = {0};
    rig_open(&rig);
    Masker *replays[MORE_THAN_THREADS];
    for (int i = 0; i < MORE_THAN_THREADS; i++)
        replays[i] = open_summer(&rig, (Summer){.token_s = 0.01}, 100000);
    Masker *newcomer = open_summer(&rig, (Summer){0}, 2);
    assert_int_equal(wait_for_mask(&rig, newcomer), 2);
    rig.maker->close(newcomer);
    for (int i = 0; i < MORE_THAN_THREADS; i++) {
        assert_null(rig.maker->mask(replays[i]));
        rig.maker->close(replays[i]);
    }
    mask_pool_free(rig.pool);
    assert_int_equal(rig.freed, MORE_THAN_THREADS + 1);
}

/* On a busy machine even a turn that does nothing may count as slow, so it has several tries. */
static void a_quick_constraint_goes_on_while_slow_ones_fill_the_threads(void **state) {
    bool went_on = false;
    for (int attempt = 0; attempt < 10 && !went_on; attempt++) {
        Rig rig = {0};
        rig_open(&rig);
        sem_t permits;
        sem_init(&permits, 0, 0);
        Masker *quick = open_summer(&rig, (Summer){0}, 0);
        wait_for_mask(&rig, quick);
        for (int i = 0; i < MORE_THAN_THREADS; i++) {
            Masker *stuck = open_summer(&rig, (Summer){.permits = &permits}, 0);
            sleep_seconds(0.001); /* so that a thread takes it up, if one is free */
            rig.maker->close(stuck);
        }
        doorbell_wait(&rig.ready, 0);
        rig.maker->advance(quick, (int32_t[]){1}, 1, 0);
        doorbell_wait(&rig.ready, 5);
        went_on = rig.maker->mask(quick) != NULL;

        for (int i = 0; i < MORE_THAN_THREADS; i++)
            sem_post(&permits);
        rig.maker->close(quick);
        mask_pool_free(rig.pool);
    }
    assert_true(went_on);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mask_follows_the_replayed_tokens_and_each_later_one),
        cmocka_unit_test(long_replays_give_way_to_a_newcomer_and_end_when_closed),
        cmocka_unit_test(a_quick_constraint_goes_on_while_slow_ones_fill_the_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
