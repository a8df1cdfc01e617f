/* The engine thread. Each turn it takes the loop's commands, publishes the steps that every rank has
 * finished, and plans new ones so that the ranks always have the next in hand. It alone decides what runs. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/mask_pool.h"
#include "engine/relay.h"
#include "engine/stamps.h"
#include "engine/start/startup.h"

/* The bounds of a step's wait for its masks. One mask is at most about 20 ms of work. */
static const double MIN_MASK_WAIT_S = 0.001, MAX_MASK_WAIT_S = 0.025;

typedef enum CommandKind {
    COMMAND_SUBMIT,
    COMMAND_CANCEL,
    COMMAND_DRILL,
} CommandKind;

typedef struct Command {
    CommandKind kind;
    Job job; /* a copy; to cancel, only its id is set */
    Drill drill;
} Command;

typedef struct CommandList {
    Command *commands;
    size_t count;
    size_t capacity;
} CommandList;

struct Engine {
    RankPool pool;
    Startup *startup;
    pthread_t startup_thread;
    pthread_t thread; /* exists once the state has been ENGINE_READY */

    pthread_mutex_t mutex; /* for this group, which the loop shares */
    EngineState state;
    Error start_error;
    CommandList inbox;
    EventList outbox;
    EngineLoad load;

    /* The engine thread's own. */
    Capacity capacity;
    MaskPool *masks;
    Scheduler *scheduler;
    PageLog *page_log; /* NULL unless the cache outlives the process */
    FlightRecord *flight;
    FlightRecord unkept_flight;
    EventList events; /* of the step being collected */
    uint64_t steps;
    uint64_t collected; /* tasks whose results have been taken */
    double last_heard;  /* when the ranks last finished one */
    double busy_since;  /* when they began the oldest step in flight */
    double step_s;      /* how long the last step took them */
    bool has_news;      /* for the loop, which has not been woken yet */
    bool has_drill, has_poison;
    Drill drill, poison;
};

static void take_commands(Engine *engine) {
    pthread_mutex_lock(&engine->mutex);
    CommandList list = engine->inbox;
    engine->inbox = (CommandList){0};
    pthread_mutex_unlock(&engine->mutex);

    for (size_t i = 0; i < list.count; i++) {
        const Command *command = &list.commands[i];
        /* A job with penalties goes through all its tokens. */
        progress_tick(supervisor_engine_progress(engine->pool.options.supervisor));
        if (command->kind == COMMAND_SUBMIT) {
            scheduler_add(engine->scheduler, command->job);
        } else if (command->kind == COMMAND_CANCEL) {
            scheduler_cancel(engine->scheduler, command->job.id);
        } else if (command->drill.kind == DRILL_POISON) {
            engine->poison = command->drill;
            engine->has_poison = true;
        } else {
            engine->drill = command->drill;
            engine->has_drill = true;
        }
    }
    free(list.commands);
}

/* Shows the loop the load, and wakes it if there are events. */
static void publish(Engine *engine) {
    SchedulerLoad load = scheduler_load(engine->scheduler);
    const Capacity *capacity = &engine->capacity;
    int page_count = (int)(capacity->scheduler.blocks * capacity->pages_per_block);
    pthread_mutex_lock(&engine->mutex);
    engine->load = (EngineLoad){
        .context = capacity->context,
        .rank_count = rank_pool_group_size(&engine->pool),
        .device_kind = engine->pool.devices.names[0].kind,
        .device_bytes = capacity->device_bytes,
        .tower = capacity->scheduler.encoder.tower,
        .why_no_tower = capacity->why_no_tower,
        .running = load.running,
        .waiting = load.waiting,
        .pages_used = MIN((int)lround(load.blocks_used * capacity->pages_per_block), page_count),
        .page_count = page_count,
        .preemptions = load.preemptions,
        .prefix_queries = load.prefix_queries,
        .prefix_hits = load.prefix_hits,
        .drafted = load.drafted,
        .accepted = load.accepted,
        .steps = engine->steps,
    };
    pthread_mutex_unlock(&engine->mutex);
    if (engine->has_news)
        engine->pool.options.wake(engine->pool.options.wake_context);
    engine->has_news = false;
}

/* Only sampling needs the masks, so a wait costs nothing while the ranks still run the step's layers. A
 * longer one is for a sequence that delays nobody else. */
