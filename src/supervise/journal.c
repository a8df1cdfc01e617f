/* The request journal's memory: a table of slots, and a pool of blocks that tracks chain together. Nothing is
 * ever moved, so there is no compaction to interrupt. Three rules make a kill harmless:
 *
 *  1. A slot has two copies of its Commit. The spare one is written, then one store makes it current.
 *  2. Appending writes only bytes and links that lie beyond the current commit's lengths.
 *  3. A cleared track's blocks are reused only after the commit that no longer names them.
 *
 * Version 1 has the same layout, with structs where there are now records; see daemon/journal_v1.c.
 * Which blocks are free is not stored: recovery works it out, and writes nothing but the removal of slots. */
#include "tpd/journal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_STATIC_LINKING_ONLY /* for the size of XXH64_state_t */
#include <xxhash.h>

enum {
    WARM_BLOCKS = 8, /* a freed chain's later blocks go back to the kernel */
};

/* ---- What is shared with the next process */

typedef struct Header {
    char magic[16];
    uint64_t version;
} Header;

static const Header expected_header = {"tpd journal", JOURNAL_VERSION};

typedef struct Extent {
    uint32_t first_block;
    uint32_t length;
    uint64_t checksum;
} Extent;

typedef struct Commit {
    uint64_t key;
    Extent tracks[JOURNAL_TRACKS];
    char state[JOURNAL_STATE_BYTES];
    uint8_t version;   /* 0 in version 1 */
    uint64_t checksum; /* of all the above */
} Commit;

typedef struct Slot {
    _Atomic uint64_t current; /* 0 when free; otherwise one more than the index of a copy */
    Commit copies[2];
} Slot;

typedef struct Layout {
    Header header;
    uint64_t attended;
    _Alignas(64) FlightRecord flight;
    Slot slots[JOURNAL_MAX_ENTRIES];
    uint32_t next_block[JOURNAL_BLOCKS];
    JournalEvidence evidence; /* in what version 1 left as padding */
    _Alignas(4096) char blocks[JOURNAL_BLOCKS][JOURNAL_BLOCK_BYTES];
} Layout;

_Static_assert(offsetof(Layout, slots) == 16480 && sizeof(Slot) == 328 &&
                   offsetof(Layout, blocks) == 2838528 && sizeof(Layout) == 539709440,
               "every version has this layout");

/* ---- What this process knows besides */

typedef struct Chain {
    uint32_t first_block;
    uint32_t length; /* in bytes */
} Chain;

typedef struct Track {
    Chain chain;
    uint32_t last_block;
    XXH64_state_t hash;
    bool is_committed; /* the current commit names this chain */
    Chain retired;     /* cleared, but still named by the current commit */
} Track;

struct JournalEntry {
    Journal *journal;
    Slot *slot;
    uint64_t key;
    bool is_claimed;
    bool may_use_reserve;
    Track tracks[JOURNAL_TRACKS];
};

struct Journal {
    int descriptor;
    Layout *memory;
    JournalEntry *entries[JOURNAL_MAX_ENTRIES]; /* by slot */
    uint32_t free_blocks[JOURNAL_BLOCKS];       /* a stack, so that the same few pages stay in use */
    size_t free_count;
    Progress *progress; /* or NULL */
};

/* ---- Blocks */

static size_t blocks_for(size_t length) {
    return (size_t)divide_up((int64_t)length, JOURNAL_BLOCK_BYTES);
}

static void tick(const Journal *journal) {
    if (journal->progress)
        progress_tick(journal->progress);
}

static void release_chain(Journal *journal, Chain *chain) {
    uint32_t block = chain->first_block;
    for (size_t i = 0; i < blocks_for(chain->length); i++) {
        tick(journal);
        if (i >= WARM_BLOCKS)
            fallocate(journal->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                      journal->memory->blocks[block] - (char *)journal->memory, JOURNAL_BLOCK_BYTES);
        journal->free_blocks[journal->free_count++] = block;
        block = journal->memory->next_block[block];
    }
    *chain = (Chain){0};
}

