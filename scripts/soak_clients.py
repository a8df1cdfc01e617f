"""The soak's clients. Each has a method that makes one attempt; `running` repeats them on threads."""

import collections
import contextlib
import http.client
import importlib
import json
import os
import pathlib
import random
import socket
import string
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# The tests' helpers have no annotations, so they are imported as values of no particular type.
sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent.parent / "tests"))
harness: Any = importlib.import_module("harness")
streams: Any = importlib.import_module("streams")

PATH = "/v1/completions"
REQUEST_COUNT = 8
# The `poison` drill wedges every step that holds it, so only the poisonous client may send or draw it.
POISON_TOKEN = 7
HARMLESS = {"ignore_eos": True, "logit_bias": {str(POISON_TOKEN): -100}}
CONNECTION_ERRORS = (ConnectionError, EOFError, http.client.HTTPException)


class Broken(Exception):
    """A promise was not kept."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Broken(complaint)


class Crowd:
    """Runs clients, and counts how their attempts ended."""

    def __init__(self) -> None:
        self.endings: collections.Counter[str] = collections.Counter()
        self.problems: list[str] = []
        self.lock = threading.Lock()

    def check(self) -> None:
        require(not self.problems, "; ".join(self.problems))

    @contextlib.contextmanager
    def running(self, clients: list[Callable[[], str]]) -> Iterator[None]:
        """Each client repeats its function until the block ends. One that times out has met a hang."""
        should_stop = threading.Event()

        def repeat(client: Callable[[], str]) -> None:
            try:
                while not should_stop.is_set():
                    ending = client()
                    with self.lock:
                        self.endings[ending] += 1
                    should_stop.wait(0.02 if ending.endswith("finished") else 0.1)
            except Exception as error:
                self.problems.append(f"{client.__qualname__}: {error!r}")

        threads = [threading.Thread(target=repeat, args=[client], daemon=True) for client in clients]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            should_stop.set()
        for thread in threads:
            thread.join()
        self.check()

    def summary(self) -> str:
        return "requests: " + ", ".join(f"{count} {ending}" for ending, count in sorted(self.endings.items()))


class Polite:
    """Repeats a few seeded requests, and must get every byte of the undisturbed answers."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.wires: dict[str, Any] = {}
        start = time.monotonic()
        self.undisturbed = [streams.ask(self.wire("first"), PATH, self.body(i)) for i in range(REQUEST_COUNT)]
        self.request_seconds = (time.monotonic() - start) / REQUEST_COUNT
        require(not any(answer.error for answer in self.undisturbed), f"{self.undisturbed}")
        self.close()

    @staticmethod
    def body(number: int) -> dict[str, object]:
        """Some answers are whole, and some are large enough to fill a small window."""
        prompt = "The quick brown fox. " * (1 + number)
        extras = {"stream": number % 4 > 0} | ({"logprobs": 20} if number % 2 else {})
        return {"prompt": prompt, "max_tokens": 64, "temperature": 1, "seed": number, **HARMLESS, **extras}

    def wire(self, name: str, window: int | None = None) -> Any:
        if name not in self.wires:
            self.wires[name] = harness.Wire(self.port, window)
        return self.wires[name]

    def close(self) -> None:
        while self.wires:
            self.wires.popitem()[1].close()

    def compare(self, number: int, answer: Any) -> None:
        require(not answer.error, f"a polite client got {answer.error}")
        # A GPU's text is compared by the tests that need one.
        if "cuda" not in os.environ.get("TPD_TEST_DEVICES", ""):
            require(answer == self.undisturbed[number], f"{answer} is not {self.undisturbed[number]}")

    def steady(self) -> str:
        """Uses one connection throughout."""
        number = random.randrange(REQUEST_COUNT)
        self.compare(number, streams.ask(self.wire("steady"), PATH, self.body(number)))
        return "steady finished"

    def slow(self) -> str:
        """Sends a few bytes at a time, and reads through a small window."""
        number, wire = random.randrange(REQUEST_COUNT), self.wire("slow", window=2048)
        request = harness.request_bytes("POST", PATH, self.body(number))
        for at in range(0, len(request), 40):
            wire.send(request[at : at + 40])
            time.sleep(0.02)
        self.compare(number, streams.receive(wire, pause=0.01))
        return "slow finished"

    def fresh(self) -> str:
        """Opens a connection for each request. A kill just after `accept` resets it, unread."""
        number = random.randrange(REQUEST_COUNT)
        with harness.Wire(self.port) as wire:
            try:
                wire.send(harness.request_bytes("POST", PATH, self.body(number)))
                if not wire.file.peek(1):
                    return "fresh reset"
            except ConnectionError:
                return "fresh reset"
            answer = streams.receive(wire)
        if answer.error and answer.error["code"] == "queue_full":
            return "fresh refused"
        self.compare(number, answer)
        return "fresh finished"


