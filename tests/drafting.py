"""What the tests of speculation share, on the CPU and on GPUs."""

import json
import pathlib
import re

import parity
import tiny_drafters
from harness import BUILD, Daemon

ALWAYS = {"TPD_SPECULATION": "always"}  # seeded drafters are seldom worth their cost
DRAFTED, ACCEPTED = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted"))

# ---- Against PyTorch

REFERENCES = pathlib.Path(__file__).parent / "speculation" / "references"
CASES = [
    ("hybrid", "mtp"),
    ("experts", "mtp"),
    ("dense", "dflash"),
    ("hybrid", "dflash_mixed"),
    ("hybrid", "dflash2"),
    ("tied_gemma", "assistant"),
    ("gemma", "untied_assistant"),
]
PROMPT = [(37 * i + 11) % 283 for i in range(41)]
CONTINUATION = 12
LOGIT_STRIDE = 40  # as in tool_drafts.c


def settings_for(folder, drafter):
    if drafter in tiny_drafters.DRAFTERS:
        return {"model": str(tiny_drafters.write_drafter(folder / "drafter", drafter)), "max_tokens": 7}
    return {"method": drafter}


def reference(target, drafter):
    """For the text's every length in `continuation`, `rounds` has the drafts and some of their logits."""
    return json.loads((REFERENCES / f"{target}-{drafter}.json").read_text())


def observe(folder, model, environment=None, **settings):
    """The greedy continuation, the drafts proposed at each length, and on the CPU their logits by id."""
    environment = {"TPD_CUDA_LIBRARY": str(BUILD / "libtpd-cuda.so")} | ALWAYS | (environment or {})
    daemon = Daemon(folder, model, environment=environment, max_step_tokens=32, **settings)
    daemon.command[0] = BUILD / "tests" / "speculation" / "tool_drafts"
    with daemon:
        parity.complete(daemon, PROMPT, 1, echo=False, logprobs=0)  # the drafter's cache is then shared too
        tokens, _ = parity.complete(daemon, PROMPT, CONTINUATION + 20, echo=False, logprobs=0)
        assert daemon.load()["prefix_hits"] > 0
    drafts, logits = {}, {}
    for length, ids in re.findall(r"^drafts (\d+):(.*)", daemon.log(), re.MULTILINE):
        drafts[length] = [int(word) for word in ids.split()]
    for length, place, token, value in re.findall(
        r"^logit (\d+) (\d+) (\d+) (\S+)", daemon.log(), re.MULTILINE
    ):
        logits[length, int(place), int(token)] = float(value)
    return tokens[len(PROMPT) :][:CONTINUATION], drafts, logits


# ---- Against no speculation

TEXT = "abaabbab" * 4
SAMPLED = {"temperature": 1.3, "top_k": 6, "top_p": 0.98, "seed": 7}
REQUESTS = {
    "greedy": {},
    "sampled": SAMPLED,
    "choices": SAMPLED | {"n": 3},
    "penalties": SAMPLED | {"frequency_penalty": 0.03, "presence_penalty": 0.5, "repetition_penalty": 1.05},
    "grammar": SAMPLED | {"structured_outputs": {"regex": "([ab]{9}c){4}"}, "ignore_eos": False},
    "least": {"stop_token_ids": [ord("b")], "min_tokens": 30, "ignore_eos": False},
    "stop": SAMPLED | {"stop": ["bCb", "j"]},
}


def ask(client, prompt=TEXT, **parameters):
    """All that a client learns of each choice."""
    usual = {"temperature": 0, "max_tokens": 60, "ignore_eos": True, "logprobs": 2}
    answer = client.post("/v1/completions", prompt=prompt, **usual | parameters)
    return sorted(answer["choices"], key=lambda choice: choice["index"]), answer["usage"]["completion_tokens"]


def write_narrow_model(folder, target):
    return tiny_drafters.write_target(
        folder, target, tiny_drafters.narrowed(tiny_drafters.target_weights(target))
    )


def check_same_answers(daemon, expected):
    """`expected` has ask()'s result for some of REQUESTS. Each must meet drafts."""
    for name, answer in expected.items():
        drafted, accepted = daemon.metric(DRAFTED), daemon.metric(ACCEPTED)
        assert ask(daemon, **REQUESTS[name]) == answer, name
        assert daemon.metric(DRAFTED) > drafted, name
    assert 0 < accepted < drafted
