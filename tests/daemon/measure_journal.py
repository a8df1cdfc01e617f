"""Measures what keeping requests costs.

Run it with PYTHONPATH=tests; the arguments are the number of rounds, another model's folder and its device.

It serves a tiny model under a private systemd, with restart.keep_requests on and off in turn. The journal's
work is all on the loop's thread, whose CPU time shows it even where throughput is too noisy to.
"""

import contextlib
import io
import math
import pathlib
import statistics
import sys
import tempfile
import time

import tiny
from harness import Wire, request_bytes
from systemd_harness import Service

STREAMS, TOKENS = 32, 256
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 30


def loop_seconds(pid):
    return int(pathlib.Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def run_round(service, pid):
    """The loop's microseconds for each token, and tokens a second."""
    body = {"prompt": "Once upon a time", "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    used, started = loop_seconds(pid), time.monotonic()
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(service.port)) for _ in range(STREAMS)]
        for wire in wires:
            wire.send(request_bytes("POST", "/v1/completions", body, {"Connection": "close"}))
        for wire in wires:
            assert wire.file.read().count(b"data: {") == TOKENS
    count = STREAMS * TOKENS
    return (loop_seconds(pid) - used) / count * 1e6, count / (time.monotonic() - started)


def main():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = pathlib.Path(name)
        model = sys.argv[2] if len(sys.argv) > 2 else tiny.write(folder / "model")
        settings = {"devices": sys.argv[3:] or ["cpu"], "cpu_threads": 1, "kv_cache_tokens": 16384}
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # the services' logs
        services = {
            keep: stack.enter_context(
                Service(folder / str(keep), model, restart={"keep_requests": keep}, **settings)
            )
            for keep in [False, True]
        }
        pids = {keep: service.host_pid() for keep, service in services.items()}
        rounds = [{keep: run_round(services[keep], pids[keep]) for keep in services} for _ in range(ROUNDS)]
    for keep in services:
        loop, speed = (statistics.median(each[keep][column] for each in rounds) for column in [0, 1])
        print(
            f"keep_requests {keep}: {loop:.2f} microseconds of the loop for each token, {speed:.0f} tokens/s"
        )
    # Logarithms, because the mean of noisy ratios is biased upwards.
    ratios = [math.log(each[True][1] / each[False][1]) for each in rounds]
    error = statistics.stdev(ratios) / ROUNDS**0.5
    print(f"change in throughput: {statistics.mean(ratios):+.2%}, standard error {error:.2%}")


if __name__ == "__main__":
    main()
