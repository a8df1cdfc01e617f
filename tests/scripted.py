"""A real checkpoint that writes given texts, so that tests can follow an agent through the whole daemon.

    scripted.write(folder, {"": "Hello.", "weather": "<tool_call>...", "rain": "Take a coat."})

A key is a cue, and becomes a token. The model writes the script of the last-listed cue that its prompt has,
or that of "" if it has none, and then ends its turn. One attention head finds the cue, which picks the
script's first token; each token of a script then picks the next. Where a constraint forbids that token, the
model picks at random.
"""

import json
import lzma
import math

import numpy as np

import harness
import tiny

PIECE_CHARACTERS = 24
HEAD_SIZE = 32
END = "<|im_end|>"
QWEN3_TOKENIZER = harness.REFERENCE_DATA / "tokenizers/qwen3/tokenizer.json.xz"
# A script's next token outweighs a cue, which outweighs the script for no cue, which outweighs chance.
NEXT, CUED, UNCUED = 300, 120, 30

# It refuses what Qwen's templates refuse, and has their format for calls.
TEMPLATE = """\
{%- set thinks = enable_thinking | default(true) %}
{%- set effort = reasoning_effort | default("xhigh") %}
{%- if thinks and effort not in ["low", "medium", "xhigh"] %}{{ raise_exception("bad effort") }}{% endif %}
{%- if not messages | selectattr("role", "eq", "user") | list %}{{ raise_exception("no user") }}{% endif %}
{{- "Effort: " ~ effort ~ "\\n" if thinks }}
{%- for tool in tools or [] %}{{ tool.function | tojson ~ "\\n" }}{% endfor %}
{%- for message in messages %}
  {%- if message.role == "system" and not loop.first %}{{ raise_exception("late system message") }}{% endif %}
  {{- "<|im_start|>" ~ message.role ~ "\\n" }}
  {{- "<think>\\n" ~ message.reasoning_content ~ "\\n</think>\\n\\n" if message.role == "assistant" }}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}
    {{- "<tool_call>\\n<function=" ~ call.function.name ~ ">\\n" }}
    {%- for key, value in call.function.arguments | items %}
      {%- set text = value if value is string else value | tojson %}
      {{- "<parameter=" ~ key ~ ">\\n" ~ text ~ "\\n</parameter>\\n" }}
    {%- endfor %}
    {{- "</function>\\n</tool_call>" }}
  {%- endfor %}
  {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "<|im_start|>assistant\\n<think>\\n" ~ ("" if thinks else "\\n</think>\\n\\n") }}
{%- endif %}"""


def call(name, /, **arguments):
    """A call in the format of TEMPLATE."""
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def after(reasoning, answer):
    """For a prompt that has opened the reasoning."""
    return f"{reasoning}\n</think>\n\n{answer}"


class Vocabulary:
    """A byte-level tokenizer with further tokens: cues, and pieces of scripts, which no text encodes to."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.words = tokenizer["model"]["vocab"]
        self.added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
        self.size = 1 + max(*self.words.values(), *self.added.values())
        self.next = {}  # from a piece's id to that of the token after it
        self.alphabet = list(tiny.tokenizer()["model"]["vocab"])[:256]

    def _new_id(self):
        self.size += 1
        return self.size - 1

    def add_cue(self, text):
        added = self.tokenizer["added_tokens"]
        added.append(added[0] | {"id": self._new_id(), "content": text, "special": False})
        return added[-1]["id"]

    def add_script(self, script):
        """Returns its first token. A piece that is already another token is joined with a neighbour."""
        cuts = range(0, len(script), PIECE_CHARACTERS)
        pieces = script if isinstance(script, list) else [script[at : at + PIECE_CHARACTERS] for at in cuts]
        following, pending = self.added[END], ""
        for piece in reversed(pieces):
            pending = piece + pending
            spelling = "".join(self.alphabet[byte] for byte in pending.encode())
            if pending not in self.added and spelling not in self.words:
                self.words[spelling] = self._new_id()
            elif pending not in self.added and self.next.get(self.words[spelling]) != following:
                continue
            token = self.added.get(pending) or self.words[spelling]
            assert self.next.setdefault(token, following) == following, f"{pending} is in two scripts"
            following, pending = token, ""
        return self.add_script([pieces[0] + pieces[1], *pieces[2:]]) if pending else following


def qwen3_tokenizer():
    return json.loads(lzma.decompress(QWEN3_TOKENIZER.read_bytes()))


def write(folder, scripts, *, template=TEMPLATE, tokenizer=None, **config):
    """A script is a text, or the list of its tokens. Keywords replace keys of config.json."""
    vocabulary = Vocabulary(tokenizer or tiny.tokenizer())
    cues = {cue: vocabulary.add_cue(cue) for cue in scripts if cue}
    first = {cue: vocabulary.add_script(script) for cue, script in scripts.items()}
    assert len(cues) <= HEAD_SIZE

    # Of the hidden state, place 0 is 1 for every token, and each cue and each piece has a place of its own.
    hidden = math.ceil((1 + len(cues) + len(vocabulary.next)) / 32) * 32
    embedding, head = (np.zeros((vocabulary.size, hidden), np.float32) for _ in range(2))
    query, key, value = (np.zeros((HEAD_SIZE, hidden), np.float32) for _ in range(3))
    still = HEAD_SIZE // 2 - 1  # the place in a head that RoPE hardly turns
    embedding[:, 0], query[still, 0] = 1, 24
    uncued = first.get("", vocabulary.added[END])
    head[uncued, 0] = UNCUED
    for place, (cue, token) in enumerate(cues.items(), 1):
        embedding[token, place], key[still, place], value[place - 1, place] = 1, 24 * place, 1
        head[uncued, place] = -CUED
        head[first[cue], place] = CUED
    for place, (token, following) in enumerate(vocabulary.next.items(), 1 + len(cues)):
        embedding[token, place], head[following, place] = 1, NEXT

    layer, norm = "model.layers.0", np.full(hidden, hidden**-0.5, np.float32)
    tensors = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": norm}
    tensors |= {f"{layer}.{name}_layernorm": norm for name in ["input", "post_attention"]}
    attention = {"q": query, "k": key, "v": value, "o": value.T}
    tensors |= {f"{layer}.self_attn.{name}_proj": weight for name, weight in attention.items()}
    unused = {"gate": (32, hidden), "up": (32, hidden), "down": (hidden, 32)}
    tensors |= {f"{layer}.mlp.{name}_proj": np.zeros(shape, np.float32) for name, shape in unused.items()}

    shape = {"hidden_size": hidden, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": HEAD_SIZE}
    shape |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": vocabulary.size}
    rest = {"rope_theta": 1e12, "sliding_window": None, "max_position_embeddings": 40960}
    rest |= {"torch_dtype": "bfloat16", "bos_token_id": None, "eos_token_id": vocabulary.added[END]}
    config = tiny.FAMILIES["mistral"].config | shape | rest | config
    tiny.write_folder(folder, config, {f"{name}.weight": each for name, each in tensors.items()}, "bfloat16")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": vocabulary.added[END]}))
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary.tokenizer))
    (folder / "chat_template.jinja").write_text(template)
    return folder
