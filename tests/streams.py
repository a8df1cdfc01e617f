"""Clients that never retry, for showing that a restart loses nothing. Needs only the standard library.

    with Wire(service.port) as wire:
        answer = ask(wire, "/v1/completions", {"prompt": "Once", "stream": True})
    print(answer.text, answer.longest_gap)

A Caller does that on a thread, once or over and over, while the test disturbs the daemon.
"""

import dataclasses
import itertools
import threading
import time

from harness import Wire, request_bytes


@dataclasses.dataclass
class Answer:
    """Two answers are equal if the model said the same in them, piece for piece."""

    choices: list = dataclasses.field(default_factory=list)  # one for each event, or the only one
    usage: dict | None = None
    error: dict | None = None
    times: list = dataclasses.field(default_factory=list, compare=False)  # of the choices, monotonic
    ids: set = dataclasses.field(default_factory=set, compare=False)

    def add(self, event):
        assert not self.error and not self.usage, f"{event} follows the end"
        self.error, self.usage = event.get("error"), event.get("usage")
        if self.usage:
            del self.usage["prompt_tokens_details"]  # what was cached depends on what ran before
        if not self.error:
            self.ids.add((event["id"], event["created"]))
            assert len(self.ids) == 1, f"one answer has the ids {self.ids}"
            self.times += [time.monotonic()] * len(event["choices"])
            self.choices += event["choices"]

    @property
    def text(self):
        return "".join(
            c["text"] if "text" in c else c.get("delta", c.get("message"))["content"] for c in self.choices
        )

    @property
    def longest_gap(self):
        return max((later - earlier for earlier, later in itertools.pairwise(self.times)), default=0)


def receive(wire, answer=None, pause=0):
    """Reads an answer, streamed or not, into `answer` as it arrives. `pause` follows each event."""
    answer = answer or Answer()
    _, headers = wire.read_head()
    if "content-length" in headers:
        answer.add(wire.read_json(headers))
        return answer
    ends = 0
    for event in wire.read_events():
        assert not ends, f"{event} follows [DONE]"
        if event == "[DONE]":
            ends += 1
        else:
            answer.add(event)
        time.sleep(pause)
    assert ends == (0 if answer.error else 1)
    return answer


def ask(wire, path, body, answer=None, pause=0):
    wire.send(request_bytes("POST", path, body))
    return receive(wire, answer, pause)


class Caller:
    """Asks on a thread, over one connection, from the start of its block. `current` is the answer so far.

    repeat   goes on asking until the block ends; otherwise the block waits for the one answer
    pause    seconds after each event; it also makes the receive window small
    dribble  sends the request in pieces of so many bytes
    """

    def __init__(self, address, path, body, *, repeat=False, pause=0, dribble=None):
        self.address, self.path, self.body = address, path, body
        self.repeat, self.pause, self.dribble = repeat, pause, dribble
        self.answers, self.current, self.failure = [], Answer(), None
        self.thread = threading.Thread(target=self._run, daemon=True)

    def connect(self):
        return Wire(self.address, window=8192 if self.pause else None)

    def ask(self, wire):
        request = request_bytes("POST", self.path, self.body)
        size = self.dribble or len(request)
        for at in range(0, len(request), size):
            wire.send(request[at : at + size])
            time.sleep(0.005 if self.dribble else 0)
        receive(wire, self.current, self.pause)

    def _run(self):
        try:
            with self.connect() as connection:
                while not self.answers or self.repeat:
                    self.current = Answer()
                    self.ask(connection)
                    self.answers.append(self.current)
        except BaseException as failure:
            self.failure = failure

    def has_heard(self, events=1):
        """Whether a whole answer, or so many events, have come."""
        if self.failure:
            raise self.failure
        return bool(self.answers) or len(self.current.choices) >= events

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, kind, value, traceback):
        self.repeat = False
        if not kind:
            self.thread.join(600)
            assert self.has_heard() and not self.thread.is_alive(), "the answer did not end"
