/* Whole answers in JSON. For the loop. */
#pragma once

#include "api/problem.h"
#include "tpd/http.h"

void respond_json(HttpConnection *connection, int status, const json_t *value);
/* In the dialect of the request's path. */
void respond_problem(HttpConnection *connection, const Problem *problem);
/* The same, with these in place of the problem's own headers. */
void respond_problem_with(HttpConnection *connection, const Problem *problem, const char *headers);
