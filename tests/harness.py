"""Runs the daemon for a test and talks to it. Needs only the standard library."""

import http.client
import json
import os
import pathlib
import socket
import subprocess
import time

ROOT = pathlib.Path(__file__).resolve().parent.parent
BUILD = ROOT / os.environ.get("TPD_BUILD", "build")
TPD = BUILD / "tpd"
REFERENCE_DATA = pathlib.Path(os.environ.get("TPD_REFERENCE_DATA", ROOT.parent / "shared" / "data"))
ADMIN_KEY = "test-admin-key"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, timeout=60):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)
    return result


def write_config(folder, model, port, **settings):
    """Writes tpd.json, with drills enabled and the state directory beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "admin-key").write_text(ADMIN_KEY + "\n")
    defaults = {
        "model": str(model),
        "listen": f"127.0.0.1:{port}",
        "devices": ["cpu"],
        "state_dir": str(folder / "state"),
        "admin_key_file": str(folder / "admin-key"),
    }
    path = folder / "tpd.json"
    path.write_text(json.dumps(defaults | settings))
    return path


class Client:
    """Plain HTTP to a daemon on the loopback address."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def open(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        defaults = {"Content-Type": "application/json", "Connection": "close"}
        connection.request(method, path, body, defaults | (headers or {}))
        return connection.getresponse()

    def request(self, method, path, body=None, headers=None):
        """Returns the status and the body, parsed if it is JSON."""
        with self.open(method, path, body, headers) as response:
            text = response.read().decode()
            is_json = "json" in response.getheader("Content-Type", "")
            return response.status, json.loads(text) if is_json else text

    def get(self, path):
        status, answer = self.request("GET", path)
        assert status == 200, answer
        return answer

    def post(self, path, **body):
        status, answer = self.request("POST", path, body)
        assert status == 200, answer
        return answer

    def stream(self, path, **body):
        """Yields each event's JSON, error events included, up to [DONE] or the end of the body."""
        with self.open("POST", path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: ") and line.strip() != b"data: [DONE]":
                    yield json.loads(line[6:])

    def drill(self, fault, rank=0, **details):
        body = {"fault": fault, "rank": rank} | details
        status, answer = self.request("POST", "/admin/drill", body, {"Authorization": f"Bearer {ADMIN_KEY}"})
        assert status == 202, answer

    def is_healthy(self):
        try:
            return self.request("GET", "/health")[0] == 200
        except (OSError, http.client.HTTPException):
            return False


class Daemon(Client):
    """`with Daemon(folder, model, devices=["cpu", "cpu"]) as daemon:` serves until the block ends.

    Keywords are configuration keys. A daemon that is still running at the end must stop cleanly, so that a
    sanitizer's report fails the test.
    """

    def __init__(self, folder, model, *, environment=None, wrapper=(), wait=True, **settings):
        super().__init__(free_port())
        self.folder = folder
        self.config = write_config(folder, model, self.port, **settings)
        self.command = [*wrapper, TPD, "serve", "--config", self.config]
        self.environment = os.environ | (environment or {})
        self.wait = wait

    def __enter__(self):
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=self.environment)
        try:
            if self.wait:
                self.wait_until_ready()
        except BaseException:
            self.process.kill()
            self.process.wait()
            raise
        return self

    def __exit__(self, kind, value, traceback):
        was_running = self.process.poll() is None
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            print(self.log())
        assert kind or not was_running or self.process.returncode == 0, self.log()

    def wait_until_ready(self):
        wait_for(lambda: self.process.poll() is not None or self.is_healthy(), "the daemon to start", 240)
        assert self.process.poll() is None, self.log()

    def log(self):
        return (self.folder / "log").read_text(errors="replace")
