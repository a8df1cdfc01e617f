"""Drafts change no bit on a GPU, and its drafters propose what PyTorch's do."""

import pytest

import drafting
import harness
import tiny_drafters
from drafting import ACCEPTED, ALWAYS, REQUESTS, SAMPLED, ask
from harness import Daemon
from streams import Caller
from systemd_harness import NO_START_LIMIT, Service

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


@pytest.mark.parametrize("gpu_settings", ["one-rank", "peer-memory"], indirect=True)
@pytest.mark.parametrize("drafter", ["lookup", "mtp", "dflash2"])
def test_a_kill_among_drafts_changes_no_bit(tmp_path, gpu_settings, drafter):
    model, settings = drafting.write_narrow_model(tmp_path / "model", "hybrid"), gpu_settings | SMALL
    body = SAMPLED | {
        "prompt": drafting.TEXT,
        "max_tokens": 1900,
        "ignore_eos": True,
        "logprobs": 2,
        "stream": True,
    }
    with (
        Daemon(tmp_path / "plain", model, speculation={"method": "off"}, **settings) as daemon,
        Caller(daemon.port, "/v1/completions", body) as plain,
    ):
        pass
    settings |= {
        "environment": ALWAYS | {"TPD_FORCE_PEERS": "1"},
        "speculation": drafting.settings_for(tmp_path, drafter),
    }
    with (
        Service(tmp_path, model, unit=NO_START_LIMIT, **settings) as service,
        Caller(service.port, "/v1/completions", body, repeat=True) as caller,
    ):

        def kill_meets_a_stream():
            exits = len(service.exits())
            harness.wait_for(
                lambda: len(caller.current.choices) in range(20, 600), "a stream to be under way"
            )
            service.kill()
            service.wait_for_exit(exits)
            service.wait_until_ready()
            harness.wait_for(lambda: service.metric(ACCEPTED) > 0, "drafts after the restart")
            return service.metric("tpd_requests_resumed_total") > 0

        assert any(kill_meets_a_stream() for _ in range(5))
    assert all(answer == plain.answers[0] for answer in caller.answers)


@pytest.mark.parametrize("gpu_settings", ["one-rank"], indirect=True)
def test_a_head_in_8_bits_drafts_much_as_on_the_cpu(tmp_path, gpu_settings):
    model = tiny_drafters.write_target(tmp_path / "model", "large_head")
    (text, drafts, _), (cpu_text, cpu_drafts, _) = (
        drafting.observe(tmp_path / name, model, **settings | SMALL)
        for name, settings in [("gpu", gpu_settings), ("cpu", {})]
    )
    lengths = [str(len(drafting.PROMPT) + n) for n in range(1, len(text)) if text[:n] == cpu_text[:n]]
    alike = [drafts[n][0] == cpu_drafts[n][0] for n in lengths if drafts.get(n) and cpu_drafts.get(n)]
    assert len(alike) >= 2 and sum(alike) > 0.6 * len(alike)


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
