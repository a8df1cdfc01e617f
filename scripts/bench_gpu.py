#!/usr/bin/env python3
"""Measures tpd on the first GPU, through HTTP with `tpd bench`, against the card's own limits.

Run `make gpu-programs` first. Seeded checkpoints are written into --folder when they are missing.
docs/performance.md explains each row.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

import checkpoint_layout
import make_checkpoint
import serving

SCRIPTS = pathlib.Path(__file__).resolve().parent
LARGE, SMALL = "llama-3.1-8b", "llama-3.2-1b"
GREEDY = ("--temperature=0",)
SAMPLED = ("--temperature=0.8", "--top-p=0.9")
SEEDS = itertools.count(1)  # a new one for each load, or the prefix cache would have its prompts


@dataclasses.dataclass
class Server:
    build: pathlib.Path
    model: pathlib.Path
    bandwidth: float
    cache_bits: int
    url: str
    pid: int
    start_seconds: float

    def load(
        self, streams: int, tokens_in: int, tokens_out: int, *flags: str, seed: int = 0, rounds: int = 1
    ) -> Any:
        sizes = {
            "streams": streams,
            "requests": streams * rounds,
            "input-tokens": tokens_in,
            "output-tokens": tokens_out,
            "seed": seed or next(SEEDS),
        }
        command = [str(self.build / "tpd"), "bench", "--json", "--url", self.url, *(flags or GREEDY)]
        return json.loads(subprocess.check_output(command + [f"--{name}={n}" for name, n in sizes.items()]))

    def limit(self, streams: int, context: float) -> float:
        """Steps a second, if reading the bytes that a step needs were all."""
        config = make_checkpoint.SHAPES[self.model.name]
        return self.bandwidth / checkpoint_layout.step_bytes(config, streams, context, self.cache_bits)

    def baseline(self, name: str) -> float:
        return float(subprocess.check_output([sys.executable, SCRIPTS / "baselines.py", name, self.model]))


@contextlib.contextmanager
def serve(arguments: argparse.Namespace, shape: str, bandwidth: float) -> Iterator[Server]:
    model = make_checkpoint.write(arguments.folder / shape, shape)
    settings = {
        "devices": "cuda:0",
        "gpu_memory_fraction": 0.75 if shape == LARGE else 0.9,  # the rest is for the baselines
        "state_dir": f"{model}.state",
        "request_log": "false",
        "speculation.method": "off",  # seeded models repeat themselves, which lookup would exploit
    } | dict(arguments.set)
    cache_bits = 8 if settings.get("kv_cache_type") == "fp8" else 16
    with serving.serve(arguments.build / "tpd", model=model, **settings) as daemon:
        yield Server(arguments.build, model, bandwidth, cache_bits, *daemon)


def one_stream(server: Server, tokens_in: int = 128, tokens_out: int = 512) -> str:
    rate = server.load(1, tokens_in, tokens_out)["stream_tokens_per_s"]
    return f"{rate:,.1f} tokens/s, {rate / server.limit(1, tokens_in + tokens_out / 2):.1%} of the limit"


def sampled(server: Server) -> str:
    greedy, rate = (server.load(1, 128, 512, *flags)["stream_tokens_per_s"] for flags in (GREEDY, SAMPLED))
    return f"{rate:,.1f} tokens/s, {rate / greedy:.1%} of greedy"


def many_streams(server: Server, streams: int, tokens_in: int = 896, tokens_out: int = 256) -> str:
    """The median gap is a step in which every stream decodes; the whole includes the prompts' time."""
    result = server.load(streams, tokens_in, tokens_out)
    steps = 1 / result["token_gap_s"]["median"]
    share = steps / server.limit(streams, tokens_in + tokens_out / 2)
    whole, gap = result["output_tokens_per_s"], result["token_gap_s"]["max"]
    return (
        f"{steps * streams:,.0f} tokens/s, {share:.1%} of the limit; "
        f"{whole:,.0f} tokens/s over the whole run, longest gap {gap * 1e3:.0f} ms"
    )


def prefill_rate(server: Server, tokens: int = 4096, rounds: int = 5) -> float:
    return float(tokens / server.load(1, tokens, 1, rounds=rounds)["first_token_s"]["median"])


