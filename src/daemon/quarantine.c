/* Blame from the flight record, and the prompts that are being refused. */
#include "daemon/quarantine.h"

#include <string.h>

/* No socket has this inode number. */
static const uint64_t QUARANTINE_KEY = UINT64_MAX;

static void read_blame(Quarantine *quarantine, const FlightRecord *flight) {
    uint64_t finished = atomic_load(&flight->finished);
    bool is_own_doing = quarantine->ending != ENDING_CLEAN && quarantine->ending != ENDING_KILLED;
    if (!is_own_doing || atomic_load(&flight->begun) <= finished)
        return;
    size_t oldest = finished % STEPS_IN_FLIGHT;
    quarantine->blamed_count = MIN(flight->steps[oldest].count, STEP_MAX_SEQUENCES);
    memcpy(quarantine->blamed, flight->steps[oldest].ids, quarantine->blamed_count * sizeof(uint64_t));
}

void quarantine_open(Quarantine *quarantine, const ConnectionStore *connections, Ending ending) {
    memset(quarantine, 0, sizeof *quarantine);
    quarantine->ending = ending;
    if (!connections->is_keeping)
        return;
    FlightRecord *flight = journal_flight(connections->journal);
    read_blame(quarantine, flight);
    atomic_store(&flight->begun, 0);
    atomic_store(&flight->finished, 0);

    /* After any other fault than its own hang, the loop has finished its work before the exit. */
    quarantine->attended = journal_attended(connections->journal);
    if (*quarantine->attended != 0 && (ending == ENDING_CRASH || ending == ENDING_FAULT))
        quarantine->blamed[quarantine->blamed_count++] = *quarantine->attended;
    *quarantine->attended = 0;

    AUTO_BUFFER saved = {0};
    quarantine->entry = journal_claim(connections->journal, QUARANTINE_KEY);
    if (quarantine->entry)
        journal_read_track(quarantine->entry, 0, &saved);
    else
        quarantine->entry = journal_add(connections->journal, QUARANTINE_KEY);
    if (saved.length == sizeof quarantine->record)
        memcpy(&quarantine->record, saved.data, saved.length);
}

void quarantine_attend(Quarantine *quarantine, uint64_t job) {
    if (quarantine->attended)
        *quarantine->attended = job;
}

bool quarantine_blames(const Quarantine *quarantine, uint64_t first, size_t count) {
    for (size_t i = 0; i < quarantine->blamed_count; i++)
        if (quarantine->blamed[i] - first < count)
            return true;
    return false;
}

static void save(Quarantine *quarantine) {
    if (!quarantine->entry)
        return;
    journal_clear(quarantine->entry, 0);
    if (journal_append(quarantine->entry, 0, &quarantine->record, sizeof quarantine->record))
        journal_commit(quarantine->entry, "", 0);
}

void quarantine_add(Quarantine *quarantine, uint64_t hash, double now) {
    QuarantineRecord *record = &quarantine->record;
    size_t oldest = 0;
    for (size_t i = 1; i < MAX_QUARANTINED; i++)
        if (record->refused[i].until < record->refused[oldest].until)
            oldest = i;
    record->refused[oldest].hash = hash;
    record->refused[oldest].until = now + QUARANTINE_S;
    save(quarantine);
}

bool quarantine_holds(const Quarantine *quarantine, uint64_t hash, double now) {
    for (size_t i = 0; i < MAX_QUARANTINED; i++)
        if (quarantine->record.refused[i].hash == hash && quarantine->record.refused[i].until > now)
            return true;
    return false;
}

bool quarantine_is_empty(const Quarantine *quarantine, double now) {
    for (size_t i = 0; i < MAX_QUARANTINED; i++)
        if (quarantine->record.refused[i].until > now)
            return false;
    return true;
}

void quarantine_keep_drill(Quarantine *quarantine, const Drill *drill) {
    quarantine->record.poison = *drill;
    quarantine->record.has_poison = true;
    save(quarantine);
}
