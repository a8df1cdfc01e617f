#!/usr/bin/env python3
"""Soaks the shipped unit under a private systemd, prints the figures, and fails on the first broken promise.

  faults    random faults, reloads and rude clients: each fault must end the process in its bound, with the
            right cause on record, and polite clients must lose nothing
  overload  more clients than the queue holds, on busy cores: no fault, and no growth
  kills     SIGKILL at random moments, with eviction, preemption and flipped bits in the kept cache, for a
            dense model, one with windows, a hybrid and two drafters: every answer must keep its bits

All serve a tiny seeded model on two CPU ranks. Polite clients compare every answer with an undisturbed one.
Needs root, a build, and the tests' Python environment.

`faults` shortens the stall and abort timeouts, and draws from: drills on any rank and in any phase; SIGKILL
and SIGABRT; a poisonous prompt, whose client waits, reconnects, sends copies or varies the request; restarts;
reloads with the same, a changed or a wrong configuration; and filling or emptying the state directory. Each
has the whole of the shipped start limit. One polite client keeps its connection, one reconnects, and one is
slow. One rude client leaves at any moment, one leaves more answers unread than the budget covers, and one
sends long texts and slow schemas. It fails if a polite client gets an error or loses a byte, if a poisonous
prompt costs more than three starts, or if a process outlives its bound, ends in the wrong way, leaves the
wrong incident or does not come back. A bound counts from the drill, plus the time of four undisturbed
requests for the drill's step to come.

`overload` keeps the default timeouts. It runs 24 clients, four of which leave early, against 4 sequences and
a queue of 8, beside two spinning processes for each core. The daemon rests after each of ten rounds. It fails
on any exit, on a descriptor that stays open or stored, and if resident memory grows by more than 4 MiB after
the first round.
"""

import argparse
import collections
import contextlib
import dataclasses
import importlib
import json
import os
import pathlib
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import soak_kills
from soak_clients import HARMLESS, POISON_TOKEN, Broken, Crowd, Poisonous, Polite, Rude, harness, require

fault_harness: Any = importlib.import_module("fault_harness")
systemd_harness: Any = importlib.import_module("systemd_harness")

SIGNALS = {"kill": (signal.SIGKILL, "killed"), "crash": (signal.SIGABRT, "crash")}
# A watchdog-hang and a poisonous prompt take several times as long as the others.
FAULTS = dict.fromkeys([*fault_harness.DRILLS, *SIGNALS], 4) | {"watchdog-hang": 1, "poison": 2}
CHORES = {"reload": 1, "reload-changed": 1, "reload-wrong": 1, "restart": 1, "fill-or-empty-state": 1}
STRIKE_LIMIT = 3
STATE_MOUNT = "/var/lib/private"  # holds the state directory of a DynamicUser=
# The greedy client alone asks for more than this.
REQUEST_MEMORY_MIB = 16


@contextlib.contextmanager
def serving(options: argparse.Namespace, **settings: Any) -> Iterator[Any]:
    devices = os.environ.get("TPD_TEST_DEVICES", "cpu,cpu").split(",")
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        model = options.model or importlib.import_module("tiny").write(folder / "model")
        environment = fault_harness.PROMPT_EXIT | settings.pop("environment", {})
        service = systemd_harness.Service(folder, model, devices=devices, environment=environment, **settings)
        # The harness prints the whole log as it ends, which matters only after a failure.
        with open(folder / "output", "w+") as output:
            try:
                with contextlib.redirect_stdout(output), service:
                    yield service
            except BaseException:
                output.seek(0)
                sys.stderr.writelines(output.readlines()[-200:])
                raise


# ---- Faults


