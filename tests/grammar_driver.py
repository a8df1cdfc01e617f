"""Drives tests/text/tool_grammar."""

import contextlib
import itertools
import json
import subprocess

import harness

TOOL = harness.BUILD / "tests" / "text" / "tool_grammar"


@contextlib.contextmanager
def driver(folder):
    """Gives a function that sends one request to the tool."""
    with subprocess.Popen([TOOL, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as tool:

        def ask(grammar, **request):
            print(json.dumps(request | {"grammar": grammar}), file=tool.stdin, flush=True)
            return json.loads(tool.stdout.readline())

        yield ask
    assert tool.returncode == 0


def texts_of(answer):
    assert answer.get("texts"), answer
    return [bytes.fromhex(text).decode() for text in answer["texts"]]


def check_texts(ask, grammar, good, bad):
    answer = ask(grammar, texts=good + bad)
    assert "error" not in answer
    assert list(itertools.compress(good + bad, answer["accepted"])) == good


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
SELF = {"$ref": "#"}
