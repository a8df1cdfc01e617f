"""Finds and damages what a Service on CPU ranks has in systemd's store. Needs only the standard library."""

import contextlib
import os
import pathlib
import signal

import harness

WEIGHTS, CACHE, PAGE_LOG = "tpd-weights", "tpd-cache", "tpd-page-log"


def stored(service, name):
    """The paths of the store's memfds of that name."""
    descriptors = pathlib.Path(f"/proc/{service.manager.pid}/fd").iterdir()
    found = []
    for path in descriptors:
        with contextlib.suppress(FileNotFoundError):  # the manager has short-lived ones too
            found += [path] * (name in os.readlink(path))
    return found


def flip(path, offset, bit=0):
    with open(path, "r+b", buffering=0) as memory:
        (byte,) = os.pread(memory.fileno(), 1, offset)
        os.pwrite(memory.fileno(), bytes([byte ^ 1 << bit]), offset)


@contextlib.contextmanager
def killed_after(service):
    """Stops the process for the block, and then kills it. So only the next one meets the block's damage."""
    pid = service.host_pid()

    def has_stopped():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
            threads = pathlib.Path(f"/proc/{pid}/task").glob("*/stat")
            return all(path.read_text().rpartition(") ")[2][0] == "T" for path in threads)

    os.kill(pid, signal.SIGSTOP)
    try:
        harness.wait_for(has_stopped, "every thread to stop")
        yield
    finally:
        os.kill(pid, signal.SIGKILL)


def cached_tokens(service, prompt, expected):
    """How much of the prompt the cache supplies. `expected` remembers each prompt's first answer."""
    request = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 2}
    answer = service.post("/v1/completions", prompt=prompt, **request)
    assert answer["choices"] == expected.setdefault(tuple(prompt), answer["choices"])
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]
