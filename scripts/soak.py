#!/usr/bin/env python3
"""Soaks the shipped unit under a private systemd, prints the figures, and fails on the first broken promise.

  faults    random faults under load: each must end the process in its bound, with the right cause on record
  overload  more clients than the queue holds, on busy cores: no fault, and no growth

Needs root, a build, and the tests' Python environment. docs/faults.md describes the method.
"""

import argparse
import collections
import contextlib
import dataclasses
import importlib
import os
import pathlib
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# The tests' helpers have no annotations, so they are imported as values of no particular type.
sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent.parent / "tests"))
harness: Any = importlib.import_module("harness")
fault_harness: Any = importlib.import_module("fault_harness")
systemd_harness: Any = importlib.import_module("systemd_harness")

SIGNALS = {"kill": (signal.SIGKILL, "killed"), "crash": (signal.SIGABRT, "crash")}
# A watchdog-hang takes several times as long as the others.
WEIGHTS = dict.fromkeys([*fault_harness.DRILLS, *SIGNALS], 4) | {"watchdog-hang": 1}
REQUEST_COUNT = 8
CLIENTS_DURING_FAULTS = 2


class Broken(Exception):
    """A promise was not kept."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Broken(complaint)


class Traffic:
    """Clients that repeat a few seeded requests, and compare each answer with an undisturbed one."""

    def __init__(self, service: Any) -> None:
        self.service = service
        start = time.monotonic()
        self.undisturbed = [self.ask(number).text for number in range(REQUEST_COUNT)]
        self.request_seconds = (time.monotonic() - start) / REQUEST_COUNT
        self.endings: collections.Counter[str] = collections.Counter()
        self.problems: list[str] = []
        self.lock = threading.Lock()

    def ask(self, number: int) -> Any:
        prompt = "The quick brown fox. " * (1 + number)
        return fault_harness.complete(self.service, prompt, max_tokens=64, temperature=1, seed=number)

    def ask_and_check(self) -> None:
        number = random.randrange(REQUEST_COUNT)
        answer, expected = self.ask(number), self.undisturbed[number]
        with self.lock:
            self.endings[answer.ending] += 1
        # A GPU's rounding depends on the batch, so only CPU ranks repeat their text exactly.
        if "cuda" not in os.environ.get("TPD_TEST_DEVICES", ""):
            is_right = (
                answer.text == expected if answer.ending == "finished" else expected.startswith(answer.text)
            )
            require(is_right, f"a client got {answer} instead of {expected!r}")
        time.sleep(0.02 if answer.ending == "finished" else 0.1)

    def abandon(self) -> None:
        body = {"prompt": "Hello " * random.randrange(1, 50), "max_tokens": 200, "stream": True}
        with self.service.open("POST", "/v1/completions", body) as response:
            response.read(random.randrange(500))
        time.sleep(0.1)

    @contextlib.contextmanager
    def running(self, clients: list[Callable[[], None]]) -> Iterator[None]:
        """Each client repeats its function until the block ends. One that times out has met a hang."""
        should_stop = threading.Event()

        def repeat(client: Callable[[], None]) -> None:
            try:
                while not should_stop.is_set():
                    client()
            except Exception as error:
                self.problems.append(repr(error))

        threads = [threading.Thread(target=repeat, args=[client], daemon=True) for client in clients]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            should_stop.set()
        for thread in threads:
            thread.join()
        require(not self.problems, "; ".join(self.problems))

    def summary(self) -> str:
        finished, failed, cut = (self.endings[ending] for ending in ("finished", "error", "cut"))
        return f"requests: {finished} finished, {failed} got an error, {cut} were cut off"


@contextlib.contextmanager
def serving(options: argparse.Namespace, **settings: object) -> Iterator[Any]:
    devices = os.environ.get("TPD_TEST_DEVICES", "cpu,cpu").split(",")
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        model = options.model or importlib.import_module("tiny").write(folder / "model")
        service = systemd_harness.Service(
            folder, model, devices=devices, environment=fault_harness.PROMPT_EXIT, **settings
        )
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


def healthy_status(service: Any) -> Any:
    harness.wait_for(service.is_healthy, "the service to be ready")
    return service.get("/status")


def cause_fault(service: Any, name: str, rank: int, chance: random.Random) -> float:
    """Returns the time from which its bound runs."""
    if name in SIGNALS:
        return float(service.kill(SIGNALS[name][0]))
    service.drill(name, rank, **chance.choice([{}, {"phase": "prefill"}, {"phase": "decode"}]))
    began = time.monotonic()
    # The drill's step comes now at the latest.
    fault_harness.complete(service, f"Request {chance.random()}", max_tokens=3)
    return began


def run_fault(
    traffic: Traffic, index: int, name: str, options: argparse.Namespace, chance: random.Random
) -> float:
    """Returns how long the process took to be gone."""
    service = traffic.service
    before = healthy_status(service)
    rank = chance.randrange(len(before["ranks"]))
    time.sleep(chance.uniform(0, 0.05))
    began = cause_fault(service, name, rank, chance)
    ending = service.wait_for_exit(index)
    seconds = float(ending.time - began)
    incident = healthy_status(service)["incidents"][0]
    what = f"fault {index} ({name}, rank {rank}) ended in {ending} after {seconds:.2f} s, with {incident}"
    require(ending.pid == incident["pid"] == before["pid"], f"another process died: {what}")

    if name in SIGNALS:
        require((ending.status, incident["cause"]) == SIGNALS[name], what)
        return seconds
    fault_harness.assert_blamed(incident, name, rank)
    # A drill waits for its step, behind the work of the other clients.
    waiting = CLIENTS_DURING_FAULTS * traffic.request_seconds
    if name == "watchdog-hang":
        require(ending.result == "watchdog" and seconds < waiting + watchdog_sec(options) + 1, what)
    else:
        bound = waiting + fault_harness.DRILLS[name].bound(timeouts(options))
        require(ending.status == fault_harness.EX_SOFTWARE and seconds < bound, what)
    return seconds


def timeouts(options: argparse.Namespace) -> dict[str, float]:
    return {"stall_timeout_s": options.stall_timeout, "abort_timeout_s": options.abort_timeout}


def watchdog_sec(options: argparse.Namespace) -> float:
    return float(options.stall_timeout + options.abort_timeout + 1)


def soak_faults(options: argparse.Namespace) -> list[str]:
    chance = random.Random(options.seed)
    names = chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=options.count)
    unit = systemd_harness.NO_START_LIMIT | {"RestartSec": "10ms", "WatchdogSec": watchdog_sec(options)}
    times = collections.defaultdict(list)
    with serving(options, unit=unit, watchdog=timeouts(options)) as service:
        traffic = Traffic(service)
        start = time.monotonic()
        with traffic.running([traffic.ask_and_check] * CLIENTS_DURING_FAULTS):
            for index, name in enumerate(names):
                times[name].append(run_fault(traffic, index, name, options, chance))
                if index % 100 == 99:
                    print(f"{index + 1} faults so far", file=sys.stderr)
        elapsed = time.monotonic() - start
        require(len(service.exits()) == options.count, "the process ended more often than it was made to")

    return [
        f"{options.count} faults in {elapsed:.0f} s with seed {options.seed}: no hang",
        f"{'fault':14} {'count':>5} {'median s':>9} {'longest s':>10}",
        *(
            f"{name:14} {len(seconds):5} {statistics.median(seconds):9.2f} {max(seconds):10.2f}"
            for name, seconds in sorted(times.items())
        ),
        traffic.summary(),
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
        traffic = Traffic(service)
        idle = measure(service)
        clients = [traffic.ask_and_check] * 20 + [traffic.abandon] * 4
        footprints = []
        with busy_cores() as spinner_count:
            for _ in range(options.rounds):
                with traffic.running(clients):
                    time.sleep(options.seconds / options.rounds)
                require(not service.exits(), f"a false alarm: {service.get('/status')['incidents']}")
                footprints.append(measure_at_rest(service, idle))

    require(traffic.endings["finished"] and traffic.endings["error"], f"no overload: {traffic.summary()}")
    require(not traffic.endings["cut"], traffic.summary())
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
        traffic.summary(),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=pathlib.Path, help="a folder (default: a tiny seeded model)")
    modes = parser.add_subparsers(required=True)
    faults = modes.add_parser("faults")
    faults.set_defaults(run=soak_faults)
    faults.add_argument("--count", type=int, default=1000)
    faults.add_argument("--seed", type=int, default=random.randrange(10**6))
    faults.add_argument("--stall-timeout", type=float, default=0.3, metavar="SECONDS")
    faults.add_argument("--abort-timeout", type=float, default=0.1, metavar="SECONDS")
    overload = modes.add_parser("overload")
    overload.set_defaults(run=soak_overload)
    overload.add_argument("--seconds", type=float, default=1200)
    overload.add_argument("--rounds", type=int, default=10, help="the footprint is measured after each")
    overload.add_argument("--max-growth", type=float, default=4, metavar="MIB", help="after the first round")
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
