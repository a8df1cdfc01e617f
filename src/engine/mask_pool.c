/* A constraint takes turns on the threads. A turn reads the tokens that it has not seen and writes a mask; a
 * long replay takes many. The longer a turn took, the further back the next one queues, so constraints share
 * the threads' time and not their turns. Those whose last turn was quick also have a queue and a thread of
 * their own, so they never wait for a turn that is known to be slow. */
#include "engine/mask_pool.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum {
    MIN_THREADS = 2,
    MAX_THREADS = 8,
    CORES_FOR_THREAD = 4,
    SETBACK = 256, /* a turn queues as if it had come this many times the last one's length later */
};

static const double QUICK_TURN_S = 0.00025, REPLAY_TURN_S = 0.005;

struct Masker {
    MaskPool *pool;
    atomic_bool is_ready; /* hands this group from the threads to the scheduler; a queue hands it back */
    Constraint *constraint;
    TokenList tokens;
    size_t seen; /* of those */
    int32_t drafts[MAX_DRAFTS];
    int draft_count;
    uint32_t *mask; /* and then one for each draft */
    size_t mask_capacity;
    double turn_s; /* the last one's length; a long one is forgotten by halves */

    /* Under the pool's mutex. */
    bool is_closed;
    double due;
    TAILQ_ENTRY(Masker) link;
};

typedef struct MaskThread {
    MaskPool *pool;
    pthread_t thread;
} MaskThread;

struct MaskPool {
    MaskMaker maker;
    int vocabulary;
    Doorbell *ready;
    int thread_count;
    MaskThread threads[MAX_THREADS]; /* the first takes only quick turns */

    pthread_mutex_t mutex;
    pthread_cond_t has_quick; /* the first thread waits for this, and the others for the next */
    pthread_cond_t has_any;
    TAILQ_HEAD(MaskerQueue, Masker) quick, slow;
    bool is_stopping;
};

/* ---- With the mutex held */

static void insert(struct MaskerQueue *queue, Masker *masker) {
    masker->due = clock_seconds() + SETBACK * masker->turn_s;
    Masker *ahead = TAILQ_LAST(queue, MaskerQueue);
    while (ahead && ahead->due > masker->due)
        ahead = TAILQ_PREV(ahead, MaskerQueue, link);
    if (ahead)
        TAILQ_INSERT_AFTER(queue, ahead, masker, link);
    else
        TAILQ_INSERT_HEAD(queue, masker, link);
}

static void queue_slow(Masker *masker) {
    insert(&masker->pool->slow, masker);
    pthread_cond_signal(&masker->pool->has_any);
}

static void queue_quick(Masker *masker) {
    MaskPool *pool = masker->pool;
    if (!TAILQ_EMPTY(&pool->quick))
        pthread_cond_signal(&pool->has_any);
    insert(&pool->quick, masker);
    pthread_cond_signal(&pool->has_quick);
}

/* NULL once the pool stops and nothing is left. */
static Masker *next_turn(MaskPool *pool, bool only_quick) {
    for (;;) {
        struct MaskerQueue *queue = only_quick || TAILQ_EMPTY(&pool->slow) ? &pool->quick : &pool->slow;
        Masker *masker = TAILQ_FIRST(queue);
        if (masker)
            TAILQ_REMOVE(queue, masker, link);
        if (masker || pool->is_stopping)
            return masker;
        pthread_cond_wait(only_quick ? &pool->has_quick : &pool->has_any, &pool->mutex);
    }
}

/* ---- The threads */

/* No draw equals a draft that its mask rules out, so the rows after that one only repeat the mask. */
static void write_masks_of_drafts(Masker *masker) {
    size_t words = mask_words(masker->pool->vocabulary);
    masker->mask = array_reserve(masker->mask, &masker->mask_capacity, (masker->draft_count + 1) * words,
                                 sizeof *masker->mask);
    Constraint *trial = masker->constraint->copy(masker->constraint);
    bool is_allowed = true;
    for (int i = 0; i < masker->draft_count; i++) {
        uint32_t *mask = masker->mask + i * words, id = (uint32_t)masker->drafts[i];
        is_allowed = is_allowed && mask[id / 32] >> id % 32 & 1;
        if (is_allowed) {
            trial->advance(trial, masker->drafts[i]);
            trial->write_mask(trial, mask + words);
        } else {
            memcpy(mask + words, mask, words * sizeof *mask);
        }
    }
    trial->free(trial);
}

