#!/usr/bin/env python3
"""Measures a restart's pause, and what keeping the cache costs, under the shipped unit with default timeouts.

A pause is the longest gap between two tokens of eight streams. They must have the tokens and
log-probabilities of undisturbed ones. The cost is the change in throughput between two daemons that take
turns, one of them with restart.keep_cache off.

Needs root, a build and the tests' Python environment. Seeded checkpoints are written into --folder when they
are missing. TPD_TEST_NCCL names NCCL's library; two ranks on one card need 2.30 or later.
"""

import argparse
import contextlib
import dataclasses
import importlib
import io
import json
import math
import os
import pathlib
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import make_checkpoint
from soak_clients import PATH, harness, require, streams

systemd_harness: Any = importlib.import_module("systemd_harness")

STREAMS = 8
DENSE, HYBRID = "llama-3.1-8b", "qwen3.5-27b-fp8"
ONE_CARD = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "4", "NCCL_SOCKET_IFNAME": "lo"}
# Streams, and the tokens in and out of each.
LOADS = {"8 streams": (8, 896, 256), "64 streams": (64, 896, 256), "prefill": (1, 8192, 1)}

Scored = list[tuple[str, float]]


def scored_tokens(answer: Any) -> Scored:
    require(not answer.error, f"a stream got {answer.error}")
    parts = [choice["logprobs"] for choice in answer.choices if choice["logprobs"]]
    return [pair for part in parts for pair in zip(part["tokens"], part["token_logprobs"], strict=True)]