static void wait_for_masks(Engine *engine, const Step *step) {
    if (scheduler_has_masks(engine->scheduler, step))
        return;
    publish(engine);
    SchedulerLoad load = scheduler_load(engine->scheduler);
    double patience = load.running + load.waiting > 1 ? 0.75 * engine->step_s : MAX_MASK_WAIT_S;
    double deadline = clock_seconds() + fmin(fmax(patience, MIN_MASK_WAIT_S), MAX_MASK_WAIT_S);
    for (double now; (now = clock_seconds()) < deadline && !scheduler_has_masks(engine->scheduler, step);)
        doorbell_wait(&engine->pool.doorbell, deadline - now);
    doorbell_ring(
        &engine->pool.doorbell); /* that wait may have taken a ring that was meant for the next turn */
}

/* Writes the logit edits of a task that is now the oldest step, since every token before it is known. */
static void edit_logits(Engine *engine, uint64_t number) {
    RankPool *pool = &engine->pool;
    Task *task = rank_pool_task(pool, number);
    if (number == pool->posted || !atomic_load(&task->edits_pending))
        return;
    wait_for_masks(engine, task->step);
    scheduler_edit_logits(engine->scheduler, task->step, task->edits);
    if (pool->is_relaying)
        relay_edits(pool, number);
    atomic_store(&task->edits_pending, false);
    rank_pool_wake(pool);
}

/* Of the step being collected. Logits that are not finite are the request's own doing only if a known-good
 * step still works. */
static bool devices_are_sound(Engine *engine, const Task *task) {
    RankPool *pool = &engine->pool;
    bool finite = true;
    for (int i = 0; i < task->step->sample_count; i++)
        finite &= task->results[0][i].token.id != NO_TOKEN;
    if (finite)
        return true;
    edit_logits(engine, engine->collected + 1); /* the probe would wait behind that step */
    Error error;
    if (!rank_pool_call(pool, probe_forward, NULL, NULL, &error))
        fault_raise(pool->fault, FAULT_BAD_RESULT, NO_RANK,
                    "logits are not finite, even for a known-good step");
    doorbell_ring(&pool->doorbell); /* as in wait_for_masks() */
    return !fault_is_raised(pool->fault);
}

static void send_events(Engine *engine) {
    pthread_mutex_lock(&engine->mutex);
    for (size_t i = 0; i < engine->events.count; i++)
        event_list_append(&engine->outbox, &engine->events.events[i]);
    pthread_mutex_unlock(&engine->mutex);
    engine->has_news |= engine->events.count > 0;
}

static void collect_steps(Engine *engine) {
    RankPool *pool = &engine->pool;
    for (; engine->collected < rank_pool_finished(pool); engine->collected++) {
        const Task *task = rank_pool_task(pool, engine->collected);
        engine->last_heard = clock_seconds();
        if (task->kind != TASK_STEP)
            continue;
        engine->step_s = engine->last_heard - engine->busy_since;
        engine->busy_since = engine->last_heard;
        if (!rank_pool_agrees(pool, task) || (pool->is_relaying && !relay_agrees(pool, engine->collected)))
            break;
        engine->events.count = 0;
        scheduler_finish(engine->scheduler, task->results[0], &engine->events);
        if (!devices_are_sound(engine, task))
            break;

        if (engine->page_log)
            page_log_confirm(engine->page_log, &task->units);
        atomic_fetch_add(&engine->flight->finished, 1);
        engine->steps++;
        send_events(engine);
        edit_logits(engine, engine->collected + 1);
    }
}

static bool is_in_phase(StepContents contents, DrillPhase phase) {
    return phase == PHASE_ANY || (phase == PHASE_PREFILL ? contents.prefills : contents.decodes);
}

static const Drill *drill_for(Engine *engine, StepContents contents) {
    if (engine->has_poison && contents.holds_token && is_in_phase(contents, engine->poison.phase))
        return &engine->poison;
    if (!engine->has_drill || !is_in_phase(contents, engine->drill.phase))
        return NULL;
    engine->has_drill = false;
    return &engine->drill;
}

