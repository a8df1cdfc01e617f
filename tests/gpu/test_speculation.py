"""Drafts change no bit on a GPU, and its drafters propose what PyTorch's do."""

import pytest

import drafting
import tiny_drafters
from drafting import ALWAYS, REQUESTS, SAMPLED, ask
from harness import Daemon

SMALL = {"kv_cache_tokens": 16384, "max_context": 2048, "max_sequences": 16}
# More streams than may draft, with contexts that several blocks share.
CROWD = SAMPLED | {"prompt": [letter * 1000 + drafting.TEXT for letter in "dfgjklmnpqruvx"], "max_tokens": 80}


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        ("windows", "lookup"),
        ("hybrid", "lookup"),
        ("hybrid", "mtp"),
        ("windows", "dflash"),
        ("hybrid", "dflash2"),
        ("gemma", "narrow_assistant"),
    ],
)
def test_every_kind_of_request_gets_the_same_bits(tmp_path, gpu_settings, target, drafter):
    model, settings = drafting.write_narrow_model(tmp_path / "model", target), gpu_settings | SMALL
    with Daemon(tmp_path / "plain", model, speculation={"method": "off"}, **settings) as daemon:
        alone, together = (
            {name: ask(daemon, **request) for name, request in REQUESTS.items()},
            ask(daemon, **CROWD),
        )
    settings |= {
        "environment": settings["environment"] | ALWAYS,
        "speculation": drafting.settings_for(tmp_path, drafter),
    }
    with Daemon(tmp_path / "drafting", model, **settings) as daemon:
        drafting.check_same_answers(daemon, alone)
        assert ask(daemon, **CROWD) == together


@pytest.mark.parametrize(("target", "drafter"), drafting.CASES)
def test_most_drafts_are_pytorchs(tmp_path, gpu_settings, target, drafter):
    """Rounding to 16 bits changes some close choices, and with them the rest of a round or of the text."""
    expected, model = (
        drafting.reference(target, drafter),
        tiny_drafters.write_target(tmp_path / "model", target),
    )
    continuation, drafts, _ = drafting.observe(
        tmp_path, model, speculation=drafting.settings_for(tmp_path, drafter), **gpu_settings | SMALL
    )
    alike = [
        found == wanted
        for count, (length, recorded) in enumerate(expected["rounds"].items(), 1)
        if continuation[:count] == expected["continuation"][:count]
        for found, wanted in zip(drafts.get(length, []), recorded["drafts"], strict=False)
    ]
    assert len(alike) >= 6 and sum(alike) > 0.6 * len(alike)
