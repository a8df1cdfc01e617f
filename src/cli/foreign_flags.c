/* What to write instead of each flag. */
#include "cli/foreign_flags.h"

#include <string.h>

static const struct {
    const char *names[6];
    const char *advice;
} foreign_flags[] = {
    {{"-m"}, "use --model, with a folder of safetensors"},
    {{"-hf", "--hf-repo"}, "run \"tpd pull ORG/NAME\", and then use --model ORG/NAME"},
    {{"--revision"}, "run \"tpd pull ORG/NAME --revision REVISION\", and serve the folder that it prints"},
    {{"--download-dir"}, "set HF_HOME"},
    {{"--host", "--port"}, "use --listen HOST:PORT"},
    {{"--uds"}, "use --listen unix:PATH"},
    {{"--tensor-parallel-size", "-tp", "--tensor-split", "-ts", "--split-mode", "--device"},
     "use --devices with one device for each rank, as in --devices cuda:0,cuda:1"},
    {{"--n-gpu-layers", "--gpu-layers", "-ngl"}, "every layer runs on the devices of --devices"},
    {{"--max-model-len", "--ctx-size", "-c"}, "use --set max_context=TOKENS"},
    {{"--max-num-seqs", "--parallel", "-np"}, "use --set max_sequences=COUNT"},
    {{"--max-num-batched-tokens", "--batch-size", "-b", "--ubatch-size", "-ub"},
     "use --set max_step_tokens=TOKENS"},
    {{"--gpu-memory-utilization"}, "use --set gpu_memory_fraction=FRACTION"},
    {{"--threads", "-t"}, "use --set cpu_threads=COUNT"},
    {{"--served-model-name", "--alias", "-a"}, "use --set served_name=NAME"},
    {{"--api-key", "--api-key-file"}, "put the keys in a file, and use --set api_key_file=FILE"},
    {{"--allowed-origins"}, "use --set cors_origins=LIST"},
    {{"--chat-template", "--chat-template-file"}, "use --set chat_template=FILE"},
    {{"--override-generation-config", "--temp", "--top-k", "--top-p", "--min-p"},
     "use --set defaults=JSON, as in {\"temperature\": 0.6}"},
    {{"--default-chat-template-kwargs", "--chat-template-kwargs"},
     "use --set defaults=JSON, as in {\"chat_template_kwargs\": {\"enable_thinking\": false}}"},
    {{"--speculative-config", "--model-draft", "-md", "--draft-max"},
     "speculation is on by default; for a separate drafter, use --set speculation.model=MODEL"},
    {{"--no-enable-prefix-caching"}, "use --set prefix_cache=false"},
    {{"--enable-prefix-caching", "--enable-chunked-prefill", "--cont-batching", "--flash-attn", "-fa",
      "--metrics"},
     "leave it out: tpd does that by default"},
    {{"--enable-auto-tool-choice", "--tool-call-parser", "--reasoning-parser", "--reasoning-format",
      "--jinja"},
     "leave it out: the formats of tool calls and reasoning are read from the chat template"},
    {{"--dtype", "--quantization", "-q"}, "leave it out: the format of the weights is read from config.json"},
    {{"--trust-remote-code"}, "leave it out: tpd never runs a model's code"},
};

/* vLLM takes underscores for hyphens. */
static bool is_named(const char *word, const char *name) {
    for (; *name; word++, name++)
        if (*word != *name && !(*word == '_' && *name == '-'))
            return false;
    return *word == '\0' || *word == '=';
}

bool foreign_flags_refuse(int argc, char **argv, Error *error) {
    for (int at = 1; at < argc; at++) {
        for (size_t i = 0; i < COUNT_OF(foreign_flags) && argv[at][0] == '-'; i++) {
            const char *const *names = foreign_flags[i].names;
            for (size_t j = 0; j < COUNT_OF(foreign_flags[i].names) && names[j]; j++)
                if (is_named(argv[at], names[j]))
                    return fail(error, ERROR_USAGE, "%s is not a flag of tpd; %s", names[j],
                                foreign_flags[i].advice);
        }
    }
    return true;
}