static void plan_steps(Engine *engine) {
    RankPool *pool = &engine->pool;
    FlightRecord *flight = engine->flight;
    while (pool->posted - engine->collected < STEPS_IN_FLIGHT && !fault_is_raised(pool->fault)) {
        Step *step = rank_pool_task(pool, pool->posted)->step;
        size_t entry = atomic_load(&flight->begun) % STEPS_IN_FLIGHT;
        scheduler_set_time(engine->scheduler, clock_seconds());
        if (!scheduler_plan(engine->scheduler, step, flight->steps[entry].ids))
            return;
        flight->steps[entry].count = step->sequence_count + step->encoding.adds_job;
        atomic_fetch_add(&flight->begun, 1);
        if (engine->page_log)
            page_log_take_due(engine->page_log, &rank_pool_task(pool, pool->posted)->units);

        StepContents contents = {0};
        if (engine->has_drill || engine->has_poison)
            contents = scheduler_last_step(engine->scheduler, engine->poison.token);
        if (pool->posted == engine->collected)
            engine->busy_since = clock_seconds();
        rank_pool_post(pool, TASK_STEP, drill_for(engine, contents));
        edit_logits(engine, engine->collected);
    }
}

/* Does one short piece of the work that no request should wait for. False if there was none. */
static bool catch_up_if_idle(Engine *engine) {
    RankPool *pool = &engine->pool;
    if (pool->posted > engine->collected || fault_is_raised(pool->fault))
        return false;
    if (engine->page_log && stamps_flush(pool, engine->page_log))
        return true;
    if (graphs_are_complete(&pool->ranks[0]))
        return false;
    Error error;
    if (!rank_pool_call(pool, graphs_capture_one, NULL, NULL, &error))
        fault_raise(pool->fault, FAULT_DEVICE, NO_RANK, "%s", error.message);
    return true;
}

/* A device that fails while idle is found now, not by the next request. Returns how long the engine may
 * sleep. */
static double probe_if_idle(Engine *engine) {
    RankPool *pool = &engine->pool;
    double interval = pool->options.config->watchdog.probe_interval_s;
    double remaining = engine->last_heard + interval - clock_seconds();
    if (pool->posted > engine->collected)
        return interval;
    if (remaining > 0)
        return remaining;
    Error error;
    if (!rank_pool_call(pool, probe_collective, NULL, drill_for(engine, (StepContents){0}), &error))
        fault_raise(pool->fault, FAULT_DEVICE, NO_RANK, "an idle probe failed: %s", error.message);
    return 0;
}

static void *run_engine(void *argument) {
    Engine *engine = argument;
    RankPool *pool = &engine->pool;
    Progress *progress = supervisor_engine_progress(pool->options.supervisor);
    if (engine->page_log)
        stamps_restore(pool, engine->page_log);
    while (!atomic_load(&pool->stopping) && !fault_is_raised(pool->fault)) {
        atomic_fetch_add(&progress->begun, 1);
        take_commands(engine);
        collect_steps(engine);
        plan_steps(engine);
        publish(engine);
        double pause = catch_up_if_idle(engine) ? 0 : probe_if_idle(engine);
        atomic_fetch_add(&progress->finished, 1);
        doorbell_wait(&pool->doorbell, pause);
    }
    /* The ranks cannot stop while a step of theirs waits for its logit edits. */
    while (engine->collected < pool->posted && !fault_is_raised(pool->fault)) {
        collect_steps(engine);
        doorbell_wait(&pool->doorbell, 0.001);
    }
    return NULL;
}

static void *run_follower(void *argument) {
    relay_follow(&((Engine *)argument)->pool);
    return NULL;
}

static void ring(void *doorbell) {
    doorbell_ring(doorbell);
}

static bool start_engine(Engine *engine, Error *error) {
    RankPool *pool = &engine->pool;
    engine->masks = mask_pool_new(engine->capacity.scheduler.vocabulary, &pool->doorbell, error);
    if (!engine->masks)
        return false;
    EncoderLimits *encoder = &engine->capacity.scheduler.encoder;
    encoder->loader =
        encoder->tower ? picture_loader_new(ring, &pool->doorbell, pool->options.decoding, error) : NULL;
    if (encoder->tower && !encoder->loader)
        return false;
    engine->scheduler = scheduler_new(engine->capacity.scheduler, mask_pool_maker(engine->masks));
    if (pool->page_log)
        engine->page_log = page_log_open(engine->scheduler, pool->page_log);
    engine->collected = pool->posted;
    engine->last_heard = clock_seconds();
    engine->flight = pool->options.flight ?: &engine->unkept_flight;
    atomic_store(&engine->flight->finished, atomic_load(&engine->flight->begun));
    publish(engine);
    bool follows = pool->options.config->cluster.host > 0;
    pool->is_relaying = pool->options.cluster && !follows;
    if (pool->options.cluster)
        cluster_serve(pool->options.cluster, pool->posted);
    return thread_start(&engine->thread, "engine", follows ? run_follower : run_engine, engine, error);
}

