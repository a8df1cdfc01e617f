/* Two channels, with the test carrying the bytes between them as a network would, or as it should not. */
#include "unit.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cluster/channel.h"

#define SECRET "thirty-two bytes, or a few more than that"

typedef struct Side {
    Secret *secret;
    Channel *channel;
    int network; /* the far end of its socket */
    bool has_ended;
    Error error;
} Side;

typedef struct Pair {
    Side leader, follower;
} Pair;

static Side new_side(const char *secret, ChannelEnd end) {
    AUTO_CLOSE int file = memfd_create("secret", 0);
    dprintf(file, "%s", secret);
    AUTO_FREE char *path = string_format("/proc/self/fd/%d", file);
    Side side = {0};
    assert_succeeds(side.secret = secret_read(path, &side.error), side.error);
    int sockets[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets), 0);
    side.channel = channel_new(side.secret, sockets[0], end);
    side.network = sockets[1];
    return side;
}

static void free_side(Side *side) {
    channel_free(side->channel);
    secret_free(side->secret);
    descriptor_close(&side->network);
}

static void free_pair(Pair *pair) {
    free_side(&pair->leader);
    free_side(&pair->follower);
}

#define AUTO_PAIR CLEANUP(free_pair) Pair

static void advance(Side *side) {
    side->has_ended = side->has_ended || !channel_advance(side->channel, &side->error);
}

/* Takes some of what a side has sent off the network. */
static Buffer capture(Side *from) {
    char bytes[8192];
    ssize_t length = read(from->network, bytes, sizeof bytes);
    Buffer captured = {0};
    buffer_append(&captured, bytes, MAX(length, 0));
    return captured;
}

static void deliver(Side *to, const Buffer *bytes) {
    assert_int_equal(write(to->network, bytes->data, bytes->length), bytes->length);
    advance(to);
}

/* Until the network is quiet. `recording` gets what the follower sent. */
static void carry(Pair *pair, Buffer *recording) {
    advance(&pair->follower);
    for (size_t carried = 1; carried > 0;) {
        AUTO_BUFFER up = capture(&pair->follower);
        AUTO_BUFFER down = capture(&pair->leader);
        deliver(&pair->leader, &up);
        deliver(&pair->follower, &down);
        if (recording)
            buffer_append(recording, up.data, up.length);
        carried = up.length + down.length;
    }
}

static Pair new_pair(const char *followers_secret) {
    return (Pair){new_side(SECRET, END_ACCEPTING), new_side(followers_secret, END_CONNECTING)};
}

static Pair connected_pair(void) {
    Pair pair = new_pair(SECRET);
    carry(&pair, NULL);
    return pair;
}

/* The bytes on the network for one order. */
static Buffer order_on_its_way(Pair *pair) {
    channel_send(pair->leader.channel, MESSAGE_ORDER, "a prompt", 8);
    return capture(&pair->leader);
}

static void assert_refuses(Side *side, const Buffer *bytes) {
    deliver(side, bytes);
    assert_true(side->has_ended);
    assert_false(channel_next(side->channel, &(Message){0}));
}

static void messages_of_any_size_arrive_whole_and_in_order(void **state) {
    static const size_t lengths[] = {0, 3 << 20, 1, 16384};
    AUTO_FREE char *bytes = allocate(lengths[1] + COUNT_OF(lengths), 1);
    for (size_t i = 0; i < lengths[1]; i++)
        bytes[i] = (char)(i % 251);
    AUTO_PAIR pair = connected_pair();
    for (size_t i = 0; i < COUNT_OF(lengths); i++)
        channel_send(pair.leader.channel, MESSAGE_ORDER, bytes + i, lengths[i]);
    assert_true(channel_interest(pair.leader.channel).events & POLLOUT);
    carry(&pair, NULL);

    Message message;
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        assert_true(channel_next(pair.follower.channel, &message));
        assert_true(message.kind == MESSAGE_ORDER && message.length == lengths[i]);
        assert_memory_equal(message.bytes, bytes + i, lengths[i]);
    }
    assert_false(channel_next(pair.follower.channel, &message));
    assert_false(channel_interest(pair.leader.channel).events & POLLOUT);
}

static void both_sides_know_when_the_secrets_differ(void **state) {
    AUTO_PAIR pair = new_pair(SECRET "!");
    carry(&pair, NULL);
    assert_false(channel_is_promising(pair.leader.channel));
    assert_contains(pair.leader.error.message, "the secrets differ");
    assert_contains(pair.follower.error.message, "the secrets differ");
}

static void a_message_cannot_be_read_or_changed_on_its_way(void **state) {
    AUTO_PAIR pair = connected_pair();
    AUTO_BUFFER order = order_on_its_way(&pair);
    assert_null(memmem(order.data, order.length, "a prompt", 8));
    order.data[order.length / 2] ^= 1;
    assert_refuses(&pair.follower, &order);
}

static void a_message_arrives_only_once(void **state) {
    AUTO_PAIR pair = connected_pair();
    AUTO_BUFFER order = order_on_its_way(&pair);
    deliver(&pair.follower, &order);
    assert_true(channel_next(pair.follower.channel, &(Message){0}));
    assert_refuses(&pair.follower, &order);
}

static void a_message_of_an_older_group_is_refused(void **state) {
    AUTO_PAIR older = connected_pair();
    AUTO_PAIR newer = connected_pair();
    AUTO_BUFFER order = order_on_its_way(&older);
    assert_refuses(&newer.follower, &order);
}

static void a_recording_of_a_follower_cannot_join(void **state) {
    AUTO_PAIR recorded = new_pair(SECRET);
    AUTO_BUFFER recording = {0};
    channel_send(recorded.follower.channel, MESSAGE_HELLO, "{}", 2);
    carry(&recorded, &recording);
    assert_true(channel_next(recorded.leader.channel, &(Message){0}));

    AUTO_PAIR next = new_pair(SECRET);
    assert_refuses(&next.leader, &recording);
}

static void last_words_are_heard_even_after_a_write_has_failed(void **state) {
    AUTO_PAIR pair = connected_pair();
    AUTO_BUFFER order = order_on_its_way(&pair);
    assert_int_equal(write(pair.follower.network, order.data, order.length), order.length);
    descriptor_close(&pair.follower.network);
    channel_send(pair.follower.channel, MESSAGE_PULSE, "", 0);
    advance(&pair.follower);
    assert_true(pair.follower.has_ended);
    assert_true(channel_next(pair.follower.channel, &(Message){0}));
}

int main(void) {
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_of_any_size_arrive_whole_and_in_order),
        cmocka_unit_test(both_sides_know_when_the_secrets_differ),
        cmocka_unit_test(a_message_cannot_be_read_or_changed_on_its_way),
        cmocka_unit_test(a_message_arrives_only_once),
        cmocka_unit_test(a_message_of_an_older_group_is_refused),
        cmocka_unit_test(a_recording_of_a_follower_cannot_join),
        cmocka_unit_test(last_words_are_heard_even_after_a_write_has_failed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
