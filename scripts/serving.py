"""Runs the daemon for a benchmark."""

import contextlib
import pathlib
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from typing import NamedTuple


class Running(NamedTuple):
    url: str
    pid: int
    start_seconds: float


@contextlib.contextmanager
def serve(tpd: pathlib.Path, **settings: object) -> Iterator[Running]:
    """Keywords are configuration keys. Yields once the daemon is healthy."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [f"--set={name}={value}" for name, value in settings.items()]
    started = time.monotonic()
    with subprocess.Popen([str(tpd), "serve", f"--listen={address}", *flags]) as daemon:
        try:
            while daemon.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/health"):
                    break
                time.sleep(0.01)
            else:
                raise SystemExit("tpd did not start")
            yield Running(f"http://{address}", daemon.pid, time.monotonic() - started)
        finally:
            daemon.terminate()
