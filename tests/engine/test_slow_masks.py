"""A constraint that takes its time changes no result, and holds up nobody else."""

import concurrent.futures

import pytest

import harness
import tiny
import tiny_kinds

SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 100}
CONSTRAINED = {
    "messages": [{"role": "user", "content": "Count the waves that break on the lighthouse."}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "waves", "schema": SCHEMA}},
    "max_tokens": 24,
    "seed": 1,
    "logprobs": True,
}


def slow_daemon(folder, model):
    environment = {"MASKS_BLOCKED": str(folder / "blocked"), "TPD_SPECULATION": "always"}
    daemon = harness.Daemon(folder, model, cpu_threads=1, environment=environment)
    daemon.command[0] = harness.BUILD / "tests/engine/tool_slow_masks"
    return daemon


def constrained_answer(daemon):
    return daemon.post("/v1/chat/completions", **CONSTRAINED)["choices"]


@pytest.mark.parametrize(("write", "name"), [(tiny.write, "qwen2"), (tiny_kinds.write, "qwen3_5")])
def test_a_draw_that_is_repeated_for_its_mask_gives_the_same_bits(tmp_path, write, name):
    model = write(tmp_path / "model", name)
    with harness.Daemon(tmp_path / "quick", model, cpu_threads=1) as daemon:
        expected = constrained_answer(daemon)
    with slow_daemon(tmp_path / "slow", model) as daemon:
        assert constrained_answer(daemon) == expected
        assert daemon.load()["steps"] + daemon.load()["accepted"] > CONSTRAINED["max_tokens"] + 2


def test_others_are_served_while_a_mask_never_comes(tmp_path, tiny_model):
    with slow_daemon(tmp_path, tiny_model) as daemon, concurrent.futures.ThreadPoolExecutor(1) as executor:
        (tmp_path / "blocked").touch()
        try:
            blocked = executor.submit(constrained_answer, daemon)
            harness.wait_for(lambda: daemon.load()["running"] == 1, "the constrained request")
            answer = daemon.post("/v1/completions", prompt="Hello", max_tokens=50, ignore_eos=True)
            assert answer["usage"]["completion_tokens"] == 50 and not blocked.done()
        finally:
            (tmp_path / "blocked").unlink()
        assert blocked.result()[0]["finish_reason"] == "length"
