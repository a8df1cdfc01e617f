#!/usr/bin/env python3
"""Writes a seeded bf16 checkpoint with a real model's shape, for benchmarks. Needs PyTorch and safetensors.

Its text is nonsense, but it costs what the real model costs: the same tensors, and as large a vocabulary.
"""

import argparse
import importlib
import itertools
import json
import pathlib
import string
from collections.abc import Iterator
from typing import Any

LLAMA3: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "eos_token_id": 128255,
}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": LLAMA3
    | {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "tie_word_embeddings": False,
    },
    "llama-3.2-1b": LLAMA3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
}
Shapes = dict[str, tuple[int, ...]]


def key_width(config: dict[str, Any]) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"])


def shards(config: dict[str, Any]) -> Iterator[Shapes]:
    """The tensors' shapes by name: those outside the layers, then each layer's."""
    hidden, wide, keys = config["hidden_size"], config["intermediate_size"], key_width(config)
    outer: Shapes = {
        "model.embed_tokens.weight": (config["vocab_size"], hidden),
        "model.norm.weight": (hidden,),
    }
    if not config["tie_word_embeddings"]:
        outer["lm_head.weight"] = (config["vocab_size"], hidden)
    yield outer
    layer: Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    for index in range(config["num_hidden_layers"]):
        yield {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}


def tokenizer(size: int) -> dict[str, Any]:
    """Byte-level BPE: the bytes, then ever longer runs of letters, then one special token."""
    spare = map(chr, itertools.count(256))
    tokens = [
        chr(byte) if 32 < byte < 127 or (byte > 160 and byte != 173) else next(spare) for byte in range(256)
    ]
    runs = ("".join(run) for n in (2, 3, 4) for run in itertools.product(string.ascii_lowercase, repeat=n))
    words = list(itertools.islice(runs, size - 257))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "added_tokens": [{"id": size - 1, "content": "<|end|>", "special": True} | flags],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens + words)},
            "merges": [f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, len(word))],
        },
    }


def write(folder: pathlib.Path, shape: str, **overrides: Any) -> pathlib.Path:
    """Writes the folder unless it already holds this checkpoint, and returns it."""
    config = SHAPES[shape] | overrides
    config_file = folder / "config.json"
    if config_file.exists():
        if json.loads(config_file.read_text()) != config:
            raise SystemExit(f"{folder} holds another model; choose an empty folder")
        return folder
    torch, safetensors = (importlib.import_module(name) for name in ("torch", "safetensors.torch"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(0)

    def seeded(size: tuple[int, ...]) -> Any:
        noise = torch.randn(size, generator=generator, device=device)
        return (1 + noise / 10 if len(size) == 1 else noise / size[1] ** 0.5).bfloat16().cpu()

    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for index, shapes in enumerate(shards(config)):
        file = f"model-{index:05}.safetensors"
        safetensors.save_file(
            {name: seeded(size) for name, size in shapes.items()}, folder / file, {"format": "pt"}
        )
        (folder / file).chmod(0o644)
        files |= dict.fromkeys(shapes, file)
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer(config["vocab_size"])))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|end|>", "chat_template": template})
    )
    config_file.write_text(json.dumps(config))  # last, since it marks the folder as complete
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=pathlib.Path)
    arguments = parser.parse_args()
    print(write(arguments.folder, arguments.shape))
