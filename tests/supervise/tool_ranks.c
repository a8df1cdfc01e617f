/* The real watchdog, lock and transports around ranks that only exchange numbers, and check them.
 *
 *   tool_ranks KEY=VALUE...
 *
 * The keys are the configuration's. With cuda devices the ranks use the NCCL wrapper in the library that
 * $NCCL_TRANSPORT names. The main thread plays the loop: it obeys one of `commands` for each line of
 * standard input, answers with one line, and stops in order at the end of the input. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tpd/supervise.h"

typedef struct Rank {
    pthread_t thread;
    Comm *comm;
    Progress *progress;
    atomic_bool is_wedged;
    bool has_failed;
    Error error;
    /* Like a device's memory, these outlive the thread: a collective that was given up may yet finish. */
    float votes, own, all[MAX_RANKS];
} Rank;

static Config config;
static Supervisor *supervisor;
static Rank ranks[MAX_RANKS];
static atomic_bool should_stop;

static _Noreturn void hang(void) {
    for (;;)
        pause();
}

static _Noreturn void give_up(const Error *error) {
    log_error("%s", error->message);
    supervisor_stop(supervisor);
    _exit(error_exit_code(error));
}

/* ---- Ranks */

static bool exchange(Rank *rank, float *value, float *gathered) {
    rank->progress->entered++;
    bool is_done = gathered ? comm_all_gather(rank->comm, value, gathered, 1, TYPE_F32, NULL, &rank->error)
                            : comm_all_reduce(rank->comm, value, 1, TYPE_F32, NULL, &rank->error);
    if (!is_done) {
        fault_raise(supervisor_fault(supervisor), FAULT_COMM_ERROR, comm_rank(rank->comm), "%s",
                    rank->error.message);
        return false;
    }
    rank->progress->left++;
    return true;
}

/* Returns whether to go on. The ranks agree to stop through the sum, so none is left waiting. */
static bool step(Rank *rank) {
    int index = comm_rank(rank->comm);
    rank->progress->begun++;
    while (rank->is_wedged)
        pause();
    rank->votes = should_stop;
    rank->own = (float)(rank->progress->finished % 1000 + index);
    if (!exchange(rank, &rank->votes, NULL) || !exchange(rank, &rank->own, rank->all))
        return false;
    for (int other = 0; other < comm_rank_count(rank->comm); other++)
        if (rank->all[other] != rank->own + (float)(other - index))
            fault_raise(supervisor_fault(supervisor), FAULT_BAD_RESULT, index, "a wrong gather");
    rank->progress->finished++;
    return rank->votes == 0;
}

static void *run_rank(void *argument) {
    Rank *rank = argument;
    rank->has_failed = !comm_connect(rank->comm, &rank->error);
    rank->progress->finished++;
    while (!rank->has_failed && step(rank))
        sleep_seconds(0.005);
    comm_disconnect(rank->comm);
    return NULL;
}

static CommGroup *new_group(Error *error) {
    if (config.devices.names[0].kind == DEVICE_CPU)
        return comm_group_shared_memory(config.devices.count, sizeof(float), error);
    void *library = dlopen(getenv("NCCL_TRANSPORT"), RTLD_NOW);
    if (!library) {
        error_set(error, ERROR_USAGE, "%s", dlerror());
        return NULL;
    }
    __typeof__(comm_group_nccl) *group_nccl = dlsym(library, "comm_group_nccl");
    return group_nccl(config.devices.count, config.nccl.library, error);
}

static CommGroup *group;

static void join_ranks(void) {
    should_stop = true;
    for (int i = 0; i < config.devices.count && group; i++)
        pthread_join(ranks[i].thread, NULL);
}

/* ---- Commands. Each takes one number. */

static void start_ranks(int unused) {
    Error error;
    group = new_group(&error);
    if (!group || !comm_group_found(group, NULL, &error))
        give_up(&error);
    supervisor_note_version(supervisor, "transport", comm_group_version(group));
    for (int i = 0; i < config.devices.count; i++) {
        ranks[i].progress = supervisor_add_rank(supervisor, 0, config.devices.names[i]);
        ranks[i].comm = comm_new(group, i, supervisor_fault(supervisor));
        supervisor_watch_comm(supervisor, i, ranks[i].comm);
        ranks[i].progress->begun++;
    }
    for (int i = 0; i < config.devices.count; i++)
        if (!thread_start(&ranks[i].thread, "rank", run_rank, &ranks[i], &error))
            give_up(&error);

    for (int i = 0; i < config.devices.count; i++)
        while (ranks[i].progress->finished == 0)
            sleep_seconds(0.001);
    for (int i = 0; i < config.devices.count; i++) {
        if (ranks[i].has_failed) {
            join_ranks();
            give_up(&ranks[i].error);
        }
    }
}

