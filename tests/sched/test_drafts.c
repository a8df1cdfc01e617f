/* What lookup expects, and how many drafts are worth trying. */
#include "sched/drafts.h"
#include "unit.h"

static const DraftPolicy LOOKUP = {.max_tokens = 7, .row_cost = 0.05f, .round_cost = 0.04f};
static const DraftPolicy HEAD = {
    .max_tokens = 3, .has_weights = true, .row_cost = 0.01f, .round_cost = 0.04f, .proposal_cost = 0.06f};

static TokenList tokens_of(const char *text) {
    TokenList tokens = {0};
    for (; *text; text++)
        token_list_append(&tokens, *text);
    return tokens;
}

static void assert_expects(const char *text, const char *expected) {
    AUTO_TOKENS tokens = tokens_of(text);
    Lookup lookup = {0};
    lookup_extend(&lookup, tokens.ids, (int)tokens.count);
    assert_int_equal(lookup.match > 0, *expected != '\0');
    for (int i = 0; expected[i]; i++)
        assert_int_equal(lookup_expect(&lookup, tokens.ids, i), expected[i]);
    lookup_clear(&lookup);
}

static void the_longest_match_wins_and_then_the_latest(void **state) {
    assert_expects("a", "");
    assert_expects("abxab", "");
    assert_expects("wxyz12-xyz34-wxyz", "12-");
    assert_expects("xyz12-xyz34+xyz", "34+");
    assert_expects("-ababa", "bababab");
}

static void a_copy_is_followed_past_lines_that_occur_twice_while_the_index_grows(void **state) {
    enum {
        ORIGINAL = 900
    };
    AUTO_TOKENS text = {0};
    for (int i = 0; i < 2 * ORIGINAL; i++)
        token_list_append(&text, i % 100 >= 10 ? i % 100 : 100 + i % ORIGINAL);
    Lookup lookup = {0};
    for (int length = ORIGINAL + SHORTEST_MATCH; length < 2 * ORIGINAL; length++) {
        lookup_extend(&lookup, text.ids, length);
        assert_int_equal(lookup_expect(&lookup, text.ids, 0), text.ids[length]);
    }
    lookup_clear(&lookup);
}

static void drafts_follow_those_in_flight_as_far_as_they_can_stand(void **state) {
    AUTO_TOKENS tokens = tokens_of("the quick brown fox jumps over the lazy dog; the quick brown fox ");
    const Allowance allowance = {.drafts = 2, .streams = 1};
    Drafts drafts = {.in_flight[0] = {.count = 3, .ids = {'j', 'u', 'm'}}};
    assert_int_equal(drafts_choose(&drafts, &LOOKUP, &tokens, 0, allowance).ids[0], 'j');
    assert_int_equal(drafts_choose(&drafts, &LOOKUP, &tokens, 1, allowance).ids[0], 's');
    drafts.in_flight[0].ids[1] = '?';
    assert_int_equal(drafts_choose(&drafts, &LOOKUP, &tokens, 1, allowance).ids[0], 'm');
    drafts_release(&drafts);
}

/* Runs rounds in which up to `right` drafts stand, and returns their time in plain steps. */
static double run_rounds(Drafts *drafts, int rounds, int right, int streams) {
    double time = 0;
    for (int i = 0; i < rounds; i++) {
        Round round =
            drafts_choose(drafts, &HEAD, NULL, 0, (Allowance){3, 3, streams, i % RETRY_INTERVAL == 0});
        drafts->proposed = round.proposal_count;
        drafts_learn(drafts, &HEAD, &round, MIN(round.count, right), &(Sampled){0}, 0);
        time += 1 + (round.count > 0 ? HEAD.round_cost : 0) + HEAD.row_cost * (float)round.count +
                HEAD.proposal_cost * (float)round.proposal_count;
    }
    return time;
}

static void drafts_that_always_fall_cost_little_and_come_back_when_they_stand(void **state) {
    Drafts drafts = {0};
    assert_true(run_rounds(&drafts, 500, 0, 1) < 500 * 1.015);
    run_rounds(&drafts, 200, 3, 1);
    assert_int_equal(drafts.proposed, 3);
}

static void a_crowd_gets_no_drafts(void **state) {
    Drafts drafts = {0};
    run_rounds(&drafts, 1, 3, 8);
    assert_int_equal(drafts.proposed, 3);
    run_rounds(&drafts, 1, 3, 256);
    assert_int_equal(drafts.proposed, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_longest_match_wins_and_then_the_latest),
        cmocka_unit_test(a_copy_is_followed_past_lines_that_occur_twice_while_the_index_grows),
        cmocka_unit_test(drafts_follow_those_in_flight_as_far_as_they_can_stand),
        cmocka_unit_test(drafts_that_always_fall_cost_little_and_come_back_when_they_stand),
        cmocka_unit_test(a_crowd_gets_no_drafts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
