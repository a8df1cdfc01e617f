/* Several ranks of either backend, each on a thread of its own, and a check of sampling on their shards. */
#pragma once

#include <math.h>
#include <stdlib.h>

#include "unit.h"

#include "tpd/device.h"

typedef struct TestRank TestRank;
typedef void RankBody(TestRank *rank, void *context);

typedef struct TestGroup {
    DeviceKind kind;
    int count;
    bool uses_peers;
    DataType type;
    DeviceLimits limits;
    RankBody *body;
    void *context;

    const Backend *backend;
    int cards;
    CommGroup *comms;
    Fault fault;
    pthread_barrier_t barrier;
    Device *devices[MAX_RANKS];
} TestGroup;

struct TestRank {
    _Alignas(PROGRESS_ALIGNMENT) Progress progress;
    _Alignas(PROGRESS_ALIGNMENT) TestGroup *group;
    int number;
    Device *device;
    pthread_t thread;
};

/* cmocka cannot fail on these threads. */
static inline void rank_require(bool holds, const Error *error) {
    if (holds)
        return;
    log_error("%s", error->message);
    abort();
}

static inline void ranks_meet(TestRank *rank) {
    rank_require(!rank->device->failed, &rank->device->error);
    pthread_barrier_wait(&rank->group->barrier);
}

/* As in the engine, a GPU's collectives run only once no rank allocates or captures any longer. */
static inline void ranks_run(TestRank *rank, RankBody *enqueue, void *context) {
    Device *device = rank->device;
    if (!device->has_graphs) {
        enqueue(rank, context);
        return;
    }
    ranks_meet(rank);
    device->ops->capture_begin(device);
    enqueue(rank, context);
    int graph = device->ops->capture_end(device);
    ranks_meet(rank);
    device->ops->replay(device, graph);
}

static inline void *run_test_rank(void *argument) {
    TestRank *rank = argument;
    TestGroup *group = rank->group;
    const DeviceOptions options = {
        .name = {group->kind, group->cards >= group->count ? rank->number : 0},
        .stored_type = group->type,
        .limits = group->limits,
        .threads = 2,
        .comm = comm_new(group->comms, rank->number, &group->fault),
        .peer_all_reduce = group->uses_peers,
        .progress = &rank->progress,
        .fault = &group->fault,
    };
    Error error;
    Device *device = rank->device = group->devices[rank->number] = group->backend->open(&options, &error);
    rank_require(device, &error);
    ranks_meet(rank);
    rank_require(comm_connect(options.comm, &error), &error);
    if (group->uses_peers) {
        device->peer_rows = device->ops->link_peers(device, group->devices);
        rank_require(device->peer_rows > 0, &(Error){.message = "the peers' memory is out of reach"});
    }
    ranks_meet(rank);
    group->body(rank, group->context);
    ranks_meet(rank);
    device->ops->destroy_graphs(device);
    comm_disconnect(options.comm);
    ranks_meet(rank);
    device->ops->close(device);
    comm_free(options.comm);
    return NULL;
}

/* The caller fills in the first part of the group. $TPD_TEST_NCCL names NCCL's library. */
static inline void run_test_group(TestGroup group) {
    static TestRank ranks[MAX_RANKS];
    Error error;
    Config config = {.nccl.library = getenv("TPD_TEST_NCCL") ?: "libnccl.so.2"};
    group.backend = backend_load(group.kind, &error);
    rank_require(group.backend && (group.cards = group.backend->count(&error)) > 0, &error);
    group.comms = group.backend->new_group(&config, group.count, &group.limits, &error);
    assert_succeeds(group.comms && comm_group_found(group.comms, NULL, &error), error);
    pthread_barrier_init(&group.barrier, NULL, group.count);
    for (int i = 0; i < group.count; i++) {
        ranks[i] = (TestRank){.group = &group, .number = i};
        assert_succeeds(thread_start(&ranks[i].thread, "rank", run_test_rank, &ranks[i], &error), error);
    }
    for (int i = 0; i < group.count; i++)
        pthread_join(ranks[i].thread, NULL);
    pthread_barrier_destroy(&group.barrier);
    comm_group_free(group.comms);
}

/* ---- Sampling */

enum {
    MOST_DRAWS = 64,
    NOT_FINITE_DRAW = 5,
};

/* A step with every kind of sample, and what each rank answered. */
typedef struct Draws {
    int count;
    int vocabulary;
    Step *step;
    LogitEdits *edits;
    Sampled results[MAX_RANKS][MOST_DRAWS];
} Draws;

/* Of few values, so that ties span the shards. */
static inline float test_logit(const Draws *draws, int row, int id) {
    if (id >= draws->vocabulary || (row == NOT_FINITE_DRAW && id == draws->vocabulary - 1))
        return INFINITY;
    uint32_t mixed = (uint32_t)(row * 7919 + id + 1) * 2654435761u;
    return (float)((mixed ^ mixed >> 15) * 2246822519u >> 24) / 32;
}

