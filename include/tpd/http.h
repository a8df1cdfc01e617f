/* An HTTP/1.1 server on libev whose connections can outlive the process. Everything here belongs to the
 * loop's thread.
 *
 * A connection has one request at a time. Answering only queues bytes: the socket is written later in the
 * same turn of the loop, so no function that takes a connection calls back into its caller. */
#pragma once

#include <ev.h>

#include "tpd/record.h"

typedef struct HttpServer HttpServer;
typedef struct HttpConnection HttpConnection;

/* ---- Addresses: "HOST:PORT", "[IPV6]:PORT" or "unix:PATH" */

/* A listening socket, or -1. */
int http_listen(const char *text, Error *error);
bool http_check_address(const char *text, Error *error); /* binds nothing */
bool http_listens_on(int listener, const char *text);
bool http_listens_locally(int listener); /* on a loopback address or a Unix socket */
char *http_listener_url(int listener);   /* the caller frees it */

/* ---- Requests */

/* All that is remembered of a request's head. It has no query and no header that could hold a secret. */
typedef struct HttpHead {
    char method[16];
    char path[256];
    char origin[128]; /* or "" */
    uint64_t content_length;
    bool chunked;
    bool expects_continue;
    bool keep_alive;
    bool is_http_1_0;
    char id[129];      /* the client's X-Request-Id, or else one that was made for it */
    char key_name[64]; /* or "" */
    double arrived;    /* clock_seconds(), which goes on from one process to the next */
} HttpHead;

const HttpHead *http_head(const HttpConnection *connection);
/* While the request is screened. */
void http_set_key_name(HttpConnection *connection, const char *name);
/* The request comes from a web page that `cors_origins` lists. Its answer will say so. */
bool http_allows_origin(const HttpConnection *connection);
/* Hands the body over to the caller. */
Buffer http_take_body(HttpConnection *connection);

/* For a handler that answers later. It is dropped when the answer is complete. */
typedef struct HttpObserver {
    void (*drained)(void *context); /* the stream has room again */
    void (*gone)(void *context);    /* the client left; the connection must not be used again */
    void *context;
} HttpObserver;

void http_observe(HttpConnection *connection, HttpObserver observer);

/* ---- Answers. After http_respond() or http_stream_end() the connection must not be used again. */

/* Before an answer or a stream ends in an error. The text must be static. */
void http_set_error_code(HttpConnection *connection, const char *code);
/* `headers` is any number of lines, each ending in CRLF. Takes over the body, and leaves it empty. */
void http_respond(HttpConnection *connection, int status, const char *headers, Buffer *body);
/* Status 200, and server-sent events. */
void http_stream_begin(HttpConnection *connection);
void http_stream_write(HttpConnection *connection, const Buffer *events);
void http_stream_end(HttpConnection *connection);
bool http_is_streaming(const HttpConnection *connection);
/* The client is not keeping up. Write no more until `drained` is called. */
bool http_is_congested(const HttpConnection *connection);

/* ---- The budget for all that requests hold. Bodies and answers are counted here; a handler adds its own. */

#define HTTP_OVER_BUDGET "the server's memory for requests is in use; try again"

/* Until the request has been answered, its handler holds so many bytes for it. */
void http_budget_hold(HttpConnection *connection, size_t bytes);
/* Whether there is room for new work: what the request holds, and `more` that is to be kept as well. */
bool http_budget_admits(HttpConnection *connection, size_t more);
/* Whether accepted work may go on with what it holds now. Only large requests are ever stopped. */
bool http_budget_lets_grow(HttpConnection *connection);
/* Whether there is room for a whole answer, in place of all that the request holds. */
bool http_budget_admits_answer(HttpConnection *connection, size_t length);

/* ---- Outliving the process
 *
 * A kept connection is a socket, an HttpState and three tracks of bytes, all held by a keeper. Bytes from the
 * client are committed before they are taken out of the socket, and bytes for it before they are put in. */

typedef enum HttpTrack {
    TRACK_REQUEST, /* the head's record, then the body as it arrived */
    TRACK_NOTES,   /* whatever the handler needs to go on with its answer */
    TRACK_OUTPUT,  /* wire bytes that the socket may not have taken */
    TRACK_COUNT,
} HttpTrack;

enum {
    HTTP_MARK_COUNT = 6,
    HTTP_STATE_BYTES = 40 + 8 * HTTP_MARK_COUNT, /* as a record */
};

typedef struct HttpState {
    uint64_t received;     /* bytes of the client's that have been committed */
    uint64_t unconsumed;   /* how many of those may still be in the socket */
    uint64_t output_start; /* bytes sent before the first one in TRACK_OUTPUT */
    uint64_t output_sent;  /* bytes of TRACK_OUTPUT that the socket is known to have taken */
    uint64_t marks[HTTP_MARK_COUNT];
    uint32_t phase;
    bool writing; /* the socket may have taken more */
    bool closing; /* no request follows this one */
} HttpState;