class Soak:
    """Disturbs a service in one way after another, and checks what follows each."""

    def __init__(self, service: Any, options: argparse.Namespace) -> None:
        self.service, self.options = service, options
        self.chance = random.Random(options.seed)
        self.crowd, self.polite, self.rude = Crowd(), Polite(service.port), Rude(service.port)
        self.exit_count = 0  # those that have been accounted for
        self.times: dict[str, list[float]] = collections.defaultdict(list)
        self.chores: collections.Counter[str] = collections.Counter()
        self.poisons = 0
        self.filler = pathlib.Path(f"/proc/{service.manager.pid}/root{STATE_MOUNT}/filler")

    def fault_count(self) -> int:
        return sum(map(len, self.times.values()))

    def status(self) -> Any:
        def healthy_status() -> Any:
            self.crowd.check()
            return self.service.is_healthy() and self.service.get("/status")

        return harness.wait_for(healthy_status, "the service to be ready")

    def next_exit(self) -> Any:
        self.exit_count += 1
        return self.service.wait_for_exit(self.exit_count - 1)

    def settle(self) -> None:
        """Lets a new request through, behind those that were resumed: faults that leave a request no time to
        advance convict it by design. Then gives the next disturbance all of the shipped start limit, which no
        one of them may use up."""
        finished = self.crowd.endings["steady finished"] + 1  # the one under way may be older
        harness.wait_for(
            lambda: self.crowd.problems or self.crowd.endings["steady finished"] > finished, "an answer"
        )
        self.crowd.check()
        exits = self.service.exits()[self.exit_count :]
        require(not exits, f"the process ended by itself: {exits}; {self.status()['incidents'][:1]}")
        self.service.manager.systemctl("reset-failed", self.service.name)
        time.sleep(self.chance.uniform(0, 0.05))

    def cause_fault(self, name: str, rank: int) -> float:
        """Returns the time from which its bound runs."""
        if name in SIGNALS:
            return float(self.service.kill(SIGNALS[name][0]))
        self.service.drill(name, rank, **self.chance.choice([{}, {"phase": "prefill"}, {"phase": "decode"}]))
        began = time.monotonic()
        # The drill's step comes now at the latest.
        fault_harness.complete(self.service, f"Request {self.chance.random()}", max_tokens=3, **HARMLESS)
        return began

    def fault(self, name: str) -> None:
        before = self.status()
        rank = self.chance.randrange(len(before["ranks"]))
        began = self.cause_fault(name, rank)
        ending = self.next_exit()
        seconds = float(ending.time - began)
        self.times[name].append(seconds)
        incidents = self.status()["incidents"]
        what = f"{name} on rank {rank} ended in {ending} after {seconds:.2f} s, with {incidents[:1]}"
        require(ending.pid == before["pid"], f"another process died: {what}")

        # A drill waits for its step, behind the work of the other clients.
        waiting = 4 * self.polite.request_seconds
        if name in SIGNALS:
            require(ending.status == SIGNALS[name][0], what)
        elif name == "watchdog-hang":
            bound = waiting + watchdog_sec(self.options) + fault_harness.EXIT_S
            require(ending.result == "watchdog" and seconds < bound, what)
        else:
            bound = waiting + fault_harness.DRILLS[name].bound(timeouts(self.options))
            require(ending.status == fault_harness.EX_SOFTWARE and seconds < bound, what)

        if not self.filler.exists():
            require(incidents and incidents[0]["pid"] == before["pid"], f"no record: {what}")
            if name in SIGNALS:
                require(incidents[0]["cause"] == SIGNALS[name][1], what)
            else:
                fault_harness.assert_blamed(incidents[0], name, rank)

    def poison(self) -> None:
        manner = Poisonous.MANNERS[self.poisons % len(Poisonous.MANNERS)]
        self.poisons += 1
        client, began = Poisonous(self.service.port, manner, self.chance), time.monotonic()
        while True:
            is_refused = client.is_refused()
            exits = self.service.exits()[self.exit_count :]
            require(len(exits) <= STRIKE_LIMIT, f"a poisonous client that {manner} has caused {exits}")
            if is_refused:
                break
        require(len(exits) == STRIKE_LIMIT, f"a poisonous client that {manner} was refused after {exits}")
        for ending in exits:
            self.times["poison"].append(self.next_exit().time - began)
            began = ending.time

    def reload(self, name: str) -> None:
        pid, text = self.status()["pid"], self.service.config.read_text()
        if name == "reload-wrong":
            self.service.config.write_text(text[:-1])
        elif name == "reload-changed":
            config = json.loads(text)
            text = json.dumps(config | {"max_sequences": config["max_sequences"] ^ 1})
            self.service.config.write_text(text)
        verb = "restart" if name == "restart" else "reload"
        result = self.service.manager.systemctl(verb, self.service.name, check=False)
        self.service.config.write_text(text)
        require(bool(result.returncode) == (name == "reload-wrong"), f"{name}: {result}")
        if name in ("restart", "reload-changed"):
            require(self.next_exit().pid == pid != self.status()["pid"], f"{name} left the old process")
        else:
            require(self.status()["pid"] == pid, f"{name} cost a restart")

    def fill_or_empty_state(self) -> None:
        if self.filler.exists():
            self.filler.unlink()
            return
        with self.filler.open("wb", buffering=0) as filler, contextlib.suppress(OSError):
            while filler.write(bytes(4096)):
                pass

    def disturb(self, name: str) -> None:
        self.settle()
        if name in CHORES:
            self.chores[name] += 1
        if name == "poison":
            self.poison()
        elif name == "fill-or-empty-state":
            self.fill_or_empty_state()
        elif name in CHORES:
            self.reload(name)
        else:
            self.fault(name)

    def run(self) -> None:
        """Every kind comes once, so that a short run has them all, and then they are drawn at random."""
        self.service.drill("poison", token=POISON_TOKEN)
        weights = FAULTS | CHORES
        first = self.chance.sample(list(weights), len(weights))
        polite, rude = self.polite, self.rude
        with (
            contextlib.closing(polite),
            contextlib.closing(rude),
            self.crowd.running(
                [polite.steady, polite.slow, polite.fresh, rude.impatient, rude.greedy, rude.costly]
            ),
        ):
            while first or self.fault_count() < self.options.count:
                hundreds = self.fault_count() // 100
                self.disturb(
                    first.pop() if first else self.chance.choices([*weights], [*weights.values()])[0]
                )
                if self.fault_count() // 100 > hundreds:
                    print(f"{self.fault_count()} faults so far", file=sys.stderr)
            self.settle()

        endings, kills = self.crowd.endings, len(self.times["kill"]) + len(self.times["crash"])
        require(
            not endings["fresh refused"] and endings["fresh reset"] <= 1 + kills // 20, self.crowd.summary()
        )


