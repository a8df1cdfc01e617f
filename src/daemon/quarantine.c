/* Strikes from the evidence that the last process left, and the convictions that follow from them. */
#include "daemon/quarantine.h"

#include <stdlib.h>

#include "tpd/record.h"

#define XXH_STATIC_LINKING_ONLY /* for the size of XXH64_state_t */
#include <xxhash.h>

enum {
    /* Anyone can kill the process, so kills say less than faults. The first in a row gives no strike, and it
     * takes four more to convict. That is still half of the unit's start limit. */
    FAULT_WEIGHT = 4,
    KILL_WEIGHT = 3,
    CONVICTING_WEIGHT = STRIKE_LIMIT * FAULT_WEIGHT,
    /* The strike of a request that has gone is never wiped out. It lapses after so many failures, or chance
     * would in the end convict a common prompt. Two culprits that take turns are still caught. */
    REMEMBERED_FAILURES = 5,
    REQUEST_BITS = 24,
    DECODING_SLOT = 0, /* among the workers' names */
};

/* The entry's state is one record: the count of failures, and whether the last ending was a kill. Its first
 * track has records of these kinds. The values are stored. */
typedef enum StoredKind {
    STORED_STRIKE = 1,
    STORED_CONVICTION = 2,
    STORED_DRILL = 3,
} StoredKind;

struct Quarantine {
    JournalEntry *entry; /* or NULL */
    JournalEvidence *evidence;
    volatile uint64_t *attended;
    JournalEvidence unkept_evidence;
    uint64_t unkept_attended;

    uint32_t failures; /* that gave strikes */
    bool was_killed;
    Strike *strikes; /* oldest first */
    size_t strike_count, strike_capacity;
    Conviction *convictions; /* unchanged after quarantine_begin() */
    size_t conviction_count, conviction_capacity;
    double began;
    bool has_drill;
    Drill drill;
};

/* ---- Names */

static uint32_t content_of(uint64_t name) {
    return (uint32_t)(name >> 32);
}

uint64_t quarantine_name(uint64_t content, uint64_t arrival, size_t choice) {
    return (uint64_t)content_of(content) << 32 | (arrival % (1 << REQUEST_BITS) * NAME_CHOICES + choice);
}

uint32_t quarantine_request_of(uint64_t name) {
    return (uint32_t)name / NAME_CHOICES;
}

uint64_t quarantine_next_arrival(Quarantine *quarantine) {
    return ++quarantine->evidence->arrivals;
}

uint64_t quarantine_content_of_body(const Buffer *body) {
    return XXH3_64bits(body->data, body->length);
}

static int hash_piece(const char *bytes, size_t length, void *hash) {
    XXH64_update(hash, bytes, length);
    return 0;
}

/* Printing a long list of token ids would take as long as reading it did. */
static void hash_value(const json_t *value, XXH64_state_t *hash) {
    if (!json_is_array(value) && !json_is_integer(value)) {
        json_dump_callback(value, hash_piece, hash, JSON_COMPACT | JSON_ENCODE_ANY | JSON_SORT_KEYS);
        return;
    }
    size_t count = json_array_size(value);
    const json_int_t number = json_is_array(value) ? ~(json_int_t)count : json_integer_value(value);
    XXH64_update(hash, &number, sizeof number);
    for (size_t i = 0; i < count; i++)
        hash_value(json_array_get(value, i), hash);
}

uint64_t quarantine_content_of_document(const json_t *document) {
    static const char *const members[] = {"prompt", "messages", "input", "tokens"};
    XXH64_state_t hash;
    XXH64_reset(&hash, 0);
    for (size_t i = 0; i < COUNT_OF(members); i++)
        if (json_member(document, members[i]))
            hash_value(json_member(document, members[i]), &hash);
    return XXH64_digest(&hash);
}

uint64_t quarantine_content_of_prompt(const TokenList *prompt) {
    return XXH3_64bits(prompt->ids, prompt->count * sizeof *prompt->ids);
}

/* ---- What is stored. Add fields only at the end of a record. */