/* Returns whether it got as far as the mask. */
static bool take_turn(Masker *masker) {
    Constraint *constraint = masker->constraint;
    double start = clock_seconds();
    while (masker->seen < masker->tokens.count && clock_seconds() < start + REPLAY_TURN_S)
        constraint->advance(constraint, masker->tokens.ids[masker->seen++]);
    bool has_caught_up = masker->seen == masker->tokens.count;
    if (has_caught_up)
        constraint->write_mask(constraint, masker->mask);
    if (has_caught_up && masker->draft_count > 0)
        write_masks_of_drafts(masker);
    masker->turn_s = fmax(clock_seconds() - start, masker->turn_s / 2);
    return has_caught_up;
}

/* A constraint may share a lock with one that is busy, so even freeing it can take a while. */
static void masker_free(Masker *masker) {
    masker->constraint->free(masker->constraint);
    token_list_free(&masker->tokens);
    free(masker->mask);
    free(masker);
}

static void *run_thread(void *argument) {
    MaskThread *self = argument;
    MaskPool *pool = self->pool;
    pthread_mutex_lock(&pool->mutex);
    for (Masker *masker; (masker = next_turn(pool, self == pool->threads));) {
        bool is_done = false;
        if (!masker->is_closed) {
            pthread_mutex_unlock(&pool->mutex);
            is_done = take_turn(masker);
            pthread_mutex_lock(&pool->mutex);
        }
        if (masker->is_closed) {
            pthread_mutex_unlock(&pool->mutex);
            masker_free(masker);
            pthread_mutex_lock(&pool->mutex);
        } else if (is_done) {
            atomic_store(&masker->is_ready, true);
            doorbell_ring(pool->ready);
        } else {
            queue_slow(masker);
        }
    }
    pthread_mutex_unlock(&pool->mutex);
    return NULL;
}

/* ---- The scheduler's side. A masker that is not ready is in a queue, or having its turn. */

static Masker *open_masker(MaskMaker *maker, Constraint *constraint, const int32_t *generated, int count) {
    MaskPool *pool = (MaskPool *)maker;
    Masker *masker = allocate(1, sizeof *masker);
    masker->pool = pool;
    masker->constraint = constraint;
    masker->tokens = (TokenList){duplicate(generated, count, sizeof *generated), count, count};
    masker->mask_capacity = mask_words(pool->vocabulary);
    masker->mask = allocate(masker->mask_capacity, sizeof *masker->mask);
    pthread_mutex_lock(&pool->mutex);
    queue_slow(masker);
    pthread_mutex_unlock(&pool->mutex);
    return masker;
}

static const uint32_t *mask_of(Masker *masker) {
    return atomic_load(&masker->is_ready) ? masker->mask : NULL;
}

static void advance(Masker *masker, const int32_t *tokens, int drawn, int drafts) {
    masker->tokens.count = masker->seen = 0;
    for (int i = 0; i < drawn; i++)
        token_list_append(&masker->tokens, tokens[i]);
    memcpy(masker->drafts, tokens + drawn, drafts * sizeof *tokens);
    masker->draft_count = drafts;
    atomic_store(&masker->is_ready, false);
    MaskPool *pool = masker->pool;
    pthread_mutex_lock(&pool->mutex);
    if (masker->turn_s < QUICK_TURN_S)
        queue_quick(masker);
    else
        queue_slow(masker);
    pthread_mutex_unlock(&pool->mutex);
}

static void close_masker(Masker *masker) {
    MaskPool *pool = masker->pool;
    pthread_mutex_lock(&pool->mutex);
    masker->is_closed = true;
    if (atomic_load(&masker->is_ready))
        queue_slow(masker);
    pthread_mutex_unlock(&pool->mutex);
}

MaskPool *mask_pool_new(int vocabulary, Doorbell *ready, Error *error) {
    MaskPool *pool = allocate(1, sizeof *pool);
    pool->maker = (MaskMaker){open_masker, mask_of, advance, close_masker};
    pool->vocabulary = vocabulary;
    pool->ready = ready;
    pthread_mutex_init(&pool->mutex, NULL);
    condition_init(&pool->has_quick);
    condition_init(&pool->has_any);
    TAILQ_INIT(&pool->quick);
    TAILQ_INIT(&pool->slow);

    cpu_set_t cores;
    int wanted = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) / CORES_FOR_THREAD : 0;
    for (wanted = MIN(MAX(wanted, MIN_THREADS), MAX_THREADS); pool->thread_count < wanted;
         pool->thread_count++) {
        MaskThread *thread = &pool->threads[pool->thread_count];
        thread->pool = pool;
        if (!thread_start(&thread->thread, "masks", run_thread, thread, error)) {
            mask_pool_free(pool);
            return NULL;
        }
    }
    return pool;
}

void mask_pool_free(MaskPool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->mutex);
    pool->is_stopping = true;
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->has_quick);
    pthread_cond_broadcast(&pool->has_any);
    for (int i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i].thread, NULL);
    free(pool);
}

MaskMaker *mask_pool_maker(MaskPool *pool) {
    return &pool->maker;
}
