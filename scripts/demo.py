#!/usr/bin/env python3
"""Shows that a restart is a pause: a stream, a wedged collective, the restart, and the same stream going on.

The daemon runs as a transient unit of your own systemd, or of the system's if you are root. Where neither is
running, as in a container, root gets a private one.
"""

import argparse
import contextlib
import importlib
import io
import os
import pathlib
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

# The tests' helpers have no annotations, so they are imported as values of no particular type.
sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent.parent / "tests"))
harness: Any = importlib.import_module("harness")
systemd_harness: Any = importlib.import_module("systemd_harness")

STORE_SIZE = 64
PROPERTIES = ["Type=notify", "Restart=on-failure", "RestartSec=10ms", f"FileDescriptorStoreMax={STORE_SIZE}"]
REQUEST = {
    "messages": [{"role": "user", "content": "Tell me a story about a lighthouse keeper."}],
    "max_tokens": 120,
    "temperature": 0,
}
WEDGE_AFTER_TOKENS = 30


def running_manager() -> str | None:
    """systemctl's flag for a manager that this user may give units to."""
    for scope in ["--user", "--system"] if os.geteuid() == 0 else ["--user"]:
        ask = ["systemctl", scope, "show", "--property=Version"]
        if shutil.which("systemd-run") and subprocess.run(ask, capture_output=True).returncode == 0:
            return scope
    return None


@contextlib.contextmanager
def transient_unit(scope: str, folder: pathlib.Path, model: str, devices: object) -> Iterator[Any]:
    harness.ADMIN_KEY = secrets.token_hex()  # other users of this machine can reach the port
    client = harness.Client(harness.free_port())
    config = harness.write_config(folder, model, client.port, devices=devices)
    unit = f"tpd-demo-{os.getpid()}"
    command = [
        "systemd-run",
        scope,
        "--quiet",
        "--collect",
        f"--unit={unit}",
        f"--setenv=TPD_FDSTORE={STORE_SIZE}",
    ]
    command += [f"--property={setting}" for setting in PROPERTIES]
    try:
        if subprocess.run([*command, harness.TPD, "serve", "--config", config]).returncode != 0:
            sys.exit(f"tpd did not start; see: journalctl {scope} -u {unit}")
        yield client
    finally:
        subprocess.run(["systemctl", scope, "stop", unit], capture_output=True)


@contextlib.contextmanager
def private_unit(folder: pathlib.Path, model: str, devices: object) -> Iterator[Any]:
    if reason := systemd_harness.why_unavailable():
        sys.exit(f"The demo needs systemd. None is running for this user, and {reason}.")
    service = systemd_harness.Service(folder, model, devices=devices)
    # The shipped unit insists on a GPU.
    service.override(
        ExecStart=["", f"{service.manager.share(harness.BUILD)}/tpd serve --config /etc/tpd/tpd.json"]
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(service)
        try:
            yield service
        finally:
            with contextlib.redirect_stdout(io.StringIO()):  # the harness prints every log as it ends
                stack.close()


def narrate(text: str) -> None:
    line = f"[{text}]"
    print(f"\n\033[1;33m{line}\033[0m" if sys.stdout.isatty() else f"\n{line}", flush=True)


def show(client: Any) -> bool:
    """Returns whether the disturbed answer is the undisturbed one."""
    before = client.get("/status")
    narrate(f"process {before['pid']} streams an answer")
    text, last_heard = "", time.monotonic()
    for count, event in enumerate(client.stream("/v1/chat/completions", **REQUEST, ignore_eos=True), 1):
        if "error" in event:
            sys.exit(f"\nThe stream failed: {event['error']['message']}")
        if count > WEDGE_AFTER_TOKENS and (pause := time.monotonic() - last_heard) > 1:
            narrate(
                f"{pause:.1f} s later, process {client.get('/status')['pid']} goes on, on the same connection"
            )
        piece = event["choices"][0]["delta"]["content"]
        print(piece, end="", flush=True)
        text, last_heard = text + piece, time.monotonic()
        if count == WEDGE_AFTER_TOKENS:
            client.drill("wedge", len(before["ranks"]) - 1, phase="decode")
            narrate("a rank now wedges; the watchdog will find it and exit, and systemd will restart tpd")

    after = client.get("/status")
    if after["pid"] == before["pid"]:
        sys.exit("\nThe answer was over before the wedge could stop it; try a larger model.")
    narrate(f"the incident: {after['incidents'][0]['message']}")
    again = client.post("/v1/chat/completions", **REQUEST, ignore_eos=True)
    return bool(again["choices"][0]["message"]["content"] == text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a model's folder")
    parser.add_argument("--devices", default="auto", help="such as cuda:0,cuda:1")
    arguments = parser.parse_args()
    model = os.path.abspath(arguments.model)
    devices = arguments.devices if arguments.devices == "auto" else arguments.devices.split(",")

    with tempfile.TemporaryDirectory(prefix="tpd-demo-") as name:
        folder, scope = pathlib.Path(name), running_manager()
        unit = (
            transient_unit(scope, folder, model, devices) if scope else private_unit(folder, model, devices)
        )
        with unit as client:
            is_same = show(client)
    print(
        "An undisturbed run gives "
        + ("exactly the same text." if is_same else "other text, as a GPU's rounding may.")
    )


if __name__ == "__main__":
    main()