/* The structs may change from one build to the next, so they are kept as records. */
void http_state_write(const HttpState *state, Buffer *bytes);
bool http_state_read(Record bytes, HttpState *state);
void http_head_write(const HttpHead *head, Buffer *bytes);
bool http_head_read(Record *track, HttpHead *head);

typedef struct HttpRecord HttpRecord; /* the keeper's own */

typedef struct HttpKeeper {
    bool (*is_busy)(void *context); /* asked before each accept: true leaves the client waiting */
    /* Or NULL. Then `*obstacle` is set to the reason, unless no connection is meant to be kept. */
    HttpRecord *(*keep)(void *context, int socket, const HttpState *state, const char **obstacle);
    bool (*append)(HttpRecord *record, HttpTrack track, const void *bytes,
                   size_t length); /* false: no room */
    void (*clear)(HttpRecord *record, HttpTrack track);
    /* The state and every change to the tracks take effect together, or not at all. */
    void (*commit)(HttpRecord *record, const HttpState *state);
    void (*forget)(HttpRecord *record);
    void (*leave)(HttpRecord *record); /* ends the record, but not its last commit */
    /* Hears, once for each, of the requests with a body that were meant to outlive the process and will not.
     */
    void (*report_unkept)(void *context, const char *reason);
    void *context;
} HttpKeeper;

bool http_is_kept(const HttpConnection *connection);
/* Nothing more of this connection reaches the keeper, and it will end with the process. */
void http_forget(HttpConnection *connection);
/* Notes and marks belong to the current request. They are committed together with whatever is written in the
 * same turn of the loop, or by http_commit(). Marks start at zero. */
void http_note(HttpConnection *connection, const void *bytes, size_t length);
uint64_t *http_marks(HttpConnection *connection); /* [HTTP_MARK_COUNT] */
void http_commit(HttpConnection *connection);

/* ---- The server */

typedef struct HttpLimits {
    size_t connections;
    size_t head_bytes;
    size_t body_bytes;
    size_t all_request_bytes; /* the budget */
    double idle_timeout_s;    /* between requests */
    double request_timeout_s; /* for a head, and for a body beyond what its length allows it */
    double body_bytes_per_s;
    double write_timeout_s; /* for a client that reads nothing */
} HttpLimits;

typedef struct HttpEnding {
    int status;             /* 0 if no answer was begun */
    const char *error_code; /* or NULL */
    bool is_cut_off;        /* the connection ended before the answer did */
    void *observer;         /* its context, or NULL */
    const Buffer *notes;    /* of a request whose client left before this process could resume it; or NULL */
} HttpEnding;

typedef struct HttpHandlers {
    /* A head has arrived. Answering here refuses the request before its body is read. `credential` is the
     * bearer token or X-Api-Key, or "". */
    void (*screen)(void *context, HttpConnection *connection, const char *credential);
    /* A whole request has arrived. */
    void (*handle)(void *context, HttpConnection *connection);
    /* An earlier process had a whole request, and may have begun to stream its answer. */
    void (*resume)(void *context, HttpConnection *connection, const Buffer *notes);
    /* Must answer a request that breaks the protocol or a limit. */
    void (*refuse)(void *context, HttpConnection *connection, int status, const char *reason);
    /* Optional. Hears once of each request that ends, while its head and marks are still there. It is the
     * only function that answering calls back. */
    void (*account)(void *context, HttpConnection *connection, const HttpEnding *ending);
    void *context;
} HttpHandlers;

typedef struct HttpOptions {
    struct ev_loop *loop;
    Progress *progress; /* ticks for each connection served */
    HttpLimits limits;
    const char *cors_origins; /* between commas; "*" is any, and NULL none */
    HttpHandlers handlers;
    HttpKeeper keeper;
} HttpOptions;

HttpServer *http_server_new(const HttpOptions *options);
/* Lets go of the kept connections without ending them, for the next process. Their observers hear `gone`. */
void http_server_leave_kept(HttpServer *server);
/* Closes every connection and listener. */
void http_server_free(HttpServer *server);
/* Takes over a listening socket. */
void http_server_listen(HttpServer *server, int socket);
/* New clients wait in the listeners from now on. */
void http_server_stop_accepting(HttpServer *server);
/* Takes over a connection that an earlier process kept, and its record. False if it had to be closed: the
 * client has left, or there is no knowing how much it was sent. */
bool http_server_adopt(HttpServer *server, int socket, HttpRecord *record, const HttpState *state,
                       const Buffer tracks[TRACK_COUNT]);
/* Commits and writes now, instead of later in the turn. May call observers. */
void http_server_flush(HttpServer *server);
/* For a process that is ending: answers the requests that are half received and not kept, or all of them. */
void http_server_refuse_partial(HttpServer *server, bool kept_too, const char *reason);

typedef struct HttpLoad {
    size_t connections;
    size_t held_bytes; /* of the budget */
    uint64_t refusals; /* by the budget, so far */
    size_t unkept;     /* requests that have been reported as such and are not over */
    uint64_t ever_unkept;
} HttpLoad;

HttpLoad http_server_load(const HttpServer *server);
/* Whether any request is half received, unanswered or not yet written out. */
bool http_server_is_busy(const HttpServer *server);
