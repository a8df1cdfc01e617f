/* The transport for ranks that share an address space. Each rank posts its part in a mailbox and, once all
 * have, reads every part.
 *
 * Two mailboxes for each rank are enough. A rank reuses one for collective n + 2 only after finishing n + 1,
 * for which every rank had posted n + 1, and so had finished reading n. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "comm/transport.h"

typedef struct Mailbox {
    CollectiveKind kind;
    size_t length; /* bytes */
    void *bytes;
} Mailbox;

typedef struct Sender {
    _Atomic uint64_t posted; /* collective n, counted from 1, is in mailboxes[n % 2] */
    Mailbox mailboxes[2];
    char spacing[64]; /* keeps neighbours' counters in different cache lines */
} Sender;

typedef struct SharedGroup {
    CommGroup base;
    size_t max_message_bytes;
    Sender senders[MAX_RANKS];
} SharedGroup;

struct Link {
    SharedGroup *group;
    int rank;
    uint64_t number; /* of the latest collective */
    Collective collective;
};

static Mailbox *mailbox_of(const Link *link, int rank) {
    return &link->group->senders[rank].mailboxes[link->number % 2];
}

static void add(float *restrict sums, const float *restrict values, size_t count) {
    for (size_t i = 0; i < count; i++)
        sums[i] += values[i];
}

static LinkStatus shared_advance(Link *link, Error *error) {
    int rank_count = link->group->base.rank_count;
    for (int rank = 0; rank < rank_count; rank++)
        if (atomic_load_explicit(&link->group->senders[rank].posted, memory_order_acquire) < link->number)
            return LINK_PENDING;

    const Collective *collective = &link->collective;
    const Mailbox *own = mailbox_of(link, link->rank);
    for (int rank = 0; rank < rank_count; rank++) {
        const Mailbox *part = mailbox_of(link, rank);
        if (part->kind != own->kind || part->length != own->length) {
            error_set(error, ERROR_FAULT, "ranks %d and %d are in different collectives", link->rank, rank);
            return LINK_FAILED;
        }
        if (collective->count == 0)
            continue;
        if (collective->kind == COLLECTIVE_GATHER || rank == 0)
            memcpy((char *)collective->output + rank * part->length, part->bytes, part->length);
        else
            add(collective->output, part->bytes, collective->count);
    }
    return LINK_DONE;
}

static LinkStatus shared_start(Link *link, const Collective *collective, Error *error) {
    SharedGroup *group = link->group;
    size_t length = collective->count * type_size(collective->type);
    if (group->base.rank_count == 1) {
        if (collective->output != collective->input)
            memmove(collective->output, collective->input, length);
        return LINK_DONE;
    }
    if (collective->kind == COLLECTIVE_SUM && collective->type != TYPE_F32) {
        error_set(error, ERROR_FAULT, "the shared-memory transport sums only f32 values");
        return LINK_FAILED;
    }
    if (length > group->max_message_bytes) {
        error_set(error, ERROR_FAULT, "a message of %zu bytes does not fit a mailbox of %zu", length,
                  group->max_message_bytes);
        return LINK_FAILED;
    }

    link->number++;
    link->collective = *collective;
    Mailbox *mailbox = mailbox_of(link, link->rank);
    mailbox->kind = collective->kind;
    mailbox->length = length;
    if (length > 0)
        memcpy(mailbox->bytes, collective->input, length);
    atomic_store_explicit(&group->senders[link->rank].posted, link->number, memory_order_release);
    return shared_advance(link, error);
}

/* The ranks meet in an empty collective. */
static LinkStatus shared_connect(CommGroup *group, int rank, Link **link, Error *error) {
    *link = allocate(1, sizeof **link);
    **link = (Link){.group = (SharedGroup *)group, .rank = rank};
    return shared_start(*link, &(Collective){.kind = COLLECTIVE_GATHER}, error);
}

static LinkStatus shared_finalize(Link *link, Error *error) {
    (void)link, (void)error;
    return LINK_DONE;
}

static bool shared_check(Link *link, Error *error) {
    (void)link, (void)error;
    return true;
}

static void shared_end(Link *link) {
    free(link);
}

static const char *shared_last_error(const CommGroup *group) {
    (void)group;
    return "";
}

static void shared_free_group(CommGroup *base) {
    SharedGroup *group = (SharedGroup *)base;
    for (int rank = 0; rank < base->rank_count; rank++)
        for (size_t i = 0; i < 2; i++)
            free(group->senders[rank].mailboxes[i].bytes);
    free(group);
}

static const Transport shared_transport = {
    .connect = shared_connect,
    .start = shared_start,
    .finalize = shared_finalize,
    .advance = shared_advance,
    .check = shared_check,
    .destroy = shared_end,
    .abort = shared_end,
    .last_error = shared_last_error,
    .free_group = shared_free_group,
};

CommGroup *comm_group_shared_memory(int rank_count, size_t max_message_bytes, Error *error) {
    if (rank_count < 1 || rank_count > MAX_RANKS) {
        error_set(error, ERROR_INVALID, "%d ranks were asked for; 1 to %d work", rank_count, MAX_RANKS);
        return NULL;
    }
    SharedGroup *group = allocate(1, sizeof *group);
    group->base.transport = &shared_transport;
    group->base.rank_count = rank_count;
    snprintf(group->base.version, sizeof group->base.version, "shared memory");
    group->max_message_bytes = max_message_bytes;
    if (rank_count == 1)
        return &group->base;

    for (int i = 0; i < 2 * rank_count; i++) {
        Mailbox *mailbox = &group->senders[i / 2].mailboxes[i % 2];
        mailbox->bytes = malloc(MAX(max_message_bytes, 1));
        if (!mailbox->bytes) {
            error_set(error, ERROR_UNAVAILABLE,
                      "no memory for %d mailboxes of %zu bytes; lower max_sequences or max_step_tokens",
                      2 * rank_count, max_message_bytes);
            shared_free_group(&group->base);
            return NULL;
        }
    }
    return &group->base;
}
