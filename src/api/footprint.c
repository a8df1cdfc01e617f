#include "api/footprint.h"

#include <string.h>

size_t footprint_of_request(const Request *request) {
    size_t bytes = json_memory(request->source) + json_memory(request->variables) +
                   json_memory(request->tools) + json_memory(request->allowed_tools) +
                   json_memory(request->schema) + json_memory(request->tool_origins) +
                   request->repeated.length;
    bytes += images_memory(&request->images);
    if (request->pattern)
        bytes += strlen(request->pattern);
    for (size_t i = 0; i < request->stop_count; i++)
        bytes += request->stops[i].length * (1 + sizeof(uint32_t));
    for (size_t i = 0; i < request->prompt_count; i++)
        bytes += request->prompts[i].count * sizeof(int32_t) * (1 + request->choices_per_prompt);
    return bytes + request->bias_count * sizeof(LogitBias) * (1 + request_choice_count(request));
}

size_t footprint_of_reply(const Reply *reply) {
    /* The engine has the generated tokens too, and a chat's text is there again as its parts. */
    size_t bytes = sizeof *reply + reply->event_count * sizeof(ReplyEvent) + reply->text.length +
                   reply->top_count * sizeof(ScoredToken) + 2 * reply->generated.count * sizeof(int32_t);
    if (reply->answer)
        bytes += reply->text.length + reply->answer->delta_count * sizeof(AnswerDelta);
    bytes += reply->inputs.text.length + reply->inputs.count * sizeof *reply->inputs.ends;
    if (reply->prompt_scores)
        bytes += reply->prompt->count * (1 + reply->request->prompt_top_count) * sizeof(ScoredToken);
    return bytes;
}