def timeouts(options: argparse.Namespace) -> dict[str, float]:
    return {"stall_timeout_s": options.stall_timeout, "abort_timeout_s": options.abort_timeout}


def watchdog_sec(options: argparse.Namespace) -> float:
    return float(options.stall_timeout + options.abort_timeout + 1)


def soak_faults(options: argparse.Namespace) -> list[str]:
    print(f"seed {options.seed}", file=sys.stderr)
    unit = {"RestartSec": "10ms", "WatchdogSec": watchdog_sec(options)}
    settings = {"max_sequences": 8, "kv_cache_tokens": 8192, "request_memory_mib": REQUEST_MEMORY_MIB}
    with serving(options, start=False, unit=unit, watchdog=timeouts(options), **settings) as service:
        service.manager.run("mkdir", "-p", "-m", "700", STATE_MOUNT)
        service.manager.run("mount", "-t", "tmpfs", "-o", "size=1m,mode=700", "tmpfs", STATE_MOUNT)
        service.start()
        soak, start = Soak(service, options), time.monotonic()
        soak.run()
        elapsed = time.monotonic() - start

    return [
        f"{soak.fault_count()} faults in {elapsed:.0f} s with seed {options.seed}: no hang",
        f"{'fault':14} {'count':>5} {'median s':>9} {'longest s':>10}",
        *(
            f"{name:14} {len(seconds):5} {statistics.median(seconds):9.2f} {max(seconds):10.2f}"
            for name, seconds in sorted(soak.times.items())
        ),
        "between them: " + ", ".join(f"{count} {name}" for name, count in sorted(soak.chores.items())),
        soak.crowd.summary(),
    ]


# ---- Overload


@dataclasses.dataclass
class Footprint:
    resident_mib: float
    descriptors: int
    stored: int  # descriptors that systemd keeps for it


def measure(service: Any) -> Footprint:
    process = pathlib.Path(f"/proc/{service.host_pid()}")
    pages = int((process / "statm").read_text().split()[1])
    descriptors = len(list((process / "fd").iterdir()))
    return Footprint(
        pages * os.sysconf("SC_PAGE_SIZE") / 2**20, descriptors, int(service.show("NFileDescriptorStore"))
    )


