/* All of the cryptography is OpenSSL's: TLS 1.3 with a pre-shared key and no certificates. A message is a
 * kind and a length, each of four bytes in network order, and then its bytes. */
#include "cluster/channel.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <openssl/err.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define IDENTITY "tpd"

enum {
    MIN_SECRET_BYTES = 32, /* whoever records a handshake can try guesses at leisure */
    MAX_SECRET_BYTES = 1 << 16,
    RECORD_BYTES = 16 << 10, /* TLS's largest, so no read leaves bytes where poll() cannot see them */
    RECORDS_AT_ONCE = 64,
};

struct Secret {
    SSL_CTX *context;
    unsigned char key[SHA256_DIGEST_LENGTH];
};

typedef struct Header {
    uint32_t kind;
    uint32_t length;
} Header;

struct Channel {
    const Secret *secret;
    int socket;
    SSL *tls;
    bool speaks_to_tpd; /* the handshake got as far as naming a key */
    bool is_open;
    bool wants_to_write;
    uint64_t received;
    Buffer in, out;
    size_t taken, sent; /* of those two */
};

/* ---- The secret */

static unsigned give_key(SSL *tls, unsigned char *key, unsigned room) {
    Channel *channel = SSL_get_app_data(tls);
    if (room < sizeof channel->secret->key)
        return 0;
    channel->speaks_to_tpd = true;
    memcpy(key, channel->secret->key, sizeof channel->secret->key);
    return sizeof channel->secret->key;
}

static unsigned offer_key(SSL *tls, const char *hint, char *identity, unsigned identity_room,
                          unsigned char *key, unsigned room) {
    (void)hint;
    snprintf(identity, identity_room, IDENTITY);
    return give_key(tls, key, room);
}

static unsigned find_key(SSL *tls, const char *identity, unsigned char *key, unsigned room) {
    return identity && strcmp(identity, IDENTITY) == 0 ? give_key(tls, key, room) : 0;
}

static const char *tls_problem(void) {
    return ERR_reason_error_string(ERR_peek_error()) ?: "unknown error";
}

static bool derive_key(Secret *secret, const char *path, Error *error) {
    AUTO_BUFFER contents = {0};
    if (!file_read(path, MAX_SECRET_BYTES, &contents, error))
        return false;
    size_t length = contents.length;
    while (length > 0 && isspace((unsigned char)contents.data[length - 1]))
        length--;
    if (length < MIN_SECRET_BYTES)
        return fail(error, ERROR_INVALID,
                    "%s has a secret of %zu bytes, and %d are needed; make one with \"openssl rand -hex 32\"",
                    path, length, MIN_SECRET_BYTES);
    SHA256((const unsigned char *)contents.data, length, secret->key);
    OPENSSL_cleanse(contents.data, contents.length);
    return true;
}

static bool prepare_tls(Secret *secret, Error *error) {
    SSL_CTX *context = secret->context = SSL_CTX_new(TLS_method());
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256"))
        return fail(error, ERROR_UNAVAILABLE, "OpenSSL cannot set up TLS 1.3: %s", tls_problem());
    SSL_CTX_set_psk_client_callback(context, offer_key);
    SSL_CTX_set_psk_server_callback(context, find_key);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    return true;
}

Secret *secret_read(const char *path, Error *error) {
    Secret *secret = allocate(1, sizeof *secret);
    if (derive_key(secret, path, error) && prepare_tls(secret, error))
        return secret;
    secret_free(secret);
    return NULL;
}

void secret_free(Secret *secret) {
    if (!secret)
        return;
    SSL_CTX_free(secret->context);
    OPENSSL_cleanse(secret->key, sizeof secret->key);
    free(secret);
}

/* ---- Connections */

Channel *channel_new(Secret *secret, int socket, ChannelEnd end) {
    Channel *channel = allocate(1, sizeof *channel);
    *channel = (Channel){.secret = secret, .socket = socket, .tls = SSL_new(secret->context)};
    if (!channel->tls || !SSL_set_fd(channel->tls, socket) || !SSL_set_app_data(channel->tls, channel))
        abort(); /* no memory, as in allocate() */
    if (end == END_ACCEPTING) {
        SSL_set_accept_state(channel->tls);
    } else {
        /* No authority is trusted, so a server that shows a certificate instead of the key is refused. */
        SSL_set_verify(channel->tls, SSL_VERIFY_PEER, NULL);
        SSL_set_connect_state(channel->tls);
    }
    return channel;
}

void channel_free(Channel *channel) {
    if (!channel)
        return;
    SSL_free(channel->tls);
    descriptor_close(&channel->socket);
    buffer_free(&channel->in);
    buffer_free(&channel->out);
    free(channel);
}

