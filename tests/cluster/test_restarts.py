"""Two hosts, each with the shipped unit under a systemd of its own: a restart of the group is a pause."""

import contextlib

import harness
from cluster_harness import HASTY, PATIENT, form_again, services, start
from kept_memory import CACHE, cached_tokens, flip, killed_after, stored
from streams import Caller, ask
from systemd_harness import NO_START_LIMIT

STREAM = {"prompt": "Once", "max_tokens": 60, "seed": 5, "ignore_eos": True, "stream": True}
PAGE_BYTES = 2 * 16 * 32 * 4  # of the tiny model, in one layer of one rank


@contextlib.contextmanager
def streams_that_must_not_notice(leader):
    """Two clients that ask over and over, each on one connection. Yields a wait for both to get further."""
    with harness.Wire(leader.port) as wire:
        expected = ask(wire, "/v1/completions", STREAM)
    with contextlib.ExitStack() as stack:
        callers = [
            stack.enter_context(Caller(leader.port, "/v1/completions", STREAM, repeat=True)) for _ in range(2)
        ]

        def wait_for_answers():
            for caller in callers:
                wanted = len(caller.answers) + 1
                harness.wait_for(
                    lambda c=caller, n=wanted: c.has_heard() and len(c.answers) >= n, "an answer"
                )

        wait_for_answers()
        yield wait_for_answers
    assert not expected.error
    assert all(answer == expected for caller in callers for answer in caller.answers)


def test_streams_go_on_when_either_host_is_killed_or_restarted(pair, tmp_path, tiny_model):
    with services(pair, tmp_path, tiny_model, watchdog=PATIENT, cpu_threads=1) as hosts:
        leader, follower = hosts
        follower.start(wait=False)
        harness.wait_for(lambda: "Waiting for the leader" in follower.show("StatusText"), "the status")
        assert follower.show("SubState") == "start"
        start(hosts)

        groups = {leader.status()["cluster"]["group"]}
        with streams_that_must_not_notice(leader) as wait_for_answers:
            for disturb, endings in [
                (follower.kill, [70, "SIGKILL"]),
                (leader.kill, ["SIGKILL", 70]),
                (lambda: follower.restart(wait=False), [69, 0]),
                (lambda: leader.restart(wait=False), [0, 69]),
            ]:
                assert form_again(hosts, disturb) == endings
                groups.add(leader.status()["cluster"]["group"])
                wait_for_answers()
        assert len(groups) == 5
        assert [incident["cause"] for incident in leader.incidents()] == ["host_lost", "killed"]
        assert [host.log().count("(kept and verified)") for host in hosts] == [4, 4]


def test_a_page_counts_only_if_every_host_has_kept_it(pair, tmp_path, tiny_model):
    prompt, answers = list(range(10, 180)), {}
    options = {"watchdog": PATIENT, "cpu_threads": 1, "kv_cache_tokens": 1024, "unit": NO_START_LIMIT}
    with services(pair, tmp_path, tiny_model, **options) as hosts:
        leader, follower = hosts
        start(hosts)

        def cached_after(disturb):
            form_again(hosts, disturb)
            return cached_tokens(leader, prompt, answers)

        def damage_seventh_page():
            (cache,) = stored(follower, CACHE)
            with killed_after(follower):
                flip(cache, 6 * PAGE_BYTES)

        def drop_followers_cache():
            harness.change_config(follower.config, restart={"keep_cache": False})
            follower.restart(wait=False)

        assert cached_tokens(leader, prompt, answers) == 0
        assert cached_after(damage_seventh_page) == 6 * 16
        assert "1 of 10 entries of the kept KV cache failed their check" in leader.log()
        assert cached_after(leader.kill) == 10 * 16
        assert cached_after(drop_followers_cache) == 0
        assert "computed again: another host has not kept its part" in leader.log()


def test_streams_outlast_a_partition_and_waiting_uses_no_starts(pair, tmp_path, tiny_model):
    with services(pair, tmp_path, tiny_model, watchdog=HASTY, cpu_threads=1) as hosts:
        start(hosts)

        def cut_until_both_wait():
            pair.cut(1)
            hosts[0].wait_for_status("Waiting for host 1")
            hosts[1].wait_for_status("Waiting for the leader")
            assert hosts[0].request("GET", "/health") == (503, {"state": "waiting"})
            pair.mend(1)

        with streams_that_must_not_notice(hosts[0]) as wait_for_answers:
            assert form_again(hosts, cut_until_both_wait) == [70, 70]
            wait_for_answers()
        assert hosts[0].metric("tpd_requests_resumed_total") > 0
        assert [len(host.exits()) for host in hosts] == [1, 1]


def test_a_request_that_wedges_a_follower_fails_alone(pair, tmp_path, tiny_model):
    options = {"watchdog": HASTY, "cpu_threads": 1, "unit": NO_START_LIMIT}
    with services(pair, tmp_path, tiny_model, **options) as hosts:
        start(hosts)
        leader = hosts[0]
        leader.drill("poison", rank=1, token=200)
        status, answer = leader.request("POST", "/v1/completions", {"prompt": [1, 200, 3]})
        assert (status, answer["error"]["code"]) == (422, "request_causes_fault")
        assert leader.post("/v1/completions", prompt=[1, 2, 3], max_tokens=1)["choices"]
        hosts[1].wait_until_ready()
        for host in hosts:
            assert [(each["cause"], each["host"]) for each in host.incidents()] == [("stall", 1)] * 3