static void extend_chain(Journal *journal, Track *track) {
    tick(journal);
    uint32_t block = journal->free_blocks[--journal->free_count];
    if (track->chain.length == 0)
        track->chain.first_block = block;
    else
        journal->memory->next_block[track->last_block] = block;
    track->last_block = block;
}

size_t journal_used_bytes(const Journal *journal) {
    return (JOURNAL_BLOCKS - journal->free_count) * JOURNAL_BLOCK_BYTES;
}

/* ---- Entries */

static JournalEntry *entry_new(Journal *journal, size_t index, uint64_t key) {
    JournalEntry *entry = allocate(1, sizeof *entry);
    entry->journal = journal;
    entry->slot = &journal->memory->slots[index];
    entry->key = key;
    for (int i = 0; i < JOURNAL_TRACKS; i++)
        XXH64_reset(&entry->tracks[i].hash, 0);
    journal->entries[index] = entry;
    return entry;
}

static void entry_free(JournalEntry *entry) {
    entry->journal->entries[entry->slot - entry->journal->memory->slots] = NULL;
    free(entry);
}

JournalEntry *journal_add(Journal *journal, uint64_t key) {
    for (size_t index = 0; index < JOURNAL_MAX_ENTRIES; index++) {
        if (!journal->entries[index]) {
            JournalEntry *entry = entry_new(journal, index, key);
            entry->is_claimed = true;
            return entry;
        }
    }
    return NULL;
}

void journal_remove(JournalEntry *entry) {
    atomic_store(&entry->slot->current, 0);
    memset(entry->slot->copies, 0, sizeof entry->slot->copies);
    for (int i = 0; i < JOURNAL_TRACKS; i++) {
        release_chain(entry->journal, &entry->tracks[i].chain);
        release_chain(entry->journal, &entry->tracks[i].retired);
    }
    entry_free(entry);
}

void journal_allow_reserve(JournalEntry *entry) {
    entry->may_use_reserve = true;
}

bool journal_append(JournalEntry *entry, int track_index, const void *bytes, size_t length) {
    Journal *journal = entry->journal;
    Track *track = &entry->tracks[track_index];
    size_t needed = blocks_for(track->chain.length + length) - blocks_for(track->chain.length);
    if (needed > 0 && needed + (entry->may_use_reserve ? 0 : JOURNAL_RESERVED_BLOCKS) > journal->free_count)
        return false;
    for (size_t done = 0; done < length;) {
        size_t offset = track->chain.length % JOURNAL_BLOCK_BYTES;
        size_t piece = MIN(length - done, JOURNAL_BLOCK_BYTES - offset);
        if (offset == 0)
            extend_chain(journal, track);
        memcpy(journal->memory->blocks[track->last_block] + offset, (const char *)bytes + done, piece);
        XXH64_update(&track->hash, (const char *)bytes + done, piece);
        track->chain.length += piece;
        done += piece;
    }
    return true;
}

void journal_clear(JournalEntry *entry, int track_index) {
    Track *track = &entry->tracks[track_index];
    if (track->is_committed) {
        track->retired = track->chain;
        track->chain = (Chain){0};
    } else {
        release_chain(entry->journal, &track->chain);
    }
    track->is_committed = false;
    XXH64_reset(&track->hash, 0);
}

static uint64_t commit_checksum(const Commit *commit) {
    return XXH3_64bits(commit, offsetof(Commit, checksum));
}

