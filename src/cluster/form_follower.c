/* A follower's side of forming: calls the leader until it is welcomed.
 *
 * No answer makes it give up. Whichever of the two is wrong, the group forms as soon as that one has been put
 * right, so hosts can be upgraded in any order. */
#include "cluster/address.h"
#include "cluster/cluster.h"

/* Returns whether anything came. */
static bool take_messages(Forming *forming, Channel *channel) {
    bool was_heard = false;
    /* What follows the welcome is the group's. */
    for (Message message; !forming->welcome && channel_next(channel, &message); was_heard = true) {
        json_auto_t *news = message_json(&message);
        const char *status = json_member_string(news, "status");
        if (message.kind == MESSAGE_WELCOME)
            forming->welcome = json_incref(news);
        else if (message.kind == MESSAGE_WAIT && status)
            forming_show(forming, (int)json_integer_value(json_member(news, "joined")), status);
    }
    return was_heard;
}

static bool await_welcome(Forming *forming, Channel *channel, Error *error) {
    channel_send_json(channel, MESSAGE_HELLO, forming->hello);
    /* Looks are counted, not seconds, so that a pause of this process is not held against the leader. */
    for (int silent_looks = 0; silent_looks * FORMING_TICK_S < FORMING_PATIENCE_S;) {
        bool is_open = channel_advance(channel, error);
        if (take_messages(forming, channel))
            silent_looks = 0;
        if (forming->welcome || !is_open)
            return forming->welcome != NULL;
        if (!forming_goes_on(forming))
            break;
        struct pollfd interest = channel_interest(channel);
        silent_looks += poll(&interest, 1, (int)(FORMING_TICK_S * 1000)) <= 0;
    }
    return fail(error, ERROR_UNAVAILABLE, "no answer");
}

static bool call(Forming *forming, unsigned attempt, Error *error) {
    int socket = address_connect(forming->cluster->config->cluster.leader, attempt, error);
    if (socket < 0)
        return false;
    Channel *channel = channel_new(forming->cluster->secret, socket, END_CONNECTING);
    if (!await_welcome(forming, channel, error)) {
        channel_free(channel);
        return false;
    }
    forming->channels[LEADER] = channel;
    return true;
}

bool forming_follow(Forming *forming) {
    AUTO_FREE char *waiting =
        string_format("Waiting for the leader at %s", forming->cluster->config->cluster.leader);
    forming_show(forming, 1, waiting);
    Error error;
    for (unsigned attempt = 0; !call(forming, attempt, &error); attempt++) {
        if (!forming_goes_on(forming))
            return false;
        error_prefix(&error, "%s", waiting);
        forming_show(forming, 1, error.message);
        sleep_seconds(FORMING_TICK_S);
    }
    return true;
}
