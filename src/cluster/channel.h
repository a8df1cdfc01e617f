/* Messages over one nonblocking TLS 1.3 connection, whose ends prove that they know the secret.
 *
 * Every connection has keys of its own, so a message that is forged, changed, repeated or taken from an older
 * group ends the connection instead of arriving. One thread at a time may use a channel. */
#pragma once

#include <poll.h>

#include "tpd/base.h"

typedef struct Secret Secret;

Secret *secret_read(const char *path, Error *error);
void secret_free(Secret *secret); /* after its channels */

/* The first three are JSON, and keep their numbers, so that any two versions can name their differences. */
typedef enum MessageKind {
    MESSAGE_HELLO,
    MESSAGE_WAIT,
    MESSAGE_WELCOME,
    MESSAGE_PULSE,   /* a Pulse */
    MESSAGE_MEET,    /* an Agreement */
    MESSAGE_ORDER,   /* the engine's */
    MESSAGE_CONFIRM, /* a Confirmation */
    MESSAGE_FAULT,   /* a Farewell */
    MESSAGE_DRAIN,   /* empty */
    MESSAGE_LEAVE,   /* a Farewell */
} MessageKind;

typedef struct Message {
    MessageKind kind;
    const char *bytes; /* not aligned */
    size_t length;
} Message;

typedef struct Channel Channel;

typedef enum ChannelEnd {
    END_ACCEPTING,
    END_CONNECTING,
} ChannelEnd;

/* Takes over the socket, which may still be connecting. */
Channel *channel_new(Secret *secret, int socket, ChannelEnd end);
void channel_free(Channel *channel);

/* What to wait for before the next channel_advance(). */
struct pollfd channel_interest(const Channel *channel);
/* Shakes hands, writes and reads, as far as it can without waiting. False once the connection is over, with
 * ERROR_INVALID if the secrets differ. Messages that came before the end can still be taken. */
bool channel_advance(Channel *channel, Error *error);
/* Takes the next whole message, which is valid until the next channel_advance(). */
bool channel_next(Channel *channel, Message *message);
/* Writes what the socket takes, and queues the rest. A failure shows in channel_advance(). */
void channel_send(Channel *channel, MessageKind kind, const void *bytes, size_t length);
void channel_send_json(Channel *channel, MessageKind kind, const json_t *value);
json_t *message_json(const Message *message); /* or NULL */

/* Whether the other end's first message was made with the secret. Only the whole handshake shows that it was
 * not a recording. */
bool channel_is_promising(const Channel *channel);
/* Authentic bytes so far, whole messages or not. */
uint64_t channel_received(const Channel *channel);
