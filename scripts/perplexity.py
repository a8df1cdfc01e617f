#!/usr/bin/env python3
"""What FP8 activations and an FP8 cache cost a trained model, as perplexity on one long text.

The model is a folder with one model.safetensors in 16 bits. Its projections are first rounded to FP8,
with a scale for each row.
"""

import argparse
import json
import math
import pathlib
import shutil
import statistics
import tempfile
import urllib.request
from typing import Any

import ml_dtypes
import numpy
import safetensors.numpy

import serving

ROOT = pathlib.Path(__file__).resolve().parent.parent
FP8_LARGEST = 448
SCHEME = {"type": "float", "num_bits": 8, "symmetric": True}
QUANTISATION = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": SCHEME | {"strategy": "channel"},
            "input_activations": SCHEME | {"strategy": "token", "dynamic": True},
        }
    },
}
VARIANTS = {
    "FP8 weights": {"quantised_activations": "false"},
    "and FP8 activations": {"quantised_activations": "true"},
    "and an FP8 cache": {"quantised_activations": "false", "kv_cache_type": "fp8"},
    "and both": {"quantised_activations": "true", "kv_cache_type": "fp8"},
}


def write_fp8(model: pathlib.Path, folder: pathlib.Path) -> pathlib.Path:
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weights = tensors[name].astype(numpy.float32)
        scales = numpy.abs(weights).max(axis=1, keepdims=True).clip(min=1e-12) / FP8_LARGEST
        tensors |= {name: (weights / scales).astype(ml_dtypes.float8_e4m3fn), f"{name}_scale": scales}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": QUANTISATION}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def post(url: str, **body: object) -> Any:
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode())) as response:
        return json.load(response)


def perplexity(url: str, text: str, count: int) -> float:
    tokens = post(f"{url}/tokenize", prompt=text)["tokens"]
    if len(tokens) < count:
        raise SystemExit(f"the text has only {len(tokens)} tokens")
    answer = post(f"{url}/v1/completions", prompt=tokens[:count], max_tokens=0, echo=True, logprobs=0)
    return math.exp(-statistics.fmean(answer["choices"][0]["logprobs"]["token_logprobs"][1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=pathlib.Path)
    parser.add_argument("text", type=pathlib.Path)
    parser.add_argument("--tokens", type=int, default=8000, help="from the text's start")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--tpd", type=pathlib.Path, default=ROOT / "build" / "tpd")
    arguments = parser.parse_args()
    text, first = arguments.text.read_text(encoding="utf-8-sig"), 0.0
    with tempfile.TemporaryDirectory() as folder:
        model = write_fp8(arguments.model, pathlib.Path(folder, "model"))
        common = {"model": model, "devices": arguments.devices, "state_dir": f"{folder}/state"}
        for name, settings in VARIANTS.items():
            with serving.serve(arguments.tpd, **common, **settings) as daemon:
                value = perplexity(daemon.url, text, arguments.tokens)
            first = first or value
            print(f"{name}: {value:.3f} ({value / first - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main()
