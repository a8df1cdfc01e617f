"""With drafts and without, a client gets the same tokens and log-probabilities, compared with `==`."""

import functools
import subprocess

import pytest

import drafting
import harness
import tiny_drafters
from drafting import ACCEPTED, ALWAYS, DRAFTED, REQUESTS, SAMPLED, ask
from harness import Daemon

OFF = {"method": "off"}
# They cross the place where a hybrid's rounds stop for a snapshot. test_scheduler.c forces preemptions.
CROWD = {"prompt": [letter * 200 + drafting.TEXT for letter in "dfj"], "max_tokens": 60} | SAMPLED
TIGHT = {"kv_cache_tokens": 768, "max_context": 320, "max_sequences": 4}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("narrow")
    return functools.cache(lambda target: drafting.write_narrow_model(root / target, target))


@pytest.fixture(scope="module")
def plain_answers(tmp_path_factory, models):
    @functools.cache
    def answers(target, ranks):
        settings = {"speculation": OFF, "devices": ["cpu"] * ranks, "cpu_threads": 1}
        with Daemon(tmp_path_factory.mktemp("plain"), models(target), **settings) as daemon:
            found = {name: ask(daemon, **request) for name, request in REQUESTS.items()}, ask(daemon, **CROWD)
            assert daemon.metric(DRAFTED) == 0 and found[0]["stop"][1] in range(10, 60)
            return found

    return answers


@pytest.mark.parametrize(
    ("target", "drafter", "ranks"),
    [
        ("windows", "lookup", 1),
        ("hybrid", "lookup", 2),
        ("hybrid", "mtp", 1),
        ("hybrid", "mtp", 2),
        ("windows", "dflash", 1),
        ("hybrid", "dflash2", 1),
    ],
)
def test_every_kind_of_request_gets_the_same_bits(tmp_path, models, plain_answers, target, drafter, ranks):
    alone, together = plain_answers(target, ranks)
    settings = {"speculation": drafting.settings_for(tmp_path, drafter), "devices": ["cpu"] * ranks} | TIGHT
    with Daemon(tmp_path, models(target), environment=ALWAYS, cpu_threads=1, **settings) as daemon:
        drafting.check_same_answers(daemon, alone)
        assert ask(daemon, **CROWD) == together
        assert daemon.load()["prefix_hits"] > 0


def test_an_assistant_changes_no_bit(tmp_path, models):
    """Streams share its pass, and pages leave their windows."""
    request = SAMPLED | {"prompt": [letters + drafting.TEXT for letters in ("d", "f" * 20)], "max_tokens": 40}
    with Daemon(tmp_path / "plain", models("gemma"), speculation=OFF, cpu_threads=1, **TIGHT) as daemon:
        expected = ask(daemon, **request), ask(daemon, **REQUESTS["grammar"])
    settings = {
        "speculation": drafting.settings_for(tmp_path, "narrow_assistant") | {"max_tokens": 3}
    } | TIGHT
    with Daemon(tmp_path, models("gemma"), environment=ALWAYS, cpu_threads=1, **settings) as daemon:
        assert (ask(daemon, **request), ask(daemon, **REQUESTS["grammar"])) == expected
        assert 0 < daemon.metric(ACCEPTED) < daemon.metric(DRAFTED)


def test_drafts_stop_where_they_fall_and_acceptance_is_shown(tmp_path):
    model = tiny_drafters.write_target(tmp_path / "model", "hybrid")
    with Daemon(tmp_path, model, cpu_threads=1) as daemon:
        ask(daemon, max_tokens=300)
        drafted, accepted = int(daemon.metric(DRAFTED)), int(daemon.metric(ACCEPTED))
        status = subprocess.check_output([harness.TPD, "status", "--config", daemon.config], text=True)
    assert 0 < drafted < 20
    assert f"Drafts:   {accepted} of {drafted} accepted" in status
    assert f"drafted_tokens={drafted} accepted_tokens={accepted}" in daemon.log()
