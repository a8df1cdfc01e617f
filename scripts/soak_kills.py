"""The soak's mode `kills`: conversations in a cache that is too small for them, killed at random moments."""

import collections
import importlib
import pathlib
import random
import re
import time
from collections.abc import Callable
from typing import Any

from soak_clients import PATH, Crowd, harness, require, streams

kept_memory: Any = importlib.import_module("kept_memory")

CLIENTS, CONVERSATIONS, TURNS, ANSWER = 5, 3, 3, 40
KINDS = ["dense", "window", "hybrid", "mtp", "dflash"]


def prepare(folder: pathlib.Path, kind: str) -> tuple[pathlib.Path, dict[str, Any]]:
    """A tiny model, and settings whose cache is too small for the sequences that may run."""
    settings = {"max_context": 256, "max_sequences": 4, "max_step_tokens": 32, "cpu_threads": 1}
    hybrid = settings | {"kv_cache_tokens": 1600}  # its snapshots take their room from the same blocks
    if kind == "hybrid":
        return importlib.import_module("tiny_kinds").write(folder / "model", "qwen3_5"), hybrid
    if kind in ("dense", "window"):
        family, tokens = ("llama3", 400) if kind == "dense" else ("qwen2", 256)
        model = importlib.import_module("tiny").write(folder / "model", family)
        return model, settings | {"kv_cache_tokens": tokens}
    drafting: Any = importlib.import_module("drafting")
    drafts = {"speculation": drafting.settings_for(folder, kind), "environment": drafting.ALWAYS}
    if kind == "mtp":
        return drafting.write_narrow_model(folder / "model", "hybrid"), hybrid | drafts
    return drafting.write_narrow_model(folder / "model", "dense"), settings | {
        "kv_cache_tokens": 400
    } | drafts


class Conversations:
    """Turns that begin with the turn before and its answer, under two salts. Each must get the same bits."""

    def __init__(self, port: int, chance: random.Random) -> None:
        self.port = port
        self.turns: list[tuple[dict[str, object], Any]] = []
        self.wires = [harness.Wire(port) for _ in range(CLIENTS)]
        system = chance.choices(range(256), k=40)
        for number in range(CONVERSATIONS):
            prompt = list(system)
            for _ in range(TURNS):
                prompt = prompt + chance.choices(range(256), k=chance.randint(5, 30))
                body = self.body(prompt, number)
                answer = streams.ask(self.wires[0], PATH, body | {"cache_salt": f"alone {len(self.turns)}"})
                require(not answer.error, f"{answer.error}")
                self.turns.append((body, answer))
                parts = [choice["logprobs"]["tokens"] for choice in answer.choices if choice["logprobs"]]
                prompt = prompt + [int(token.removeprefix("token_id:")) for part in parts for token in part]

    @staticmethod
    def body(prompt: list[int], number: int) -> dict[str, object]:
        scores = {"logprobs": 1, "return_tokens_as_token_ids": True}
        answer = {"max_tokens": ANSWER, "ignore_eos": True, "stream": True, "temperature": number % 2}
        return {"prompt": prompt, "seed": number, "cache_salt": f"team {number // 2}"} | scores | answer

    def client(self, wire: Any) -> Callable[[], str]:
        def take_turn() -> str:
            body, undisturbed = random.choice(self.turns)
            answer = streams.ask(wire, PATH, body)
            require(answer == undisturbed, f"{answer} is not {undisturbed}")
            return "turns finished"

        return take_turn


def flip_bits(service: Any, chance: random.Random) -> None:
    for name in kept_memory.CACHE, kept_memory.PAGE_LOG:
        for path in kept_memory.stored(service, name):
            for _ in range(3):
                kept_memory.flip(path, chance.randrange(path.stat().st_size), chance.randrange(8))


def wait_for_tokens(service: Any, crowd: Crowd, count: int) -> None:
    def generated() -> float:
        crowd.check()
        return float(service.metric("vllm:generation_tokens_total"))

    service.wait_until_ready()
    goal = generated() + count
    harness.wait_for(lambda: generated() >= goal, "new tokens")


def kill_repeatedly(service: Any, count: int, chance: random.Random) -> str:
    """Every fourth kill comes with flipped bits. After the others, nothing may fail its check."""
    conversations, crowd = Conversations(service.port, chance), Crowd()
    totals: collections.Counter[str] = collections.Counter()
    logged, is_damaged = 0, False

    def account_for_log() -> None:
        nonlocal logged
        text = service.log()[logged:]
        logged += len(text)
        require(is_damaged or "kept KV cache" not in text, f"an undamaged cache was not kept:\n{text}")
        require("has ended the process" not in text, f"a request was blamed:\n{text}")
        totals["refused"] += sum(map(int, re.findall(r"(\d+) of \d+ entries", text)))
        for pages, snapshots in re.findall(r"has kept (\d+) pages and (\d+) snapshots", text):
            totals.update(pages=int(pages), snapshots=int(snapshots))

    with crowd.running([conversations.client(wire) for wire in conversations.wires]):
        for kill in range(count):
            # Some kills land while the process is taking over. Too many in a row would convict a request.
            if kill % 2 == 0 or chance.random() < 0.6:
                wait_for_tokens(service, crowd, chance.randint(8 * CLIENTS, 4 * ANSWER))
                totals["preemptions"] += service.load()["preemptions"]
                account_for_log()
                is_damaged = False
            time.sleep(chance.uniform(0, 0.02))
            exits = len(service.exits())
            with kept_memory.killed_after(service):
                if kill % 4 == 2:
                    flip_bits(service, chance)
                    is_damaged = True
            service.wait_for_exit(exits)
    service.wait_until_ready()
    account_for_log()
    for wire in conversations.wires:
        wire.close()
    return (
        f"{count} kills, {crowd.endings.total()} exact answers, {totals['preemptions']} preemptions; "
        f"{totals['pages']} pages and {totals['snapshots']} snapshots kept, {totals['refused']} refused"
    )
