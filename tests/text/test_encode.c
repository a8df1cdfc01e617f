/* What only a C caller can do to the tokenizer. test_tokenizer.py compares its ids with a reference. */
#include "unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tpd/text.h"

enum {
    A,
    B,
    AB,
    REPLACEMENT,
    END
};

static const char letters[] =
    "{\"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2, \"\uFFFD\": 3}, \"merges\": [\"a b\"]},"
    " \"added_tokens\": [{\"id\": 4, \"content\": \"<end>\", \"special\": true}],"
    " \"normalizer\": {\"type\": \"NFC\"},"
    " \"pre_tokenizer\": {\"type\": \"Split\", \"pattern\": {\"Regex\": \"\\\\s\"}, \"behavior\": "
    "\"Removed\"},"
    " \"decoder\": {\"type\": \"Fuse\"}}";

static int load(void **state) {
    char folder[] = "/tmp/tpd-test-XXXXXX";
    assert_non_null(mkdtemp(folder));
    AUTO_FREE char *path = string_format("%s/tokenizer.json", folder);
    json_auto_t *document = json_loads(letters, 0, NULL);
    assert_int_equal(json_dump_file(document, path, 0), 0);
    Error error;
    *state = tokenizer_load(folder, &error);
    unlink(path);
    rmdir(folder);
    assert_succeeds(*state, error);
    return 0;
}

static int unload(void **state) {
    tokenizer_free(*state);
    return 0;
}

static void bytes_that_are_not_utf8_become_replacements(void **state) {
    static const char text[] = "ab\xFF a\xF0\x9F";
    static const int32_t expected[] = {AB, REPLACEMENT, A, REPLACEMENT};
    AUTO_TOKENS tokens = {0};
    Error error;
    assert_succeeds(tokenizer_encode(*state, text, strlen(text), true, &tokens, &error), error);
    assert_int_equal(tokens.count, COUNT_OF(expected));
    assert_memory_equal(tokens.ids, expected, sizeof expected);
}

typedef struct Worker {
    pthread_t thread;
    const Tokenizer *tokenizer;
    TokenList tokens;
} Worker;

enum {
    ROUNDS = 2000
};

static void *encode_repeatedly(void *argument) {
    static const char text[] = "aab a b<end>";
    Worker *worker = argument;
    Error error;
    for (int round = 0; round < ROUNDS; round++)
        if (!tokenizer_encode(worker->tokenizer, text, strlen(text), false, &worker->tokens, &error))
            break;
    return NULL;
}

static void threads_share_a_tokenizer(void **state) {
    static const int32_t expected[] = {A, AB, A, B, END};
    Worker workers[4] = {0};
    Error error;
    for (Worker *worker = workers; worker < workers + COUNT_OF(workers); worker++) {
        worker->tokenizer = *state;
        assert_succeeds(thread_start(&worker->thread, "encode", encode_repeatedly, worker, &error), error);
    }
    for (Worker *worker = workers; worker < workers + COUNT_OF(workers); worker++) {
        pthread_join(worker->thread, NULL);
        assert_int_equal(worker->tokens.count, ROUNDS * COUNT_OF(expected));
        for (size_t i = 0; i < worker->tokens.count; i++)
            assert_int_equal(worker->tokens.ids[i], expected[i % COUNT_OF(expected)]);
        token_list_free(&worker->tokens);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_that_are_not_utf8_become_replacements),
        cmocka_unit_test(threads_share_a_tokenizer),
    };
    return cmocka_run_group_tests(tests, load, unload);
}
