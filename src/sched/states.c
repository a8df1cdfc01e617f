#include "states.h"

#include <stdlib.h>
#include <sys/queue.h>

typedef struct State {
    int holders;
    Prefix prefix; /* EMPTY_PREFIX unless it is a snapshot */
    SnapshotKind kind;
    uint64_t written_in; /* the number of a step */
    LIST_ENTRY(State) in_bucket;
    TAILQ_ENTRY(State) in_queue;
} State;

LIST_HEAD(StateBucket, State);

struct States {
    State *all;
    int count;
    int held;
    int passing;
    TAILQ_HEAD(, State) unheld;  /* the blank ones, and then the snapshots, the longest unused first */
    struct StateBucket *buckets; /* [count] */
    uint64_t step;               /* the number of the one being planned */
    TokenList being_read; /* snapshots, which that step holds so that none of its sequences writes them */
};

States *states_new(int count) {
    States *states = allocate(1, sizeof *states);
    states->all = allocate(count, sizeof *states->all);
    states->buckets = allocate(count, sizeof *states->buckets);
    states->count = count;
    TAILQ_INIT(&states->unheld);
    for (int i = 0; i < count; i++)
        TAILQ_INSERT_TAIL(&states->unheld, &states->all[i], in_queue);
    return states;
}

void states_free(States *states) {
    if (!states)
        return;
    token_list_free(&states->being_read);
    free(states->all);
    free(states->buckets);
    free(states);
}

static int32_t hold(States *states, State *state) {
    if (state->holders++ == 0) {
        states->held++;
        TAILQ_REMOVE(&states->unheld, state, in_queue);
    }
    return (int32_t)(state - states->all);
}

void states_release(States *states, int32_t number) {
    State *state = &states->all[number];
    if (--state->holders > 0)
        return;
    states->held--;
    if (state->prefix == EMPTY_PREFIX)
        TAILQ_INSERT_HEAD(&states->unheld, state, in_queue);
    else
        TAILQ_INSERT_TAIL(&states->unheld, state, in_queue);
}

static void set_kind(States *states, State *state, SnapshotKind kind) {
    states->passing += (kind == SNAPSHOT_PASSING) - (state->kind == SNAPSHOT_PASSING);
    state->kind = kind;
}

static void unpublish(States *states, State *state) {
    if (state->prefix != EMPTY_PREFIX)
        LIST_REMOVE(state, in_bucket);
    state->prefix = EMPTY_PREFIX;
    set_kind(states, state, SNAPSHOT_LASTING);
}

int32_t states_advance(States *states, int32_t before) {
    bool unshared = before != NO_STATE && states->all[before].holders == 1;
    State *spare = TAILQ_FIRST(&states->unheld);
    int32_t after = before;
    /* A snapshot is written over only when there is nothing else to write. */
    if (!unshared || (spare && states->all[before].prefix != EMPTY_PREFIX)) {
        if (!spare)
            return NO_STATE;
        after = hold(states, spare);
        if (before != NO_STATE)
            token_list_append(&states->being_read, before);
    }
    unpublish(states, &states->all[after]);
    states->all[after].written_in = states->step;
    return after;
}

void states_end_step(States *states) {
    for (size_t i = 0; i < states->being_read.count; i++)
        states_release(states, states->being_read.ids[i]);
    states->being_read.count = 0;
    states->step++;
}

static State *find(const States *states, Prefix prefix) {
    State *state;
    LIST_FOREACH (state, &states->buckets[prefix % states->count], in_bucket)
        if (state->prefix == prefix)
            return state;
    return NULL;
}

void states_publish(States *states, int32_t number, Prefix prefix, SnapshotKind kind) {
    bool has_room = kind == SNAPSHOT_LASTING || states->passing < (states->count - states->held) / 2;
    if (!has_room || find(states, prefix))
        return;
    State *state = &states->all[number];
    state->prefix = prefix;
    set_kind(states, state, kind);
    LIST_INSERT_HEAD(&states->buckets[prefix % states->count], state, in_bucket);
}

SnapshotStatus states_find(const States *states, Prefix prefix) {
    const State *state = find(states, prefix);
    return !state ? SNAPSHOT_ABSENT : state->written_in == states->step ? SNAPSHOT_PENDING : SNAPSHOT_READY;
}

int32_t states_share(States *states, Prefix prefix) {
    states_make_lasting(states, prefix);
    return hold(states, find(states, prefix));
}

void states_make_lasting(States *states, Prefix prefix) {
    State *state = find(states, prefix);
    if (state)
        set_kind(states, state, SNAPSHOT_LASTING);
}

void states_withdraw_passing(States *states, Prefix prefix) {
    const State *state = find(states, prefix);
    if (state && state->kind == SNAPSHOT_PASSING)
        states_withdraw(states, prefix);
}

void states_withdraw(States *states, Prefix prefix) {
    State *state = find(states, prefix);
    if (!state)
        return;
    int32_t number = hold(states, state);
    unpublish(states, state);
    states_release(states, number);
}
