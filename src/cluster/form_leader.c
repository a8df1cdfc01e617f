/* The leader's side of forming: listens until every follower has joined, and then closes the port.
 *
 * Anyone may call meanwhile. A caller is a stranger until its hello has come through the handshake. Strangers
 * are never waited for, and make room for newer callers, so none can keep a follower out. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "cluster/address.h"
#include "cluster/cluster.h"
#include "cluster/compatibility.h"

enum {
    MAX_CALLERS = 64,
    ACCEPTS_AT_ONCE = 16,
};

/* In the order in which they give up their places. */
typedef enum Standing {
    STANDING_NONE,
    STANDING_STRANGER,
    STANDING_PROMISING,
    STANDING_REFUSED, /* it stays connected and is told why, until one side is put right and restarted */
    STANDING_MEMBER,
} Standing;

typedef struct Caller {
    Standing standing;
    Channel *channel;
    Origin origin;
    double since;
    json_t *hello;
    int host;      /* of a member */
    Error refusal; /* of one that is refused */
} Caller;

typedef struct Leader {
    Forming *forming;
    int hosts;
    int listener;
    Error obstacle; /* the latest, or an empty message */
    Caller callers[MAX_CALLERS];
    Caller *members[MAX_HOSTS];
} Leader;

static void dismiss(Leader *leader, Caller *caller) {
    if (caller->standing == STANDING_MEMBER)
        leader->members[caller->host] = NULL;
    channel_free(caller->channel);
    json_decref(caller->hello);
    *caller = (Caller){0};
}

static void consider(Leader *leader, Caller *caller) {
    const char *name = json_member_string(caller->hello, "name") ?: "?";
    caller->host = (int)json_integer_value(json_member(caller->hello, "host"));
    if (!compatibility_check(leader->forming->hello, caller->hello, leader->hosts, &caller->refusal)) {
        error_prefix(&caller->refusal, "host %d (%s) is refused", caller->host, name);
        leader->obstacle = caller->refusal;
        caller->standing = STANDING_REFUSED;
        return;
    }
    /* The earlier one is usually a dead process whose connection nobody closed. */
    Caller *earlier = leader->members[caller->host];
    leader->obstacle = (Error){0};
    if (earlier) {
        error_set(&leader->obstacle, ERROR_INVALID, "%s and %s have both called as host %d",
                  earlier->origin.text, caller->origin.text, caller->host);
        dismiss(leader, earlier);
    }
    caller->standing = STANDING_MEMBER;
    leader->members[caller->host] = caller;
}

static void attend(Leader *leader, Caller *caller) {
    Error error;
    if (!channel_advance(caller->channel, &error)) {
        if (error.kind == ERROR_INVALID)
            error_set(&leader->obstacle, ERROR_INVALID, "%s is refused: %s", caller->origin.text,
                      error.message);
        dismiss(leader, caller);
        return;
    }
    if (caller->standing == STANDING_STRANGER && channel_is_promising(caller->channel))
        caller->standing = STANDING_PROMISING;
    Message message;
    if (!channel_next(caller->channel, &message))
        return;
    if (!caller->hello && message.kind == MESSAGE_HELLO && (caller->hello = message_json(&message)))
        consider(leader, caller);
    else
        dismiss(leader, caller);
}

static Caller *make_room(Leader *leader) {
    Caller *least = leader->callers;
    for (Caller *caller = least; caller < leader->callers + MAX_CALLERS; caller++)
        if (caller->standing < least->standing ||
            (caller->standing == least->standing && caller->since < least->since))
            least = caller;
    dismiss(leader, least);
    return least;
}

static void accept_callers(Leader *leader) {
    for (int i = 0; i < ACCEPTS_AT_ONCE; i++) {
        Origin origin;
        int socket = address_accept(leader->listener, &origin);
        if (socket < 0)
            return;
        address_set_patience(socket,
                             FORMING_PATIENCE_S); /* a host that dies while it waits loses its place */
        Caller *caller = make_room(leader);
        *caller = (Caller){.standing = STANDING_STRANGER, .origin = origin, .since = clock_seconds()};
        caller->channel = channel_new(leader->forming->cluster->secret, socket, END_ACCEPTING);
        attend(leader, caller);
    }
}

