/* The transport for ranks that share memory. Each rank posts its part in a mailbox and, once all
 * have, reads every part.
 *
 * Two mailboxes for each rank are enough. A rank reuses one for collective n + 2 only after finishing n + 1,
 * for which every rank had posted n + 1, and so had finished reading n.
 *
 * Processes on one machine share the mailboxes through a named segment, which lets CPU ranks rehearse a group
 * of hosts. The name is removed as soon as all have arrived. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "comm/transport.h"

typedef struct Mailbox {
    CollectiveKind kind;
    size_t length; /* bytes */
} Mailbox;

typedef struct Sender {
    _Atomic uint64_t posted; /* collective n, counted from 1, is in mailboxes[n % 2] */
    Mailbox mailboxes[2];
    char spacing[64]; /* keeps neighbours' counters in different cache lines */
} Sender;

typedef struct SharedGroup {
    CommGroup base;
    size_t max_message_bytes;
    size_t stride;   /* between mailboxes' bytes */
    Sender *senders; /* [MAX_RANKS], and then each mailbox's bytes */
    size_t mapped_bytes;
    CommId name; /* of the segment, where this process made one */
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

static char *bytes_of(const Link *link, int rank) {
    const SharedGroup *group = link->group;
    return (char *)(group->senders + MAX_RANKS) + (2 * (size_t)rank + link->number % 2) * group->stride;
}

static void remove_name(const SharedGroup *group) {
    if (*group->name.bytes)
        shm_unlink(group->name.bytes);
}

static void add(float *restrict sums, const float *restrict values, size_t count) {
    for (size_t i = 0; i < count; i++)
        sums[i] += values[i];
}

static void add_counts(uint64_t *restrict sums, const uint64_t *restrict counts, size_t count) {
    for (size_t i = 0; i < count; i++)
        sums[i] += counts[i];
}

/* What one rank gets of each. */
static size_t part_bytes(const Collective *collective) {
    return collective->count *
           (collective->kind == COLLECTIVE_SUM_COUNTS ? sizeof(uint64_t) : type_size(collective->type));
}

static LinkStatus shared_advance(Link *link, Error *error) {
    int rank_count = link->group->base.rank_count;
    for (int rank = 0; rank < rank_count; rank++)
        if (atomic_load_explicit(&link->group->senders[rank].posted, memory_order_acquire) < link->number)
            return LINK_PENDING;

    if (link->number == 1)
        remove_name(link->group);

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
        size_t length = part_bytes(collective);
        size_t own_part = collective->kind == COLLECTIVE_ALL_TO_ALL ? link->rank * length : 0;
        if (collective->kind == COLLECTIVE_ALL_REDUCE && rank > 0)
            add(collective->output, (const float *)bytes_of(link, rank), collective->count);
        else if (collective->kind == COLLECTIVE_SUM_COUNTS && rank > 0)
            add_counts(collective->output, (const uint64_t *)bytes_of(link, rank), collective->count);
        else
            memcpy((char *)collective->output + rank * length, bytes_of(link, rank) + own_part, length);
    }
    return LINK_DONE;
}

static LinkStatus shared_start(Link *link, const Collective *collective, Error *error) {
    SharedGroup *group = link->group;
    size_t parts = collective->kind == COLLECTIVE_ALL_TO_ALL ? group->base.rank_count : 1;
    size_t length = parts * part_bytes(collective);
    if (group->base.rank_count == 1) {
        if (collective->output != collective->input)
            memmove(collective->output, collective->input, length);
        return LINK_DONE;
    }
    if (collective->kind == COLLECTIVE_ALL_REDUCE && collective->type != TYPE_F32) {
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
        memcpy(bytes_of(link, link->rank), collective->input, length);
    atomic_store_explicit(&group->senders[link->rank].posted, link->number, memory_order_release);
    return shared_advance(link, error);
}

/* The ranks meet in an empty collective. */
static LinkStatus shared_connect(CommGroup *group, int rank, Link **link, Error *error) {
    *link = allocate(1, sizeof **link);
    **link = (Link){.group = (SharedGroup *)group, .rank = rank};
    return shared_start(*link, &(Collective){.kind = COLLECTIVE_ALL_GATHER}, error);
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
    remove_name(link->group);
    free(link);
}

static const char *shared_last_error(const CommGroup *group) {
    (void)group;
    return "";
}

static void shared_free_group(CommGroup *base) {
    SharedGroup *group = (SharedGroup *)base;
    remove_name(group);
    if (group->senders)
        munmap(group->senders, group->mapped_bytes);
    free(group);
}

/* Puts the segment in the place of the process's own mailboxes. */
static bool map_segment(SharedGroup *group, int segment) {
    return mmap(group->senders, group->mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, segment,
                0) != MAP_FAILED;
}

static bool shared_found(CommGroup *base, CommId *id, Error *error) {
    SharedGroup *group = (SharedGroup *)base;
    if (!id)
        return true;
    uint64_t number = 0;
    if (getrandom(&number, sizeof number, 0) < 0)
        return fail(error, ERROR_UNAVAILABLE, "cannot draw a name for shared memory: %m");
    snprintf(group->name.bytes, sizeof group->name.bytes, "/tpd-%016" PRIx64, number);
    *id = group->name;
    AUTO_CLOSE int segment = shm_open(id->bytes, O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
    /* Allocated now, so that a small /dev/shm is an error here and not SIGBUS later. */
    if (segment < 0 || (errno = posix_fallocate(segment, 0, (off_t)group->mapped_bytes)) != 0 ||
        !map_segment(group, segment))
        return fail(error, ERROR_UNAVAILABLE, "cannot have %zu bytes of /dev/shm: %m", group->mapped_bytes);
    return true;
}

static bool shared_join(CommGroup *base, const CommId *id, Error *error) {
    AUTO_FREE char *name = string_format("%.*s", (int)sizeof id->bytes, id->bytes);
    AUTO_CLOSE int segment = shm_open(name, O_RDWR, 0);
    if (segment < 0 || !map_segment((SharedGroup *)base, segment))
        return fail(
            error, ERROR_INVALID,
            "cannot open the leader's /dev/shm%s: %m; CPU ranks form a group only on one machine and as "
            "one user, so real hosts need GPUs",
            name);
    return true;
}

static const Transport shared_transport = {
    .found = shared_found,
    .join = shared_join,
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

    group->stride = round_up((int64_t)max_message_bytes, 64);
    group->mapped_bytes = MAX_RANKS * sizeof(Sender) + 2 * (size_t)rank_count * group->stride;
    group->senders =
        mmap(NULL, group->mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (group->senders != MAP_FAILED)
        return &group->base;
    error_set(error, ERROR_UNAVAILABLE,
              "no memory for %d mailboxes of %zu bytes; lower max_sequences or max_step_tokens",
              2 * rank_count, max_message_bytes);
    free(group);
    return NULL;
}
