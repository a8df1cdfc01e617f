"""Tiny seeded checkpoints of each model family, written as real Hugging Face folders. Needs only numpy.

Weights come from a hash of the tensor's name, not from numpy's generators, so recorded references hold for
every version of numpy. Their scales make attention sharp and biases large, so that a mistake in either shows.
"""

import dataclasses
import hashlib
import json
import math
import pathlib

import numpy as np

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = [
    *[("Ġ", letter) for letter in "taiswobc"],
    *[tuple(pair) for pair in ["he", "in", "er", "on", "re", "at", "en", "or", "nd", "ll", "es", "ou"]],
    ("Ġt", "he"),
    ("in", "g"),
    ("Ġa", "nd"),
    ("Ġo", "f"),
]
# Bytes have their own values as ids; merges and special tokens follow. The total, 283, is prime.
END_OF_TEXT, START_OF_TURN, END_OF_TURN = (256 + len(MERGES) + i for i in range(3))
VOCABULARY = END_OF_TURN + 1

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

COMMON_CONFIG = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": END_OF_TURN,
}


@dataclasses.dataclass
class Family:
    dtype: str
    shards: int
    config: dict


def _family(class_name, dtype, shards=1, **config):
    identity = {"architectures": [f"{class_name}ForCausalLM"], "model_type": class_name.lower()}
    return Family(dtype, shards, COMMON_CONFIG | identity | {"torch_dtype": dtype} | config)


DEFAULT = "llama3"
FAMILIES = {
    # Four ranks replicate its two KV heads, and the head size is not the hidden size over the heads.
    "llama3": _family(
        "Llama",
        "bfloat16",
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=32,
        rope_theta=500000.0,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ),
    "llama2": _family(
        "Llama", "float16", shards=3, attention_bias=True, rope_scaling={"type": "linear", "factor": 2.0}
    ),
    # Its feed-forward width needs padding at every rank count.
    "mistral": _family("Mistral", "float32", head_dim=64, intermediate_size=203, sliding_window=24),
    "qwen2": _family(
        "Qwen2",
        "bfloat16",
        shards=2,
        hidden_size=256,
        num_key_value_heads=1,
        num_hidden_layers=3,
        rope_theta=1000000.0,
        tie_word_embeddings=True,
        use_sliding_window=True,
        sliding_window=40,
        max_window_layers=2,
    ),
    # As published, it has more rows than tokens, and a window that is set but switched off.
    "qwen3": _family(
        "Qwen3",
        "bfloat16",
        num_key_value_heads=2,
        head_dim=128,
        vocab_size=320,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 1000000.0},
        tie_word_embeddings=True,
        use_sliding_window=False,
        sliding_window=16,
        max_window_layers=0,
    ),
}


def noise(name, *shape):
    """Uniform values of mean 0 and variance 1 that depend only on the name and the size."""
    bits = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * math.prod(shape)), "<i2")
    return (bits * (math.sqrt(3) / 32768)).astype(np.float32).reshape(shape)


def weights(config):
    """The f32 tensors that a config.json calls for, by name."""
    family, hidden, wide = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = (head_size * config[key] for key in ["num_attention_heads", "num_key_value_heads"])
    all_biased = config.get("attention_bias", False)
    tensors = {}

    def linear(name, rows, columns, gain=1.0, biased=False):
        tensors[f"{name}.weight"] = noise(family + name, rows, columns) * (gain / math.sqrt(columns))
        if biased:
            tensors[f"{name}.bias"] = noise(f"{family}{name}.bias", rows) * 0.5

    def norm(name, size):
        tensors[f"{name}.weight"] = 1 + noise(family + name, size) * 0.25

    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        norm(f"{layer}.input_layernorm", hidden)
        for name, rows, gain in [("q", queries, 1.4), ("k", keys, 1.4), ("v", keys, 1)]:
            linear(f"{layer}.self_attn.{name}_proj", rows, hidden, gain, all_biased or family == "qwen2")
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head_size)
            norm(f"{layer}.self_attn.k_norm", head_size)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, biased=all_biased)
        norm(f"{layer}.post_attention_layernorm", hidden)
        linear(f"{layer}.mlp.gate_proj", wide, hidden)
        linear(f"{layer}.mlp.up_proj", wide, hidden)
        linear(f"{layer}.mlp.down_proj", hidden, wide)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2)
    return tensors


@dataclasses.dataclass
class Typed:
    """A tensor that keeps its own type, whatever the checkpoint's is. `values` has that type's bytes."""

    type_name: str
    values: np.ndarray

    @property
    def shape(self):
        return self.values.shape


def encode(values, dtype):
    """The format's name for the type, and the bytes."""
    if isinstance(values, Typed):
        return values.type_name, values.values.tobytes()
    if dtype == "bfloat16":
        return "BF16", (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    name, layout = {"float16": ("F16", "<f2"), "float32": ("F32", "<f4")}[dtype]
    return name, values.astype(layout).tobytes()


def write_safetensors(path, tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        type_name, stored = encode(values, dtype)
        offsets = [len(data), len(data) + len(stored)]
        header[name] = {"dtype": type_name, "shape": list(values.shape), "data_offsets": offsets}
        data += stored
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_weights(folder, tensors, dtype, shards=1):
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
        return
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        write_safetensors(folder / file, {n: t for n, t in tensors.items() if weight_map[n] == file}, dtype)
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def tokenizer():
    """Byte-level BPE, in which a byte that does not print is spelled with a character from U+0100 on."""
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    tokens = [chr(256 + unprintable.index(byte) if byte in unprintable else byte) for byte in range(256)]
    tokens += [left + right for left, right in MERGES]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": END_OF_TEXT + i, "content": s} | flags for i, s in enumerate(SPECIAL_TOKENS)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [" ".join(pair) for pair in MERGES],
        },
    }


def _write_json(path, value):
    path.write_text(json.dumps(value, indent=1))


def write(folder, name=DEFAULT, **config_overrides):
    """Writes one of FAMILIES into `folder`, which it returns. Keywords replace keys of config.json."""
    config = FAMILIES[name].config | config_overrides
    return write_folder(folder, config, weights(config), config["torch_dtype"], FAMILIES[name].shards)


def write_folder(folder, config, tensors, dtype, shards=1):
    folder = pathlib.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {"eos_token_id": [END_OF_TURN, END_OF_TEXT]})
    _write_json(folder / "tokenizer.json", tokenizer())
    _write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|endoftext|>",
            "eos_token": "<|im_end|>",
            "chat_template": CHAT_TEMPLATE,
        },
    )
    write_weights(folder, tensors, dtype, shards)
    return folder