class Rude:
    """Clients that are promised nothing, and must harm nobody else. Their prompts are their own."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.unread: collections.deque[Any] = collections.deque()

    def send(self, path: str, body: dict[str, object], **sizes: int) -> Any:
        wire = harness.Wire(self.port, **sizes)
        with contextlib.suppress(ConnectionError):
            wire.send(harness.request_bytes("POST", path, body))
        return wire

    def close(self) -> None:
        while self.unread:
            self.unread.pop().close()

    def impatient(self) -> str:
        """Leaves at any moment."""
        prompt = f"Hello {random.random()} " * random.randrange(1, 15)
        with self.send(PATH, {"prompt": prompt, "max_tokens": 200, "stream": True, **HARMLESS}):
            time.sleep(random.expovariate(50))
        return "impatient left"

    def greedy(self) -> str:
        """Asks for answers of a megabyte and never reads them, more than the budget covers."""
        prompt = f"{random.random()}" + "\x01" * random.randrange(800, 1500)
        wire = self.send(PATH, {"prompt": prompt, "n": 128, "echo": True, "max_tokens": 0}, **harness.DEAF)
        self.unread.append(wire)
        time.sleep(0.3)
        if len(self.unread) > 10:
            self.unread.popleft().close()
        with contextlib.suppress(ConnectionError):
            if wire.socket.recv(len("HTTP/1.1 200"), socket.MSG_PEEK).endswith(b"200"):
                return "greedy served"
        return "greedy refused"

    def costly(self) -> str:
        """Keeps the workers busy with a long text or a slow schema."""
        word = str(random.randrange(10**9))
        schema = {"type": "string", "pattern": f"^[ab]*a[ab]{{10}}{word}$"}
        body: dict[str, object] = {
            "messages": [{"role": "user", "content": word}],
            "max_tokens": 1,
            **HARMLESS,
        }
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        ways: list[tuple[str, dict[str, object]]] = [
            ("/v1/chat/completions", body),
            ("/tokenize", {"prompt": f"{word} " * 10_000}),
        ]
        with self.send(*random.choice(ways)) as wire, contextlib.suppress(*CONNECTION_ERRORS):
            wire.read_answer()
        time.sleep(0.3)
        return "costly ended"


class Poisonous:
    """Sends one new prompt that wedges a rank, in one of MANNERS, until it is refused."""

    MANNERS = ("waits", "reconnects", "copies", "varies")

    def __init__(self, port: int, manner: str, chance: random.Random) -> None:
        self.rude, self.manner, self.chance = Rude(port), manner, chance
        self.text = "".join(chance.choices(string.ascii_letters, k=12)) + chr(POISON_TOKEN)
        self.prompt = harness.Client(port).post("/tokenize", prompt=self.text)["tokens"]
        # Another tokenizer may have no text for the token, and then only ids are sent.
        self.has_text = POISON_TOKEN in self.prompt
        self.prompt += [] if self.has_text else [POISON_TOKEN]

    def send(self) -> Any:
        body: dict[str, object] = {"prompt": self.prompt, "max_tokens": 4}
        if self.manner == "varies":
            if self.has_text and self.chance.random() < 0.5:
                body["prompt"] = self.text
            body |= {"seed": self.chance.randrange(99), "n": self.chance.randrange(1, 4), "user": "someone"}
        return self.rude.send(PATH, body)

    def is_refused(self) -> bool:
        """One attempt."""
        with contextlib.ExitStack() as stack:
            wires = [stack.enter_context(self.send()) for _ in range(5 if self.manner == "copies" else 1)]
            if self.manner in ("reconnects", "varies"):
                wires[0].socket.settimeout(self.chance.uniform(0.05, 0.6))
            with contextlib.suppress(TimeoutError, *CONNECTION_ERRORS):
                answers = [wire.read_answer() for wire in wires]
                require(all(answer[0] == 422 for answer in answers), f"poison got {json.dumps(answers)}")
                return True
        return False
