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
    Masker *masker;   /* NULL without a constraint */
    TokenList unseen; /* by the masker */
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

static void add_penalties(LogitChange *change, const Penalties *penalties, bool was_generated) {
    change->shift -= penalties->frequency + (was_generated ? 0 : penalties->presence);
    if (repels_repeats(penalties))
        change->divisor = penalties->repetition;
}

static void penalise(LogitProcessor *processor, int32_t token) {
    if (!has_penalties(&processor->job->penalties))
        return;
    LogitChange *change = change_of(processor, token);
    Slot *slot = find_slot(processor, token);
    add_penalties(change, &processor->job->penalties, slot->generated);
    slot->generated = true;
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
    token_list_free(&processor->unseen);
    free(processor->changes);
    free(processor->slots);
    free(processor);
}

void logit_processor_note_generated(LogitProcessor *processor, int32_t token) {
    processor->generated_count++;
    if (processor->masker)
        token_list_append(&processor->unseen, token);
    penalise(processor, token);
}

void logit_processor_expect(LogitProcessor *processor, const int32_t *drafts, int count) {
    int drawn = (int)processor->unseen.count;
    if (drawn == 0)
        return;
    for (int i = 0; i < count; i++)
        token_list_append(&processor->unseen, drafts[i]);
    processor->masks->advance(processor->masker, processor->unseen.ids, drawn, count);
    processor->unseen.count = 0;
}

bool logit_processor_is_constrained(const LogitProcessor *processor) {
    return processor->masker != NULL;
}

bool logit_processor_is_ready(const LogitProcessor *processor) {
    return !processor->masker || processor->masks->mask(processor->masker);
}

/* ---- A draw's edits. `drafts` counts those that come before it in its round. */

static bool bars_end_tokens(const LogitProcessor *processor, int drafts) {
    const Job *job = processor->job;
    return processor->generated_count + drafts < job->min_tokens && job->end_token_count > 0;
}

static bool has_mask(const LogitProcessor *processor, int drafts) {
    return processor->masker || bars_end_tokens(processor, drafts);
}

size_t logit_processor_words(const LogitProcessor *processor, int vocabulary, int ahead) {
    size_t changes = processor->count + (has_penalties(&processor->job->penalties) ? ahead : 0);
    return changes * CHANGE_WORDS + (has_mask(processor, 0) ? mask_words(vocabulary) : 0);
}

static void copy_allowed(const LogitProcessor *processor, int vocabulary, int drafts, uint32_t *mask) {
    size_t words = mask_words(vocabulary);
    if (processor->masker) {
        memcpy(mask, processor->masks->mask(processor->masker) + drafts * words, words * sizeof *mask);
        return;
    }
    memset(mask, 0xFF, words * sizeof *mask);
    mask[words - 1] >>= words * 32 - vocabulary;
}

/* Where only an end token may follow, it does, however short the answer is. */
static void write_mask(const LogitProcessor *processor, int vocabulary, int drafts, uint32_t *mask) {
    copy_allowed(processor, vocabulary, drafts, mask);
    if (!bars_end_tokens(processor, drafts))
        return;
    for (int i = 0; i < processor->job->end_token_count; i++) {
        uint32_t id = (uint32_t)processor->job->end_tokens[i];
        if (id < (uint32_t)vocabulary)
            mask[id / 32] &= ~(1u << id % 32);
    }
    for (size_t word = 0; word < mask_words(vocabulary); word++)
        if (mask[word] != 0)
            return;
    copy_allowed(processor, vocabulary, drafts, mask);
}

/* Does to a copy of the changes what penalise() would do for the drafts. Returns how many there are then. */
static size_t penalise_drafts(const LogitProcessor *processor, const int32_t *drafts, int count,
                              uint32_t *words) {
    size_t total = processor->count, places[MAX_DRAFTS];
    for (int i = 0; i < count; i++) {
        Slot slot = processor->count > 0 ? *find_slot(processor, drafts[i]) : (Slot){0};
        for (int earlier = 0; earlier < i; earlier++)
            if (drafts[earlier] == drafts[i])
                slot = (Slot){.change = (uint32_t)places[earlier] + 1, .generated = true};
        places[i] = slot.change ? slot.change - 1 : total++;

        LogitChange change = {.id = drafts[i], .divisor = 1};
        if (slot.change)
            memcpy(&change, words + places[i] * CHANGE_WORDS, sizeof change);
        add_penalties(&change, &processor->job->penalties, slot.generated);
        memcpy(words + places[i] * CHANGE_WORDS, &change, sizeof change);
    }
    return total;
}

LogitEditRow logit_processor_write(const LogitProcessor *processor, int vocabulary, const int32_t *drafts,
                                   int count, LogitEdits *edits) {
    LogitEditRow row = {
        .changes = edits->word_count, .change_count = (int32_t)processor->count, .mask = NO_MASK};
    if (processor->count > 0)
        memcpy(edits->words + row.changes, processor->changes, processor->count * sizeof(LogitChange));
    if (has_penalties(&processor->job->penalties))
        row.change_count = (int32_t)penalise_drafts(processor, drafts, count, edits->words + row.changes);
    edits->word_count += row.change_count * CHANGE_WORDS;
    if (has_mask(processor, count)) {
        row.mask = edits->word_count;
        write_mask(processor, vocabulary, count, edits->words + row.mask);
        edits->word_count += (int32_t)mask_words(vocabulary);
    }
    return row;
}
