/* The decisions of a group that has formed. */
#include "cluster/group.h"

#include <string.h>

/* Of the stall timeout. A cut link stalls the ranks too, and this way it is named for what it is. */
static const double SILENCE_SHARE = 0.75;

double group_pulse_interval(const Group *group) {
    return MIN(0.05, group->stall_timeout_s / 12);
}

static int first_rank(const Group *group, int host) {
    return host * group->host_ranks;
}

/* ---- Losing a host */

void group_lose(Group *group, int host, const char *reason) {
    if (group->state != CLUSTER_DISBANDED)
        fault_raise(group->fault, FAULT_HOST_LOST, first_rank(group, host), "host %d (%s) is lost: %s", host,
                    group->members[host].name, reason);
}

void group_pass_time(Group *group, int host, double elapsed_s, bool was_heard) {
    Member *member = &group->members[host];
    /* A long gap between looks means that this host was stopped or starved, which is not the other's fault.
     */
    member->silent_s = was_heard ? 0 : member->silent_s + MIN(elapsed_s, 3 * group_pulse_interval(group));
    double timeout_s = SILENCE_SHARE * (group->is_serving ? group->stall_timeout_s : group->start_timeout_s);
    if (member->silent_s < timeout_s)
        return;
    AUTO_FREE char *reason =
        string_format("nothing has come from it for %g s; it is down, or the network is", timeout_s);
    group_lose(group, host, reason);
}

/* ---- Counters */

Pulse group_pulse(const Group *group) {
    Pulse pulse = {0};
    /* Each end is read before its beginning, and below written after it, so that none shows ahead of it. */
    for (int rank = 0; rank < group->hosts * group->host_ranks; rank++) {
        const Progress *progress = group->ranks[rank];
        pulse.ranks[rank].finished = progress->finished;
        pulse.ranks[rank].begun = progress->begun;
        pulse.ranks[rank].left = progress->left;
        pulse.ranks[rank].entered = progress->entered;
        pulse.ranks[rank].ticks = progress->ticks;
    }
    return pulse;
}

/* The leader learns of each follower's ranks from that follower, and passes them on to the others. */
static void take_pulse(Group *group, int host, const Pulse *pulse) {
    for (int rank = 0; rank < group->hosts * group->host_ranks; rank++) {
        int owner = rank / group->host_ranks;
        if (owner == group->host || (host != LEADER && owner != host))
            continue;
        /* A task is outstanding until it is confirmed, so the watchdog bounds that wait too. */
        uint64_t most = group->is_serving && host != LEADER ? group->members[host].confirmed : UINT64_MAX;
        Progress *progress = group->ranks[rank];
        progress->begun = pulse->ranks[rank].begun;
        progress->finished = MIN(pulse->ranks[rank].finished, most);
        progress->entered = pulse->ranks[rank].entered;
        progress->left = pulse->ranks[rank].left;
        progress->ticks = pulse->ranks[rank].ticks;
    }
}

/* ---- Messages. Each of these returns whether the message made sense. */

static bool read_whole(const Message *message, void *value, size_t size) {
    if (message->length == size)
        memcpy(value, message->bytes, size);
    return message->length == size;
}

static bool receive_pulse(Group *group, int host, const Message *message) {
    Pulse pulse;
    if (!read_whole(message, &pulse, sizeof pulse))
        return false;
    take_pulse(group, host, &pulse);
    return true;
}

static bool receive_meeting(Group *group, int host, const Message *message) {
    Member *member = &group->members[host];
    if (member->is_at_meeting || !read_whole(message, &member->brought, sizeof member->brought))
        return false;
    member->is_at_meeting = true;
    return true;
}

static bool receive_order(Group *group, int host, const Message *message) {
    if (host == LEADER)
        buffer_append(&group->orders, message->bytes, message->length);
    return host == LEADER;
}

static bool receive_confirmation(Group *group, int host, const Message *message) {
    Member *member = &group->members[host];
    Confirmation confirmation;
    if (host == LEADER || !read_whole(message, &confirmation, sizeof confirmation) ||
        confirmation.task != member->confirmed)
        return false;
    member->digests[member->confirmed++ % CLUSTER_MAX_UNCONFIRMED] = confirmation.digest;
    return true;
}

