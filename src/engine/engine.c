/* The engine thread. Each turn it takes the loop's orders, publishes the steps that every rank has finished,
 * and plans new ones so that the ranks always have the next in hand. It alone decides what runs. */
#include <stdlib.h>
#include <string.h>

#include "team.h"

typedef enum OrderKind {
    ORDER_SUBMIT,
    ORDER_CANCEL,
    ORDER_DRILL,
} OrderKind;

typedef struct Order {
    OrderKind kind;
    Job job; /* a copy; to cancel, only its id is set */
    Drill drill;
} Order;

typedef struct OrderList {
    Order *orders;
    size_t count;
    size_t capacity;
} OrderList;

struct Engine {
    Team team;
    pthread_t startup_thread;
    pthread_t thread; /* exists once the state has been ENGINE_READY */

    pthread_mutex_t mutex; /* for this group, which the loop shares */
    EngineState state;
    Error start_error;
    OrderList inbox;
    EventList outbox;
    EngineLoad load;

    /* The engine thread's own. */
    Scheduler *scheduler;
    FlightRecord *flight;
    FlightRecord unkept_flight;
    EventList events; /* of the step being collected */
    uint64_t steps;
    uint64_t collected; /* tasks whose results have been taken */
    double last_heard;  /* when the ranks last finished one */
    bool has_drill, has_poison;
    Drill drill, poison;
};

static void take_orders(Engine *engine) {
    pthread_mutex_lock(&engine->mutex);
    OrderList list = engine->inbox;
    engine->inbox = (OrderList){0};
    pthread_mutex_unlock(&engine->mutex);

    for (size_t i = 0; i < list.count; i++) {
        const Order *order = &list.orders[i];
        progress_tick(supervisor_engine_progress(
            engine->team.options.supervisor)); /* a resumed job replays its tokens */
        if (order->kind == ORDER_SUBMIT) {
            scheduler_add(engine->scheduler, order->job);
        } else if (order->kind == ORDER_CANCEL) {
            scheduler_cancel(engine->scheduler, order->job.id);
        } else if (order->drill.kind == DRILL_POISON) {
            engine->poison = order->drill;
            engine->has_poison = true;
        } else {
            engine->drill = order->drill;
            engine->has_drill = true;
        }
    }
    free(list.orders);
}

/* Logits that are not finite are the request's own doing only if a known-good step still works. */
static bool devices_are_sound(Team *team, const Task *task) {
    bool finite = true;
    for (int i = 0; i < task->step->sample_count; i++)
        finite &= task->results[0][i].token.id != NO_TOKEN;
    if (finite)
        return true;
    Error error;
    if (!team_do(team, probe_forward, NULL, &error))
        fault_raise(team->fault, FAULT_BAD_RESULT, NO_RANK,
                    "logits are not finite, even for a known-good step");
    doorbell_ring(&team->doorbell); /* that wait may have taken a ring that was meant for the next turn */
    return !fault_is_raised(team->fault);
}

/* Writes the logit edits of a task that is now the oldest step, since every token before it is known. */
static void edit_logits(Engine *engine, uint64_t number) {
    Team *team = &engine->team;
    Task *task = team_task(team, number);
    if (number == team->posted || !atomic_load(&task->edits_pending))
        return;
    /* The ranks are waiting for this, so its progress counts as theirs. */
    scheduler_edit_logits(engine->scheduler, task->step, task->edits, team->ranks[0].progress);
    if (team->is_relaying)
        relay_edits(team, number);
    atomic_store(&task->edits_pending, false);
    team_wake_ranks(team);
}

static void publish_events(Engine *engine) {
    pthread_mutex_lock(&engine->mutex);
    for (size_t i = 0; i < engine->events.count; i++)
        event_list_append(&engine->outbox, &engine->events.events[i]);
    pthread_mutex_unlock(&engine->mutex);
}

/* Returns whether there is news for the loop. */
static bool collect_steps(Engine *engine) {
    Team *team = &engine->team;
    bool news = false;
    for (; engine->collected < team_finished(team); engine->collected++) {
        const Task *task = team_task(team, engine->collected);
        engine->last_heard = clock_seconds();
        if (task->kind != TASK_STEP)
            continue;
        if (!team_agrees(team, task) || (team->is_relaying && !relay_agrees(team, engine->collected)))
            break;
        engine->events.count = 0;
        scheduler_finish(engine->scheduler, task->results[0], &engine->events);
        edit_logits(engine, engine->collected + 1); /* before any probe, which would wait behind that step */
        if (!devices_are_sound(team, task))
            break;

        atomic_fetch_add(&engine->flight->finished, 1);
        engine->steps++;
        publish_events(engine);
        news |= engine->events.count > 0;
    }
    return news;
}

