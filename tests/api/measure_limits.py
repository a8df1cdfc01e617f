"""The figures under "Reading requests" in docs/api.md.

pytest -s tests/api/measure_limits.py
"""

import concurrent.futures
import contextlib
import json
import pathlib
import re
import resource
import selectors
import statistics
import time

import pytest

import harness


def memory_mib(daemon, field):
    status = pathlib.Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


def health_ms(wire):
    start = time.monotonic()
    assert wire.ask("GET", "/health")[0] == 200
    return (time.monotonic() - start) * 1000


@pytest.mark.parametrize("megabytes", [1, 10])
@pytest.mark.parametrize("kind", ["prose", "one letter"])
def test_a_large_prompt(tmp_path, trained_model, kind, megabytes):
    unit = (harness.ROOT / "LICENSE").read_text() if kind == "prose" else "x"
    size = megabytes * 10**6
    body = json.dumps({"messages": [{"role": "user", "content": (unit * (size // len(unit) + 1))[:size]}]})
    with (
        harness.Daemon(tmp_path, trained_model, kv_cache_tokens=8192) as daemon,
        harness.Wire(daemon.port) as wire,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        pathlib.Path(f"/proc/{daemon.process.pid}/clear_refs").write_text("5")  # resets the peak
        before, start, slowest = memory_mib(daemon, "VmHWM"), time.monotonic(), 0
        asked = pool.submit(daemon.request, "POST", "/v1/chat/completions", body.encode())
        while concurrent.futures.wait([asked], 0.005).not_done:
            slowest = max(slowest, health_ms(wire))
        seconds, growth = time.monotonic() - start, memory_mib(daemon, "VmHWM") - before
        assert asked.result()[1]["error"]["code"] == "context_length_exceeded"
    print(f"\nRESULT {megabytes} MB of {kind}: {seconds:.2f} s, {growth:.0f} MiB, /health {slowest:.0f} ms")


def test_a_thousand_streams(tmp_path, endless_model):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    settings = {"max_sequences": 1024, "kv_cache_tokens": 262144, "cpu_threads": 1}
    with harness.Daemon(tmp_path, endless_model, **settings) as daemon, contextlib.ExitStack() as stack:
        before, selector, times = memory_mib(daemon, "VmRSS"), selectors.DefaultSelector(), []
        probe, *wires = (stack.enter_context(harness.Wire(daemon.port)) for _ in range(1001))
        for wire in wires:
            wire.begin_stream("/v1/completions", prompt="a", max_tokens=100000, ignore_eos=True)
            selector.register(wire.socket, selectors.EVENT_READ)
        for _ in range(1000):
            for key, _ in selector.select(0.005):
                key.fileobj.recv(1 << 16)
            times.append(health_ms(probe))
        load, growth = daemon.load(), memory_mib(daemon, "VmRSS") - before
        assert load["running"] == 1000
    print(f"\nRESULT /health: median {statistics.median(times):.2f} ms, slowest {max(times):.0f} ms")
    print(f"RESULT {growth:.0f} MiB more, with {load['pages_used']} KV pages in use")
