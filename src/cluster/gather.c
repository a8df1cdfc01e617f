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
#include "cluster/terms.h"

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

typedef struct Gathering {
    Forming *forming;
    int hosts;
    int listener;
    Error obstacle; /* the latest, or an empty message */
    Caller callers[MAX_CALLERS];
    Caller *members[MAX_HOSTS];
} Gathering;

static void dismiss(Gathering *gathering, Caller *caller) {
    if (caller->standing == STANDING_MEMBER)
        gathering->members[caller->host] = NULL;
    channel_free(caller->channel);
    json_decref(caller->hello);
    *caller = (Caller){0};
}

static void consider(Gathering *gathering, Caller *caller) {
    const char *name = json_member_string(caller->hello, "name") ?: "?";
    caller->host = (int)json_integer_value(json_member(caller->hello, "host"));
    if (!terms_accept(gathering->forming->hello, caller->hello, gathering->hosts, &caller->refusal)) {
        error_prefix(&caller->refusal, "host %d (%s) is refused", caller->host, name);
        gathering->obstacle = caller->refusal;
        caller->standing = STANDING_REFUSED;
        return;
    }
    /* The earlier one is usually a dead process whose connection nobody closed. */
    Caller *earlier = gathering->members[caller->host];
    gathering->obstacle = (Error){0};
    if (earlier) {
        error_set(&gathering->obstacle, ERROR_INVALID, "%s and %s have both called as host %d",
                  earlier->origin.text, caller->origin.text, caller->host);
        dismiss(gathering, earlier);
    }
    caller->standing = STANDING_MEMBER;
    gathering->members[caller->host] = caller;
}

static void attend(Gathering *gathering, Caller *caller) {
    Error error;
    if (!channel_advance(caller->channel, &error)) {
        if (error.kind == ERROR_INVALID)
            error_set(&gathering->obstacle, ERROR_INVALID, "%s is refused: %s", caller->origin.text,
                      error.message);
        dismiss(gathering, caller);
        return;
    }
    if (caller->standing == STANDING_STRANGER && channel_is_promising(caller->channel))
        caller->standing = STANDING_PROMISING;
    Message message;
    if (!channel_next(caller->channel, &message))
        return;
    if (!caller->hello && message.kind == MESSAGE_HELLO && (caller->hello = message_json(&message)))
        consider(gathering, caller);
    else
        dismiss(gathering, caller);
}

static Caller *make_room(Gathering *gathering) {
    Caller *least = gathering->callers;
    for (Caller *caller = least; caller < gathering->callers + MAX_CALLERS; caller++)
        if (caller->standing < least->standing ||
            (caller->standing == least->standing && caller->since < least->since))
            least = caller;
    dismiss(gathering, least);
    return least;
}

static void accept_callers(Gathering *gathering) {
    for (int i = 0; i < ACCEPTS_AT_ONCE; i++) {
        Origin origin;
        int socket = address_accept(gathering->listener, &origin);
        if (socket < 0)
            return;
        address_set_patience(socket,
                             FORMING_PATIENCE_S); /* a host that dies while it waits loses its place */
        Caller *caller = make_room(gathering);
        *caller = (Caller){.standing = STANDING_STRANGER, .origin = origin, .since = clock_seconds()};
        caller->channel = channel_new(gathering->forming->cluster->secret, socket, END_ACCEPTING);
        attend(gathering, caller);
    }
}

static void wait_for_callers(Gathering *gathering) {
    struct pollfd interests[MAX_CALLERS + 1] = {[MAX_CALLERS] = {gathering->listener, POLLIN, 0}};
    for (int i = 0; i < MAX_CALLERS; i++) {
        const Channel *channel = gathering->callers[i].channel;
        interests[i] = channel ? channel_interest(channel) : (struct pollfd){.fd = -1};
    }
    poll(interests, COUNT_OF(interests), (int)(FORMING_TICK_S * 1000));
    for (int i = 0; i < MAX_CALLERS; i++)
        if (interests[i].revents && gathering->callers[i].channel)
            attend(gathering, &gathering->callers[i]);
    if (interests[MAX_CALLERS].revents)
        accept_callers(gathering);
}

