"""Each drill, on the first and the last rank, during prefill and decode, under a real systemd.

The same matrix runs on two NCCL ranks that share one GPU, given NCCL 2.30 and these variables:

    TPD_TEST_DEVICES=cuda:0,cuda:0 TPD_TEST_NCCL=/path/to/libnccl.so.2
    NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_MAX_CTAS=4
"""

import contextlib
import json
import os
import signal
import subprocess
import time

import pytest

import harness
from fault_harness import DRILLS, EX_SOFTWARE, EXIT_S, PROMPT_EXIT, STALL_S, WATCHDOG, assert_blamed, complete
from systemd_harness import NO_START_LIMIT, Service

DEVICES = os.environ.get("TPD_TEST_DEVICES", "cpu,cpu").split(",")
ON_GPUS = DEVICES[0].startswith("cuda")
DEFAULT_WATCHDOG = {"stall_timeout_s": 3, "abort_timeout_s": 1}
# NCCL's abort takes most of a second, and so may the kernel's teardown of a process that used a GPU.
SHORT_WATCHDOG = {"stall_timeout_s": 1, "abort_timeout_s": 1} if ON_GPUS else WATCHDOG
# Few graphs to capture and little memory to clear, so that a restart is quick.
SMALL = {"max_sequences": 2, "max_step_tokens": 64, "kv_cache_tokens": 4096}
WATCHDOG_SEC = 4 if ON_GPUS else 2 * STALL_S + 0.6


def ask(service):
    return complete(service, "The quick brown fox jumps over the lazy dog.", max_tokens=8)


def gpu_memory_used():
    """In MiB, over all GPUs."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


@contextlib.contextmanager
def running(folder, model, **settings):
    """The unit, with the answer that it gives undisturbed. Once it is stopped, it must hold no GPU memory."""
    before = gpu_memory_used() if ON_GPUS else 0
    with Service(
        folder,
        model,
        devices=DEVICES,
        environment=PROMPT_EXIT | {"TPD_FORCE_PEERS": "1"},
        **SMALL,
        **settings,
    ) as service:
        service.undisturbed = ask(service)
        assert service.undisturbed.ending == "finished" and service.undisturbed.text
        yield service
        service.stop()
        if ON_GPUS:
            harness.wait_for(lambda: gpu_memory_used() <= before + 16, "the GPU's memory to be free", 20)


@pytest.fixture(scope="module", params=["system", "peer-memory" if ON_GPUS else "user"])
def service(request, tmp_path_factory, tiny_model):
    if request.param != "user" and os.environ.get("TPD_TEST_SYSTEMD_USER") == "1":
        pytest.skip("only a user manager was asked for")
    unit = NO_START_LIMIT | {"WatchdogSec": WATCHDOG_SEC}
    folder = tmp_path_factory.mktemp(request.param)
    with running(
        folder,
        tiny_model,
        user=request.param == "user",
        unit=unit,
        watchdog=SHORT_WATCHDOG,
        peer_all_reduce=request.param == "peer-memory",
    ) as unit:
        yield unit


def rehearse(service, name, rank, phase):
    """Causes the fault and checks all but the ending. Returns the ending, its delay and the incident."""
    assert "peer_all_reduce is not used" not in service.log()  # or this would test NCCL a second time
    before, earlier_exits = service.get("/status"), len(service.exits())
    service.drill(name, rank, phase=phase)
    began = time.monotonic()
    answer = ask(service)
    ending = service.wait_for_exit(earlier_exits)
    assert ending.pid == before["pid"]
    assert answer == service.undisturbed

    service.wait_until_ready()
    assert ask(service) == service.undisturbed
    after = service.get("/status")
    assert after["pid"] != before["pid"] and len(service.exits()) == earlier_exits + 1
    incident = after["incidents"][0]
    assert incident["pid"] == before["pid"]
    assert_blamed(incident, name, rank)
    assert after["restarts"] == before["restarts"] + 1
    assert after["faults"][incident["cause"]] == before["faults"][incident["cause"]] + 1
    return ending, ending.time - began, incident


# First, because the matrix's service keeps the GPU until the end of this file.
def test_a_wedge_with_the_shipped_timeouts_makes_one_structured_entry(tmp_path, tiny_model):
    with running(tmp_path, tiny_model, journal=True) as service:
        ending, seconds, incident = rehearse(service, "abort-hang", 1, "decode")
        assert (ending.code, ending.status) == ("exited", EX_SOFTWARE)
        assert DEFAULT_WATCHDOG["stall_timeout_s"] < seconds < DRILLS["abort-hang"].bound(DEFAULT_WATCHDOG)

        errors = ["SYSLOG_IDENTIFIER=tpd", "PRIORITY=3"]
        (entry,) = harness.wait_for(lambda: service.manager.journal_entries(*errors), "the journal entry")
        assert entry["MESSAGE_ID"] in (harness.ROOT / "docs/faults.md").read_text()
        assert (entry["TPD_CAUSE"], entry["TPD_BLAME"], entry["TPD_RANK"]) == ("stall", "rank", "1")
        assert json.loads(entry["TPD_RANKS"]) == incident["ranks"]
        assert incident["message"] in entry["MESSAGE"]


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("rank", [0, len(DEVICES) - 1], ids=["first", "last"])
@pytest.mark.parametrize("name", DRILLS)
def test_matrix(service, name, rank, phase):
    ending, seconds, incident = rehearse(service, name, rank, phase)
    print(f"gone after {seconds:.2f} s: {json.dumps(incident)}")
    if name == "watchdog-hang":
        assert (ending.code, ending.status, ending.result) == ("killed", signal.SIGKILL, "watchdog")
        assert seconds < WATCHDOG_SEC + EXIT_S
        return

    assert (ending.code, ending.status) == ("exited", EX_SOFTWARE)
    assert seconds < DRILLS[name].bound(SHORT_WATCHDOG)
    aborts = [entry["abort"] for entry in incident["ranks"]]
    if name == "abort-hang":
        assert aborts[rank] == "hung"
    elif name == "wedge":
        assert aborts == ["returned"] * len(DEVICES)


def test_a_kill_from_outside_is_not_blamed_on_the_watchdog(service):
    earlier_exits = len(service.exits())
    service.kill()
    assert service.wait_for_exit(earlier_exits).result == "signal"
    service.wait_until_ready()
    incident = service.get("/status")["incidents"][0]
    assert (incident["cause"], incident["blame"]) == ("killed", "unknown")
