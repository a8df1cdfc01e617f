"""Groups of 2, 4 and 8 GPU ranks, through NCCL and through peer memory. test_models.py has their results."""

import os
import subprocess
import time

import pytest

import harness
from fault_harness import DRILLS, assert_blamed, complete
from faulty_harness import incident_of

WATCHDOG = {"stall_timeout_s": 1, "abort_timeout_s": 1}
SMALL = {"max_sequences": 2, "max_step_tokens": 64, "kv_cache_tokens": 4096}


@pytest.mark.parametrize("group_settings", [8], indirect=True)
def test_sums_and_draws_agree_with_the_host(group_settings):
    environment = os.environ | group_settings["environment"]
    subprocess.run([harness.BUILD / "test-ranks"], check=True, timeout=300, env=environment)


@pytest.mark.timed
@pytest.mark.parametrize("peers", [True, False], ids=["peer-memory", "nccl"])
@pytest.mark.parametrize(("rank", "phase"), [(0, "prefill"), (5, "decode"), (7, "any")])
@pytest.mark.parametrize("group_settings", [8], indirect=True)
def test_a_wedge_ends_within_the_bound_with_the_right_blame(
    rank, phase, peers, group_settings, tiny_model, tmp_path
):
    settings = SMALL | group_settings | {"peer_all_reduce": peers, "watchdog": WATCHDOG}
    with harness.Daemon(tmp_path, tiny_model, **settings) as daemon:
        daemon.drill("wedge", rank, phase=phase)
        began = time.monotonic()
        assert complete(daemon, "Once upon a time", max_tokens=8).ending != "finished"
        incident = incident_of(daemon)
        seconds = time.monotonic() - began
    assert_blamed(incident, "wedge", rank)
    assert incident["uuid"] in subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True)
    assert seconds < DRILLS["wedge"].bound(WATCHDOG)


@pytest.mark.parametrize(("group_settings", "rows"), [(2, 1), (4, 16), (8, 64)], indirect=["group_settings"])
def test_a_wrong_sum_keeps_the_daemon_from_ready(rows, group_settings, tiny_model, tmp_path):
    """The path through peer memory is dropped, and then NCCL's is wrong too."""
    library = str(harness.BUILD / "libtpd-cuda.so")
    group_settings["environment"] |= {"WRONG_ROWS": str(rows), "TPD_CUDA_LIBRARY": library}
    daemon = harness.Daemon(tmp_path, tiny_model, wait=False, **SMALL, **group_settings)
    daemon.command[0] = harness.BUILD / "tests/gpu/tool_wrong_sum"
    with daemon:
        incident = incident_of(daemon)
    assert (
        "peer_all_reduce is not used" in daemon.log() and f"a test sum of {rows} row" in incident["message"]
    )
    assert (incident["cause"], incident["stage"]) == ("bad_result", "starting")
    assert incident["rank"] == len(group_settings["devices"]) - 1


def test_the_links_are_right_at_every_size(group_settings, tiny_model, tmp_path):
    environment = os.environ | group_settings.pop("environment") | {"TPD_FORCE_PEERS": "0"}
    command = [
        harness.TPD,
        "check",
        "--links",
        "--config",
        harness.write_config(tmp_path, tiny_model, 0, **group_settings),
    ]
    report = subprocess.check_output(command, env=environment, text=True, timeout=300)
    print(report)
    assert "Sums through peer memory" in report and "Sums through NCCL" in report and "Tokens/s" in report
