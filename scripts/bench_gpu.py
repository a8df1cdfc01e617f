#!/usr/bin/env python3
"""Measures tpd on the first GPU, through HTTP with `tpd bench`, against the card's own limits.

Run `make gpu-programs` first. Seeded checkpoints are written into --folder when they are missing.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import pathlib
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

import make_checkpoint

ROOT = pathlib.Path(__file__).resolve().parent.parent


@dataclasses.dataclass
class Decode:
    name: str
    shape: str
    streams: int
    input_tokens: int
    output_tokens: int
    flags: tuple[str, ...] = ("--temperature", "0")


DECODES = [
    Decode("8b", "llama-3.1-8b", 1, 128, 512),
    Decode("8b-sampled", "llama-3.1-8b", 1, 128, 512, ("--temperature", "0.8", "--top-p", "0.9")),
    Decode("8b-long", "llama-3.1-8b", 1, 32768, 128),
    Decode("8b-8", "llama-3.1-8b", 8, 896, 256),
    Decode("8b-64", "llama-3.1-8b", 64, 896, 256),
    Decode("1b", "llama-3.2-1b", 1, 128, 512),
]


def step_bytes(row: Decode) -> float:
    """What a step must read on average: every weight but an untied embedding, and each stream's KV cache."""
    config = make_checkpoint.SHAPES[row.shape]
    weights = sum(math.prod(size) for shard in make_checkpoint.shards(config) for size in shard.values())
    if not config["tie_word_embeddings"]:
        weights -= config["vocab_size"] * config["hidden_size"]
    context = row.input_tokens + row.output_tokens / 2
    cache = row.streams * context * config["num_hidden_layers"] * 2 * make_checkpoint.key_width(config)
    return float(2 * (weights + cache))


@contextlib.contextmanager
def serve(build: pathlib.Path, model: pathlib.Path) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [
        "--model",
        str(model),
        "--listen",
        address,
        "--devices",
        "cuda:0",
        "--set",
        f"state_dir={model}.state",
    ]
    started = time.monotonic()
    with subprocess.Popen([str(build / "tpd"), "serve", *flags]) as daemon:
        try:
            while daemon.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/health"):
                    break
                time.sleep(0.01)
            else:
                raise SystemExit("tpd did not start")
            print(f"{model.name}: ready after {time.monotonic() - started:.2f} s", flush=True)
            yield f"http://{address}"
        finally:
            daemon.terminate()


def bench(build: pathlib.Path, url: str, row: Decode) -> Any:
    sizes = {
        "streams": row.streams,
        "requests": row.streams,
        "input-tokens": row.input_tokens,
        "output-tokens": row.output_tokens,
    }
    flags = [f"--{name}={value}" for name, value in sizes.items()]
    return json.loads(
        subprocess.check_output([str(build / "tpd"), "bench", "--json", "--url", url, *flags, *row.flags])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help=f"any of {', '.join(row.name for row in DECODES)}; all by default"
    )
    parser.add_argument("--folder", type=pathlib.Path, default=ROOT / "build" / "checkpoints")
    parser.add_argument("--build", type=pathlib.Path, default=ROOT / "build")
    arguments = parser.parse_args()
    rows = [row for row in DECODES if row.name in arguments.rows or not arguments.rows]

    card, measured = subprocess.check_output([arguments.build / "read-bandwidth"], text=True).splitlines()
    bandwidth = float(measured)
    print(f"{card} reads {bandwidth / 1e9:,.0f} GB/s", flush=True)
    for shape in dict.fromkeys(row.shape for row in rows):
        with serve(arguments.build, make_checkpoint.write(arguments.folder / shape, shape)) as url:
            for row in (row for row in rows if row.shape == shape):
                result = bench(arguments.build, url, row)
                rate = (
                    result["stream_tokens_per_s"] if row.streams == 1 else 1 / result["token_gap_s"]["median"]
                )
                share = rate * step_bytes(row) / bandwidth
                print(
                    f"{row.name}: {rate * row.streams:,.1f} tokens/s, {share:.1%} of the limit",
                    flush=True,
                )


if __name__ == "__main__":
    main()
