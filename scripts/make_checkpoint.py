#!/usr/bin/env python3
"""Writes a seeded checkpoint with a real model's shape, for benchmarks. Needs PyTorch.

Its text is nonsense, but it costs what the real model costs: the same tensors, and as large a vocabulary.
Given a config.json instead of a shape, it writes sparse files of headers alone, for `tpd check`; that needs
only the standard library.
"""

import argparse
import collections
import concurrent.futures
import importlib
import itertools
import json
import math
import pathlib
import string
from typing import Any, BinaryIO

import checkpoint_layout as layout

WRITERS = 8
PIECE_BYTES = 16 << 20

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
LLAMA3_8B = LLAMA3 | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128, "zero_point": True}
QWEN3 = {"dtype": "bfloat16", "hidden_act": "silu", "rms_norm_eps": 1e-6, "num_key_value_heads": 4}
GEMMA4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "vocab_size": 262144,
    "eos_token_id": 262143,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 0,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
}
GEMMA4_LAYERS = ["sliding_attention"] * 5 + ["full_attention"]
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": LLAMA3_8B,
    "llama-3.1-8b-fp8": LLAMA3_8B | {"quantization_config": FP8},
    "llama-3.1-8b-awq": LLAMA3_8B | {"quantization_config": AWQ},
    "llama-3.1-70b": LLAMA3_8B
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "llama-3.2-1b": LLAMA3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "qwen3-30b-a3b": QWEN3
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "eos_token_id": 151935,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": False,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "head_dim": 128,
        "rope_theta": 1000000.0,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "gemma-4-31b": GEMMA4
    | {
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_hidden_layers": 60,
        "layer_types": GEMMA4_LAYERS * 10,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
    },
    "gemma-4-26b-a4b": GEMMA4
    | {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 30,
        "layer_types": GEMMA4_LAYERS * 5,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gpt-oss-120b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "vocab_size": 201088,
        "eos_token_id": 201087,
        "max_position_embeddings": 131072,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "layer_types": ["sliding_attention", "full_attention"] * 18,
        "sliding_window": 128,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"],
        },
    },
    "qwen3.5-27b": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": False,
        "text_config": QWEN3
        | {
            "model_type": "qwen3_5_text",
            "vocab_size": 248320,
            "eos_token_id": 248319,
            "max_position_embeddings": 262144,
            "hidden_size": 5120,
            "intermediate_size": 17408,
            "num_hidden_layers": 64,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
            "num_attention_heads": 24,
            "head_dim": 256,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
            "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 48,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
    },
}


def with_nvfp4(config: layout.Config) -> layout.Config:
    """As NVIDIA publishes Qwen's hybrids: the mixers in FP8, and the MLPs and the head in NVFP4."""
    layers = {
        name.removesuffix(".weight"): {"quant_algo": "FP8" if "attn." in name else "W4A16_NVFP4"}
        for shard in layout.shards(config)
        for name in shard
        if name.endswith((*layout.QUANTISED_ENDINGS, "lm_head.weight"))
    }
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return config | {"quantization_config": settings}


SHAPES["qwen3.5-27b-fp8"] = SHAPES["qwen3.5-27b"] | {"quantization_config": FP8}
SHAPES["qwen3.8-27b-nvfp4"] = with_nvfp4(SHAPES["qwen3.5-27b"])  # the two have one shape


def tokenizer(size: int, *specials: str) -> dict[str, Any]:
    """Byte-level BPE: the bytes, then ever longer runs of letters, then special tokens; the last one ends."""
    specials += ("<|end|>",)
    spare = map(chr, itertools.count(256))
    tokens = [
        chr(byte) if 32 < byte < 127 or (byte > 160 and byte != 173) else next(spare) for byte in range(256)
    ]
    runs = ("".join(run) for n in (2, 3, 4) for run in itertools.product(string.ascii_lowercase, repeat=n))
    words = list(itertools.islice(runs, size - 256 - len(specials)))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "added_tokens": [
            {"id": index, "content": word, "special": True} | flags
            for index, word in enumerate(specials, size - len(specials))
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens + words)},
            "merges": [f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, len(word))],
        },
    }


class Seeder:
    """Makes tensors that keep activations near 1, on a GPU where there is one. Belongs to one thread."""

    def __init__(self, config: layout.Config) -> None:
        self.config = config
        self.torch = importlib.import_module("torch")
        device = "cuda" if self.torch.cuda.is_available() else "cpu"
        self.source = {"generator": self.torch.Generator(device).manual_seed(0), "device": device}

    def _values(self, name: str, part: layout.Stored, columns: int) -> Any:
        if part.type == "I32":
            words = self.torch.randint(-(2**31), 2**31, part.shape, dtype=self.torch.int32, **self.source)
            # Zero points of 7 and 8 centre the weights, whose deviation is then 4.6 steps. The sum wraps.
            return ((words & 0x11111111) + 0x77777777) if name.endswith("qzeros") else words
        if part.type == "U8":  # 4-bit floats, whose elements have a deviation of 2.9
            power = 127 - round(math.log2(2.9 * columns**0.5))
            low, high = (power, power + 1) if name.endswith("scales") else (0, 256)
            return self.torch.randint(low, high, part.shape, dtype=self.torch.uint8, **self.source)
        noise = self.torch.randn(part.shape, **self.source)
        if part.type == "F8_E4M3":
            return 64 + noise * 4 if name.endswith("weight_scale") else noise * 64
        if not part.shape:  # ModelOpt's scale for a whole matrix
            return (1 + noise / 10) / (64 * 2.9 if name.endswith("scale_2") else 64) / columns**0.5
        if name.endswith(("weight_scale_inv", "scales")):
            return (1 + noise / 10) / (4.6 if name.endswith("scales") else 64) / columns**0.5
        if len(part.shape) > 1:
            return noise / columns**0.5
        if name.endswith("A_log"):
            return noise - 3
        if layout.is_gemma(self.config) and "k_norm" in name:  # nothing else scales its scores
            return (1 + noise / 10) / columns**0.5
        adds_one = layout.is_hybrid(self.config) and "linear_attn" not in name
        return noise / 10 if adds_one else 1 + noise / 10

    def tensors(self, name: str, shape: tuple[int, ...]) -> dict[str, Any]:
        types = {
            "BF16": "bfloat16",
            "F16": "float16",
            "F32": "float32",
            "F8_E4M3": "float8_e4m3fn",
            "I32": "int32",
            "U8": "uint8",
        }
        return {
            key: self._values(key, part, shape[-1]).to(getattr(self.torch, types[part.type]))
            for key, part in layout.stored(self.config, name, shape).items()
        }