/* Every other sample has changes, and every fourth a mask too, which leaves the first shards nothing. */
static inline void edit_draws(Draws *draws) {
    LogitEdits *edits = draws->edits;
    for (int i = 1; i < draws->count; i += 2) {
        LogitEditRow *row = &edits->rows[i];
        *row = (LogitEditRow){edits->word_count, draws->vocabulary / 7, NO_MASK};
        for (int n = 0; n < row->change_count; n++, edits->word_count += CHANGE_WORDS)
            memcpy(edits->words + edits->word_count, &(LogitChange){n * 7 + i % 7, 1.3f, (float)(n % 5)},
                   sizeof(LogitChange));
        if (i % 4 == 3) {
            row->mask = edits->word_count;
            for (size_t n = 0; n < mask_words(draws->vocabulary); n++)
                edits->words[edits->word_count++] = n < mask_words(draws->vocabulary) / 2 ? 0 : 0x11111111;
        }
        draws->step->edited_count += draws->step->samples[i].edited = true;
    }
}

static inline Draws *draws_new(int count, int vocabulary) {
    static const Sampling samplings[] = {
        {0, 0, 1, 0, 0},  {1, 1, 1, 0, 0},      {2, 0.7f, 0.9f, 0, 0},
        {3, 1, 1, 0, 40}, {4, 2, 0.5f, 0, 100}, {5, 1.5f, 0.9f, 0.1f, 0},
        {6, 1, 0, 0, 0},  {7, 4, 1, 0, 3},      {8, 1, 1, 0, 1 << 20},
    };
    Draws *draws = allocate(1, sizeof *draws);
    draws->count = count;
    draws->vocabulary = vocabulary;
    draws->step = allocate(1, step_size(0));
    draws->edits = allocate(1, logit_edits_size(logit_edits_capacity(count, vocabulary)));
    draws->step->sample_count = count;
    for (int i = 0; i < count; i++)
        draws->step->samples[i] = (StepSample){samplings[i % COUNT_OF(samplings)], .slot = i, .position = i,
                                               .given = i % 11 == 10 ? vocabulary - i : NO_TOKEN,
                                               .top_count = i % 3 ? 0
                                                            : i   ? i % 7
                                                                  : MAX_TOP_LOGPROBS};
    edit_draws(draws);
    return draws;
}

static inline void draws_free(Draws *draws) {
    free(draws->step);
    free(draws->edits);
    free(draws);
}

typedef struct ShardSampling {
    Tensor logits;
    int vocabulary;
} ShardSampling;

static inline void enqueue_sampling(TestRank *rank, void *context) {
    const ShardSampling *shard = context;
    rank->device->ops->sample(rank->device, shard->logits, shard->vocabulary);
}

static inline void sample_shard(TestRank *rank, void *context) {
    Draws *draws = context;
    Device *device = rank->device;
    const DeviceLimits *limits = &rank->group->limits;
    size_t count = (size_t)limits->samples * limits->vocabulary_rows;
    AUTO_FREE float *values = allocate(count, sizeof(float));
    for (int row = 0; row < draws->count; row++)
        for (int i = 0; i < limits->vocabulary_rows; i++)
            values[row * limits->vocabulary_rows + i] =
                test_logit(draws, row, rank->number * limits->vocabulary_rows + i);
    Tensor logits = tensor_of(device->ops->allocate(device, count * sizeof(float)), TYPE_F32, limits->samples,
                              limits->vocabulary_rows);
    device_upload(device, logits.data, values, count * sizeof(float));

    device->ops->begin_step(device, draws->step);
    device->ops->edit_logits(device, draws->edits);
    ranks_run(rank, enqueue_sampling, &(ShardSampling){logits, draws->vocabulary});
    device->ops->end_step(device);
    for (unsigned attempts = 0; device->ops->poll_step(device, draws->results[rank->number]) == STEP_RUNNING;)
        back_off(&attempts);
}

/* `group` needs only its kind, its count and whether it uses peers. A graph has one row more than the step.
 */
static inline Draws *draw_on(TestGroup group, int count, int vocabulary) {
    Draws *draws = draws_new(count, vocabulary);
    group.type = TYPE_BF16;
    group.limits = (DeviceLimits){.tokens = 64,
                                  .sequences = 64,
                                  .samples = count + 1,
                                  .context = 64,
                                  .hidden = 64,
                                  .vocabulary_rows = (int)round_up(divide_up(vocabulary, group.count), 64)};
    group.body = sample_shard;
    group.context = draws;
    run_test_group(group);
    return draws;
}

static inline void assert_same_answer(const Sampled *expected, const Sampled *actual, float tolerance) {
    assert_int_equal(actual->token.id, expected->token.id);
    assert_true(fabsf(actual->token.logprob - expected->token.logprob) <= tolerance);
    assert_int_equal(actual->top_count, expected->top_count);
    for (int i = 0; i < expected->top_count; i++) {
        assert_int_equal(actual->top[i].id, expected->top[i].id);
        assert_true(fabsf(actual->top[i].logprob - expected->top[i].logprob) <= tolerance);
    }
}

/* Every rank has the same bits, and the tokens of one CPU rank with the whole vocabulary. */
static inline void assert_drawn_as_by_one(const Draws *draws, int rank_count) {
    Draws *whole = draw_on((TestGroup){.kind = DEVICE_CPU, .count = 1}, draws->count, draws->vocabulary);
    for (int i = 0; i < draws->count; i++) {
        assert_int_equal(whole->results[0][i].token.id == NO_TOKEN, i == NOT_FINITE_DRAW);
        assert_same_answer(&whole->results[0][i], &draws->results[0][i], 1e-5f);
        for (int rank = 1; rank < rank_count; rank++)
            assert_same_answer(&draws->results[0][i], &draws->results[rank][i], 0);
    }
    draws_free(whole);
}
