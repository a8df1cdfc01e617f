/* `tpd serve` or `tpd check` on CPU ranks that go wrong as hardware does. The linker sends the engine's
 * backend_load() here.
 *
 * Once the file $FAULTY_TRIGGER exists, the last rank has the defect that $FAULTY_DEFECT names. Those of sums
 * strike only sums of $FAULTY_ROWS rows or more, if that is set, and "wrong-everywhere" strikes all ranks.
 *
 * With $FAULTY_ROOM, a rank finds so many bytes free, less what it has taken over from the last process.
 *
 * With $FAULTY_CARDS, such as "big:90:80 small:86:24" (name, capability and GiB), the ranks pose as those
 * GPUs, and have a path through peer memory that differs from the other only in its defects. A card named
 * "unified" is so, and one named "apart" reaches no peer. With $NCCL_TRANSPORT, they sum through that library
 * and nccl.library. */
#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "device/cpu/cpu.h"

enum {
    PEER_CAPACITY = 16
};

static const DeviceOps *sound;
static Card cards[MAX_RANKS];
static int card_count;
static _Thread_local bool is_last, has_lost_peers;
static _Thread_local size_t adopted_bytes[KEPT_COUNT];

static bool is_defect(const char *name) {
    const char *defect = getenv("FAULTY_DEFECT"), *trigger = getenv("FAULTY_TRIGGER");
    return defect && trigger && strcmp(defect, name) == 0 && file_exists(trigger);
}

static bool has_defect(const char *name) {
    return is_last && is_defect(name);
}

static void reduce_add_norm(Device *device, const AddNorm *add_norm) {
    sound->reduce_add_norm(device, add_norm);
    Tensor after = add_norm->after;
    bool by_peers = after.rows <= device->peer_rows;
    if (after.rows < strtol(getenv("FAULTY_ROWS") ?: "1", NULL, 10))
        return;
    if (by_peers && has_defect("slow-peer-sum"))
        sleep_seconds(0.02);
    has_lost_peers |= by_peers && has_defect("lost-peer-sum");
    /* Not in the last row, which is the one that a prompt's step samples. */
    if (has_defect(by_peers ? "wrong-peer-sum" : "wrong-sum") || is_defect("wrong-everywhere"))
        ((float *)after.data)[after.rows * after.columns / 2 - 1] += 1;
}

static int link_peers(Device *device, Device *const *all) {
    return PEER_CAPACITY;
}

static bool await_peers(Device *device, double patience_s) {
    static _Thread_local int waits;
    has_lost_peers |= ++waits > 2 && has_defect("peers-lost-later"); /* after a check and a timed round */
    return !has_lost_peers;
}

static void sample(Device *device, Tensor logits, int vocabulary) {
    for (int row = 0; row < logits.rows && has_defect("nan"); row++)
        ((float *)logits.data)[(size_t)row * logits.columns] = NAN;
    sound->sample(device, logits, vocabulary);
}

static StepState poll_step(Device *device, Sampled *results) {
    StepState state = sound->poll_step(device, results);
    if (state == STEP_DONE && has_defect("other-token"))
        results[0].token.id ^= 1;
    return state;
}

static void *keep_adopt(Device *device, Kept which, size_t bytes, int descriptor) {
    adopted_bytes[which] = bytes;
    return sound->keep_adopt(device, which, bytes, descriptor);
}

static void keep_release(Device *device, Kept which) {
    adopted_bytes[which] = 0;
    sound->keep_release(device, which);
}

static DeviceMemory memory(Device *device) {
    DeviceMemory found = sound->memory(device);
    const char *room = getenv("FAULTY_ROOM");
    if (room)
        found.free =
            MAX(strtol(room, NULL, 10) - (long)(adopted_bytes[KEPT_WEIGHTS] + adopted_bytes[KEPT_CACHE]), 0);
    if (has_defect("occupied"))
        found.free = 1000;
    return found;
}

static void close_device(Device *device) {
    while (has_defect("slow-close"))
        sleep_seconds(0.01);
    sound->close(device);
}

static Device *open_faulty(const DeviceOptions *options, Error *error) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static DeviceOps faulty;
    Device *device = cpu_backend.open(options, error);
    if (!device)
        return NULL;
    is_last = comm_rank(options->comm) == comm_rank_count(options->comm) - 1;
    if (options->has_unlike_peers)
        snprintf(device->description, sizeof device->description, "the kernels of every card");
    pthread_mutex_lock(&mutex);
    if (!sound) {
        sound = device->ops;
        faulty = *sound;
        faulty.reduce_add_norm = reduce_add_norm;
        faulty.link_peers = link_peers;
        faulty.await_peers = await_peers;
        faulty.sample = sample;
        faulty.poll_step = poll_step;
        faulty.keep_adopt = keep_adopt;
        faulty.keep_release = keep_release;
        faulty.memory = memory;
        faulty.close = close_device;
    }
    pthread_mutex_unlock(&mutex);
    device->ops = &faulty;
    return device;
}

/* ---- Cards */

static void read_cards(const char *list) {
    AUTO_FREE char *words = string_copy(list);
    for (char *rest = words, *word; (word = strsep(&rest, " ")); card_count++) {
        Card *card = &cards[card_count];
        snprintf(card->name, sizeof card->name, "%s", strsep(&word, ":"));
        card->capability = (int)strtol(word, &word, 10);
        card->bytes = strtoul(word + 1, NULL, 10) << 30;
        card->is_unified = strcmp(card->name, "unified") == 0;
        snprintf(card->uuid, sizeof card->uuid, "GPU-%d", card_count);
        snprintf(card->pci_address, sizeof card->pci_address, "ffff:%02x:00.0", card_count);
    }
}

static int count_cards(Error *error) {
    return card_count;
}

static bool describe(int index, Card *card, Error *error) {
    *card = cards[index];
    return card->capability >= 80 || fail(error, ERROR_INVALID, "GPU %d is too old", index);
}

static bool reaches(int index, int peer) {
    return index == peer ||
           (strcmp(cards[index].name, "apart") != 0 && strcmp(cards[peer].name, "apart") != 0);
}

static CommGroup *new_nccl_group(const Config *config, int rank_count, const DeviceLimits *limits,
                                 Error *error) {
    __typeof__(comm_group_nccl) *group_nccl =
        dlsym(dlopen(getenv("NCCL_TRANSPORT"), RTLD_NOW), "comm_group_nccl");
    return group_nccl(rank_count, config->nccl.library, error);
}

static Backend backend;

/* NOLINTBEGIN: the linker chooses the name */
const Backend *__wrap_backend_load(DeviceKind kind, Error *error);
const Backend *__wrap_backend_load(DeviceKind kind, Error *error) {
    return &backend;
}
/* NOLINTEND */

int main(int argc, char **argv) {
    signal(SIGPIPE, SIG_IGN);
    backend = cpu_backend;
    backend.open = open_faulty;
    const char *list = getenv("FAULTY_CARDS");
    if (list) {
        read_cards(list);
        backend.count = count_cards;
        backend.describe = describe;
        backend.reaches = reaches;
    }
    if (getenv("NCCL_TRANSPORT"))
        backend.new_group = new_nccl_group;
    Error error;
    if ((strcmp(argv[1], "check") == 0 ? command_check : command_serve)(argc - 1, argv + 1, &error))
        return 0;
    log_error("%s", error.message);
    return error_exit_code(&error);
}
