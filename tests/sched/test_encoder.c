/* Prompts with images, against a device that only remembers which tile it holds. An image's tokens are the
 * number of their tile here, so each row shows what it should find. */
#include <stdlib.h>

#include "sched/scheduler.h"
#include "unit.h"

enum {
    PICTURES = 4,
    TILES = 3, /* of each */
    SIDE = 4,  /* of a tile, in tokens and in pixels */
    TILE_TOKENS = SIDE * SIDE,
    FIRST_TILE = 100, /* as a token */
    STAGES = 5,
    JOBS = 24,
    MAX_LENGTH = 400,
    ANSWER = 6,
};

typedef struct Rig {
    TowerSpec tower;
    Picture *pictures[PICTURES];
    Scheduler *scheduler;
    Step *step;
    unsigned seed;
    int tile, stages; /* on the device */
    int encoded;      /* tiles begun */
    int open_jobs;
    bool is_open[JOBS];
    int rows_of[JOBS]; /* in the last step */
} Rig;

static Picture *picture_numbered(int number, ImageRows rows) {
    Picture *picture = allocate(1, sizeof *picture);
    *picture = (Picture){.references = 1,
                         .rules.rows = rows,
                         .tiling = {{SIDE, SIDE}, {SIDE, SIDE}, .grid = {TILES - 1, 1}},
                         .digest = {{(uint8_t)(1 + number)}}};
    picture->tiles = allocate(TILES, tile_bytes(&picture->tiling));
    for (int tile = 0; tile < TILES; tile++)
        picture->tiles[tile * tile_bytes(&picture->tiling)] = (uint8_t)(FIRST_TILE + number * TILES + tile);
    return picture;
}

static Rig *rig_new(ImageRows rows, int step_tokens, int blocks, bool has_states) {
    Rig *rig = allocate(1, sizeof *rig);
    rig->tower = (TowerSpec){.patches.merge = 1, .blocks = STAGES - 2, .hidden = 1, .feed_forward = 1};
    for (int i = 0; i < PICTURES; i++)
        rig->pictures[i] = picture_numbered(i, rows);
    const SchedulerLimits limits = {
        .tokens = step_tokens,
        .samples = 8,
        .sequences = 8,
        .layout = {1, {{0, 1}}, has_states},
        .blocks = blocks,
        .idle_blocks = blocks,
        .prefix_cache = true,
        .vocabulary = 256,
        .encoder = {&rig->tower, 2 * tower_stage_work(&rig->tower, TILE_TOKENS), NULL},
    };
    rig->scheduler = scheduler_new(limits, NULL);
    rig->step = allocate(1, step_size((size_t)JOBS * MAX_LENGTH));
    return rig;
}

static void rig_free(Rig *rig) {
    scheduler_free(rig->scheduler);
    for (int i = 0; i < PICTURES; i++) {
        assert_int_equal(rig->pictures[i]->references, 1);
        picture_release(rig->pictures[i]);
    }
    free(rig->step);
    free(rig);
}

/* A digit is a picture, and any other character a token. */
static void submit(Rig *rig, Job job, const char *prompt) {
    AUTO_TOKENS tokens = {0};
    for (; *prompt; prompt++) {
        int number = *prompt - '0';
        for (int tile = 0; number < PICTURES && tile < TILES; tile++) {
            image_spans_append(&job.images, (ImageSpan){rig->pictures[number], tile, (int)tokens.count, 0});
            for (int i = 0; i < TILE_TOKENS; i++)
                token_list_append(&tokens, FIRST_TILE + number * TILES + tile);
        }
        token_list_append(&tokens, *prompt % 32);
    }
    job.tokens = tokens.ids;
    job.token_count = job.score_from = (int)tokens.count;
    job.max_length = job.max_length ?: job.token_count + ANSWER;
    scheduler_add(rig->scheduler, job_copy(&job));
    image_spans_free(&job.images);
    rig->is_open[job.id] = true;
    rig->open_jobs++;
}

static void close_job(Rig *rig, uint64_t id) {
    rig->open_jobs -= rig->is_open[id];
    rig->is_open[id] = false;
}

static void encode(Rig *rig, const Step *step) {
    if (step->encoding.stage_count == 0)
        return;
    if (step->encoding.first_stage == 0) {
        rig->tile = *(const uint8_t *)(step->pages + step->page_count);
        rig->stages = 0;
        rig->encoded++;
    }
    assert_int_equal(step->encoding.first_stage, rig->stages);
    assert_in_range(step->encoding.stage_count, 1, 2);
    rig->stages += step->encoding.stage_count;
}