void journal_commit(JournalEntry *entry, const void *state, size_t size) {
    Commit commit = {.key = entry->key, .version = JOURNAL_VERSION};
    if (size > 0)
        memcpy(commit.state, state, size);
    for (int i = 0; i < JOURNAL_TRACKS; i++) {
        const Track *track = &entry->tracks[i];
        commit.tracks[i] =
            (Extent){track->chain.first_block, track->chain.length, XXH64_digest(&track->hash)};
    }
    commit.checksum = commit_checksum(&commit);

    /* The next process reads only after this one is dead, so it is only the compiler that must keep order. */
    Slot *slot = entry->slot;
    int spare = atomic_load_explicit(&slot->current, memory_order_relaxed) == 1;
    slot->copies[spare] = commit;
    atomic_store_explicit(&slot->current, spare + 1, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
    /* Otherwise damage to `current` could bring the old copy back, and with it bytes already sent. */
    slot->copies[!spare].checksum++;

    for (int i = 0; i < JOURNAL_TRACKS; i++) {
        entry->tracks[i].is_committed = true;
        release_chain(entry->journal, &entry->tracks[i].retired);
    }
}

static const Commit *current_commit(const JournalEntry *entry) {
    return &entry->slot->copies[atomic_load(&entry->slot->current) - 1];
}

void journal_read_state(const JournalEntry *entry, void *state, size_t size) {
    memcpy(state, current_commit(entry)->state, size);
}

void journal_read_track(const JournalEntry *entry, int track_index, Buffer *bytes) {
    const Layout *memory = entry->journal->memory;
    Chain chain = entry->tracks[track_index].chain;
    uint32_t block = chain.first_block;
    for (size_t done = 0; done < chain.length; done += JOURNAL_BLOCK_BYTES) {
        buffer_append(bytes, memory->blocks[block], MIN(chain.length - done, JOURNAL_BLOCK_BYTES));
        block = memory->next_block[block];
    }
}

/* ---- Recovery. Every number in the memory is checked before it is used. */

/* `owners` has, for each block, one more than the index of the slot that holds it, or 0. */
static bool recover_track(const Layout *memory, const Extent *extent, uint16_t owner, uint16_t *owners,
                          Track *track) {
    track->chain = (Chain){extent->first_block, extent->length};
    track->is_committed = true;
    uint32_t block = extent->first_block;
    for (size_t done = 0; done < extent->length; done += JOURNAL_BLOCK_BYTES) {
        if (block >= JOURNAL_BLOCKS || owners[block] != 0)
            return false;
        owners[block] = owner;
        XXH64_update(&track->hash, memory->blocks[block], MIN(extent->length - done, JOURNAL_BLOCK_BYTES));
        track->last_block = block;
        block = memory->next_block[block];
    }
    return XXH64_digest(&track->hash) == extent->checksum;
}

static bool recover_slot(Journal *journal, size_t index, uint16_t *owners) {
    const Slot *slot = &journal->memory->slots[index];
    uint64_t current = atomic_load(&slot->current);
    if (current > COUNT_OF(slot->copies))
        return false;
    const Commit *commit = &slot->copies[current - 1];
    if (commit->checksum != commit_checksum(commit))
        return false;

    uint16_t owner = (uint16_t)(index + 1);
    JournalEntry *entry = entry_new(journal, index, commit->key);
    for (int i = 0; i < JOURNAL_TRACKS; i++) {
        if (recover_track(journal->memory, &commit->tracks[i], owner, owners, &entry->tracks[i]))
            continue;
        for (size_t block = 0; block < JOURNAL_BLOCKS; block++)
            owners[block] = owners[block] == owner ? 0 : owners[block];
        entry_free(entry);
        return false;
    }
    return true;
}

/* Returns the number of damaged slots. */
static size_t recover_slots(Journal *journal) {
    AUTO_FREE uint16_t *owners = allocate(JOURNAL_BLOCKS, sizeof *owners);
    size_t damaged = 0;
    for (size_t index = 0; index < JOURNAL_MAX_ENTRIES; index++) {
        Slot *slot = &journal->memory->slots[index];
        if (atomic_load(&slot->current) != 0 && !recover_slot(journal, index, owners)) {
            atomic_store(&slot->current, 0);
            damaged++;
        }
    }
    for (uint32_t block = JOURNAL_BLOCKS; block-- > 0;)
        if (owners[block] == 0)
            journal->free_blocks[journal->free_count++] = block;
    return damaged;
}

JournalEntry *journal_claim(Journal *journal, uint64_t key) {
    for (size_t index = 0; index < JOURNAL_MAX_ENTRIES; index++) {
        JournalEntry *entry = journal->entries[index];
        if (entry && !entry->is_claimed && entry->key == key) {
            entry->is_claimed = true;
            return entry;
        }
    }
    return NULL;
}

void journal_drop_unclaimed(Journal *journal) {
    for (size_t index = 0; index < JOURNAL_MAX_ENTRIES; index++)
        if (journal->entries[index] && !journal->entries[index]->is_claimed)
            journal_remove(journal->entries[index]);
}

/* ---- Migration */

JournalEntry *journal_next_of_version(Journal *journal, int version, size_t *cursor) {
    while (*cursor < JOURNAL_MAX_ENTRIES) {
        JournalEntry *entry = journal->entries[(*cursor)++];
        if (entry && MAX(current_commit(entry)->version, 1) == version)
            return entry;
    }
    return NULL;
}

uint64_t journal_key(const JournalEntry *entry) {
    return entry->key;
}

static bool replace_contents(JournalEntry *entry, const Buffer *state, const Buffer tracks[JOURNAL_TRACKS]) {
    journal_allow_reserve(entry);
    for (int i = 0; i < JOURNAL_TRACKS; i++) {
        journal_clear(entry, i);
        if (!journal_append(entry, i, tracks[i].data, tracks[i].length))
            return false;
    }
    journal_commit(entry, state->data, state->length);
    entry->is_claimed = entry->may_use_reserve = false;
    return true;
}

void journal_rewrite(JournalEntry *entry, const Buffer *state, const Buffer tracks[JOURNAL_TRACKS]) {
    if (replace_contents(entry, state, tracks))
        return;
    /* There is no room for both versions, so this one is lost to a kill in between. */
    Journal *journal = entry->journal;
    uint64_t key = entry->key;
    journal_remove(entry);
    entry = journal_add(journal, key);
    if (!replace_contents(entry, state, tracks))
        journal_remove(entry);
}

/* ---- The whole */

/* Takes over the descriptor. */
static Journal *map(int descriptor, Error *error) {
    Layout *memory = mmap(NULL, sizeof *memory, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) {
        error_set(error, ERROR_UNAVAILABLE, "cannot map the request journal: %m");
        close(descriptor);
        return NULL;
    }
    Journal *journal = allocate(1, sizeof *journal);
    journal->descriptor = descriptor;
    journal->memory = memory;
    return journal;
}

Journal *journal_create(Error *error) {
    /* Sealed, because a file that shrank would turn an access into SIGBUS. */
    int descriptor = memfd_create("tpd-journal", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0 || ftruncate(descriptor, sizeof(Layout)) < 0 ||
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) < 0) {
        error_set(error, ERROR_UNAVAILABLE, "cannot create the request journal: %m");
        descriptor_close(&descriptor);
        return NULL;
    }
    Journal *journal = map(descriptor, error);
    if (journal) {
        journal->memory->header = expected_header;
        recover_slots(journal);
    }
    return journal;
}