def write_tensor(file: BinaryIO, tensor: Any) -> None:
    """In pieces, through pinned memory, which a GPU fills many times faster than any other."""
    torch = importlib.import_module("torch")
    staging = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=tensor.is_cuda)
    for piece in tensor.reshape(-1).view(torch.uint8).split(PIECE_BYTES):
        file.write(staging[: len(piece)].copy_(piece).numpy())


def write_shard(path: pathlib.Path, parts: dict[str, layout.Stored], tensors: dict[str, Any]) -> None:
    """Leaves holes if there are no tensors. The widest types go first, which aligns them all."""
    names = sorted(parts, key=lambda name: -layout.TYPE_BYTES[parts[name].type])
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + parts[name].size
        header[name] = {"dtype": parts[name].type, "shape": parts[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names if tensors else []:
            write_tensor(file, tensors.pop(name))
        file.truncate(8 + len(text) + end)
    path.chmod(0o644)


def write_weights(folder: pathlib.Path, config: layout.Config, seeder: Seeder | None) -> None:
    files: dict[str, str] = {}
    writing: collections.deque[concurrent.futures.Future[None]] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(WRITERS) as pool:
        for index, shapes in enumerate(layout.shards(config)):
            file = f"model-{index:05}.safetensors"
            parts: dict[str, layout.Stored] = {}
            tensors: dict[str, Any] = {}
            for name, shape in shapes.items():
                parts |= layout.stored(config, name, shape)
                tensors |= seeder.tensors(name, shape) if seeder else {}
            files |= dict.fromkeys(parts, file)
            writing.append(pool.submit(write_shard, folder / file, parts, tensors))
            if len(writing) == WRITERS:  # bounds the memory that waiting shards hold
                writing.popleft().result()
        for shard in writing:
            shard.result()
    if seeder:
        seeder.torch.cuda.empty_cache()  # a daemon may want the GPU's memory next
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _write_folder(folder: pathlib.Path, config: layout.Config, seeded: bool) -> pathlib.Path:
    config_file, marker = folder / "config.json", folder / "headers-only"
    if config_file.exists():
        if json.loads(config_file.read_text()) != config or marker.exists() == seeded:
            raise SystemExit(f"{folder} holds another model; choose an empty folder")
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder, config, Seeder(config) if seeded else None)
    if not seeded:
        marker.touch()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer(layout.text_config(config)["vocab_size"])))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|end|>", "chat_template": template})
    )
    config_file.write_text(json.dumps(config))  # last, since it marks the folder as complete
    return folder


def write(folder: pathlib.Path, shape: str, **overrides: Any) -> pathlib.Path:
    """Writes the folder unless it already holds this checkpoint, and returns it."""
    return _write_folder(folder, SHAPES[shape] | overrides, seeded=True)


def write_unquantised(path: pathlib.Path, config: layout.Config, shapes: layout.Shapes) -> list[str]:
    """One shard in 16 bits, as drafters and towers are published. Returns the tensors' names."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    seeder = Seeder(config)
    parts = {k: v for name, shape in shapes.items() for k, v in layout.stored(config, name, shape).items()}
    tensors = {k: v for name, shape in shapes.items() for k, v in seeder.tensors(name, shape).items()}
    write_shard(path, parts, tensors)
    return list(parts)


def extend(model: pathlib.Path, folder: pathlib.Path, config: layout.Config, shapes: layout.Shapes) -> None:
    """Makes a folder of links to the model's files, with another configuration and one more shard."""
    folder.mkdir(exist_ok=True)
    for path in [*model.glob("*.safetensors"), *model.glob("tokenizer*")]:
        (folder / path.name).unlink(missing_ok=True)
        (folder / path.name).symlink_to(path.resolve())
    index = json.loads((model / "model.safetensors.index.json").read_text())
    names = write_unquantised(folder / "extra.safetensors", config, shapes)
    index["weight_map"] |= dict.fromkeys(names, "extra.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))


def write_headers(folder: pathlib.Path, config: layout.Config) -> pathlib.Path:
    """Likewise, for any family, with weights that read as zeroes and take no room."""
    return _write_folder(folder, config, seeded=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help=f"{', '.join(SHAPES)}, or the path of a config.json")
    parser.add_argument("folder", type=pathlib.Path)
    arguments = parser.parse_args()
    if arguments.shape in SHAPES:
        print(write(arguments.folder, arguments.shape))
    elif pathlib.Path(arguments.shape).is_file():
        print(write_headers(arguments.folder, json.loads(pathlib.Path(arguments.shape).read_text())))
    else:
        parser.error(f"{arguments.shape} is no file, and none of {', '.join(SHAPES)}")


if __name__ == "__main__":
    main()
