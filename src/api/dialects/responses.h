/* Reading OpenAI's Responses requests. Any thread. */
#pragma once

#include "api/request.h"

bool responses_read(const json_t *document, const ServedModel *model, Request *request, Problem *problem);
