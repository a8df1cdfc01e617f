"""With drafts and without, a client gets the same tokens and log-probabilities, compared with `==`."""

import functools
import subprocess

import pytest

import drafting
import harness
import scripted
import tiny_drafters
import tiny_tools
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


def calls_of(daemon, tool_choice):
    """The calls without their random ids, and the rest of the choice."""
    earlier = {"name": "weather", "arguments": '{"city": "Oslo", "unit": "C"}'}
    messages = [
        {"role": "user", "content": "Is it warm?"},
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": earlier}]},
        {"role": "tool", "tool_call_id": "a", "content": "No."},
    ]
    tools = [tool | {"function": tool["function"] | {"strict": True}} for tool in tiny_tools.TOOLS]
    request = {"messages": messages, "tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": False}
    request |= {"chat_template_kwargs": {"enable_thinking": False}, "logprobs": True, "top_logprobs": 2}
    (choice,) = daemon.post("/v1/chat/completions", max_tokens=300, seed=7, **request)["choices"]
    assert choice["finish_reason"] == "tool_calls"
    return [call["function"] for call in choice["message"].pop("tool_calls")], choice


def test_a_tool_call_under_its_grammar_gets_the_same_bits(tmp_path):
    """The script only names the function. Its arguments are drawn at random, from what the grammar allows."""
    model = scripted.write(
        tmp_path / "model", {"": ["I look.\n", "<tool_call>\n<function=weather>\n", "no arguments"]}
    )
    with Daemon(tmp_path / "plain", model, speculation=OFF, cpu_threads=1) as daemon:
        expected = {tool_choice: calls_of(daemon, tool_choice) for tool_choice in ["required", "auto"]}
    assert expected["auto"][1]["message"]["content"] and not expected["required"][1]["message"]["content"]
    with Daemon(tmp_path, model, environment=ALWAYS, cpu_threads=1) as daemon:
        for tool_choice, answer in expected.items():
            drafted, accepted = daemon.metric(DRAFTED), daemon.metric(ACCEPTED)
            assert calls_of(daemon, tool_choice) == answer
            assert 0 < daemon.metric(ACCEPTED) - accepted < daemon.metric(DRAFTED) - drafted


def test_drafts_stop_where_they_fall_and_acceptance_is_shown(tmp_path):
    model = tiny_drafters.write_target(tmp_path / "model", "hybrid")
    with Daemon(tmp_path, model, cpu_threads=1) as daemon:
        ask(daemon, max_tokens=300)
        drafted, accepted = int(daemon.metric(DRAFTED)), int(daemon.metric(ACCEPTED))
        status = subprocess.check_output([harness.TPD, "status", "--config", daemon.config], text=True)
    assert 0 < drafted < 20
    assert f"Drafts:   {accepted} of {drafted} accepted" in status
    assert f"drafted_tokens={drafted} accepted_tokens={accepted}" in daemon.log()
