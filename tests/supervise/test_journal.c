#include "unit.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tpd/journal.h"

/* Each recovery maps the whole journal, which takes ThreadSanitizer a long time. */
#ifdef __SANITIZE_THREAD__
#define STRIDE 13
#else
#define STRIDE 1
#endif

static Journal *create(void) {
    Error error;
    Journal *journal = journal_create(&error);
    assert_succeeds(journal, error);
    return journal;
}

/* What the next process would find. */
static Journal *recover(const Journal *earlier, size_t expected_damage) {
    Error error;
    size_t damaged;
    Journal *journal = journal_recover(dup(journal_descriptor(earlier)), &damaged, &error);
    assert_succeeds(journal, error);
    assert_int_equal(damaged, expected_damage);
    return journal;
}

static void assert_track(const JournalEntry *entry, int track, const char *expected) {
    AUTO_BUFFER bytes = {0};
    journal_read_track(entry, track, &bytes);
    assert_string_equal(buffer_string(&bytes), expected);
}

static void shows_only_what_was_committed(void **state) {
    Journal *first = create();
    JournalEntry *entry = journal_add(first, 7);
    journal_append(entry, 0, "kept", 4);
    journal_append(entry, 1, "old", 3);
    journal_commit(entry, "state", 6);
    journal_append(entry, 0, " and lost", 9);
    journal_clear(entry, 1);
    journal_append(entry, 1, "new", 3);
    journal_append(journal_add(first, 8), 0, "never committed", 15);

    Journal *second = recover(first, 0);
    assert_null(journal_claim(second, 8));
    entry = journal_claim(second, 7);
    assert_null(journal_claim(second, 7));
    char saved[6];
    journal_read_state(entry, saved, sizeof saved);
    assert_string_equal(saved, "state");
    assert_track(entry, 0, "kept");
    assert_track(entry, 1, "old");
    assert_int_equal(journal_used_bytes(second), 2 * JOURNAL_BLOCK_BYTES);
    journal_close(first);
    journal_close(second);
}

static void is_bounded_and_gives_memory_back(void **state) {
    Journal *journal = create();
    JournalEntry *entry = journal_add(journal, 0);
    const size_t large = 16 << 20;
    AUTO_FREE char *bytes = allocate(large, 1);
    assert_true(journal_append(entry, 0, bytes, large));
    /* Refused before a byte of it is read. */
    assert_false(journal_append(entry, 1, bytes, (size_t)JOURNAL_BLOCKS * JOURNAL_BLOCK_BYTES - large + 1));
    assert_int_equal(journal_used_bytes(journal), large);
    for (int key = 1; key < JOURNAL_MAX_ENTRIES; key++)
        assert_non_null(journal_add(journal, key));
    assert_null(journal_add(journal, JOURNAL_MAX_ENTRIES));

    journal_remove(entry);
    struct stat status;
    fstat(journal_descriptor(journal), &status);
    assert_int_equal(journal_used_bytes(journal), 0);
    assert_in_range(status.st_blocks * 512, 0, large / 2);
    journal_close(journal);
}

/* ---- Entries whose every byte follows from their state */

enum {
    ENTRIES = 4
};

typedef struct Contents {
    uint32_t salts[JOURNAL_TRACKS];
    uint32_t lengths[JOURNAL_TRACKS];
} Contents;

static char byte_at(uint32_t salt, size_t position) {
    return (char)((salt + position) * 2654435761U >> 24);
}

static void change_at_random(JournalEntry *entry, Contents *contents, unsigned *seed) {
    int track = rand_r(seed) % JOURNAL_TRACKS;
    if (rand_r(seed) % 4 == 0) {
        journal_clear(entry, track);
        contents->salts[track] = rand_r(seed);
        contents->lengths[track] = 0;
    }
    char bytes[JOURNAL_BLOCK_BYTES + 100];
    size_t length = rand_r(seed) % (rand_r(seed) % 64 == 0 ? sizeof bytes : 16);
    for (size_t i = 0; i < length; i++)
        bytes[i] = byte_at(contents->salts[track], contents->lengths[track]++);
    journal_append(entry, track, bytes, length);
}

static void assert_consistent(const JournalEntry *entry) {
    Contents contents;
    journal_read_state(entry, &contents, sizeof contents);
    for (int track = 0; track < JOURNAL_TRACKS; track++) {
        AUTO_BUFFER bytes = {0};
        journal_read_track(entry, track, &bytes);
        assert_int_equal(bytes.length, contents.lengths[track]);
        for (size_t i = 0; i < bytes.length; i++)
            if (bytes.data[i] != byte_at(contents.salts[track], i))
                fail_msg("byte %zu of track %d is wrong", i, track);
    }
}

/* Only the last entry is ever removed, so the others must always be found. */
static _Noreturn void write_until_killed(const Journal *earlier, unsigned seed, int started) {
    close(started);
    Journal *journal = recover(earlier, 0);
    JournalEntry *entries[ENTRIES];
    Contents contents[ENTRIES] = {0};
    for (int key = 0; key < ENTRIES; key++) {
        entries[key] = journal_claim(journal, key);
        if (entries[key])
            journal_read_state(entries[key], &contents[key], sizeof *contents);
        else
            entries[key] = journal_add(journal, key);
    }
    for (;;) {
        int key = rand_r(&seed) % ENTRIES;
        if (key == ENTRIES - 1 && rand_r(&seed) % 8 == 0) {
            journal_remove(entries[key]);
            entries[key] = journal_add(journal, key);
            contents[key] = (Contents){0};
        }
        change_at_random(entries[key], &contents[key], &seed);
        if (rand_r(&seed) % 2 == 0)
            journal_commit(entries[key], &contents[key], sizeof *contents);
    }
}