void quarantine_write_strike(Buffer *track, const Strike *strike) {
    size_t start = record_begin_kind(track, STORED_STRIKE);
    record_put(track, strike->name, 8);
    record_put(track, strike->failure, 4);
    record_put(track, strike->is_for_kill, 1);
    record_put(track, strike->is_for_worker, 1);
    record_end(track, start);
}

void quarantine_write_conviction(Buffer *track, const Conviction *conviction) {
    size_t start = record_begin_kind(track, STORED_CONVICTION);
    record_put(track, conviction->content, 4);
    record_put(track, (uint64_t)conviction->until, 8);
    record_end(track, start);
}

void quarantine_write_drill(Buffer *track, const Drill *drill) {
    size_t start = record_begin_kind(track, STORED_DRILL);
    record_put(track, drill->rank, 4);
    record_put(track, drill->token, 4);
    record_put(track, drill->phase == PHASE_PREFILL, 1);
    record_put(track, drill->phase == PHASE_DECODE, 1);
    record_end(track, start);
}

static void add_strike(Quarantine *quarantine, Strike strike) {
    quarantine->strikes = array_reserve(quarantine->strikes, &quarantine->strike_capacity,
                                        quarantine->strike_count + 1, sizeof strike);
    quarantine->strikes[quarantine->strike_count++] = strike;
    quarantine->failures = MAX(quarantine->failures, strike.failure);
}

static void add_conviction(Quarantine *quarantine, Conviction conviction) {
    quarantine->convictions = array_reserve(quarantine->convictions, &quarantine->conviction_capacity,
                                            quarantine->conviction_count + 1, sizeof conviction);
    quarantine->convictions[quarantine->conviction_count++] = conviction;
}

static void read_record(Quarantine *quarantine, Record record) {
    switch ((StoredKind)record_take(&record, 1)) {
    case STORED_STRIKE: {
        Strike strike = {.name = record_take(&record, 8)};
        strike.failure = (uint32_t)record_take(&record, 4);
        strike.is_for_kill = record_take(&record, 1);
        strike.is_for_worker = record_take(&record, 1);
        add_strike(quarantine, strike);
        break;
    }
    case STORED_CONVICTION: {
        Conviction conviction = {.content = (uint32_t)record_take(&record, 4)};
        conviction.until = (double)record_take(&record, 8);
        if (conviction.until == 0 || conviction.until > clock_seconds())
            add_conviction(quarantine, conviction);
        break;
    }
    case STORED_DRILL:
        quarantine->has_drill = true;
        quarantine->drill = (Drill){.kind = DRILL_POISON, .rank = (int)record_take(&record, 4)};
        quarantine->drill.token = (int32_t)record_take(&record, 4);
        if (record_take(&record, 1))
            quarantine->drill.phase = PHASE_PREFILL;
        if (record_take(&record, 1))
            quarantine->drill.phase = PHASE_DECODE;
        break;
    }
}

static void load(Quarantine *quarantine) {
    char state[JOURNAL_STATE_BYTES];
    journal_read_state(quarantine->entry, state, sizeof state);
    Record record;
    if (record_next(&(Record){state, sizeof state}, &record)) {
        quarantine->failures = (uint32_t)record_take(&record, 4);
        quarantine->was_killed = record_take(&record, 1);
    }
    AUTO_BUFFER track = {0};
    journal_read_track(quarantine->entry, 0, &track);
    for (Record series = {track.data, track.length}; record_next(&series, &record);)
        read_record(quarantine, record);
}

static void save(Quarantine *quarantine) {
    if (!quarantine->entry)
        return;
    AUTO_BUFFER state = {0};
    size_t start = record_begin(&state);
    record_put(&state, quarantine->failures, 4);
    record_put(&state, quarantine->was_killed, 1);
    record_end(&state, start);

    AUTO_BUFFER track = {0};
    for (size_t i = 0; i < quarantine->strike_count; i++)
        quarantine_write_strike(&track, &quarantine->strikes[i]);
    for (size_t i = 0; i < quarantine->conviction_count; i++)
        quarantine_write_conviction(&track, &quarantine->convictions[i]);
    if (quarantine->has_drill)
        quarantine_write_drill(&track, &quarantine->drill);
    journal_clear(quarantine->entry, 0);
    if (journal_append(quarantine->entry, 0, track.data, track.length))
        journal_commit(quarantine->entry, state.data, state.length);
}