def prefill(server: Server) -> str:
    return f"{prefill_rate(server):,.0f} tokens/s"


def long_prefill(server: Server) -> str:
    return f"{prefill_rate(server, 32000, 2):,.0f} tokens/s"


def next_turn(server: Server, cached: int = 100_000, new: int = 200) -> str:
    """With one seed, a longer prompt begins with a shorter one."""
    seed = next(SEEDS)
    turns = [server.load(1, cached + n * new, 1, seed=seed)["first_token_s"]["median"] for n in range(4)]
    return f"first token in {statistics.median(turns[1:]) * 1e3:.1f} ms"


def prefix(server: Server) -> str:
    seed = next(SEEDS)
    cold, warm = (server.load(1, 8000, 1, seed=seed)["first_token_s"]["median"] for _ in range(2))
    return f"first token in {warm * 1e3:.1f} ms, not {cold * 1e3:.0f} ms, {cold / warm:.1f} times sooner"


def chat_rate(server: Server, streams: int, **fields: Any) -> float:
    def ask(seed: int) -> int:
        body = {"messages": [{"role": "user", "content": "people"}], "max_tokens": 256, "seed": seed} | fields
        request = urllib.request.Request(f"{server.url}/v1/chat/completions", json.dumps(body).encode())
        with urllib.request.urlopen(request) as response:
            return int(json.load(response)["usage"]["completion_tokens"])

    start = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(streams) as pool:
        return sum(pool.map(ask, range(streams))) / (time.monotonic() - start)


def constrained(server: Server) -> str:
    """The array is too long to finish, so both kinds of answer have as many tokens."""
    fields = {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer"},
        "kind": {"enum": ["cat", "dog"]},
    }
    item = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    schema = {"name": "pets", "schema": {"type": "array", "items": item, "minItems": 100}}
    wanted = {"type": "json_schema", "json_schema": schema}
    chat_rate(server, 1, response_format=wanted, max_tokens=1)  # the first schema builds the token index
    shares = (
        chat_rate(server, n, response_format=wanted) / chat_rate(server, n, ignore_eos=True) for n in (1, 64)
    )
    return "{:.1%} of unconstrained speed with one stream, {:.1%} with 64".format(*shares)


def footprint(server: Server) -> str:
    def busy_seconds() -> float:
        tasks = pathlib.Path(f"/proc/{server.pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

    before = busy_seconds()
    time.sleep(4)
    busy = (busy_seconds() - before) / 4
    status = pathlib.Path(f"/proc/{server.pid}/status").read_text()
    kibibytes = sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
    return (
        f"{kibibytes * 1024 / 1e9:.2f} GB of host memory apart from mapped files; idle, {busy:.2%} of a core"
    )


def share_of_group(build: pathlib.Path, shape: str, ranks: int, bandwidth: float, context: int = 400) -> str:
    """One stream on one rank that plays its own peers. It needs no weights, no other GPU and no daemon."""
    config = make_checkpoint.SHAPES[shape]
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(config))
        command = [str(build / "profile-step"), "--whole", f"--one-of={ranks}", folder, f"1x1@{context}"]
        rate = 1e6 / float(subprocess.check_output(command).split()[1])
    limit = bandwidth * ranks / checkpoint_layout.step_bytes(config, 1, context)
    return f"{rate:,.1f} tokens/s, {rate / limit:.1%} of that rank's limit"


