"""Devices that give wrong results, have no room or are not there."""

import json
import os

import pytest

import harness
from fault_harness import PROMPT_EXIT, complete
from harness import Daemon
from systemd_harness import Service


def faulty(folder, model, defect, **options):
    environment = PROMPT_EXIT | {"FAULTY_DEFECT": defect, "FAULTY_TRIGGER": str(folder / "trigger")}
    daemon = Daemon(folder, model, devices=["cpu", "cpu"], environment=environment, **options)
    daemon.command[0] = harness.BUILD / "tests/engine/tool_faulty"
    return daemon


def incident_of(daemon):
    assert daemon.process.wait(60) == os.EX_SOFTWARE
    (path,) = (daemon.folder / "state/incidents").glob("*.json")
    return json.loads(path.read_text())


@pytest.mark.parametrize("stage", ["starting", "serving"])
def test_a_wrong_sum_is_found_before_ready_and_while_idle(stage, tmp_path, tiny_model):
    if stage == "starting":
        (tmp_path / "trigger").touch()
    options = {"wait": stage == "serving", "watchdog": {"probe_interval_s": 0.05}}
    with faulty(tmp_path, tiny_model, "wrong-sum", **options) as daemon:
        (tmp_path / "trigger").touch()
        incident = incident_of(daemon)
    assert (incident["cause"], incident["rank"], incident["stage"]) == ("bad_result", 1, stage)
    assert "NCCL_P2P_DISABLE=1" in incident["message"]


@pytest.mark.parametrize("defect, message", [("nan", "known-good step"), ("other-token", "another token")])
def test_corrupt_results_are_a_fault_and_reach_no_client(defect, message, tmp_path, tiny_model):
    with faulty(tmp_path, tiny_model, defect) as daemon:
        (tmp_path / "trigger").touch()
        answer = complete(daemon, "Once upon a time", max_tokens=8)
        incident = incident_of(daemon)
    assert (answer.ending, answer.text) == ("error", "")
    assert incident["cause"] == "bad_result" and message in incident["message"]


def test_memory_that_another_process_holds_is_named(tmp_path, tiny_model):
    (tmp_path / "trigger").touch()
    with faulty(tmp_path, tiny_model, "occupied", wait=False) as daemon:
        assert daemon.process.wait(60) == os.EX_UNAVAILABLE
    assert "another process holds the rest" in daemon.log()


def test_a_missing_gpu_is_waited_for_under_systemd_and_then_named(tmp_path, tiny_model):
    settings = {"devices": "auto", "device_wait_s": 2, "environment": {"CUDA_VISIBLE_DEVICES": ""}}
    with Service(tmp_path, tiny_model, unit={"Restart": "no"}, wait=False, **settings) as service:
        ending = service.wait_for_exit()
        assert ending.status == os.EX_UNAVAILABLE
        assert ending.time - int(service.show("ExecMainStartTimestampMonotonic")) / 1e6 >= 2
        assert "waiting up to 2 s for a GPU" in service.log() and "no GPU can be used" in service.log()
