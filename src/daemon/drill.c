/* /admin/drill. A drill only causes its fault; finding it is left to the ordinary code. */
#include <unistd.h>

#include "api/fields.h"
#include "api/respond.h"
#include "daemon/server.h"

enum {
    MAX_DRILL_BYTES =
        4096, /* small enough to parse on the loop, so a drill works while the workers are busy */
    /* The drills that are not the engine's. */
    DRILL_LOOP_HANG = DRILL_POISON + 1,
    DRILL_WATCHDOG_HANG,
};

static const char *const fault_names[] = {
    [DRILL_WEDGE] = "wedge",
    [DRILL_ABORT_HANG] = "abort-hang",
    [DRILL_ASYNC_ERROR] = "async-error",
    [DRILL_DEVICE_FAULT] = "device-fault",
    [DRILL_POISON] = "poison",
    [DRILL_LOOP_HANG] = "loop-hang",
    [DRILL_WATCHDOG_HANG] = "watchdog-hang",
};

static const char *const phase_names[] = {
    [PHASE_ANY] = "any", [PHASE_PREFILL] = "prefill", [PHASE_DECODE] = "decode"};

typedef struct Order {
    int fault;
    int phase;
    int rank;
    int token;
} Order;

static bool read_order(Server *server, const Buffer *body, Order *order, Problem *problem) {
    if (server->state != SERVER_READY && server->state != SERVER_DRAINING)
        return reject(problem, PROBLEM_UNAVAILABLE, "", "drills need a daemon that is serving");
    if (body->length > MAX_DRILL_BYTES)
        return reject(problem, PROBLEM_BODY_TOO_LARGE, "", "a drill has at most %d bytes", MAX_DRILL_BYTES);
    *order = (Order){.fault = -1, .phase = PHASE_ANY, .token = NO_TOKEN};
    int last_rank = engine_load(server->engine).rank_count - 1;
    json_auto_t *document = fields_parse(body, problem);
    if (!document ||
        !field_choice(document, "fault", fault_names, COUNT_OF(fault_names), &order->fault, problem) ||
        !field_choice(document, "phase", phase_names, COUNT_OF(phase_names), &order->phase, problem) ||
        !field_integer(document, "rank", 0, last_rank, &order->rank, problem) ||
        !field_integer(document, "token", 0, server->api.model.vocabulary - 1, &order->token, problem))
        return false;
    if (order->fault < 0)
        return reject(problem, PROBLEM_INVALID, "fault", "fault is required");
    if (order->fault == DRILL_POISON && order->token == NO_TOKEN)
        return reject(problem, PROBLEM_INVALID, "token", "the poison drill needs a token");
    return true;
}

static void hang(struct ev_loop *loop, ev_timer *timer, int events) {
    (void)loop, (void)timer, (void)events;
    for (;;)
        pause();
}

void drill_reach_phase(void *context, DrillPhase phase) {
    Server *server = context;
    if (!server->own_drill.is_waiting || server->own_drill.phase != phase)
        return;
    server->own_drill.is_waiting = false;
    if (server->own_drill.fault == DRILL_WATCHDOG_HANG) {
        supervisor_drill_watchdog_hang(server->supervisor);
        return;
    }
    ev_timer_stop(server->loop, &server->hang);
    ev_timer_init(&server->hang, hang, 0, 0);
    ev_timer_start(server->loop, &server->hang);
}

static void carry_out(Server *server, const Order *order) {
    if (order->fault == DRILL_LOOP_HANG || order->fault == DRILL_WATCHDOG_HANG) {
        server->own_drill.is_waiting = true;
        server->own_drill.fault = order->fault;
        server->own_drill.phase = (DrillPhase)order->phase;
        drill_reach_phase(server, PHASE_ANY);
    } else {
        const Drill drill = {(DrillKind)order->fault, (DrillPhase)order->phase, order->rank, order->token};
        if (drill.kind == DRILL_POISON)
            quarantine_keep_drill(server->quarantine, &drill);
        engine_drill(server->engine, &drill);
    }
}

void drill_order(void *context, HttpConnection *connection) {
    Server *server = context;
    AUTO_BUFFER body = http_take_body(connection);
    Order order;
    Problem problem;
    if (!read_order(server, &body, &order, &problem)) {
        respond_problem(connection, &problem);
        return;
    }
    log_warning("drill: %s on rank %d", fault_names[order.fault], order.rank);
    json_auto_t *accepted = json_pack("{s:s, s:i, s:s}", "fault", fault_names[order.fault], "rank",
                                      order.rank, "phase", phase_names[order.phase]);
    respond_json(connection, 202, accepted);
    carry_out(server, &order);
}
