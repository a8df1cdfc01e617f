/* Keeps one change for each token that a penalty or a bias touches, so a step's share is a single copy.
 *
 * The repetition penalty scales the logit of every token so far, the prompt's too, as in transformers. The
 * presence and frequency penalties count generated tokens only, as in OpenAI's API. */
#include "logit_processor.h"

#include <stdlib.h>
#include <string.h>

typedef struct Slot {
    uint32_t change; /* its index plus 1; 0 is an empty slot */
    bool generated;
} Slot;

struct LogitProcessor {
    const Job *job;
    int generated_count;
    MaskMaker *masks;
    Masker *masker; /* NULL without a constraint */
    LogitChange *changes;
    size_t count;
    size_t capacity;
    Slot *slots; /* an open-addressed index of the changes, at most half full */
    size_t slot_count;
};

static Slot *find_slot(const LogitProcessor *processor, int32_t id) {
    size_t at = (uint32_t)id * 2654435761u % processor->slot_count;
    while (processor->slots[at].change && processor->changes[processor->slots[at].change - 1].id != id)
        at = (at + 1) % processor->slot_count;
    return &processor->slots[at];
}

static void grow_index(LogitProcessor *processor) {
    AUTO_FREE Slot *old = processor->slots;
    size_t old_count = processor->slot_count;
    processor->slot_count = 2 * old_count + 63;
    processor->slots = allocate(processor->slot_count, sizeof *old);
    for (size_t i = 0; i < old_count; i++)
        if (old[i].change)
            *find_slot(processor, processor->changes[old[i].change - 1].id) = old[i];
}

static LogitChange *change_of(LogitProcessor *processor, int32_t id) {
    if (2 * processor->count >= processor->slot_count)
        grow_index(processor);
    Slot *slot = find_slot(processor, id);
    if (!slot->change) {
        processor->changes = array_reserve(processor->changes, &processor->capacity, processor->count + 1,
                                           sizeof(LogitChange));
        processor->changes[processor->count++] = (LogitChange){.id = id, .divisor = 1};
        slot->change = (uint32_t)processor->count;
    }
    return &processor->changes[slot->change - 1];
}

static bool repels_repeats(const Penalties *penalties) {
    return penalties->repetition != 0 && penalties->repetition != 1;
}

static bool has_penalties(const Penalties *penalties) {
    return repels_repeats(penalties) || penalties->presence != 0 || penalties->frequency != 0;
}

static void penalise(LogitProcessor *processor, int32_t token) {
    const Penalties *penalties = &processor->job->penalties;
    if (!has_penalties(penalties))
        return;
    LogitChange *change = change_of(processor, token);
    Slot *slot = find_slot(processor, token);
    change->shift -= penalties->frequency + (slot->generated ? 0 : penalties->presence);
    slot->generated = true;
    if (repels_repeats(penalties))
        change->divisor = penalties->repetition;
}

LogitProcessor *logit_processor_new(Job *job, MaskMaker *masks) {
    LogitProcessor *processor = allocate(1, sizeof *processor);
    processor->job = job;
    processor->generated_count = job->generated_count;
    processor->masks = masks;
    for (int i = 0; i < job->bias_count; i++)
        change_of(processor, job->biases[i].id)->shift += job->biases[i].bias;
    int prompt_count = job->token_count - job->generated_count;
    for (int i = 0; i < prompt_count && repels_repeats(&job->penalties); i++)
        change_of(processor, job->tokens[i])->divisor = job->penalties.repetition;
    for (int i = prompt_count; i < job->token_count; i++)
        penalise(processor, job->tokens[i]);
    if (job->constraint)
        processor->masker =
            masks->open(masks, job->constraint, job->tokens + prompt_count, job->generated_count);
    job->constraint = NULL;
    return processor;
}

void logit_processor_free(LogitProcessor *processor) {
    if (processor->masker)
        processor->masks->close(processor->masker);
    free(processor->changes);
    free(processor->slots);
    free(processor);
}

void logit_processor_note_generated(LogitProcessor *processor, int32_t token) {
    processor->generated_count++;
    if (processor->masker)
        processor->masks->advance(processor->masker, token);
    penalise(processor, token);
}

bool logit_processor_is_constrained(const LogitProcessor *processor) {
    return processor->masker != NULL;
}

bool logit_processor_is_ready(const LogitProcessor *processor) {
    return !processor->masker || processor->masks->mask(processor->masker);
}

static bool bars_end_tokens(const LogitProcessor *processor) {
    return processor->generated_count < processor->job->min_tokens && processor->job->end_token_count > 0;
}

static bool has_mask(const LogitProcessor *processor) {
    return processor->masker || bars_end_tokens(processor);
}

size_t logit_processor_words(const LogitProcessor *processor, int vocabulary) {
    size_t changes = processor->count + has_penalties(&processor->job->penalties);
    return changes * CHANGE_WORDS + (has_mask(processor) ? mask_words(vocabulary) : 0);
}

static void copy_allowed(const LogitProcessor *processor, int vocabulary, uint32_t *mask) {
    size_t words = mask_words(vocabulary);
    if (processor->masker) {
        memcpy(mask, processor->masks->mask(processor->masker), words * sizeof *mask);
        return;
    }
    memset(mask, 0xFF, words * sizeof *mask);
    mask[words - 1] >>= words * 32 - vocabulary;
}

/* Where only an end token may follow, it does, however short the answer is. */
static void write_mask(const LogitProcessor *processor, int vocabulary, uint32_t *mask) {
    copy_allowed(processor, vocabulary, mask);
    if (!bars_end_tokens(processor))
        return;
    for (int i = 0; i < processor->job->end_token_count; i++) {
        uint32_t id = (uint32_t)processor->job->end_tokens[i];
        if (id < (uint32_t)vocabulary)
            mask[id / 32] &= ~(1u << id % 32);
    }
    for (size_t word = 0; word < mask_words(vocabulary); word++)
        if (mask[word] != 0)
            return;
    copy_allowed(processor, vocabulary, mask);
}

LogitEditRow logit_processor_write(const LogitProcessor *processor, int vocabulary, LogitEdits *edits) {
    LogitEditRow row = {
        .changes = edits->word_count, .change_count = (int32_t)processor->count, .mask = NO_MASK};
    if (processor->count > 0)
        memcpy(edits->words + row.changes, processor->changes, processor->count * sizeof(LogitChange));
    edits->word_count += row.change_count * CHANGE_WORDS;
    if (has_mask(processor)) {
        row.mask = edits->word_count;
        write_mask(processor, vocabulary, edits->words + row.mask);
        edits->word_count += (int32_t)mask_words(vocabulary);
    }
    return row;
}
