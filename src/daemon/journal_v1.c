/* Version 1's structs, which must never change, and the records that they become. */
#include "daemon/journal_v1.h"

#include <string.h>
#include <time.h>

#include "api/call.h"
#include "api/notes.h"
#include "daemon/quarantine.h"

typedef struct OldState {
    uint64_t received, unconsumed, output_start, output_sent;
    uint64_t job, streamed, strikes, with_worker;
    uint32_t phase;
    uint8_t writing, closing;
} OldState;

/* The request's track has this, and then the body. */
typedef struct OldHead {
    char method[16], path[256], origin[128];
    uint64_t content_length;
    uint8_t chunked, expects_continue, keep_alive, is_http_1_0;
} OldHead;

/* The notes have this, then a 64-bit count and the ids for each prompt, and then the events. */
typedef struct OldPlan {
    uint64_t fingerprint, seed;
    int64_t created;
    int32_t max_tokens;
    uint32_t prompt_count;
} OldPlan;

/* `top_count` pairs of an id and a log-probability follow. */
typedef struct OldEvent {
    uint64_t job;
    uint32_t is_drawn;
    uint32_t finish; /* none, an end token, the length */
    int32_t cached_tokens;
    int32_t token;
    float logprob;
    int32_t top_count;
} OldEvent;

typedef struct OldQuarantine {
    struct {
        uint64_t hash;
        double until;
    } refused[16];
    uint32_t drill_kind;
    uint32_t drill_phase; /* any, prefill, decode */
    int32_t drill_rank, drill_token;
    uint8_t has_drill;
} OldQuarantine;

_Static_assert(sizeof(OldState) == 72 && sizeof(OldHead) == 416 && sizeof(OldPlan) == 32 &&
                   sizeof(OldEvent) == 32 && sizeof(OldQuarantine) == 280,
               "the sizes that version 1 stored");

typedef struct Migration {
    Journal *journal;
    const Checkpoint *checkpoint;
    uint64_t entry_count;
    Buffer quarantine; /* its track so far */
} Migration;

static bool take(Record *old, void *value, size_t size) {
    if (size > old->left)
        return false;
    memcpy(value, old->at, size);
    *old = (Record){old->at + size, old->left - size};
    return true;
}

/* ---- A connection */

static void convert_request(Record old, Buffer *track) {
    OldHead stored;
    if (!take(&old, &stored, sizeof stored))
        return;
    HttpHead head = {.content_length = stored.content_length,
                     .chunked = stored.chunked,
                     .expects_continue = stored.expects_continue,
                     .keep_alive = stored.keep_alive,
                     .is_http_1_0 = stored.is_http_1_0};
    memcpy(head.method, stored.method, sizeof stored.method - 1);
    memcpy(head.path, stored.path, sizeof stored.path - 1);
    memcpy(head.origin, stored.origin, sizeof stored.origin - 1);
    http_head_write(&head, track);
    buffer_append(track, old.at, old.left);
}

static bool convert_prompt(Record *old, Buffer *notes, uint64_t *content) {
    AUTO_TOKENS prompt = {0};
    uint64_t count;
    if (!take(old, &count, sizeof count))
        return false;
    for (int32_t id; prompt.count < count; token_list_append(&prompt, id))
        if (!take(old, &id, sizeof id))
            return false;
    notes_write_prompt(notes, &prompt);
    *content = quarantine_content_of_prompt(&prompt);
    return true;
}

static bool convert_event(Record *old, uint64_t first_job, Buffer *notes) {
    static const Finish finishes[] = {FINISH_NONE, FINISH_END_TOKEN, FINISH_LENGTH};
    OldEvent stored;
    if (!take(old, &stored, sizeof stored) || stored.finish >= COUNT_OF(finishes) ||
        (uint32_t)stored.top_count > MAX_TOP_LOGPROBS)
        return false;
    Event event = {
        .kind = stored.is_drawn ? EVENT_TOKEN : EVENT_SCORE,
        .finish = finishes[stored.finish],
        .cached_tokens = stored.cached_tokens,
        .sampled = {.token = {.id = stored.token, .logprob = stored.logprob}, .top_count = stored.top_count}};
    for (ScoredToken *top = event.sampled.top; top < event.sampled.top + stored.top_count; top++)
        if (!take(old, &top->id, sizeof(int32_t)) || !take(old, &top->logprob, sizeof(float)))
            return false;
    notes_write_event(notes, stored.job - first_job, &event);
    return true;
}

/* Version 1 knew only the second in which a request was first read. */
static uint64_t number_arrival(Migration *migration, int64_t created) {
    uint64_t arrival = (uint64_t)created * JOURNAL_MAX_ENTRIES + migration->entry_count++;
    JournalEvidence *evidence = journal_evidence(migration->journal);
    evidence->arrivals = MAX(evidence->arrivals, arrival);
    return arrival;
}

