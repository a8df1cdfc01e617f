/* The server and its connections, as the files of this module share them. */
#pragma once

#include <sys/queue.h>

#include "http/parser.h"
#include "tpd/http.h"

enum {
    READ_BYTES = 64 << 10
};

/* The values are stored, in HttpState.phase. Those up to STAGE_ANSWERED must not change. */
typedef enum Stage {
    STAGE_HEAD,      /* idle, or a head is arriving; it stays in the socket until it is whole */
    STAGE_BODY,      /* a body is arriving */
    STAGE_HANDLING,  /* the handler has the request */
    STAGE_STREAMING, /* and has begun to answer */
    STAGE_ANSWERED,  /* the rest of the answer is in `output` */
    STAGE_LINGERING, /* all is sent; reading on until the client closes, so that it gets no reset */
    STAGE_CLOSED,    /* freed in the loop's next turn */
} Stage;

struct HttpConnection {
    LIST_ENTRY(HttpConnection) link;
    HttpServer *server;
    int socket;
    bool is_tcp;
    bool is_kept;
    const char *loss; /* why it has no record, if it was meant to have one */
    bool is_reported; /* this request, as unkept */
    HttpRecord *record;
    size_t track_bytes[TRACK_COUNT];
    HttpState state;
    Buffer output;     /* what TRACK_OUTPUT holds */
    Buffer large_body; /* and after that */

    HttpHead head;
    size_t head_seen; /* bytes of an incomplete head at the last look */
    BodyParser *body_parser;
    Buffer body;
    size_t body_bytes; /* as they arrived */
    double body_started;
    HttpObserver observer;
    const Buffer *unresumed_notes; /* of one that is closed instead of being adopted */
    const char *error_code;
    size_t handler_bytes;
    size_t counted_bytes; /* in the server's `held_bytes` */

    ev_io reader;
    ev_io writer;
    ev_timer second_look; /* stands in for `reader` while unread bytes are left in the socket */
    ev_timer deadline;
};

typedef struct Listener {
    LIST_ENTRY(Listener) link;
    ev_io watcher;
} Listener;

struct HttpServer {
    HttpOptions options;
    LIST_HEAD(, Listener) listeners;
    LIST_HEAD(, HttpConnection) connections;
    size_t connection_count;
    size_t held_bytes;
    HttpConnection *outsider; /* see budget.c */
    uint64_t refusals;
    uint64_t ever_unkept;
    ev_timer accept_pause;
    char scratch[READ_BYTES];
};

/* ---- budget.c */

/* Brings the server's total up to date with what the connection holds. */
void budget_count(HttpConnection *connection);
/* Its answer has been sent, or never will be. */
void budget_end_request(HttpConnection *connection);

/* ---- connection.c */

HttpConnection *connection_new(HttpServer *server, int socket);
void connection_close(HttpConnection *connection);
/* Frees a kept connection, and its client notices nothing. */
void connection_leave(HttpConnection *connection);
void connection_free(HttpConnection *connection);
void connection_set_deadline(HttpConnection *connection, double seconds); /* 0 is none */
void connection_await_request(HttpConnection *connection);
/* Gives the request an id and a time of arrival, unless it has them. */
void connection_identify(HttpConnection *connection);
void connection_account(HttpConnection *connection, int status, bool is_cut_off);
void connection_end_request(HttpConnection *connection);
void connection_linger(HttpConnection *connection);
/* Answers through the `refuse` handler, and reads no further request. */
void connection_refuse(HttpConnection *connection, int status, const char *reason);
/* Goes on without a record, and has the keeper told. */
void connection_lose_record(HttpConnection *connection, const char *reason);
void connection_report_unkept(HttpConnection *connection);
void connection_keep(HttpConnection *connection, HttpTrack track, const void *bytes, size_t length);
void connection_clear(HttpConnection *connection, HttpTrack track);

/* ---- cors.c */

char *connection_cors_headers(const HttpConnection *connection); /* the caller frees them */

/* ---- receive.c */

void connection_receive(HttpConnection *connection);
/* Rebuilds the request from its track, and finishes a read that was cut short. */
bool connection_restore_input(HttpConnection *connection, const Buffer *track);

/* ---- send.c */

void connection_queue(HttpConnection *connection, const void *bytes, size_t length);
void connection_flush_soon(HttpConnection *connection);
void connection_flush(HttpConnection *connection);
/* Finds out how far a write got that was cut short. */
bool connection_restore_output(HttpConnection *connection, const Buffer *track);