def measure_at_rest(service: Any, idle: Footprint) -> Footprint:
    """Waits for the descriptors of the last clients to be closed; a leak shows as a wait in vain."""

    def rested() -> Footprint | None:
        now = measure(service)
        return now if now.descriptors <= idle.descriptors and now.stored <= idle.stored else None

    footprint: Footprint = harness.wait_for(rested, f"the descriptor counts to return to those of {idle}")
    return footprint


@contextlib.contextmanager
def busy_cores() -> Iterator[int]:
    """Two spinning processes for each core."""
    spin = ["setpriv", "--pdeathsig=KILL", "sh", "-c", "while :; do :; done"]
    with contextlib.ExitStack() as stack:
        count = 2 * len(os.sched_getaffinity(0))
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
        yield count


def soak_overload(options: argparse.Namespace) -> list[str]:
    with serving(options, max_sequences=4, max_queue=8, kv_cache_tokens=1024) as service:
        idle = measure(service)
        crowd = Crowd()
        clients = [Polite(service.port).fresh] * 20 + [Rude(service.port).impatient] * 4
        footprints = []
        with busy_cores() as spinner_count:
            for _ in range(options.rounds):
                with crowd.running(clients):
                    time.sleep(options.seconds / options.rounds)
                require(not service.exits(), f"a false alarm: {service.get('/status')['incidents']}")
                footprints.append(measure_at_rest(service, idle))

    require(
        crowd.endings["fresh finished"] and crowd.endings["fresh refused"], f"no overload: {crowd.summary()}"
    )
    require(not crowd.endings["fresh reset"], crowd.summary())
    # The first round fills the caches and the allocator's pools.
    growth = footprints[-1].resident_mib - footprints[0].resident_mib
    require(growth <= options.max_growth, f"memory grew by {growth:.1f} MiB: {footprints}")
    return [
        f"{options.seconds:g} s with {len(clients)} clients and {spinner_count} spinners: no false alarm",
        f"{'round':5} {'resident MiB':>13} {'descriptors':>12} {'stored':>7}",
        *(
            f"{number:5} {each.resident_mib:13.1f} {each.descriptors:12} {each.stored:7}"
            for number, each in enumerate(footprints, 1)
        ),
        crowd.summary(),
    ]


# ---- Kills


def soak_kept_cache(options: argparse.Namespace) -> list[str]:
    lines = []
    for index, kind in enumerate(options.kinds):
        count = len(range(index, options.count, len(options.kinds)))
        with tempfile.TemporaryDirectory() as name:
            model, settings = soak_kills.prepare(pathlib.Path(name), kind)
            with serving(
                argparse.Namespace(model=options.model or model),
                unit=systemd_harness.NO_START_LIMIT,
                **settings,
            ) as service:
                figures = soak_kills.kill_repeatedly(service, count, random.Random(options.seed))
        lines.append(f"{kind}, seed {options.seed}: {figures}")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=pathlib.Path, help="a folder (default: a tiny seeded model)")
    modes = parser.add_subparsers(required=True)
    faults = modes.add_parser("faults")
    faults.set_defaults(run=soak_faults)
    faults.add_argument("--count", type=int, default=2000)
    faults.add_argument("--seed", type=int, default=random.randrange(10**6))
    faults.add_argument("--stall-timeout", type=float, default=0.3, metavar="SECONDS")
    faults.add_argument("--abort-timeout", type=float, default=0.1, metavar="SECONDS")
    overload = modes.add_parser("overload")
    overload.set_defaults(run=soak_overload)
    overload.add_argument("--seconds", type=float, default=1200)
    overload.add_argument("--rounds", type=int, default=10, help="the footprint is measured after each")
    overload.add_argument("--max-growth", type=float, default=4, metavar="MIB", help="after the first round")
    kills = modes.add_parser("kills")
    kills.set_defaults(run=soak_kept_cache)
    kills.add_argument("--count", type=int, default=1000, help="over all kinds")
    kills.add_argument("--seed", type=int, default=random.randrange(10**6))
    kills.add_argument("--kinds", nargs="+", choices=soak_kills.KINDS, default=soak_kills.KINDS)
    options = parser.parse_args()

    if reason := systemd_harness.why_unavailable():
        print(f"soak: {reason}", file=sys.stderr)
        return os.EX_UNAVAILABLE
    try:
        print(*options.run(options), sep="\n")
    except Broken as broken:
        print(f"soak: {broken}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
