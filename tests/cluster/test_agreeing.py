"""Hosts take the same kernels and drafts, and notice when their ranks' hidden rows differ."""

import os

import pytest

import tiny_drafters
from cluster_harness import READY_TIMEOUT_S, form_again, services, start
from drafting import ALWAYS, DRAFTED, ask
from fault_harness import PROMPT_EXIT, complete
from faulty_harness import SMALL, TOOL, least_room
from systemd_harness import NO_START_LIMIT, run_instead


@pytest.mark.parametrize(("capability", "is_portable"), [(90, False), (80, True)])
def test_hosts_with_unlike_cards_take_one_set_of_kernels(capability, is_portable, pair, tmp_path, tiny_model):
    leader, follower = (
        pair.daemon(
            host,
            tmp_path,
            tiny_model,
            program=TOOL,
            devices="auto",
            environment={"FAULTY_CARDS": cards},
            **SMALL,
        )
        for host, cards in enumerate(["A:90:80", f"B:{capability}:80"])
    )
    with leader, follower:
        for host in leader, follower:
            host.wait_until_ready()
            assert host.log().count("unlike those of another host") == is_portable
            assert ("(the kernels of every card)" in host.log()) == is_portable


def test_one_host_without_room_for_drafts_ends_those_of_all(pair, tmp_path):
    model = tiny_drafters.write_target(tmp_path / "model", "hybrid")
    room = least_room(pair.daemon(1, tmp_path, model, speculation={"method": "off"}, **SMALL))
    leader, follower = (
        pair.daemon(host, tmp_path, model, program=TOOL, environment=ALWAYS | variables, **SMALL)
        for host, variables in enumerate([{}, {"FAULTY_ROOM": str(room)}])
    )
    with leader, follower:
        leader.wait_until_ready()
        assert ask(leader, max_tokens=12)[1] == 12 and leader.metric(DRAFTED) == 0
        assert "another host has too little memory free" in leader.log()


@pytest.mark.parametrize("short_hosts", [{0}, {0, 1}], ids=["leader", "both"])
def test_a_host_that_joins_a_group_without_drafts_keeps_its_memory(short_hosts, pair, tmp_path):
    model = tiny_drafters.write_target(tmp_path / "model", "hybrid")
    room = least_room(pair.daemon(1, tmp_path, model, speculation={"method": "off"}, **SMALL))

    def options_of(host):
        return {"environment": PROMPT_EXIT | ({"FAULTY_ROOM": str(room)} if host in short_hosts else {})}

    unit = NO_START_LIMIT | run_instead(TOOL)
    with services(pair, tmp_path, model, unit=unit, options_of=options_of, **SMALL) as hosts:
        start(hosts)
        hosts[1].stop()  # which empties its store
        hosts[1].start(wait=False)
        for host in reversed(hosts):
            host.wait_until_ready(READY_TIMEOUT_S)
        seen = [len(host.log()) for host in hosts]
        form_again(hosts, hosts[0].kill)
        for host, length in zip(hosts, seen, strict=True):
            log = host.log()[length:]
            assert "speculation is off" in log and "(kept and verified)" in log
            assert "computed again" not in log and "afresh" not in log


def test_a_wrong_sum_on_a_follower_reaches_no_client(pair, tmp_path, tiny_model):
    trigger = tmp_path / "trigger"
    environment = {"FAULTY_DEFECT": "wrong-sum", "FAULTY_ROWS": "40", "FAULTY_TRIGGER": str(trigger)}
    with pair.group(tmp_path, tiny_model, program=TOOL, environment=environment, **SMALL) as (
        leader,
        follower,
    ):
        trigger.touch()  # idle probes have fewer rows
        answer = complete(leader, list(range(44)), max_tokens=8)
        assert leader.exit_code() == follower.exit_code() == os.EX_SOFTWARE
        (incident,) = leader.incidents()
    assert (answer.ending, answer.text) == ("error", "")
    assert (incident["cause"], incident["rank"]) == ("bad_result", 1) and "hidden rows" in incident["message"]