Journal *journal_recover(int descriptor, size_t *damaged, Error *error) {
    struct stat status;
    Header header;
    if (fstat(descriptor, &status) < 0 || status.st_size != (off_t)sizeof(Layout) ||
        pread(descriptor, &header, sizeof header, 0) != sizeof header ||
        memcmp(header.magic, expected_header.magic, sizeof header.magic) != 0 || header.version < 1 ||
        header.version > JOURNAL_VERSION) {
        error_set(error, ERROR_INVALID, "the request journal is damaged, or not of version 1 to %d",
                  JOURNAL_VERSION);
        close(descriptor);
        return NULL;
    }
    Journal *journal = map(descriptor, error);
    if (journal) {
        /* First, so that an older build never meets a newer entry. */
        journal->memory->header.version = JOURNAL_VERSION;
        *damaged = recover_slots(journal);
    }
    return journal;
}

void journal_close(Journal *journal) {
    if (!journal)
        return;
    for (size_t index = 0; index < JOURNAL_MAX_ENTRIES; index++)
        free(journal->entries[index]);
    munmap(journal->memory, sizeof *journal->memory);
    close(journal->descriptor);
    free(journal);
}

void journal_set_progress(Journal *journal, Progress *progress) {
    journal->progress = progress;
}

int journal_descriptor(const Journal *journal) {
    return journal->descriptor;
}

FlightRecord *journal_flight(Journal *journal) {
    return &journal->memory->flight;
}

volatile uint64_t *journal_attended(Journal *journal) {
    return &journal->memory->attended;
}

JournalEvidence *journal_evidence(Journal *journal) {
    return &journal->memory->evidence;
}