static void fill(Journal *journal, int changes) {
    unsigned seed = 1;
    for (int key = 0; key < ENTRIES; key++) {
        JournalEntry *entry = journal_add(journal, key);
        Contents contents = {0};
        for (int i = 0; i < changes; i++) {
            change_at_random(entry, &contents, &seed);
            journal_commit(entry, &contents, sizeof contents);
        }
    }
}

static void survives_kills_at_random_instructions(void **state) {
    Journal *origin = create();
    fill(origin, 1);
    for (unsigned round = 0; round < 300; round += STRIDE) {
        int started[2];
        assert_int_equal(pipe(started), 0);
        pid_t writer = fork();
        if (writer == 0)
            write_until_killed(origin, round, started[1]);
        close(started[1]);
        assert_int_equal(read(started[0], &(char){0}, 1), 0);
        close(started[0]);
        sleep_seconds(round * 2e-5); /* the early rounds land in recovery */
        kill(writer, SIGKILL);
        int status;
        waitpid(writer, &status, 0);
        assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);

        Journal *journal = recover(origin, 0);
        for (int key = 0; key < ENTRIES; key++) {
            JournalEntry *entry = journal_claim(journal, key);
            assert_true(entry || key == ENTRIES - 1);
            if (entry)
                assert_consistent(entry);
        }
        journal_close(journal);
    }
    journal_close(origin);
}

/* An answer can have hundreds of megabytes, which must not look like a loop that hangs. */
static void keeping_and_dropping_a_large_track_ticks_for_each_block(void **state) {
    static const char bytes[100 * JOURNAL_BLOCK_BYTES];
    Progress progress = {0};
    Journal *journal = create();
    journal_set_progress(journal, &progress);
    JournalEntry *entry = journal_add(journal, 1);
    assert_true(journal_append(entry, 0, bytes, sizeof bytes));
    assert_int_equal(progress.ticks, 100);
    journal_remove(entry);
    assert_int_equal(progress.ticks, 200);
    journal_close(journal);
}

static void an_entry_is_rewritten_even_in_a_journal_that_is_full(void **state) {
    const Buffer old = {.data = allocate(1 << 20, 1), .length = 1 << 20}, new = {.data = "new", .length = 3};
    Journal *first = create();
    JournalEntry *entry = journal_add(first, 1), *hog = journal_add(first, 2);
    journal_append(entry, 0, old.data, old.length);
    journal_commit(entry, "", 0);
    while (journal_append(hog, 0, old.data, JOURNAL_BLOCK_BYTES))
        continue;
    journal_rewrite(entry, &new, (Buffer[JOURNAL_TRACKS]){new, old});
    Journal *second = recover(first, 0);
    assert_track(journal_claim(second, 1), 0, "new");
    journal_close(first);
    journal_close(second);
    free(old.data);
}

/* Flips a bit in each of many bytes that are in use, one at a time. */
static void damage_drops_an_entry_and_never_changes_one(void **state) {
    const size_t size = 4 << 20; /* the tables and the first blocks */
    Journal *origin = create();
    fill(origin, 20);
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, journal_descriptor(origin), 0);
    AUTO_FREE char *sound = duplicate(memory, size, 1);
    size_t refused = 0, dropped = 0, tried = 0;
    for (size_t at = 0; at < size; at++) {
        if (sound[at] == 0 || (++tried > 30 && tried % (tried > 600 ? 97 * STRIDE : STRIDE) != 0))
            continue;
        /* That also swaps a slot's two copies. The version, at 16, must not become another that is read. */
        memory[at] ^= sound[at] <= 2 && at != 16 ? 3 : 1;
        Error error;
        size_t damaged = 0, found = 0;
        Journal *journal = journal_recover(dup(journal_descriptor(origin)), &damaged, &error);
        for (int key = 0; journal && key < ENTRIES; key++) {
            JournalEntry *entry = journal_claim(journal, key);
            if (entry)
                assert_consistent(entry);
            found += entry != NULL;
        }
        assert_true(!journal || (damaged <= 1 && found + damaged == ENTRIES));
        refused += !journal;
        dropped += damaged;
        journal_close(journal);
        memcpy(memory, sound, 64 << 10); /* recovery has freed a slot */
        memory[at] = sound[at];
    }
    assert_int_equal(refused, strlen("tpd journal") + 1);
    assert_true(dropped > 100 / STRIDE);
    munmap(memory, size);
    journal_close(origin);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shows_only_what_was_committed),
        cmocka_unit_test(is_bounded_and_gives_memory_back),
        cmocka_unit_test(survives_kills_at_random_instructions),
        cmocka_unit_test(keeping_and_dropping_a_large_track_ticks_for_each_block),
        cmocka_unit_test(an_entry_is_rewritten_even_in_a_journal_that_is_full),
        cmocka_unit_test(damage_drops_an_entry_and_never_changes_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