static const Drill *drill_for(Engine *engine, StepContents contents) {
    if (engine->has_poison && contents.holds_token)
        return &engine->poison;
    DrillPhase phase = engine->drill.phase;
    bool due = phase == PHASE_ANY || (phase == PHASE_PREFILL ? contents.prefills : contents.decodes);
    if (!engine->has_drill || !due)
        return NULL;
    engine->has_drill = false;
    return &engine->drill;
}

static void plan_steps(Engine *engine) {
    Team *team = &engine->team;
    FlightRecord *flight = engine->flight;
    while (team->posted - engine->collected < STEPS_IN_FLIGHT && !fault_is_raised(team->fault)) {
        Step *step = team_task(team, team->posted)->step;
        size_t entry = atomic_load(&flight->begun) % STEPS_IN_FLIGHT;
        if (!scheduler_plan(engine->scheduler, step, flight->steps[entry].ids))
            return;
        flight->steps[entry].count = step->sequence_count;
        atomic_fetch_add(&flight->begun, 1);

        StepContents contents = {0};
        if (engine->has_drill || engine->has_poison)
            contents = scheduler_last_step(engine->scheduler, engine->poison.token);
        team_post(team, TASK_STEP, drill_for(engine, contents));
        edit_logits(engine, engine->collected);
    }
}

/* A device that fails while idle is found now, not by the next request. Returns how long the engine may
 * sleep. */
static double probe_if_idle(Engine *engine) {
    Team *team = &engine->team;
    double interval = team->options.config->watchdog.probe_interval_s;
    double remaining = engine->last_heard + interval - clock_seconds();
    if (team->posted > engine->collected)
        return interval;
    if (remaining > 0)
        return remaining;
    Error error;
    if (!team_do(team, probe_collective, drill_for(engine, (StepContents){0}), &error))
        fault_raise(team->fault, FAULT_DEVICE, NO_RANK, "an idle probe failed: %s", error.message);
    return 0;
}

static void publish_load(Engine *engine) {
    SchedulerLoad load = scheduler_load(engine->scheduler);
    pthread_mutex_lock(&engine->mutex);
    engine->load = (EngineLoad){
        .context = engine->team.context,
        .rank_count = team_group_size(&engine->team),
        .running = load.running,
        .waiting = load.waiting,
        .pages_used = load.pages_used,
        .page_count = engine->team.page_count,
        .preemptions = load.preemptions,
        .prefix_queries = load.prefix_queries,
        .prefix_hits = load.prefix_hits,
        .steps = engine->steps,
    };
    pthread_mutex_unlock(&engine->mutex);
}

static void *run_engine(void *argument) {
    Engine *engine = argument;
    Team *team = &engine->team;
    Progress *progress = supervisor_engine_progress(team->options.supervisor);
    while (!atomic_load(&team->stopping) && !fault_is_raised(team->fault)) {
        atomic_fetch_add(&progress->begun, 1);
        take_orders(engine);
        bool news = collect_steps(engine);
        plan_steps(engine);
        publish_load(engine);
        if (news)
            team->options.wake(team->options.wake_context);
        double pause = probe_if_idle(engine);
        atomic_fetch_add(&progress->finished, 1);
        doorbell_wait(&team->doorbell, pause);
    }
    /* The ranks cannot stop while a step of theirs waits for its logit edits. */
    while (engine->collected < team->posted && !fault_is_raised(team->fault)) {
        collect_steps(engine);
        doorbell_wait(&team->doorbell, 0.001);
    }
    return NULL;
}

static void *run_follower(void *argument) {
    relay_follow(&((Engine *)argument)->team);
    return NULL;
}

static bool start_engine(Engine *engine, Error *error) {
    Team *team = &engine->team;
    engine->scheduler = scheduler_new(plan_scheduler(team));
    engine->collected = team->posted;
    engine->last_heard = clock_seconds();
    engine->flight = team->options.flight ?: &engine->unkept_flight;
    atomic_store(&engine->flight->finished, atomic_load(&engine->flight->begun));
    publish_load(engine);
    bool follows = team->options.config->cluster.host > 0;
    team->is_relaying = team->options.cluster && !follows;
    if (team->options.cluster)
        cluster_serve(team->options.cluster, team->posted);
    return thread_start(&engine->thread, "engine", follows ? run_follower : run_engine, engine, error);
}

