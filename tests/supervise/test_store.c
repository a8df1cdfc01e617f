/* The descriptor store, against a socket that listens as systemd does. */
#include "unit.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tpd/supervise.h"

/* Clear of the numbers that passed descriptors take. */
enum {
    HIGH_DESCRIPTOR = 100
};

static int systemd = -1;

static int moved_up(int descriptor) {
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR);
    close(descriptor);
    return moved;
}

/* Bound to an abstract address of the kernel's choosing. */
static int bound_socket(int type) {
    int descriptor = moved_up(socket(AF_UNIX, type, 0));
    assert_int_equal(bind(descriptor, &(struct sockaddr){.sa_family = AF_UNIX}, sizeof(sa_family_t)), 0);
    return descriptor;
}

static int listening_socket(void) {
    int descriptor = bound_socket(SOCK_STREAM);
    assert_int_equal(listen(descriptor, 1), 0);
    return descriptor;
}

static int play_systemd(void **state) {
    systemd = bound_socket(SOCK_DGRAM | SOCK_NONBLOCK);
    struct sockaddr_un address = {0};
    getsockname(systemd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    address.sun_path[0] = '@';
    setenv("NOTIFY_SOCKET", address.sun_path, true);
    setenv("TPD_FDSTORE", "3", true);
    unsetenv("FDSTORE");
    return 0;
}

static int stop_playing(void **state) {
    descriptor_close(&systemd);
    return 0;
}

/* Takes the descriptors. */
static void pass(const char *names, const int *descriptors, int count) {
    for (int i = 0; i < count; i++) {
        dup2(descriptors[i], 3 + i);
        close(descriptors[i]);
    }
    AUTO_FREE char *pid = string_format("%d", getpid()), *number = string_format("%d", count);
    setenv("LISTEN_PID", pid, true);
    setenv("LISTEN_FDS", number, true);
    setenv("LISTEN_FDNAMES", names, true);
}

/* "" is silence. */
static void assert_told(const char *expected, bool with_descriptor) {
    char text[256] = "";
    struct msghdr message = {.msg_iov = &(struct iovec){text, sizeof text - 1}, .msg_iovlen = 1};
    assert_int_equal(recvmsg(systemd, &message, 0) > 0, *expected != 0);
    assert_string_equal(text, expected);
    assert_int_equal((message.msg_flags & MSG_CTRUNC) != 0, with_descriptor);
}

static void the_store_never_exceeds_its_capacity(void **state) {
    pass("kept.old", (int[]){bound_socket(SOCK_STREAM)}, 1);
    Store *store = store_open();
    assert_true(store_put(store, "a", STDIN_FILENO));
    assert_true(store_put(store, "b", STDIN_FILENO));
    assert_false(store_put(store, "c", STDIN_FILENO));
    store_remove(store, "unknown");
    assert_false(store_put(store, "c", STDIN_FILENO));
    store_remove(store, "old");
    assert_true(store_put(store, "c", STDIN_FILENO));

    assert_told("FDSTORE=1\nFDPOLL=0\nFDNAME=kept.a", true);
    assert_told("FDSTORE=1\nFDPOLL=0\nFDNAME=kept.b", true);
    assert_told("FDSTOREREMOVE=1\nFDNAME=kept.old", false);
    assert_told("FDSTORE=1\nFDPOLL=0\nFDNAME=kept.c", true);
    store_close(store);
    assert_told("", false);
}

static void a_name_in_use_or_one_that_systemd_would_change_is_refused(void **state) {
    Store *store = store_open();
    assert_true(store_put(store, "a", STDIN_FILENO));
    assert_false(store_put(store, "a", STDIN_FILENO));
    assert_false(store_put(store, "cuda:0", STDIN_FILENO));
    assert_false(store_put(store, "a\nREADY=1", STDIN_FILENO));
    store_close(store);
}

static void systemds_own_figure_wins_and_without_systemd_there_is_no_room(void **state) {
    setenv("FDSTORE", "0", true);
    Store *store = store_open();
    assert_false(store_put(store, "a", STDIN_FILENO));
    store_close(store);

    setenv("FDSTORE", "5", true);
    unsetenv("NOTIFY_SOCKET");
    store = store_open();
    assert_false(store_put(store, "a", STDIN_FILENO));
    assert_int_equal(store_claim(store, "", NULL), -1);
    store_close(store);
}

static void passed_descriptors_are_claimed_once_and_the_rest_dropped(void **state) {
    int descriptors[] = {listening_socket(), bound_socket(SOCK_STREAM), listening_socket(),
                         bound_socket(SOCK_STREAM)};
    pass("tpd.socket:kept.client-1:kept.listener:kept.client-2", descriptors, 4);
    Store *store = store_open();
    bool from_socket_unit = false;
    assert_int_equal(store_claim_listener(store, &from_socket_unit), 3);
    assert_true(from_socket_unit);
    assert_int_equal(store_claim_listener(store, &from_socket_unit), 5);
    assert_false(from_socket_unit);
    assert_int_equal(store_claim_listener(store, &from_socket_unit), -1);

    AUTO_BUFFER name = {0};
    assert_int_equal(store_claim(store, "client-", &name), 4);
    assert_string_equal(name.data, "client-1");
    store_drop_unclaimed(store, "client-");
    assert_int_equal(store_claim(store, "client-", &name), -1);
    assert_told("FDSTOREREMOVE=1\nFDNAME=kept.client-2", false);
    assert_told("", false);

    store_close(store);
    for (int claimed = 3; claimed <= 5; claimed++)
        assert_int_equal(close(claimed), 0);
    assert_int_equal(close(6), -1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(the_store_never_exceeds_its_capacity, play_systemd, stop_playing),
        cmocka_unit_test_setup_teardown(a_name_in_use_or_one_that_systemd_would_change_is_refused,
                                        play_systemd, stop_playing),
        cmocka_unit_test_setup_teardown(systemds_own_figure_wins_and_without_systemd_there_is_no_room,
                                        play_systemd, stop_playing),
        cmocka_unit_test_setup_teardown(passed_descriptors_are_claimed_once_and_the_rest_dropped,
                                        play_systemd, stop_playing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