struct pollfd channel_interest(const Channel *channel) {
    return (struct pollfd){.fd = channel->socket, .events = POLLIN | (channel->wants_to_write ? POLLOUT : 0)};
}

/* OpenSSL tells why a call failed through both of these. */
static void forget_errors(void) {
    ERR_clear_error();
    errno = 0;
}

/* After a call that did not succeed: whether it only has to wait. */
static bool must_wait(Channel *channel, int result, Error *error) {
    int kind = SSL_get_error(channel->tls, result);
    channel->wants_to_write |= kind == SSL_ERROR_WANT_WRITE;
    if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE)
        return true;
    if (kind == SSL_ERROR_SYSCALL && errno != 0)
        return fail(error, ERROR_UNAVAILABLE, "%m");
    int reason = ERR_GET_REASON(ERR_peek_error());
    if (kind != SSL_ERROR_SSL || reason == SSL_R_UNEXPECTED_EOF_WHILE_READING)
        return fail(error, ERROR_UNAVAILABLE, "the connection was closed");

    /* The side that checks the key, and the alerts that versions of OpenSSL then send to the other. */
    bool keys_differ = reason == SSL_R_BINDER_DOES_NOT_VERIFY ||
                       reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER ||
                       reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR;
    if (keys_differ && channel->speaks_to_tpd && !channel->is_open)
        return fail(error, ERROR_INVALID, "the secrets differ; give every host the same cluster.secret_file");
    return fail(error, ERROR_UNAVAILABLE, "TLS failed: %s", tls_problem());
}

/* A failure is left for reading to find, after whatever the other end said last. */
static void write_queued(Channel *channel) {
    while (channel->is_open && channel->sent < channel->out.length) {
        size_t written = 0;
        forget_errors();
        if (!SSL_write_ex(channel->tls, channel->out.data + channel->sent,
                          channel->out.length - channel->sent, &written)) {
            must_wait(channel, 0, &(Error){0});
            break;
        }
        channel->sent += written;
    }
    if (channel->sent > channel->out.length / 2) {
        buffer_drop_front(&channel->out, channel->sent);
        channel->sent = 0;
    }
}

static bool read_arrived(Channel *channel, Error *error) {
    if (channel->taken > 0)
        buffer_drop_front(&channel->in, channel->taken);
    channel->taken = 0;
    for (int i = 0; i < RECORDS_AT_ONCE; i++) {
        char record[RECORD_BYTES];
        size_t length = 0;
        forget_errors();
        if (!SSL_read_ex(channel->tls, record, sizeof record, &length))
            return must_wait(channel, 0, error);
        buffer_append(&channel->in, record, length);
        channel->received += length;
    }
    return true;
}

bool channel_advance(Channel *channel, Error *error) {
    channel->wants_to_write = false;
    if (!channel->is_open) {
        forget_errors();
        int result = SSL_do_handshake(channel->tls);
        if (result != 1)
            return must_wait(channel, result, error);
        if (!channel_is_promising(channel))
            return fail(error, ERROR_UNAVAILABLE, "the other end did not use the secret");
        channel->is_open = true;
    }
    write_queued(channel);
    return read_arrived(channel, error);
}

bool channel_is_promising(const Channel *channel) {
    return SSL_session_reused(channel->tls); /* to OpenSSL, a pre-shared key is a session */
}

uint64_t channel_received(const Channel *channel) {
    return channel->received;
}

/* ---- Messages */

bool channel_next(Channel *channel, Message *message) {
    Header header;
    size_t left = channel->in.length - channel->taken;
    if (left < sizeof header)
        return false;
    const char *start = channel->in.data + channel->taken;
    memcpy(&header, start, sizeof header);
    *message = (Message){(MessageKind)ntohl(header.kind), start + sizeof header, ntohl(header.length)};
    if (left - sizeof header < message->length)
        return false;
    channel->taken += sizeof header + message->length;
    return true;
}

void channel_send(Channel *channel, MessageKind kind, const void *bytes, size_t length) {
    buffer_append(&channel->out, &(Header){htonl(kind), htonl((uint32_t)length)}, sizeof(Header));
    buffer_append(&channel->out, bytes, length);
    write_queued(channel);
}

void channel_send_json(Channel *channel, MessageKind kind, const json_t *value) {
    AUTO_FREE char *text = json_dumps(value, JSON_COMPACT); /* with every digit, so that reals stay equal */
    channel_send(channel, kind, text, text ? strlen(text) : 0);
}

json_t *message_json(const Message *message) {
    return json_parse(message->bytes, message->length, (JsonLimits){64, 1000000}, &(Error){0});
}