/* Start-up has a thread of its own because it asks the backend for its devices, which the engine never does.
 */
static void *run_startup(void *argument) {
    Engine *engine = argument;
    Team *team = &engine->team;
    Progress *progress = supervisor_engine_progress(team->options.supervisor);
    Error error = {0};
    atomic_fetch_add(&progress->begun, 1);
    bool ready = startup_run(team, &error) && start_engine(engine, &error);
    if (!ready)
        hosts_linger(team, &error);
    atomic_fetch_add(&progress->finished, 1);
    if (!ready && fault_is_raised(team->fault))
        return NULL;

    pthread_mutex_lock(&engine->mutex);
    engine->state = ready ? ENGINE_READY : ENGINE_FAILED;
    engine->start_error = error;
    pthread_mutex_unlock(&engine->mutex);
    team->options.wake(team->options.wake_context);
    return NULL;
}

Engine *engine_start(const EngineOptions *options, Error *error) {
    Engine *engine = allocate(1, sizeof *engine);
    pthread_mutex_init(&engine->mutex, NULL);
    team_init(&engine->team, options);
    if (!thread_start(&engine->startup_thread, "start-up", run_startup, engine, error))
        return NULL; /* not freed: the watchdog has its address */
    return engine;
}

void engine_stop(Engine *engine) {
    atomic_store(&engine->team.stopping, true);
    pthread_join(engine->startup_thread, NULL);
    doorbell_ring(&engine->team.doorbell);
    if (engine->state == ENGINE_READY)
        pthread_join(engine->thread, NULL);
    engine->team.is_relaying = false;
    if (engine->team.options.cluster)
        cluster_leave(engine->team.options.cluster,
                      engine->state == ENGINE_FAILED ? engine->start_error.message : "it is stopping");
    team_stop_ranks(&engine->team);
}

void engine_free(Engine *engine) {
    if (!engine)
        return;
    team_destroy(&engine->team);
    scheduler_free(engine->scheduler);
    for (size_t i = 0; i < engine->inbox.count; i++)
        job_free(&engine->inbox.orders[i].job);
    free(engine->inbox.orders);
    free(engine->events.events);
    free(engine->outbox.events);
    free(engine);
}

bool engine_check(const Config *config, const Checkpoint *checkpoint, Supervisor *supervisor, Buffer *report,
                  Error *error) {
    AUTO_FREE Team *team = allocate(1, sizeof *team);
    team_init(team, &(EngineOptions){.config = config, .checkpoint = checkpoint, .supervisor = supervisor});
    bool fits = (config->cluster.hosts == 1 || cluster_check(config, error)) && startup_prepare(team, error);
    if (fits)
        plan_describe(team, report);
    team_stop_ranks(team);
    supervisor_stop(supervisor);
    team_destroy(team);
    return fits;
}

EngineState engine_state(Engine *engine, Error *error) {
    pthread_mutex_lock(&engine->mutex);
    EngineState state = engine->state;
    if (state == ENGINE_FAILED)
        *error = engine->start_error;
    pthread_mutex_unlock(&engine->mutex);
    return state;
}

EngineLoad engine_load(Engine *engine) {
    pthread_mutex_lock(&engine->mutex);
    EngineLoad load = engine->load;
    pthread_mutex_unlock(&engine->mutex);
    return load;
}

static void send_order(Engine *engine, Order order) {
    OrderList *inbox = &engine->inbox;
    pthread_mutex_lock(&engine->mutex);
    inbox->orders = array_reserve(inbox->orders, &inbox->capacity, inbox->count + 1, sizeof order);
    inbox->orders[inbox->count++] = order;
    pthread_mutex_unlock(&engine->mutex);
    doorbell_ring(&engine->team.doorbell);
}

void engine_submit(Engine *engine, const Job *job) {
    send_order(engine, (Order){.kind = ORDER_SUBMIT, .job = job_copy(job)});
}

void engine_cancel(Engine *engine, uint64_t id) {
    send_order(engine, (Order){.kind = ORDER_CANCEL, .job.id = id});
}

void engine_drill(Engine *engine, const Drill *drill) {
    send_order(engine, (Order){.kind = ORDER_DRILL, .drill = *drill});
}

void engine_take_events(Engine *engine, EventList *list) {
    list->count = 0;
    pthread_mutex_lock(&engine->mutex);
    EventList taken = engine->outbox;
    engine->outbox = *list;
    pthread_mutex_unlock(&engine->mutex);
    *list = taken;
}
