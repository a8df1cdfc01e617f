/* What of a step crosses to the GPU: the filled parts of its arrays, its attention's work lists, and the
 * entries of the page tables that have changed.
 *
 * Graphs have the addresses of the step built in, so each step goes to the same place; the stream keeps that
 * behind the step before. There each slot has a page table of its own for each cache group, which stays. */
#include <string.h>

#include "gpu.h"

enum {
    PATCH_WORDS = sizeof((Patch *)0)->words / sizeof(uint32_t),
    OTHER_RUNS = 4 + MAX_ATTENTION_SHAPES * LIST_KINDS, /* beside the page tables' */
};

typedef struct Delivery {
    Gpu *gpu;
    Step *sent;
    Patch *patches;
    int count;
} Delivery;

static int page_groups(const Gpu *gpu) {
    return MAX(gpu->options.limits.page_groups, 1);
}

static size_t delivered_bytes(const Gpu *gpu, size_t pages) {
    return gpu->work_count * sizeof(AttentionWork) + step_size(pages);
}

void gpu_delivery_open(Gpu *gpu) {
    size_t bytes = delivered_bytes(gpu, max_step_pages(&gpu->options.limits));
    gpu->sent = allocate(1, bytes);
    gpu->attention_work = gpu_allocate(&gpu->device, bytes);
    gpu->step = gpu->attention_work ? (Step *)(gpu->attention_work + gpu->work_count) : NULL;
}

size_t gpu_patch_bytes(const Gpu *gpu, bool has_tables) {
    const DeviceLimits *limits = &gpu->options.limits;
    size_t words = delivered_bytes(gpu, has_tables ? max_step_pages(limits) : 0) / sizeof(uint32_t);
    return (words / PATCH_WORDS + (size_t)limits->sequences * page_groups(gpu) + OTHER_RUNS) * sizeof(Patch);
}

/* A run of the host's copy. */
static void send_run(Delivery *delivery, const void *begin, const void *end) {
    for (const uint32_t *word = begin; word < (const uint32_t *)end; word += PATCH_WORDS) {
        Patch *patch = &delivery->patches[delivery->count++];
        patch->first = (uint32_t)(word - (const uint32_t *)delivery->gpu->sent);
        patch->count = (uint32_t)MIN((const uint32_t *)end - word, PATCH_WORDS);
        memcpy(patch->words, word, patch->count * sizeof *word);
    }
}

static void send_table(Delivery *delivery, int32_t *table, const int32_t *pages, int count) {
    if (memcmp(table, pages, count * sizeof *pages) == 0)
        return;
    int same = 0;
    while (table[same] == pages[same])
        same++;
    memcpy(table + same, pages + same, (count - same) * sizeof *pages);
    send_run(delivery, table + same, table + count);
}

static int listed_positions(const Step *step, int sequence) {
    for (const StepRound *round = step->rounds; round < step->rounds + step->round_count; round++)
        if (round->sequence == sequence)
            return step->sequences[sequence].length + round->reach;
    return step->sequences[sequence].length;
}

/* Also points the sequences of the host's copy at them. A drafter's pass has those of its step. */
static void send_tables(Delivery *delivery, const Step *step) {
    int groups = page_groups(delivery->gpu), listed = 0;
    int table_pages = (int)divide_up(delivery->gpu->options.limits.context, PAGE_TOKENS);
    for (int i = 0; i < step->sequence_count; i++) {
        const StepSequence *sequence = &step->sequences[i];
        for (int group = 0; group < groups; group++) {
            int table = (step->tokens[sequence->first_row].slot * groups + group) * table_pages;
            int first = listed - sequence->first_page[group];
            int count = (int)divide_up(listed_positions(step, i), PAGE_TOKENS) - first;
            if (step->pass == PASS_MODEL)
                send_table(delivery, delivery->sent->pages + table + first, step->pages + listed, count);
            delivery->sent->sequences[i].first_page[group] = table;
            listed += count;
        }
    }
}

/* Entries that the last step filled, and this one does not, become empty. */
static void send_lists(Delivery *delivery) {
    Gpu *gpu = delivery->gpu;
    for (int shape = 0; shape < gpu->options.limits.attention_count; shape++) {
        for (ListKind kind = 0; kind < LIST_KINDS; kind++) {
            WorkList *list = &gpu->lists[shape][kind];
            AttentionWork *work = memset(gpu->sent + list->first, 0, list->count * sizeof *work);
            int before = list->count;
            list->count = gpu_divide_attention(gpu, delivery->sent, shape, kind, work);
            send_run(delivery, work, work + MAX(before, list->count));
        }
    }
}

int gpu_write_patches(Gpu *gpu, const Step *step, Patch *patches) {
    Delivery delivery = {gpu, (Step *)(gpu->sent + gpu->work_count), patches, 0};
    const char *source = (const char *)step;
    char *copy = (char *)delivery.sent;
    /* All but the unused ends of the arrays, in the order of their places. */
    const struct {
        const void *begin, *end;
    } runs[] = {
        {step, step->sequences + step->sequence_count},
        {step->sequences + STEP_MAX_SEQUENCES, step->samples + step->sample_count},
        {step->samples + STEP_MAX_SEQUENCES, step->tokens + step->token_count},
        {step->tokens + STEP_MAX_TOKENS, step->pages},
    };
    for (size_t i = 0; i < COUNT_OF(runs); i++)
        memcpy(copy + ((const char *)runs[i].begin - source), runs[i].begin,
               (const char *)runs[i].end - (const char *)runs[i].begin);
    send_tables(&delivery, step);
    for (size_t i = 0; i < COUNT_OF(runs); i++)
        send_run(&delivery, copy + ((const char *)runs[i].begin - source),
                 copy + ((const char *)runs[i].end - source));
    send_lists(&delivery);
    return delivery.count;
}