static void run_step(Rig *rig) {
    Step *step = rig->step;
    uint64_t ids[STEP_MAX_SEQUENCES];
    assert_true(scheduler_plan(rig->scheduler, step, ids));
    assert_true(step->sequence_count + step->encoding.adds_job > 0);
    encode(rig, step);
    memset(rig->rows_of, 0, sizeof rig->rows_of);
    for (int i = 0; i < step->sequence_count; i++) {
        int end = step->sequences[i].first_row + step->sequences[i].row_count;
        rig->rows_of[ids[i]] = step->sequences[i].row_count;
        for (int row = step->sequences[i].first_row; row < end; row++) {
            const StepToken *token = &step->tokens[row];
            assert_int_equal(token->image.feature > 0, token->id >= FIRST_TILE);
            assert_true(token->id < FIRST_TILE || (token->id == rig->tile && rig->stages == STAGES));
            assert_true(row + token->image.ahead < end);
        }
    }

    static const Sampled results[STEP_MAX_SEQUENCES];
    EventList events = {0};
    scheduler_finish(rig->scheduler, results, &events);
    for (size_t i = 0; i < events.count; i++)
        if (events.events[i].finish != FINISH_NONE)
            close_job(rig, events.events[i].id);
    free(events.events);
}

static void run_all(Rig *rig) {
    for (int steps = 0; rig->open_jobs > 0; steps++) {
        assert_in_range(steps, 0, 100000);
        run_step(rig);
    }
}

static void earlier_images_are_not_encoded_again(void **state) {
    Rig *rig = rig_new(ROWS_AS_TEXT, 64, 100, false);
    submit(rig, (Job){.id = 0}, "look0andtellmewhatitshows");
    run_all(rig);
    submit(rig, (Job){.id = 1}, "look0andtellmewhatitshowsnow1again");
    run_all(rig);
    assert_int_equal(rig->encoded, 2 * TILES);
    rig_free(rig);
}

static void choices_share_the_encoding(void **state) {
    Rig *rig = rig_new(ROWS_AS_TEXT, 64, 100, false);
    for (int id = 0; id < 6; id++)
        submit(rig, (Job){.id = id}, "look01now");
    run_all(rig);
    assert_int_equal(rig->encoded, 2 * TILES);
    rig_free(rig);
}

static void a_stream_has_a_row_in_every_step_while_others_are_encoded(void **state) {
    Rig *rig = rig_new(ROWS_SEE_AHEAD, 20, 100, false);
    submit(rig, (Job){.id = 0, .max_length = MAX_LENGTH}, "hello");
    run_step(rig);
    submit(rig, (Job){.id = 1}, "look0123now");
    while (rig->is_open[1]) {
        run_step(rig);
        assert_int_equal(rig->rows_of[0], 1);
    }
    rig_free(rig);
}

/* Each load alone leaves a step too few rows for a tile, and never ends. */
static void a_tile_that_must_be_whole_outlasts_streams_drafts_and_short_prompts(void **state) {
    const struct {
        int step_tokens, jobs, drafts, max_length;
        const char *prompt;
    } loads[] = {
        {TILE_TOKENS + 1, 3, 0, 30, "hello"},
        {TILE_TOKENS + 4, 3, 7, 60, "@@@@@"},
        {TILE_TOKENS + 8, 3, 0, 12, "helloworlds"},
    };
    for (size_t i = 0; i < COUNT_OF(loads); i++) {
        Rig *rig = rig_new(ROWS_SEE_AHEAD, loads[i].step_tokens, 100, false);
        rig->scheduler->limits.drafts = (DraftPolicy){.max_tokens = loads[i].drafts, .is_forced = true};
        rig->scheduler->limits.samples = loads[i].step_tokens;
        submit(rig, (Job){.id = 0}, "look01now");
        for (int steps = 0; rig->is_open[0]; steps++) {
            assert_in_range(steps, 0, 250);
            for (int id = 1; id <= MIN(loads[i].jobs, steps); id++)
                if (!rig->is_open[id])
                    submit(rig, (Job){.id = id, .max_length = loads[i].max_length}, loads[i].prompt);
            run_step(rig);
        }
        rig_free(rig);
    }
}

static int choose(Rig *rig, int count) {
    return rand_r(&rig->seed) % count;
}

/* With priorities, suspects, cancellations and too little memory. */
static void every_row_finds_its_tile_and_every_job_ends(void **state) {
    for (unsigned seed = 0; seed < 120; seed++) {
        Rig *rig = rig_new(seed % 3, TILE_TOKENS + (int)seed % 40, 30 + (int)seed % 50, seed % 6 == 1);
        rig->seed = seed;
        for (int id = 0; id < JOBS; id++) {
            char prompt[] = "abcdefghijklmnopqrstuvwxyz";
            for (int i = choose(rig, 4); i > 0; i--)
                prompt[choose(rig, 26)] = (char)('0' + choose(rig, PICTURES));
            submit(rig, (Job){.id = id, .priority = choose(rig, 3), .alone = choose(rig, 10) == 0}, prompt);
            for (int steps = choose(rig, 8); steps > 0 && rig->open_jobs > 0; steps--)
                run_step(rig);
            int victim = choose(rig, 4 * JOBS);
            if (victim <= id) {
                scheduler_cancel(rig->scheduler, victim);
                close_job(rig, victim);
            }
        }
        run_all(rig);
        rig_free(rig);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(earlier_images_are_not_encoded_again),
        cmocka_unit_test(choices_share_the_encoding),
        cmocka_unit_test(a_stream_has_a_row_in_every_step_while_others_are_encoded),
        cmocka_unit_test(a_tile_that_must_be_whole_outlasts_streams_drafts_and_short_prompts),
        cmocka_unit_test(every_row_finds_its_tile_and_every_job_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