/* Start-up has a thread of its own because it asks the backend for its devices, which the engine never does.
 */
static void *run_startup(void *argument) {
    Engine *engine = argument;
    RankPool *pool = &engine->pool;
    Progress *progress = supervisor_engine_progress(pool->options.supervisor);
    Error error = {0};
    atomic_fetch_add(&progress->begun, 1);
    bool ready = startup_run(engine->startup, &engine->capacity, &error) && start_engine(engine, &error);
    if (!ready)
        startup_linger(engine->startup, &error);
    atomic_fetch_add(&progress->finished, 1);
    if (!ready && fault_is_raised(pool->fault))
        return NULL;

    pthread_mutex_lock(&engine->mutex);
    engine->state = ready ? ENGINE_READY : ENGINE_FAILED;
    engine->start_error = error;
    pthread_mutex_unlock(&engine->mutex);
    pool->options.wake(pool->options.wake_context);
    return NULL;
}

Engine *engine_start(const EngineOptions *options, Error *error) {
    Engine *engine = allocate(1, sizeof *engine);
    pthread_mutex_init(&engine->mutex, NULL);
    rank_pool_init(&engine->pool, options);
    engine->startup = startup_new(&engine->pool);
    if (!thread_start(&engine->startup_thread, "start-up", run_startup, engine, error))
        return NULL; /* not freed: the watchdog has its address */
    return engine;
}

void engine_stop(Engine *engine) {
    atomic_store(&engine->pool.stopping, true);
    pthread_join(engine->startup_thread, NULL);
    doorbell_ring(&engine->pool.doorbell);
    if (engine->state == ENGINE_READY)
        pthread_join(engine->thread, NULL);
    engine->pool.is_relaying = false;
    if (engine->pool.options.cluster)
        cluster_leave(engine->pool.options.cluster,
                      engine->state == ENGINE_FAILED ? engine->start_error.message : "it is stopping");
    rank_pool_stop(&engine->pool);
}

void engine_free(Engine *engine) {
    if (!engine)
        return;
    picture_loader_free(engine->capacity.scheduler.encoder.loader);
    rank_pool_destroy(&engine->pool);
    startup_free(engine->startup);
    scheduler_free(engine->scheduler);
    page_log_free(engine->page_log);
    mask_pool_free(engine->masks);
    for (size_t i = 0; i < engine->inbox.count; i++)
        job_free(&engine->inbox.commands[i].job);
    free(engine->inbox.commands);
    free(engine->events.events);
    free(engine->outbox.events);
    free(engine);
}

bool engine_check(const Config *config, const Checkpoint *checkpoint, Supervisor *supervisor, Buffer *report,
                  FILE *links, Error *error) {
    AUTO_FREE RankPool *pool = allocate(1, sizeof *pool);
    rank_pool_init(pool,
                   &(EngineOptions){.config = config, .checkpoint = checkpoint, .supervisor = supervisor});
    Startup *startup = startup_new(pool);
    bool fits = (config->cluster.hosts == 1 || cluster_check(config, error)) &&
                (links ? startup_check_links(startup, links, error) : startup_check(startup, report, error));
    rank_pool_stop(pool);
    supervisor_stop(supervisor);
    rank_pool_destroy(pool);
    startup_free(startup);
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

static void send_command(Engine *engine, Command command) {
    CommandList *inbox = &engine->inbox;
    pthread_mutex_lock(&engine->mutex);
    inbox->commands = array_reserve(inbox->commands, &inbox->capacity, inbox->count + 1, sizeof command);
    inbox->commands[inbox->count++] = command;
    pthread_mutex_unlock(&engine->mutex);
    doorbell_ring(&engine->pool.doorbell);
}

void engine_submit(Engine *engine, const Job *job) {
    send_command(engine, (Command){.kind = COMMAND_SUBMIT, .job = job_copy(job)});
}

void engine_cancel(Engine *engine, uint64_t id) {
    send_command(engine, (Command){.kind = COMMAND_CANCEL, .job.id = id});
}

void engine_drill(Engine *engine, const Drill *drill) {
    send_command(engine, (Command){.kind = COMMAND_DRILL, .drill = *drill});
}

void engine_take_events(Engine *engine, EventList *list) {
    list->count = 0;
    pthread_mutex_lock(&engine->mutex);
    EventList taken = engine->outbox;
    engine->outbox = *list;
    pthread_mutex_unlock(&engine->mutex);
    *list = taken;
}
