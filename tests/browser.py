"""Drives a headless Chromium through its DevTools pipe. Needs only the standard library.

    with only_loopback(), Daemon(folder, model) as daemon, Browser(folder) as browser:
        browser.open(daemon.url)
        browser.type("#prompt", "Hello")
        browser.click("#send")

Clicks and keys are real input events, so they miss an element that is hidden or covered.
"""

import base64
import contextlib
import ctypes
import itertools
import json
import os
import shutil
import socket
import subprocess
import unittest

import harness

CLONE_NEWNET = 0x40000000
# Its own sandbox does not run as root, which the network namespace needs.
FLAGS = """--headless --no-sandbox --remote-debugging-pipe --disable-gpu --disable-dev-shm-usage
--no-first-run --disable-background-networking --disable-component-update --disable-breakpad
--disable-sync --no-proxy-server"""


def program():
    return shutil.which("chromium") or harness.lack("no chromium; run scripts/install-dependencies browser")


@contextlib.contextmanager
def only_loopback():
    """Gives this thread, and the programs that it starts, a network of their own."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outer:
        if libc.unshare(CLONE_NEWNET) != 0:
            raise unittest.SkipTest(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(outer.fileno(), CLONE_NEWNET) == 0


class Browser:
    """One tab, until the block ends. `events` has all that the browser has reported."""

    def __init__(self, folder):
        self.folder, self.events, self.ids, self.session, self.unread = folder, [], itertools.count(), {}, b""

    def __enter__(self):
        self.folder.mkdir(exist_ok=True)
        self.pipe, theirs = socket.socketpair()
        self.pipe.settimeout(120)
        # It reads descriptor 3 and writes descriptor 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4<&0', "-", program(), *FLAGS.split()]
        environment = {"HOME": str(self.folder), "PATH": os.environ["PATH"]}
        with theirs, open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                [*command, f"--user-data-dir={self.folder}/profile"],
                stdin=theirs,
                stdout=log,
                stderr=log,
                env=environment,
            )
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ["Network", "Runtime", "Log", "Page"]:
            self.call(f"{domain}.enable")
        return self

    def __exit__(self, kind, value, traceback):
        self.pipe.close()  # which ends it
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    def call(self, method, **params):
        sent = next(self.ids)
        self.pipe.sendall(
            json.dumps({"id": sent, "method": method, "params": params} | self.session).encode() + b"\0"
        )
        while True:
            while b"\0" not in self.unread:
                more = self.pipe.recv(1 << 20)
                assert more, (self.folder / "log").read_text()
                self.unread += more
            text, _, self.unread = self.unread.partition(b"\0")
            message = json.loads(text)
            if message.get("id") == sent:
                assert "result" in message, message
                return message["result"]
            self.events.append(message)

    def reported(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def open(self, url):
        loads = len(self.reported("Page.loadEventFired"))
        self.call("Page.navigate", url=url)
        harness.wait_for(
            lambda: self.evaluate("true") and len(self.reported("Page.loadEventFired")) > loads, "the page"
        )

    def resize(self, width, height, *, mobile=False):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": mobile}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def of(self, selector, member):
        """A member of the last element that matches, or None."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].at(-1)?.{member}")

    def text(self, selector):
        return self.of(selector, "textContent") or ""

    def shows(self, selector):
        return bool(self.of(selector, "checkVisibility()"))

    def wait_for_text(self, selector, part):
        harness.wait_for(lambda: part in self.text(selector), f"{part!r} in {selector}")

    def click(self, selector):
        harness.wait_for(lambda: self.shows(selector), selector)
        self.of(selector, "scrollIntoView({block: 'nearest'})")
        box = self.of(selector, "getBoundingClientRect().toJSON()")
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ["mousePressed", "mouseReleased"]:
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **middle)

    def type(self, selector, text):
        """In place of what the field had."""
        self.click(selector)
        self.of(selector, "select()")
        self.call("Input.insertText", text=text)

    def press_enter(self):
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def choose_file(self, selector, path):
        field = self.call("Runtime.evaluate", expression=f"document.querySelector({json.dumps(selector)})")
        self.call("DOM.setFileInputFiles", files=[str(path)], objectId=field["result"]["objectId"])

    def screenshot(self, path):
        path.write_bytes(
            base64.b64decode(self.call("Page.captureScreenshot", captureBeyondViewport=True)["data"])
        )