/* ---- Evidence */

void quarantine_attend(Quarantine *quarantine, uint64_t name) {
    *quarantine->attended = name;
}

_Atomic uint64_t *quarantine_decoding_slot(Quarantine *quarantine) {
    return &quarantine->evidence->with_workers[DECODING_SLOT];
}

static void replace_worker_name(Quarantine *quarantine, uint64_t before, uint64_t after) {
    for (size_t i = DECODING_SLOT + 1; i < COUNT_OF(quarantine->evidence->with_workers); i++)
        if (atomic_compare_exchange_strong(&quarantine->evidence->with_workers[i], &(uint64_t){before},
                                           after))
            return;
}

void quarantine_enter(Quarantine *quarantine, uint64_t name) {
    replace_worker_name(quarantine, 0, name);
}

void quarantine_leave(Quarantine *quarantine, uint64_t name) {
    replace_worker_name(quarantine, name, 0);
}

/* ---- Judging the last process's ending */

static void give_strikes(Quarantine *quarantine, const FlightRecord *flight, Ending ending) {
    Strike strike = {.failure = quarantine->failures + 1, .is_for_kill = ending == ENDING_KILLED};
    uint64_t finished = atomic_load(&flight->finished);
    size_t oldest = finished % STEPS_IN_FLIGHT;
    size_t in_step = atomic_load(&flight->begun) > finished ? flight->steps[oldest].count : 0;
    for (size_t i = 0; i < MIN(in_step, STEP_MAX_SEQUENCES); i++) {
        strike.name = flight->steps[oldest].ids[i];
        add_strike(quarantine, strike);
    }

    /* After any other fault than its own hang, the loop has finished its work before the exit. */
    strike.name = *quarantine->attended;
    if (strike.name != 0 && ending != ENDING_DEVICE_FAULT)
        add_strike(quarantine, strike);

    /* Nothing that a worker does is a fault, but it can crash, or take all the memory. */
    strike.is_for_worker = true;
    for (size_t i = 0; i < COUNT_OF(quarantine->evidence->with_workers); i++) {
        strike.name = atomic_load(&quarantine->evidence->with_workers[i]);
        if (strike.name != 0 && (ending == ENDING_CRASH || ending == ENDING_KILLED))
            add_strike(quarantine, strike);
    }
}

static void clear_evidence(Quarantine *quarantine, FlightRecord *flight) {
    atomic_store(&flight->begun, 0);
    atomic_store(&flight->finished, 0);
    *quarantine->attended = 0;
    for (size_t i = 0; i < COUNT_OF(quarantine->evidence->with_workers); i++)
        atomic_store(&quarantine->evidence->with_workers[i], 0);
}

/* Removes the strikes that have lapsed, and those of one name. Returns whether there were any. */
static bool remove_strikes(Quarantine *quarantine, uint64_t name) {
    size_t count = quarantine->strike_count;
    quarantine->strike_count = 0;
    for (size_t i = 0; i < count; i++) {
        Strike strike = quarantine->strikes[i];
        if (strike.name != name && strike.failure + REMEMBERED_FAILURES > quarantine->failures)
            quarantine->strikes[quarantine->strike_count++] = strike;
    }
    return quarantine->strike_count < count;
}

/* A failure counts once, however many copies were at work in it. */
static int weight_against(const Quarantine *quarantine, uint32_t content) {
    int weights[REMEMBERED_FAILURES] = {0}, sum = 0;
    for (size_t i = 0; i < quarantine->strike_count; i++) {
        const Strike *strike = &quarantine->strikes[i];
        if (content_of(strike->name) == content)
            weights[strike->failure % REMEMBERED_FAILURES] = strike->is_for_kill ? KILL_WEIGHT : FAULT_WEIGHT;
    }
    for (size_t i = 0; i < REMEMBERED_FAILURES; i++)
        sum += weights[i];
    return sum;
}