static int count_joined(const Gathering *gathering) {
    int joined = 1;
    for (int host = LEADER + 1; host < gathering->hosts; host++)
        joined += gathering->members[host] != NULL;
    return joined;
}

static void describe_wait(const Gathering *gathering, Buffer *status) {
    const char *separator = gathering->hosts - count_joined(gathering) > 1 ? "hosts " : "host ";
    buffer_append_string(status, "Waiting for ");
    for (int host = LEADER + 1; host < gathering->hosts; host++) {
        if (gathering->members[host])
            continue;
        buffer_printf(status, "%s%d", separator, host);
        separator = ", ";
    }
    if (*gathering->obstacle.message)
        buffer_printf(status, ": %s", gathering->obstacle.message);
}

/* The address may be missing only for now, as early in a boot. */
static void open_port(Gathering *gathering) {
    const char *address = gathering->forming->cluster->config->cluster.leader;
    gathering->listener = address_listen(address, &gathering->obstacle);
    if (gathering->listener < 0)
        error_prefix(&gathering->obstacle, "cannot listen on %s", address);
    else
        gathering->obstacle = (Error){0};
}

static void tick(Gathering *gathering, double now) {
    if (gathering->listener < 0)
        open_port(gathering);
    AUTO_BUFFER status = {0};
    describe_wait(gathering, &status);
    int joined = count_joined(gathering);
    forming_show(gathering->forming, joined, status.data);

    for (Caller *caller = gathering->callers; caller < gathering->callers + MAX_CALLERS; caller++) {
        if (caller->hello) {
            bool is_member = caller->standing == STANDING_MEMBER;
            AUTO_FREE char *text = is_member ? string_copy(status.data)
                                             : string_format("Waiting to join: %s", caller->refusal.message);
            json_auto_t *news = json_pack("{si so}", "joined", is_member ? joined : 1, "status",
                                          json_text(text, strlen(text)));
            channel_send_json(caller->channel, MESSAGE_WAIT, news);
        } else if (caller->channel && now - caller->since > FORMING_PATIENCE_S) {
            dismiss(gathering, caller);
        }
    }
}

static void welcome(Gathering *gathering) {
    Forming *forming = gathering->forming;
    uint64_t number = 0;
    if (getrandom(&number, sizeof number, 0) < 0)
        number = (uint64_t)time(NULL); /* it only tells groups apart in logs */
    AUTO_FREE char *label = string_format("%016" PRIx64, number);

    json_t *members = json_array();
    for (int host = LEADER; host < gathering->hosts; host++) {
        json_t *member = json_copy(host == LEADER ? forming->hello : gathering->members[host]->hello);
        json_object_del(member, "terms");
        json_array_append_new(members, member);
    }
    forming->welcome = json_pack("{ss so}", "group", label, "members", members);
    for (int host = LEADER + 1; host < gathering->hosts; host++) {
        forming->channels[host] = gathering->members[host]->channel;
        gathering->members[host]->channel = NULL;
        address_set_patience(channel_interest(forming->channels[host]).fd, 0); /* the pulses take over */
        channel_send_json(forming->channels[host], MESSAGE_WELCOME, forming->welcome);
    }
}

bool forming_gather(Forming *forming) {
    AUTO_FREE Gathering *gathering = allocate(1, sizeof *gathering);
    gathering->forming = forming;
    gathering->hosts = forming->cluster->config->cluster.hosts;
    gathering->listener = -1;
    for (double due = 0; count_joined(gathering) < gathering->hosts && forming_goes_on(forming);) {
        double now = clock_seconds();
        if (now >= due) {
            tick(gathering, now);
            due = now + FORMING_TICK_S;
        }
        wait_for_callers(gathering);
    }

    descriptor_close(&gathering->listener);
    if (count_joined(gathering) == gathering->hosts)
        welcome(gathering);
    for (int i = 0; i < MAX_CALLERS; i++)
        dismiss(gathering, &gathering->callers[i]);
    return forming->welcome != NULL;
}
