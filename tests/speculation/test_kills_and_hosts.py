"""Drafts change no answer across kills, or across hosts."""

import pytest

import drafting
import harness
from cluster_harness import Network
from drafting import ACCEPTED, ALWAYS, REQUESTS, SAMPLED, ask
from fault_harness import PROMPT_EXIT
from streams import Caller
from systemd_harness import NO_START_LIMIT, Service

pytestmark = pytest.mark.timed
SMALL = {"cpu_threads": 1, "kv_cache_tokens": 1024, "max_context": 512, "max_sequences": 2}
STREAM = SAMPLED | {
    "prompt": drafting.TEXT,
    "max_tokens": 300,
    "ignore_eos": True,
    "logprobs": 2,
    "stream": True,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return drafting.write_narrow_model(tmp_path_factory.mktemp("narrow") / "hybrid", "hybrid")


@pytest.fixture(scope="module")
def plain_stream(tmp_path_factory, model):
    settings = SMALL | {"speculation": {"method": "off"}}
    with (
        harness.Daemon(tmp_path_factory.mktemp("plain"), model, **settings) as daemon,
        Caller(daemon.port, "/v1/completions", STREAM) as caller,
    ):
        pass
    return caller.answers[0]


@pytest.mark.parametrize("drafter", ["lookup", "mtp", "dflash2"])
def test_a_kill_changes_no_bit_and_the_drafters_cache_passes_its_check(
    tmp_path, model, plain_stream, drafter
):
    settings = SMALL | {"speculation": drafting.settings_for(tmp_path, drafter)}
    with (
        Service(
            tmp_path, model, unit=NO_START_LIMIT, environment=ALWAYS | PROMPT_EXIT, **settings
        ) as service,
        Caller(service.port, "/v1/completions", STREAM, repeat=True) as caller,
    ):
        harness.wait_for(lambda: len(caller.current.choices) in range(20, 200), "a stream to be under way")
        service.kill()
        service.wait_for_exit(0)
        service.wait_until_ready()
        harness.wait_for(lambda: service.metric(ACCEPTED) > 0, "drafts after the restart")
        assert service.metric("vllm:prefix_cache_hits_total") > 0
        assert "kept KV cache" not in "".join(
            line for line in service.log().splitlines() if "warning" in line
        )
    assert all(answer == plain_stream for answer in caller.answers)


def test_two_hosts_draft_to_the_same_answers(tmp_path, model):
    settings = SMALL | {"speculation": {"method": "off"}, "devices": ["cpu"] * 2}
    with harness.Daemon(tmp_path / "plain", model, **settings) as daemon:
        expected = {name: ask(daemon, **REQUESTS[name]) for name in ("sampled", "penalties", "grammar")}
    with (
        Network(hosts=2) as network,
        network.group(tmp_path, model, environment=ALWAYS, speculation={"method": "mtp"}, **SMALL) as (
            leader,
            _,
        ),
    ):
        drafting.check_same_answers(leader, expected)
