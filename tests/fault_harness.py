"""What the tests of faults share: short timeouts, incident files, and a driver for tool_ranks."""

import contextlib
import json
import os
import subprocess
import time

import harness

STALL_S = 0.5
ABORT_S = 0.3
WATCHDOG = {"stall_timeout_s": STALL_S, "abort_timeout_s": ABORT_S}
EX_UNAVAILABLE = 69
EX_SOFTWARE = 70

FAKE_NCCL = harness.BUILD / "tests/comm/libfake-nccl.so"
FAKE_NVML = harness.BUILD / "tests/supervise/libnvidia-ml.so.1"

# ThreadSanitizer would otherwise sleep for a second in every _exit().
PROMPT_EXIT = {"TSAN_OPTIONS": os.environ.get("TSAN_OPTIONS", "") + " atexit_sleep_ms=0"}


def incidents(state_dir):
    """Oldest first."""
    return [json.loads(path.read_text()) for path in sorted(state_dir.glob("incidents/*.json"))]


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
