"""Runs the daemon for a test and talks to it. Needs only the standard library."""

import collections
import functools
import http.client
import json
import os
import pathlib
import re
import socket
import subprocess
import time
import unittest

ROOT = pathlib.Path(__file__).resolve().parent.parent
BUILD = ROOT / os.environ.get("TPD_BUILD", "build")
TPD = BUILD / "tpd"
REFERENCE_DATA = pathlib.Path(os.environ.get("TPD_REFERENCE_DATA", ROOT.parent / "shared" / "data"))
ADMIN_KEY = "test-admin-key"
DEAF = {"window": 16384, "segment": 1024}  # for a Wire whose unread answer must stay with the daemon
MAX_RESERVATIONS = 200  # each is a descriptor

_reservations = collections.deque()


def free_port():
    """A port that the kernel gives to nobody else, and on which a server with SO_REUSEADDR may listen."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    _reservations.append(holder)
    if len(_reservations) > MAX_RESERVATIONS:
        _reservations.popleft().close()
    return holder.getsockname()[1]


@functools.cache
def is_sanitized():
    return TPD.exists() and bool(re.search(rb"__[at]san_init", TPD.read_bytes()))


def lack(reason):
    """For want of something that CI installs or fetches: skips the test, or with TPD_TEST_STRICT fails it."""
    assert os.environ.get("TPD_TEST_STRICT") != "1", reason
    raise unittest.SkipTest(reason)  # pytest honours it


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
    if is_sanitized():  # on a busy machine its runtime can hold up every thread for seconds
        defaults["watchdog"] = {"stall_timeout_s": 60}
    path = folder / "tpd.json"
    path.write_text(json.dumps(defaults | settings))
    return path


def change_config(path, **settings):
    """All at once, since a process may be starting."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(json.loads(path.read_text()) | settings))
    draft.replace(path)


def request_bytes(method, path, body=b"", headers=None):
    """A request as it goes over the wire. A dict is sent as JSON."""
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    fields = {"Host": "tpd", "Content-Length": len(body)} | (headers or {})
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


class Wire:
    """One connection, byte for byte, and strict about framing. `address` is a port or a Unix socket's path.

    A small `window` makes a client that the server soon has to wait for. A small `segment` also keeps the
    server's socket from taking megabytes.
    """

    def __init__(self, address, window=None, segment=None):
        is_port = isinstance(address, int)
        self.socket = socket.socket(socket.AF_INET if is_port else socket.AF_UNIX)
        self.socket.settimeout(120)
        if window:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        if segment:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, segment)
        self.socket.connect(("127.0.0.1", address) if is_port else str(address))
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, kind, value, traceback):
        self.close()

    def close(self):
        self.file.close()
        self.socket.close()

    def _exactly(self, length):
        if len(data := self.file.read(length)) < length:
            raise EOFError("the connection ended inside an answer")
        return data

    def _line(self):
        if not (line := self.file.readline()).endswith(b"\n"):
            raise EOFError("the connection ended inside an answer")
        assert line.endswith(b"\r\n"), line
        return line[:-2].decode()

    def read_head(self):
        """The status, and the headers by their names in lower case."""
        version, status, _ = self._line().split(" ", 2)
        assert version == "HTTP/1.1"
        fields = [line.split(": ", 1) for line in iter(self._line, "")]
        return int(status), {name.lower(): value for name, value in fields}

    def read_json(self, headers):
        return json.loads(self._exactly(int(headers["content-length"])))

    def read_answer(self):
        """The status, the headers and the JSON of an answer that is not a stream."""
        status, headers = self.read_head()
        return status, headers, self.read_json(headers)

    def read_events(self):
        """After a stream's head: yields each event's JSON, or "[DONE]", up to the last chunk."""
        pending = b""
        while size := int(self._line(), 16):
            *events, pending = (pending + self._exactly(size)).split(b"\n\n")
            assert self._line() == ""
            for event in (event for event in events if event != b": keep-alive"):
                assert event.startswith(b"data: ") and len(event.decode().splitlines()) == 1, event
                yield "[DONE]" if event == b"data: [DONE]" else json.loads(event[6:])
        assert self._line() == "" and not pending

    def ask(self, method, path, body=b"", headers=None):
        self.send(request_bytes(method, path, body, headers))
        return self.read_answer()

    def begin_stream(self, path, **body):
        """Returns read_events(), once the head has come."""
        self.send(request_bytes("POST", path, body | {"stream": True}))
        status, headers = self.read_head()
        assert status == 200, self.read_json(headers)
        return self.read_events()

    def has_ended(self):
        return self.file.read(1) == b""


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
                if line.startswith(b"data: ") and line.strip() not in (
                    b"data: [DONE]",
                    b'data: {"type":"ping"}',
                ):
                    yield json.loads(line[6:])

    def drill(self, fault, rank=0, **details):
        body = {"fault": fault, "rank": rank} | details
        status, answer = self.request("POST", "/admin/drill", body, {"Authorization": f"Bearer {ADMIN_KEY}"})
        assert status == 202, answer

    def load(self):
        return self.get("/status")["load"]

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        wanted = [f"{name}{{", *(f'{key}="{value}"' for key, value in labels.items())]
        samples = [line for line in self.get("/metrics").splitlines() if all(part in line for part in wanted)]
        assert samples, f"no sample of {name} with {labels}"
        return sum(float(line.rpartition(" ")[2]) for line in samples)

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
