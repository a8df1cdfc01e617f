"""What is only on by default gives way, so a configuration starts wherever it would without it."""

import os

import pytest

import harness
import tiny_drafters
import tiny_towers
from drafting import ALWAYS, DRAFTED, ask
from faulty_harness import ROOMS, SMALL, TOOL, check, faulty, least_room
from systemd_harness import NO_START_LIMIT, Service, run_instead

SETTINGS = SMALL | {"max_context": 4096, "devices": ["cpu"]}
NO_HEAD, NO_DRAFTS = "drafting by lookup, without the model's own head", "speculation is off"
AMPLE = 1 << 30


def with_room(folder, model, room=AMPLE, **settings):
    return faulty(folder, model, environment=ALWAYS | {"FAULTY_ROOM": str(room)}, **SETTINGS | settings)


def service_with_room(folder, model, room, **settings):
    unit = NO_START_LIMIT | run_instead(TOOL)
    return Service(folder, model, unit=unit, environment={"FAULTY_ROOM": str(room)}, **SETTINGS | settings)


def restart_with_room(service, room):
    """Returns what the new process logs."""
    service.manager.add_unit("tpd.service.d/room.conf", f"[Service]\nEnvironment=FAULTY_ROOM={room}")
    seen = len(service.log())
    service.restart()
    service.wait_until_ready()
    return service.log()[seen:]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny_drafters.write_target(tmp_path_factory.mktemp("hybrid") / "model", "hybrid")


@pytest.fixture(scope="module")
def needs(tmp_path_factory, hybrid):
    folder = tmp_path_factory.mktemp("needs")
    return {
        method: least_room(with_room(folder, hybrid, speculation={"method": method}))
        for method in ("off", "lookup")
    }


def test_auto_gives_up_the_head_and_then_all_drafts_and_answers_alike(tmp_path, hybrid, needs):
    answers = []
    two_letters = {ord("a"): 100, ord("b"): 100}  # so that the answer repeats, and lookup has matches
    for method, warning in ("lookup", NO_HEAD), ("off", NO_DRAFTS):
        with with_room(tmp_path, hybrid, needs[method]) as daemon:
            answers.append(ask(daemon, max_tokens=30, logit_bias=two_letters))
            assert warning in daemon.log()
            assert (daemon.metric(DRAFTED) > 0) == (method == "lookup")
    assert answers[0] == answers[1]


def test_nothing_gives_way_needlessly_or_if_it_was_asked_for(tmp_path, hybrid, needs):
    status, said = check(with_room(tmp_path, hybrid))
    assert status == 0 and "drafts by mtp" in said
    for room, method in (
        (needs["lookup"], "mtp"),
        (needs["off"], "lookup"),
        (needs["off"] - ROOMS.step, "auto"),
    ):
        status, said = check(with_room(tmp_path, hybrid, room, speculation={"method": method}))
        assert status == os.EX_UNAVAILABLE and "GiB free, but needs" in said


def test_a_restart_chooses_as_the_first_start_did_and_keeps_its_memory(tmp_path, hybrid, needs):
    with service_with_room(tmp_path, hybrid, needs["off"]) as service:
        log = restart_with_room(service, AMPLE)
        assert NO_DRAFTS in log and "(kept and verified)" in log and "computed again" not in log
        harness.change_config(service.config, max_context=2048)
        assert "drafts by mtp" in restart_with_room(service, AMPLE)


def test_giving_up_lookup_keeps_the_weights(tmp_path, hybrid, needs):
    with service_with_room(tmp_path, hybrid, needs["lookup"]) as service:
        log = restart_with_room(service, needs["off"])
        assert NO_DRAFTS in log and "(kept and verified)" in log


def test_a_kept_cache_and_a_kept_tower_give_way(tmp_path):
    model = tiny_towers.write(tmp_path / "model", "idefics3")
    least = least_room(with_room(tmp_path, model, images=False))
    with service_with_room(tmp_path, model, AMPLE) as service:
        assert service.get("/status")["takes_images"]
        log = restart_with_room(service, least)
        assert "too little memory is left beside it" in log and "kept with them leaves no room" in log
        assert not service.get("/status")["takes_images"] and ask(service, max_tokens=4)[1] == 4