static bool convert_notes(Migration *migration, Record old, const OldState *stored, uint64_t *marks,
                          Buffer *notes) {
    OldPlan plan;
    if (!take(&old, &plan, sizeof plan))
        return false;
    bool is_same_model = plan.fingerprint == checkpoint_fingerprint_v1(migration->checkpoint);
    notes_write_plan(notes, &(Plan){.version = 1,
                                    .model = is_same_model ? checkpoint_content(migration->checkpoint) : 0,
                                    .created = plan.created,
                                    .max_tokens = plan.max_tokens,
                                    .prompt_count = plan.prompt_count,
                                    .sampling.seed = plan.seed});
    marks[MARK_ARRIVAL] = number_arrival(migration, plan.created);
    for (uint32_t i = 0; i < plan.prompt_count; i++) {
        uint64_t content;
        if (!convert_prompt(&old, notes, &content))
            return false;
        /* Strikes were the whole request's. Its first choice takes them. */
        Strike strike = {.name = quarantine_name(content, marks[MARK_ARRIVAL], 0), .failure = 1};
        for (; i == 0 && strike.failure <= MIN(stored->strikes, STRIKE_LIMIT); strike.failure++)
            quarantine_write_strike(&migration->quarantine, &strike);
    }
    marks[MARK_HAS_RUN] = old.left > 0;
    while (old.left > 0)
        if (!convert_event(&old, stored->job, notes))
            return false;
    return true;
}

static bool convert_connection(Migration *migration, const JournalEntry *entry, Buffer *new_state,
                               Buffer tracks[TRACK_COUNT]) {
    OldState stored;
    journal_read_state(entry, &stored, sizeof stored);
    HttpState state = {.received = stored.received,
                       .unconsumed = stored.unconsumed,
                       .output_start = stored.output_start,
                       .output_sent = stored.output_sent,
                       .marks = {[MARK_ID] = stored.job, [MARK_STREAMED] = stored.streamed},
                       .phase = stored.phase,
                       .writing = stored.writing,
                       .closing = stored.closing};
    AUTO_BUFFER request = {0};
    AUTO_BUFFER notes = {0};
    journal_read_track(entry, TRACK_REQUEST, &request);
    journal_read_track(entry, TRACK_NOTES, &notes);
    journal_read_track(entry, TRACK_OUTPUT, &tracks[TRACK_OUTPUT]);
    convert_request((Record){request.data, request.length}, &tracks[TRACK_REQUEST]);
    if (notes.length > 0 && !convert_notes(migration, (Record){notes.data, notes.length}, &stored,
                                           state.marks, &tracks[TRACK_NOTES]))
        return false;
    http_state_write(&state, new_state);
    return true;
}

/* ---- The quarantine */

static void convert_quarantine(const JournalEntry *entry, Buffer *track) {
    static const DrillPhase phases[] = {PHASE_ANY, PHASE_PREFILL, PHASE_DECODE};
    AUTO_BUFFER old = {0};
    OldQuarantine stored;
    journal_read_track(entry, 0, &old);
    if (!take(&(Record){old.data, old.length}, &stored, sizeof stored))
        return;
    for (size_t i = 0; i < COUNT_OF(stored.refused); i++)
        if (stored.refused[i].until > 0)
            quarantine_write_conviction(
                track, &(Conviction){(uint32_t)(stored.refused[i].hash >> 32), stored.refused[i].until});
    if (stored.has_drill && stored.drill_phase < COUNT_OF(phases))
        quarantine_write_drill(track, &(Drill){.kind = DRILL_POISON,
                                               .phase = phases[stored.drill_phase],
                                               .rank = stored.drill_rank,
                                               .token = stored.drill_token});
}

/* ---- The whole */

void journal_v1_migrate(Journal *journal, const Checkpoint *checkpoint) {
    Migration migration = {.journal = journal, .checkpoint = checkpoint};
    JournalEntry *quarantine = NULL;
    size_t cursor = 0;
    for (JournalEntry *entry; (entry = journal_next_of_version(journal, 1, &cursor));) {
        if (journal_key(entry) == QUARANTINE_KEY) {
            quarantine = entry;
            convert_quarantine(entry, &migration.quarantine);
            continue;
        }
        AUTO_BUFFER state = {0};
        Buffer tracks[JOURNAL_TRACKS] = {0};
        if (convert_connection(&migration, entry, &state, tracks))
            journal_rewrite(entry, &state, tracks);
        else
            journal_remove(entry);
        for (int i = 0; i < JOURNAL_TRACKS; i++)
            buffer_free(&tracks[i]);
    }

    /* Version 1 had an entry for it only after a conviction or a drill. */
    if (!quarantine && migration.quarantine.length > 0)
        quarantine = journal_add(journal, QUARANTINE_KEY);
    if (quarantine)
        journal_rewrite(quarantine, &(Buffer){0}, (Buffer[JOURNAL_TRACKS]){migration.quarantine});
    buffer_free(&migration.quarantine);
}
