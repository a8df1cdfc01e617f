/* Keeps one change for each token that a penalty or a bias touches, so a step's share is a single copy.
 *
 * The repetition penalty scales the logit of every token so far, the prompt's too, as in transformers. The
 * presence and frequency penalties count generated tokens only, as in OpenAI's API. */
#include "steering.h"

#include <stdlib.h>
#include <string.h>

typedef struct Slot {
    uint32_t change; /* its index plus 1; 0 is an empty slot */
    bool generated;
} Slot;

struct Steerer {
    const Job *job;
    LogitChange *changes;
    size_t count;
    size_t capacity;
    Slot *slots; /* an open-addressed index of the changes, at most half full */
    size_t slot_count;
};

static Slot *find_slot(const Steerer *steerer, int32_t id) {
    size_t at = (uint32_t)id * 2654435761u % steerer->slot_count;
    while (steerer->slots[at].change && steerer->changes[steerer->slots[at].change - 1].id != id)
        at = (at + 1) % steerer->slot_count;
    return &steerer->slots[at];
}

static void grow_index(Steerer *steerer) {
    AUTO_FREE Slot *old = steerer->slots;
    size_t old_count = steerer->slot_count;
    steerer->slot_count = 2 * old_count + 63;
    steerer->slots = allocate(steerer->slot_count, sizeof *old);
    for (size_t i = 0; i < old_count; i++)
        if (old[i].change)
            *find_slot(steerer, steerer->changes[old[i].change - 1].id) = old[i];
}

static LogitChange *change_of(Steerer *steerer, int32_t id) {
    if (2 * steerer->count >= steerer->slot_count)
        grow_index(steerer);
    Slot *slot = find_slot(steerer, id);
    if (!slot->change) {
        steerer->changes =
            array_reserve(steerer->changes, &steerer->capacity, steerer->count + 1, sizeof(LogitChange));
        steerer->changes[steerer->count++] = (LogitChange){.id = id, .divisor = 1};
        slot->change = (uint32_t)steerer->count;
    }
    return &steerer->changes[slot->change - 1];
}

static bool repels_repeats(const Penalties *penalties) {
    return penalties->repetition != 0 && penalties->repetition != 1;
}

static bool has_penalties(const Penalties *penalties) {
    return repels_repeats(penalties) || penalties->presence != 0 || penalties->frequency != 0;
}

Steerer *steerer_new(const Job *job) {
    if (!has_penalties(&job->penalties) && job->bias_count == 0 && !job->constraint)
        return NULL;
    Steerer *steerer = allocate(1, sizeof *steerer);
    steerer->job = job;
    for (int i = 0; i < job->bias_count; i++)
        change_of(steerer, job->biases[i].id)->shift += job->biases[i].bias;
    int prompt_count = job->token_count - job->generated_count;
    for (int i = 0; i < prompt_count && repels_repeats(&job->penalties); i++)
        change_of(steerer, job->tokens[i])->divisor = job->penalties.repetition;
    for (int i = prompt_count; i < job->token_count; i++)
        steerer_note_generated(steerer, job->tokens[i]);
    return steerer;
}

void steerer_free(Steerer *steerer) {
    if (!steerer)
        return;
    free(steerer->changes);
    free(steerer->slots);
    free(steerer);
}

void steerer_note_generated(Steerer *steerer, int32_t token) {
    const Job *job = steerer->job;
    if (job->constraint)
        job->constraint->advance(job->constraint, token);
    if (!has_penalties(&job->penalties))
        return;
    LogitChange *change = change_of(steerer, token);
    Slot *slot = find_slot(steerer, token);
    change->shift -= job->penalties.frequency + (slot->generated ? 0 : job->penalties.presence);
    slot->generated = true;
    if (repels_repeats(&job->penalties))
        change->divisor = job->penalties.repetition;
}

size_t steerer_words(const Steerer *steerer, int vocabulary) {
    return (steerer->count + 1) * CHANGE_WORDS + (steerer->job->constraint ? mask_words(vocabulary) : 0);
}

SteeringRow steerer_write(const Steerer *steerer, int vocabulary, Steering *steering) {
    SteeringRow row = {
        .changes = steering->word_count, .change_count = (int32_t)steerer->count, .mask = NO_MASK};
    if (steerer->count > 0)
        memcpy(steering->words + row.changes, steerer->changes, steerer->count * sizeof(LogitChange));
    steering->word_count += row.change_count * CHANGE_WORDS;

    Constraint *constraint = steerer->job->constraint;
    if (constraint) {
        row.mask = steering->word_count;
        constraint->write_mask(constraint, steering->words + row.mask);
        steering->word_count += (int32_t)mask_words(vocabulary);
    }
    return row;
}
