"""Devices that give wrong results, have no room, are slow to close or are not there."""

import os

import pytest

from fault_harness import WATCHDOG, complete, incidents
from faulty_harness import faulty, incident_of
from systemd_harness import Service


@pytest.mark.parametrize("defect, message", [("nan", "known-good step"), ("other-token", "another token")])
def test_corrupt_results_are_a_fault_and_reach_no_client(defect, message, tmp_path, tiny_model):
    with faulty(tmp_path, tiny_model, defect) as daemon:
        daemon.trigger()
        answer = complete(daemon, "Once upon a time", max_tokens=8)
        incident = incident_of(daemon)
    assert (answer.ending, answer.text) == ("error", "")
    assert incident["cause"] == "bad_result" and message in incident["message"]


def test_memory_that_another_process_holds_is_named(tmp_path, tiny_model):
    with faulty(tmp_path, tiny_model, "occupied", at_start=True, wait=False) as daemon:
        assert daemon.process.wait(60) == os.EX_UNAVAILABLE
    assert "another process holds the rest" in daemon.log()


@pytest.mark.timed
def test_a_device_that_will_not_close_ends_a_stop_at_its_deadline_and_is_no_fault(tmp_path, tiny_model):
    with faulty(tmp_path, tiny_model, "slow-close", watchdog=WATCHDOG, drain_timeout_s=0.05) as daemon:
        daemon.trigger()
        daemon.process.terminate()
        assert daemon.process.wait(30) == 0
    assert "the shutdown did not finish in time" in daemon.log()
    assert incidents(tmp_path / "state") == []


def test_a_missing_gpu_is_waited_for_under_systemd_and_then_named(tmp_path, tiny_model):
    settings = {"devices": "auto", "device_wait_s": 2, "environment": {"CUDA_VISIBLE_DEVICES": ""}}
    with Service(tmp_path, tiny_model, unit={"Restart": "no"}, wait=False, **settings) as service:
        ending = service.wait_for_exit()
        assert ending.status == os.EX_UNAVAILABLE
        assert ending.time - int(service.show("ExecMainStartTimestampMonotonic")) / 1e6 >= 2
        assert "waiting up to 2 s for a GPU" in service.log() and "no GPU can be used" in service.log()