SHARES = {"70b-one-of-8": ("llama-3.1-70b", 8), "8b-one-of-2": (LARGE, 2)}
ROWS: dict[str, tuple[str, Callable[[Server], str]]] = {
    "1b": (SMALL, one_stream),
    "start": (LARGE, lambda server: f"ready after {server.start_seconds:.2f} s"),
    "8b": (LARGE, one_stream),
    "sampled": (LARGE, sampled),
    "long": (LARGE, lambda server: one_stream(server, 32768, 128)),
    "2-streams": (LARGE, lambda server: many_streams(server, 2)),
    "8-streams": (LARGE, lambda server: many_streams(server, 8)),
    "64-streams": (LARGE, lambda server: many_streams(server, 64)),
    "256-streams": (LARGE, lambda server: many_streams(server, 256, 768, 512)),
    "agents": (LARGE, lambda server: many_streams(server, 8, 20000, 2000)),
    "short-agents": (LARGE, lambda server: many_streams(server, 8, 20000, 600)),
    "next-turn": (LARGE, next_turn),
    "prefill": (LARGE, prefill),
    "long-prefill": (LARGE, long_prefill),
    "prefix": (LARGE, prefix),
    "schema": (LARGE, constrained),
    "footprint": (LARGE, footprint),
    "products": (LARGE, lambda server: f"{server.baseline('products'):,.0f} tokens/s, by cuBLAS"),
    "transformers": (LARGE, lambda server: f"{server.baseline('compiled'):,.1f} tokens/s, compiled"),
}
OTHER_MODELS = {
    "fp8": f"{LARGE}-fp8",
    "4-bit": f"{LARGE}-awq",
    "hybrid": "qwen3.5-27b",
    "nvfp4": "qwen3.8-27b-nvfp4",
    "hybrid-fp8": "qwen3.5-27b-fp8",
    "experts": "qwen3-30b-a3b",
    "gemma": "gemma-4-31b",
    "gemma-experts": "gemma-4-26b-a4b",
    "gpt-oss": "gpt-oss-120b",
}
OTHER_WORK: dict[str, Callable[[Server], str]] = {
    "1-stream": one_stream,
    **{name: ROWS[name][1] for name in ("2-streams", "8-streams", "64-streams")},
    "prefill": prefill,
    "long-prefill": long_prefill,
}
ROWS |= {
    f"{model}/{name}": (shape, work)
    for model, shape in OTHER_MODELS.items()
    for name, work in OTHER_WORK.items()
}
OWN_ROWS = {"start", "footprint", "products", "transformers"}  # these say nothing of another server


def rows_named(text: str) -> list[str]:
    """One row, or all of a model's."""
    if rows := [name for name in [*SHARES, *ROWS] if text in (name, name.split("/")[0])]:
        return rows
    raise argparse.ArgumentTypeError(f"there is no row named {text}")


def pair(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(dict.fromkeys(name.split("/")[0] for name in [*SHARES, *ROWS]))
    parser.add_argument(
        "rows", nargs="*", type=rows_named, help=f"any of {names}, or one like fp8/1-stream; all by default"
    )
    parser.add_argument("--folder", type=pathlib.Path, default=SCRIPTS.parent / "build" / "checkpoints")
    parser.add_argument("--build", type=pathlib.Path, default=SCRIPTS.parent / "build")
    pairs: dict[str, Any] = {"type": pair, "action": "append", "default": []}
    parser.add_argument("--set", **pairs, metavar="KEY=VALUE", help="a configuration key of tpd's")
    parser.add_argument(
        "--beside",
        **pairs,
        metavar="SHAPE=URL",
        help="an OpenAI-compatible server that serves that checkpoint; it takes turns with tpd",
    )
    arguments = parser.parse_args()

    card, bandwidth = subprocess.check_output([arguments.build / "read-bandwidth"], text=True).splitlines()
    print(f"{card} reads {float(bandwidth) / 1e9:,.0f} GB/s", flush=True)
    rows = list(itertools.chain(*arguments.rows)) or [*SHARES, *ROWS]
    for name in filter(SHARES.__contains__, rows):
        print(f"{name}: {share_of_group(arguments.build, *SHARES[name], float(bandwidth))}", flush=True)
    for shape, own_rows in itertools.groupby(filter(ROWS.__contains__, rows), lambda name: ROWS[name][0]):
        with serve(arguments, shape, float(bandwidth)) as server:
            for name in own_rows:
                print(f"{name}: {ROWS[name][1](server)}", flush=True)
                for url in (url for own, url in arguments.beside if own == shape and name not in OWN_ROWS):
                    peer = dataclasses.replace(server, url=url)
                    print(f"{name} at {url}: {ROWS[name][1](peer)}", flush=True)


if __name__ == "__main__":
    main()