class Streams:
    """Eight seeded requests, whose undisturbed answers are taken at once."""

    def __init__(self, service: Any, tokens_in: int, tokens_out: int) -> None:
        self.service, self.tokens_out = service, tokens_out
        self.prompts = [random.Random(seed).choices(range(256), k=tokens_in) for seed in range(STREAMS)]
        self.undisturbed, _ = self.run(lambda: None)
        require(all(len(answer) == tokens_out for answer in self.undisturbed), "an answer lacks tokens")

    def run(self, disturb: Callable[[], object]) -> tuple[list[Scored], float]:
        scores = {"logprobs": 0, "return_tokens_as_token_ids": True}
        options = scores | {"max_tokens": self.tokens_out, "ignore_eos": True, "stream": True}
        bodies = [options | {"prompt": prompt, "seed": seed} for seed, prompt in enumerate(self.prompts)]
        with contextlib.ExitStack() as stack:
            callers = [stack.enter_context(streams.Caller(self.service.port, PATH, body)) for body in bodies]
            heard = min(self.tokens_out // 4, 100)
            harness.wait_for(lambda: all(caller.has_heard(heard) for caller in callers), "every stream", 900)
            disturb()
        answers = [caller.answers[0] for caller in callers]
        return [scored_tokens(answer) for answer in answers], max(answer.longest_gap for answer in answers)

    def pause(self, disturb: Callable[[], object]) -> float:
        answers, gap = self.run(disturb)
        require(self.service.metric("tpd_requests_resumed_total") == STREAMS, "a stream had already ended")
        require(answers == self.undisturbed, "an answer differs from the undisturbed one")
        return gap

    def pause_after_kill(self) -> float:
        pid = self.service.host_pid()
        return self.pause(lambda: os.kill(pid, signal.SIGKILL))

    def pause_after_wedge(self) -> float:
        last_rank = len(self.service.get("/status")["ranks"]) - 1
        return self.pause(lambda: self.service.drill("wedge", last_rank, phase="decode"))

    def computed_again(self) -> int:
        """The tokens that the last process to start has not found in its cache."""
        queries, hits = (
            self.service.metric(f"vllm:prefix_cache_{name}_total") for name in ("queries", "hits")
        )
        return int(queries - hits)


@contextlib.contextmanager
def serving(model: pathlib.Path, devices: list[str], **settings: object) -> Iterator[Any]:
    shares_card = len(devices) > 1 and devices[0] == devices[1] != "cpu"
    options = {"devices": devices, "environment": ONE_CARD if shares_card else {}} | settings
    output = io.StringIO()  # the harness prints the whole log as it ends, which matters only after a failure
    with tempfile.TemporaryDirectory() as name:
        try:
            with (
                contextlib.redirect_stdout(output),
                systemd_harness.Service(pathlib.Path(name), model, **options) as service,
            ):
                yield service
        except BaseException:
            print(output.getvalue()[-20000:], file=sys.stderr)
            raise


@dataclasses.dataclass
class Row:
    shape: str
    tokens_in: int  # 0 measures the cost
    ranks: int = 1


ROWS = {
    "1000": Row(DENSE, 1000),
    "40000": Row(DENSE, 40000),
    "two-ranks": Row(DENSE, 1000, ranks=2),
    "cost": Row(DENSE, 0),
    "hybrid": Row(HYBRID, 20000),
    "hybrid-cost": Row(HYBRID, 0),
}


def measure_pauses(model: pathlib.Path, devices: list[str], tokens_in: int, options: Any) -> list[str]:
    settings = {"restart": {"keep_cache": not options.unkept}, "unit": systemd_harness.NO_START_LIMIT}
    with serving(model, devices, **settings) as service:
        eight = Streams(service, tokens_in, options.tokens_out)
        kills = [eight.pause_after_kill() for _ in range(options.rounds)]
        median, again = statistics.median(kills), eight.computed_again()
        wedge = eight.pause_after_wedge()
        stages = re.findall(r"(?:devices took|the KV cache has kept) .*", service.log())[-2:]
    return [
        f"after SIGKILL {median:.2f} s, at most {max(kills):.2f} s, with {again} tokens computed again",
        f"after a wedge {wedge:.2f} s",
        *stages,
    ]


def measure_cost(model: pathlib.Path, devices: list[str], options: Any) -> list[str]:
    def rate(service: Any, sizes: tuple[int, int, int], seed: int) -> float:
        names = ("streams", "input-tokens", "output-tokens", "requests", "seed")
        flags = [f"--{name}={value}" for name, value in zip(names, (*sizes, sizes[0], seed), strict=True)]
        command = [harness.TPD, "bench", "--json", f"--url=http://127.0.0.1:{service.port}", *flags]
        return float(json.loads(subprocess.check_output(command))["output_tokens_per_s"])

    loads = {"the load": tuple(options.load)} if options.load else LOADS
    lines = []
    with (
        serving(model, devices, gpu_memory_fraction=0.45) as kept,
        serving(model, devices, gpu_memory_fraction=0.45, restart={"keep_cache": False}) as unkept,
    ):
        for number, (name, sizes) in enumerate(loads.items()):
            changes = []  # logarithms, because the mean of noisy ratios is biased upwards
            for turn in range(4 * options.rounds):
                order = [kept, unkept] if turn % 2 else [unkept, kept]
                rates = {service: rate(service, sizes, 1 + 1000 * number + turn) for service in order}
                changes.append(math.log(rates[kept] / rates[unkept]))
            error = statistics.stdev(changes) / len(changes) ** 0.5
            lines.append(f"{name}: {statistics.mean(changes):+.2%}, standard error {error:.2%}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--folder", type=pathlib.Path, default=harness.BUILD / "checkpoints")
    parser.add_argument("--model", type=pathlib.Path, help="a folder to take instead of the rows' shapes")
    parser.add_argument("--device", default="cuda:0", help="of every rank")
    parser.add_argument(
        "--rounds", type=int, default=3, help="kills; the cost takes four times as many turns"
    )
    parser.add_argument("--tokens-in", type=int, help="of each paused stream, instead of the row's")
    parser.add_argument("--tokens-out", type=int, default=1000, help="of each paused stream")
    parser.add_argument("--unkept", action="store_true", help="the pauses with restart.keep_cache off")
    parser.add_argument("--load", type=int, nargs=3, metavar=("STREAMS", "IN", "OUT"), help="for the cost")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row named {unknown.pop()}")
    if reason := systemd_harness.why_unavailable():
        sys.exit(reason)

    for name in options.rows or ROWS:
        row = ROWS[name]
        model = options.model or make_checkpoint.write(options.folder / row.shape, row.shape)
        devices = [options.device] * row.ranks
        if row.tokens_in > 0:
            lines = measure_pauses(model, devices, options.tokens_in or row.tokens_in, options)
        else:
            lines = measure_cost(model, devices, options)
        print(f"{name}:", *lines, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