static void ready(int unused) {
    supervisor_ready(supervisor);
}

static void load_slowly(int milliseconds) {
    for (int elapsed = 0; elapsed < milliseconds; elapsed += 10) {
        progress_tick(supervisor_engine_progress(supervisor));
        sleep_seconds(0.01);
    }
}

static void wedge(int rank) {
    ranks[rank].is_wedged = true;
}

static void spoil_abort(int rank) {
    comm_drill_abort_hang(ranks[rank].comm);
}

static void fail_device(int rank) {
    fault_raise(supervisor_fault(supervisor), FAULT_DEVICE, rank, "an illegal address");
}

static void hang_engine(int unused) {
    supervisor_engine_progress(supervisor)->begun++;
}

static void hang_watchdog(int unused) {
    supervisor_drill_watchdog_hang(supervisor);
}

static void never_tell_clients(void *context) {
}

static void hang_when_woken(void *context) {
    hang();
}

static void spoil_wake(int should_hang) {
    supervisor_on_fault(supervisor, should_hang ? hang_when_woken : never_tell_clients, NULL);
}

static void fill_log(int unused) {
    for (;;)
        log_info("%*s", 1000, "");
}

static void crash(int unused) {
    static int *volatile nowhere = (int *)64; /* NOLINT(performance-no-int-to-ptr) */
    *nowhere = 1;
}

static int recurse(int depth) { /* NOLINT(misc-no-recursion) */
    volatile char frame[1024] = {(char)depth};
    return should_stop ? 0 : recurse(depth + 1) + frame[0];
}

static void *run_recursion(void *argument) {
    recurse(0);
    return NULL;
}

static void overflow_stack(int unused) {
    pthread_t thread;
    Error error;
    if (thread_start(&thread, "recursion", run_recursion, NULL, &error))
        pthread_join(thread, NULL);
}

static void hang_in_shutdown(int exit_code) {
    supervisor_stopping(supervisor, 0.5, exit_code);
    hang();
}

static void hand_over(int unused) {
    supervisor_hand_over(supervisor, EXIT_SUCCESS);
}

static void nothing(int unused) {
}

static const struct {
    const char *name;
    void (*run)(int number);
} commands[] = {
    {"start-ranks", start_ranks},
    {"ready", ready},
    {"load-slowly", load_slowly},
    {"wedge", wedge},
    {"spoil-abort", spoil_abort},
    {"fail-device", fail_device},
    {"hang-engine", hang_engine},
    {"hang-watchdog", hang_watchdog},
    {"spoil-wake", spoil_wake},
    {"fill-log", fill_log},
    {"crash", crash},
    {"overflow-stack", overflow_stack},
    {"hang-in-shutdown", hang_in_shutdown},
    {"hand-over", hand_over},
    {"report", nothing},
};

static void obey(char *line) {
    const char *name = strsep(&line, " \n");
    size_t i = 0;
    while (i < COUNT_OF(commands) && strcmp(commands[i].name, name) != 0)
        i++;
    if (i == COUNT_OF(commands))
        give_up(&(Error){ERROR_USAGE, "no such command"});
    commands[i].run(line ? (int)strtol(line, NULL, 10) : 0);

    static const char *const endings[] = {"clean", "killed", "crash", "fault", "device_fault"};
    json_auto_t *report = supervisor_report(supervisor);
    json_object_set_new(report, "healthy", json_boolean(supervisor_is_healthy(supervisor)));
    json_object_set_new(report, "previous_ending",
                        json_string(endings[supervisor_previous_ending(supervisor)]));
    AUTO_BUFFER answer = {0};
    buffer_append_json(&answer, report);
    dprintf(STDOUT_FILENO, "%s\n", answer.data);
}

int main(int argc, char **argv) {
    Error error;
    comm_prepare_environment(1);
    config_init(&config);
    for (int i = 1; i < argc; i++) {
        const char *key = strsep(&argv[i], "=");
        if (!config_set(&config, key, argv[i], &error))
            give_up(&error);
    }
    supervisor = supervisor_start(&config, &error);
    if (!supervisor)
        give_up(&error);

    for (char line[64]; fgets(line, sizeof line, stdin);)
        obey(line);

    supervisor_stopping(supervisor, config.drain_timeout_s, EXIT_SUCCESS);
    join_ranks();
    supervisor_stop(supervisor);
    for (int i = 0; i < config.devices.count; i++)
        comm_free(ranks[i].comm);
    comm_group_free(group);
    config_free(&config);
    return EXIT_SUCCESS;
}
