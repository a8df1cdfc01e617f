#!/usr/bin/env python3
"""What tpd is compared with on a GPU. Prints tokens a second, for bench_gpu.py."""

import argparse
import importlib
import json
import pathlib
import time
from collections.abc import Callable
from typing import Any

import checkpoint_layout

torch = importlib.import_module("torch")


def best_seconds(work: Callable[[], Any], rounds: int) -> float:
    """The first round only warms up."""
    times = []
    for _ in range(rounds + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def products(folder: pathlib.Path) -> float:
    """A prefill of 4,096 tokens, if the layers' four matrix products were all that it took."""
    config, rows = json.loads((folder / "config.json").read_text()), 4096
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    shapes = [
        (hidden + 2 * checkpoint_layout.key_width(config), hidden),
        (hidden, hidden),
        (2 * wide, hidden),
        (hidden, wide),
    ]
    noise = {"device": "cuda", "dtype": torch.bfloat16}
    inputs = {depth: torch.randn(rows, depth, **noise) for depth in (hidden, wide)}
    weights = [
        torch.randn(shape, **noise) / shape[1] ** 0.5 for shape in shapes * config["num_hidden_layers"]
    ]

    def multiply() -> None:
        for weight in weights:
            torch.nn.functional.linear(inputs[weight.shape[1]], weight)

    return rows / best_seconds(multiply, 5)


def compiled(folder: pathlib.Path) -> float:
    """One greedy stream, 128 in and 512 out. With a static cache, generate() compiles its decoding step."""
    transformers = importlib.import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    prompt = torch.arange(128, device="cuda")[None]
    options = {
        "min_new_tokens": 512,
        "max_new_tokens": 512,
        "do_sample": False,
        "cache_implementation": "static",
    }
    return 512 / best_seconds(lambda: model.generate(prompt, **options), 1)


if __name__ == "__main__":
    baselines = {"products": products, "compiled": compiled}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", choices=baselines)
    parser.add_argument("folder", type=pathlib.Path)
    arguments = parser.parse_args()
    print(baselines[arguments.baseline](arguments.folder))
