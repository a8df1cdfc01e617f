#!/usr/bin/env python3
"""Times a trained model on the CPU with lookup and without: rewriting a source file, and writing prose.

It counts the daemon's processor time on one thread, after the prompt is cached, so other work on the machine
matters little. The two daemons take turns, and each one's best round counts.
"""

import argparse
import json
import os
import pathlib
import urllib.request

import serving

ROOT = pathlib.Path(__file__).resolve().parent.parent
SOURCE = '''def read_settings(path):
    """Reads lines of the form key = value, and skips comments."""
    result = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            line = line.split("#", 1)[0].strip()
            if not line:
                continue
            if "=" not in line:
                raise ValueError(f"{path}, line {number}: expected key = value")
            key, value = line.split("=", 1)
            result[key.strip()] = value.strip()
    return result


def write_settings(path, settings):
    """Writes them in the order of their keys."""
    with open(path, "w", encoding="utf-8") as file:
        for key in sorted(settings):
            file.write(f"{key} = {settings[key]}\\n")
'''
TASKS = {
    "rewrite": f"Rename the variable `file` to `stream`, and print the whole file.\n\n```python\n{SOURCE}```",
    "prose": "Tell the story of a lighthouse keeper whose lamp fails on a stormy night.",
}


def processor_seconds(pid: int) -> float:
    fields = pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def answer(daemon: serving.Running, prompt: str, max_tokens: int) -> tuple[str, float]:
    """The text, and its tokens for each second of processor time."""
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": max_tokens}
    request = urllib.request.Request(
        f"{daemon.url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    before = processor_seconds(daemon.pid)
    with urllib.request.urlopen(request) as response:
        reply = json.load(response)
    seconds = processor_seconds(daemon.pid) - before
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"] / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tpd", type=pathlib.Path, default=ROOT / "build" / "tpd")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=200)
    arguments = parser.parse_args()
    settings = {"model": arguments.model, "devices": "cpu", "cpu_threads": 1, "watchdog.stall_timeout_s": 60}
    with (
        serving.serve(arguments.tpd, **settings, **{"speculation.method": "off"}) as plain,
        serving.serve(arguments.tpd, **settings, **{"speculation.method": "lookup"}) as drafting,
    ):
        for name, prompt in TASKS.items():
            for daemon in plain, drafting:
                answer(daemon, prompt, 1)
            rounds = [
                [answer(daemon, prompt, arguments.tokens) for daemon in (plain, drafting)]
                for _ in range(arguments.rounds)
            ]
            if len({text for pair in rounds for text, _ in pair}) > 1:
                raise SystemExit(f"{name}: the answers differ")
            off, on = (max(pair[side][1] for pair in rounds) for side in (0, 1))
            print(f"{name}: {off:.1f} tokens/s without, {on:.1f} with: {on / off:.2f} times", flush=True)


if __name__ == "__main__":
    main()