static bool read_farewell(const Message *message, Farewell *farewell) {
    return read_whole(message, farewell, sizeof *farewell) &&
           memchr(farewell->message, '\0', sizeof farewell->message);
}

/* A fault of the ranks is the whole group's, and every host records it alike. */
static bool receive_fault(Group *group, int host, const Message *message) {
    Farewell farewell;
    if (!read_farewell(message, &farewell) || farewell.cause < 0 || farewell.cause >= FAULT_CAUSE_COUNT ||
        farewell.rank < NO_RANK || farewell.rank >= group->hosts * group->host_ranks)
        return false;
    FaultCause cause = (FaultCause)farewell.cause;
    if (cause == FAULT_LOOP_HANG || cause == FAULT_ENGINE_HANG)
        group_lose(group, host, farewell.message);
    else
        fault_raise(group->fault, cause, farewell.rank, "host %d (%s) reports: %s", host,
                    group->members[host].name, farewell.message);
    return true;
}

static bool receive_drain(Group *group, int host, const Message *message) {
    if (host == LEADER || message->length > 0)
        return false;
    group->state = CLUSTER_DRAINING;
    error_set(&group->reason, ERROR_UNAVAILABLE, "host %d (%s) is stopping", host, group->members[host].name);
    return true;
}

static bool receive_leave(Group *group, int host, const Message *message) {
    Farewell farewell;
    if (!read_farewell(message, &farewell))
        return false;
    group->state = CLUSTER_DISBANDED;
    error_set(&group->reason, ERROR_UNAVAILABLE, "host %d (%s) left: %s", host, group->members[host].name,
              farewell.message);
    return true;
}

void group_receive(Group *group, int host, const Message *message) {
    static bool (*const receivers[])(Group *, int, const Message *) = {
        [MESSAGE_PULSE] = receive_pulse, [MESSAGE_MEET] = receive_meeting,
        [MESSAGE_ORDER] = receive_order, [MESSAGE_CONFIRM] = receive_confirmation,
        [MESSAGE_FAULT] = receive_fault, [MESSAGE_DRAIN] = receive_drain,
        [MESSAGE_LEAVE] = receive_leave,
    };
    if (group->state == CLUSTER_DISBANDED)
        return;
    size_t kind = message->kind;
    if (kind >= COUNT_OF(receivers) || !receivers[kind] || !receivers[kind](group, host, message))
        group_lose(group, host, "it sent a message that makes no sense here");
}

/* ---- Agreeing */

bool group_agree(Group *group, Agreement *agreement) {
    for (int host = 0; host < group->hosts; host++)
        if (group_is_linked(group, host) && !group->members[host].is_at_meeting)
            return false;
    for (int host = 0; host < group->hosts; host++) {
        Member *member = &group->members[host];
        if (!group_is_linked(group, host))
            continue;
        member->is_at_meeting = false;
        if (host == LEADER)
            agreement->id = member->brought.id;
        agreement->tasks = MAX(agreement->tasks, member->brought.tasks);
        agreement->blocks = MIN(agreement->blocks, member->brought.blocks);
        agreement->context = MIN(agreement->context, member->brought.context);
        agreement->drafts = MIN(agreement->drafts, member->brought.drafts);
        agreement->has_cache &= member->brought.has_cache;
        if (member->brought.capability != agreement->capability)
            agreement->capability = MIXED_CAPABILITIES;
    }
    return true;
}

void group_serve(Group *group, uint64_t tasks) {
    group->is_serving = true;
    for (int host = 0; host < group->hosts; host++) {
        group->members[host].confirmed = tasks;
        group->members[host].silent_s = 0;
    }
}

uint64_t group_confirmed(const Group *group) {
    uint64_t confirmed = UINT64_MAX;
    for (int host = LEADER + 1; host < group->hosts; host++)
        confirmed = MIN(confirmed, group->members[host].confirmed);
    return confirmed;
}

int group_dissenter(const Group *group, uint64_t task, uint64_t digest) {
    for (int host = LEADER + 1; host < group->hosts; host++)
        if (group->members[host].digests[task % CLUSTER_MAX_UNCONFIRMED] != digest)
            return first_rank(group, host);
    return NO_RANK;
}
