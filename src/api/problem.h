/* Why a request failed, as its client will be told. Any thread. */
#pragma once

#include "tpd/base.h"

typedef enum ProblemKind {
    PROBLEM_INVALID,
    PROBLEM_UNSUPPORTED,
    PROBLEM_TOO_LONG,
    PROBLEM_BAD_KEY,
    PROBLEM_NO_ROUTE,
    PROBLEM_NO_MODEL,
    PROBLEM_METHOD,
    PROBLEM_TOO_SLOW,
    PROBLEM_BODY_TOO_LARGE,
    PROBLEM_HEAD_TOO_LARGE,
    PROBLEM_POISON,
    PROBLEM_QUEUE_FULL,
    PROBLEM_NOT_FINITE,
    PROBLEM_UNAVAILABLE,
} ProblemKind;

enum {
    PROBLEM_KIND_COUNT = PROBLEM_UNAVAILABLE + 1
};

typedef struct Problem {
    ProblemKind kind;
    char parameter[64]; /* or "" */
    char message[768];
} Problem;

PRINTF(4)
void problem_set(Problem *problem, ProblemKind kind, const char *parameter, const char *format, ...);
/* For `return reject(problem, PROBLEM_INVALID, "top_p", "...")`. */
#define reject(...) (problem_set(__VA_ARGS__), false)

int problem_status(const Problem *problem);
const char *problem_code(const Problem *problem);
const char *problem_kind_code(ProblemKind kind);
ProblemKind problem_kind_for_status(int status);
const char *problem_headers(const Problem *problem);
/* In OpenAI's shape. */
void problem_write(const Problem *problem, Buffer *json);