static void wait_for_callers(Leader *leader) {
    struct pollfd interests[MAX_CALLERS + 1] = {[MAX_CALLERS] = {leader->listener, POLLIN, 0}};
    for (int i = 0; i < MAX_CALLERS; i++) {
        const Channel *channel = leader->callers[i].channel;
        interests[i] = channel ? channel_interest(channel) : (struct pollfd){.fd = -1};
    }
    poll(interests, COUNT_OF(interests), (int)(FORMING_TICK_S * 1000));
    for (int i = 0; i < MAX_CALLERS; i++)
        if (interests[i].revents && leader->callers[i].channel)
            attend(leader, &leader->callers[i]);
    if (interests[MAX_CALLERS].revents)
        accept_callers(leader);
}

static int count_joined(const Leader *leader) {
    int joined = 1;
    for (int host = LEADER + 1; host < leader->hosts; host++)
        joined += leader->members[host] != NULL;
    return joined;
}

static void describe_wait(const Leader *leader, Buffer *status) {
    const char *separator = leader->hosts - count_joined(leader) > 1 ? "hosts " : "host ";
    buffer_append_string(status, "Waiting for ");
    for (int host = LEADER + 1; host < leader->hosts; host++) {
        if (leader->members[host])
            continue;
        buffer_printf(status, "%s%d", separator, host);
        separator = ", ";
    }
    if (*leader->obstacle.message)
        buffer_printf(status, ": %s", leader->obstacle.message);
}

/* The address may be missing only for now, as early in a boot. */
static void open_port(Leader *leader) {
    const char *address = leader->forming->cluster->config->cluster.leader;
    leader->listener = address_listen(address, &leader->obstacle);
    if (leader->listener < 0)
        error_prefix(&leader->obstacle, "cannot listen on %s", address);
    else
        leader->obstacle = (Error){0};
}

static void tick(Leader *leader, double now) {
    if (leader->listener < 0)
        open_port(leader);
    AUTO_BUFFER status = {0};
    describe_wait(leader, &status);
    int joined = count_joined(leader);
    forming_show(leader->forming, joined, status.data);

    for (Caller *caller = leader->callers; caller < leader->callers + MAX_CALLERS; caller++) {
        if (caller->hello) {
            bool is_member = caller->standing == STANDING_MEMBER;
            AUTO_FREE char *text = is_member ? string_copy(status.data)
                                             : string_format("Waiting to join: %s", caller->refusal.message);
            json_auto_t *news = json_pack("{si so}", "joined", is_member ? joined : 1, "status",
                                          json_text(text, strlen(text)));
            channel_send_json(caller->channel, MESSAGE_WAIT, news);
        } else if (caller->channel && now - caller->since > FORMING_PATIENCE_S) {
            dismiss(leader, caller);
        }
    }
}

static void welcome(Leader *leader) {
    Forming *forming = leader->forming;
    uint64_t number = 0;
    if (getrandom(&number, sizeof number, 0) < 0)
        number = (uint64_t)time(NULL); /* it only tells groups apart in logs */
    AUTO_FREE char *label = string_format("%016" PRIx64, number);

    json_t *members = json_array();
    for (int host = LEADER; host < leader->hosts; host++) {
        json_t *member = json_copy(host == LEADER ? forming->hello : leader->members[host]->hello);
        json_object_del(member, "terms");
        json_array_append_new(members, member);
    }
    forming->welcome = json_pack("{ss so}", "group", label, "members", members);
    for (int host = LEADER + 1; host < leader->hosts; host++) {
        forming->channels[host] = leader->members[host]->channel;
        leader->members[host]->channel = NULL;
        address_set_patience(channel_interest(forming->channels[host]).fd, 0); /* the pulses take over */
        channel_send_json(forming->channels[host], MESSAGE_WELCOME, forming->welcome);
    }
}

bool forming_lead(Forming *forming) {
    AUTO_FREE Leader *leader = allocate(1, sizeof *leader);
    leader->forming = forming;
    leader->hosts = forming->cluster->config->cluster.hosts;
    leader->listener = -1;
    for (double due = 0; count_joined(leader) < leader->hosts && forming_goes_on(forming);) {
        double now = clock_seconds();
        if (now >= due) {
            tick(leader, now);
            due = now + FORMING_TICK_S;
        }
        wait_for_callers(leader);
    }

    descriptor_close(&leader->listener);
    if (count_joined(leader) == leader->hosts)
        welcome(leader);
    for (int i = 0; i < MAX_CALLERS; i++)
        dismiss(leader, &leader->callers[i]);
    return forming->welcome != NULL;
}