/* For the strikes of the failures after `judged`. */
static void convict(Quarantine *quarantine, uint32_t judged) {
    for (size_t i = 0; i < quarantine->strike_count; i++) {
        const Strike *strike = &quarantine->strikes[i];
        uint32_t content = content_of(strike->name);
        if (strike->failure <= judged || quarantine_refuses(quarantine, strike->name, clock_seconds()) ||
            weight_against(quarantine, content) < CONVICTING_WEIGHT)
            continue;
        log_warning("the %s with hash %08x has ended the process at least %d times; it is refused for %d s",
                    strike->is_for_worker ? "request" : "prompt", content, STRIKE_LIMIT, QUARANTINE_S);
        add_conviction(quarantine, (Conviction){.content = content});
    }
}

Quarantine *quarantine_open(Journal *journal, Ending ending) {
    Quarantine *quarantine = allocate(1, sizeof *quarantine);
    quarantine->evidence = journal ? journal_evidence(journal) : &quarantine->unkept_evidence;
    quarantine->attended = journal ? journal_attended(journal) : &quarantine->unkept_attended;
    if (!journal)
        return quarantine;
    quarantine->entry = journal_claim(journal, QUARANTINE_KEY);
    if (quarantine->entry)
        load(quarantine);
    else
        quarantine->entry = journal_add(journal, QUARANTINE_KEY);
    if (quarantine->entry)
        journal_allow_reserve(quarantine->entry);

    uint32_t judged = quarantine->failures;
    if (ending != ENDING_CLEAN && (ending != ENDING_KILLED || quarantine->was_killed))
        give_strikes(quarantine, journal_flight(journal), ending);
    quarantine->was_killed = ending == ENDING_KILLED;
    clear_evidence(quarantine, journal_flight(journal));
    remove_strikes(quarantine, 0);
    convict(quarantine, judged);
    save(quarantine);
    return quarantine;
}

void quarantine_begin(Quarantine *quarantine, double now) {
    quarantine->began = now;
    for (size_t i = 0; i < quarantine->conviction_count; i++)
        if (quarantine->convictions[i].until == 0)
            quarantine->convictions[i].until = now + QUARANTINE_S;
    save(quarantine);
}

void quarantine_close(Quarantine *quarantine) {
    if (!quarantine)
        return;
    free(quarantine->strikes);
    free(quarantine->convictions);
    free(quarantine);
}

/* ---- Verdicts */

bool quarantine_refuses(const Quarantine *quarantine, uint64_t name, double now) {
    for (size_t i = 0; i < quarantine->conviction_count; i++) {
        const Conviction *conviction = &quarantine->convictions[i];
        if (conviction->content == content_of(name) && (conviction->until == 0 || conviction->until > now))
            return true;
    }
    return false;
}

/* Running alone holds up the others, so a copy does it only while the failure is recent. */
bool quarantine_suspects(const Quarantine *quarantine, uint64_t name, double now) {
    bool is_recent = now < quarantine->began + QUARANTINE_S;
    for (size_t i = 0; i < quarantine->strike_count; i++) {
        uint64_t struck = quarantine->strikes[i].name;
        if (struck == name || (is_recent && content_of(struck) == content_of(name)))
            return true;
    }
    return false;
}

bool quarantine_suspects_worker(const Quarantine *quarantine, uint64_t arrival) {
    uint32_t request = quarantine_request_of(quarantine_name(0, arrival, 0));
    for (size_t i = 0; i < quarantine->strike_count; i++)
        if (quarantine->strikes[i].is_for_worker &&
            quarantine_request_of(quarantine->strikes[i].name) == request)
            return true;
    return false;
}

void quarantine_acquit(Quarantine *quarantine, uint64_t name) {
    if (remove_strikes(quarantine, name))
        save(quarantine);
}

/* ---- The drill */

void quarantine_keep_drill(Quarantine *quarantine, const Drill *drill) {
    quarantine->drill = *drill;
    quarantine->has_drill = true;
    save(quarantine);
}

bool quarantine_kept_drill(const Quarantine *quarantine, Drill *drill) {
    *drill = quarantine->drill;
    return quarantine->has_drill;
}
