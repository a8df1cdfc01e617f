"""What the tests of faults share: timeouts, each drill's outcome, streams, and a driver for tool_ranks."""

import contextlib
import dataclasses
import http.client
import json
import os
import subprocess
import time

import harness

# The process is promised to be gone a second after its timeouts. The plain build is held to that. Under a
# sanitizer, whose own work takes time, a bound only tells an exit from a hang.
EXIT_S = 5 if harness.is_sanitized() else 1
STALL_S = 1 if harness.is_sanitized() else 0.5
ABORT_S = 0.3
WATCHDOG = {"stall_timeout_s": STALL_S, "abort_timeout_s": ABORT_S}
EX_UNAVAILABLE = 69
EX_SOFTWARE = 70

FAKE_NCCL = harness.BUILD / "tests/comm/libfake-nccl.so"
FAKE_NVML = harness.BUILD / "tests/supervise/libnvidia-ml.so.1"

# In _exit(), ThreadSanitizer would otherwise sleep for a second, and report the threads that nobody joined.
PROMPT_EXIT = {
    "TSAN_OPTIONS": os.environ.get("TSAN_OPTIONS", "") + ":atexit_sleep_ms=0:report_thread_leaks=0"
}


def incidents(state_dir):
    """Oldest first."""
    return [json.loads(path.read_text()) for path in sorted(state_dir.glob("incidents/*.json"))]


@dataclasses.dataclass
class Drill:
    """What a drill must cause."""

    cause: str
    blame: str
    waits_for_stall: bool

    @property
    def names_rank(self):
        return self.blame in ("rank", "device")

    def bound(self, watchdog):
        """Seconds from the fault until the process is gone."""
        return self.waits_for_stall * watchdog["stall_timeout_s"] + watchdog["abort_timeout_s"] + EXIT_S


DRILLS = {
    "wedge": Drill("stall", "rank", waits_for_stall=True),
    "abort-hang": Drill("stall", "rank", waits_for_stall=True),
    "async-error": Drill("comm_error", "rank", waits_for_stall=False),
    "device-fault": Drill("device_fault", "device", waits_for_stall=False),
    "loop-hang": Drill("loop_hang", "loop", waits_for_stall=True),
    "watchdog-hang": Drill("watchdog_hang", "watchdog", waits_for_stall=False),
}


def assert_blamed(incident, name, rank):
    drill = DRILLS[name]
    # Ranks that share a GPU share its context, so any of them may be the first to see its error.
    if drill.blame == "device" and incident["device"] == incident["ranks"][rank]["device"] != "cpu":
        rank = incident["rank"]
    found = (incident["cause"], incident["blame"], incident["rank"])
    assert found == (drill.cause, drill.blame, rank if drill.names_rank else None), incident


@dataclasses.dataclass
class Answer:
    """What a streaming client got. The ending is "finished", "error" (it was told) or "cut" (it was not)."""

    text: str = ""
    ending: str = "cut"


def complete(client, prompt, **fields):
    """Streams a completion that runs to max_tokens, greedily unless `fields` say otherwise."""
    body = {"prompt": prompt, "stream": True, "ignore_eos": True, "temperature": 0} | fields
    answer = Answer()
    with (
        contextlib.suppress(ConnectionError, http.client.HTTPException),
        client.open("POST", "/v1/completions", body) as response,
    ):
        if response.status != 200:
            assert json.loads(response.read())["error"]["message"]
            answer.ending = "error"
        for line in response:
            event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
            if "error" in event:
                answer.ending = "error"
            for choice in event.get("choices", []):
                answer.text += choice["text"]
                if choice["finish_reason"] == "length":
                    answer.ending = "finished"
    return answer


class Ranks:
    """Runs tool_ranks until the block ends. `settings` are configuration keys, with dots."""

    def __init__(self, folder, *, nccl=False, environment=None, stderr=None, settings=None):
        self.state_dir = folder / "state"
        self.log_path = folder / "log"
        self.stderr = stderr
        defaults = {
            "devices": "cuda:0,cuda:1,cuda:2" if nccl else "cpu,cpu,cpu",
            "nccl.library": FAKE_NCCL,
            "state_dir": self.state_dir,
        } | {f"watchdog.{key}": value for key, value in WATCHDOG.items()}
        self.arguments = [f"{key}={value}" for key, value in (defaults | (settings or {})).items()]
        self.environment = os.environ | PROMPT_EXIT | (environment or {})
        self.environment["NCCL_TRANSPORT"] = str(FAKE_NCCL.with_name("libnccl-transport.so"))

    def __enter__(self):
        with open(self.log_path, "w") as log:
            self.process = subprocess.Popen(
                [harness.BUILD / "tests/supervise/tool_ranks", *self.arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.stderr or log,
                env=self.environment,
                text=True,
            )
        return self

    def __exit__(self, kind, value, traceback):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        print(self.log())

    def send(self, command):
        """Returns the time, without waiting for an answer."""
        print(command, file=self.process.stdin, flush=True)
        return time.monotonic()

    def ask(self, command="report"):
        """Returns the supervisor's report once the command is done."""
        self.send(command)
        return json.loads(self.process.stdout.readline())

    def serve(self):
        self.ask("start-ranks")
        self.ask("ready")

    def wait_for_steps(self, count):
        def fewest_steps():
            return min(rank["steps_finished"] for rank in self.ask()["ranks"])

        wanted = fewest_steps() + count
        harness.wait_for(lambda: fewest_steps() >= wanted, "steps")

    def wait(self):
        return self.process.wait(30)

    def stop(self):
        self.process.stdin.close()
        return self.wait()

    def log(self):
        return self.log_path.read_text(errors="replace")

    def incident(self):
        (only,) = incidents(self.state_dir)
        return only
