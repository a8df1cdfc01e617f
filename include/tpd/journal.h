/* The request journal: memory that outlives the process, in a memfd that systemd's store holds. It belongs to
 * one thread.
 *
 * An entry has a key, a small state and a few tracks of bytes. Changes become visible to the next process
 * only at a commit, all at once; a kill at any instruction leaves the last commit. Every commit is
 * checksummed. The cost of one is that of hashing the new bytes: there is no system call. */
#pragma once

#include "tpd/supervise.h"

enum {
    /* Callers fill entries with records (tpd/record.h), which grow without a new version. Each entry has the
     * version of its last commit, so an older one can be found and rewritten. A later one is not read. */
    JOURNAL_VERSION = 2,
    JOURNAL_TRACKS = 3,
    JOURNAL_STATE_BYTES = 95,
    JOURNAL_MAX_ENTRIES = 8192,
    JOURNAL_BLOCK_BYTES = 16 << 10, /* tracks take room in whole blocks */
    JOURNAL_BLOCKS = 32768,
    JOURNAL_RESERVED_BLOCKS = 32, /* of those; see journal_allow_reserve() */
};

/* What a process leaves for the next one to judge its ending by. Any thread writes it directly, so it has no
 * checksum. It starts as zeroes. */
typedef struct JournalEvidence {
    _Atomic uint64_t ending; /* for supervisor_keep_ending() */
    uint64_t arrivals;
    _Atomic uint64_t with_workers[128];
} JournalEvidence;

typedef struct Journal Journal;
typedef struct JournalEntry JournalEntry;

Journal *journal_create(Error *error);
/* Takes over the descriptor of an earlier process's journal, and drops its damaged entries, counting them. */
Journal *journal_recover(int descriptor, size_t *damaged, Error *error);
/* Leaves the entries as they were last committed. */
void journal_close(Journal *journal);
/* Work that grows with a track ticks this for each block. */
void journal_set_progress(Journal *journal, Progress *progress);
int journal_descriptor(const Journal *journal);
size_t journal_used_bytes(const Journal *journal);
/* As the earlier process left it. It has no checksum: the engine writes it directly. */
FlightRecord *journal_flight(Journal *journal);
/* Likewise: the request that the loop is working on, or 0. */
volatile uint64_t *journal_attended(Journal *journal);
JournalEvidence *journal_evidence(Journal *journal);

/* An entry that does not exist for the next process until it is committed. NULL when there is no room. */
JournalEntry *journal_add(Journal *journal, uint64_t key);
/* The recovered entry with this key, once, or NULL. */
JournalEntry *journal_claim(Journal *journal, uint64_t key);
void journal_drop_unclaimed(Journal *journal);
/* Takes effect at once. */
void journal_remove(JournalEntry *entry);

/* Lets this entry use the last blocks, which no other may. */
void journal_allow_reserve(JournalEntry *entry);
/* False, with nothing appended, when there is no room. */
bool journal_append(JournalEntry *entry, int track, const void *bytes, size_t length);
void journal_clear(JournalEntry *entry, int track);
void journal_commit(JournalEntry *entry, const void *state, size_t size);

void journal_read_state(const JournalEntry *entry, void *state, size_t size);
void journal_read_track(const JournalEntry *entry, int track, Buffer *bytes);

/* ---- For a migration, which comes before any claim */

/* The next recovered entry of that version, or NULL. `*cursor` starts at 0. */
JournalEntry *journal_next_of_version(Journal *journal, int version, size_t *cursor);
uint64_t journal_key(const JournalEntry *entry);
/* Replaces all that the entry holds, and leaves it to be claimed. It must not be used again before that. */
void journal_rewrite(JournalEntry *entry, const Buffer *state, const Buffer tracks[JOURNAL_TRACKS]);
