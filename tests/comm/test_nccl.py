"""The real NCCL wrapper, lock and watchdog, against a library that fails on misuse and can be spoilt."""

import contextlib
import re
import subprocess
import time

import pytest

import harness
from fault_harness import ABORT_S, EX_SOFTWARE, EX_UNAVAILABLE, EXIT_S, FAKE_NCCL, STALL_S, Ranks

pytestmark = pytest.mark.skipif(not FAKE_NCCL.exists(), reason="the build found no nccl.h")

ALL_RANKS = [0, 1, 2]
MISUSE_STATUS = 99


def spoilt(folder, script, **settings):
    return Ranks(folder, nccl=True, environment={"FAKE_NCCL": script}, settings=settings)


@contextlib.contextmanager
def spoilt_while_serving(folder, script):
    trigger = folder / "trigger"
    with Ranks(
        folder, nccl=True, environment={"FAKE_NCCL": script, "FAKE_NCCL_TRIGGER": str(trigger)}
    ) as ranks:
        ranks.serve()
        trigger.touch()
        yield ranks


def ranks_ended_by(call, ranks):
    return sorted(int(rank) for rank in re.findall(rf"{call} of rank (\d+)", ranks.log()))


def wait_until_spoilt(ranks):
    harness.wait_for(lambda: "spoiling" in ranks.log(), "the spoilt call")
    return time.monotonic()


def test_ranks_exchange_and_end_in_order(tmp_path):
    with Ranks(tmp_path, nccl=True, environment={"NCCL_COMM_BLOCKING": "1"}) as ranks:
        ranks.serve()
        ranks.wait_for_steps(50)
        assert re.fullmatch(r"NCCL 2\.\d+\.\d+", ranks.ask()["versions"]["transport"])
        assert ranks.stop() == 0
        assert ranks_ended_by("ncclCommDestroy", ranks) == ALL_RANKS
        assert ranks_ended_by("ncclCommAbort", ranks) == []


@pytest.mark.parametrize(
    ("action", "outcome"), [("", "returned"), ("fail", "returned"), ("hang", "hung"), ("crash", "hung")]
)
def test_a_wedge_aborts_each_communicator_once_whatever_the_abort_does(tmp_path, action, outcome):
    with spoilt(tmp_path, f"ncclCommAbort 0 {action}") as ranks:
        ranks.serve()
        start = ranks.send("wedge 1")
        assert ranks.wait() == EX_SOFTWARE
        assert STALL_S < time.monotonic() - start < STALL_S + ABORT_S + EXIT_S
        assert ranks_ended_by("ncclCommAbort", ranks) == ALL_RANKS
        incident = ranks.incident()
        assert (incident["cause"], incident["rank"], incident["device"]) == ("stall", 1, "cuda:1")
        assert [rank["abort"] for rank in incident["ranks"]] == [outcome, "returned", "returned"]


@pytest.mark.parametrize("action", ["fail", "fail-later"])
@pytest.mark.parametrize("call", ["ncclAllReduce", "ncclAllGather", "ncclCommGetAsyncError", "watchdog-poll"])
def test_an_error_is_a_fault_with_nccls_words(tmp_path, call, action):
    with spoilt_while_serving(tmp_path, f"{call} 2 {action}") as ranks:
        start = wait_until_spoilt(ranks)
        assert ranks.wait() == EX_SOFTWARE
        assert time.monotonic() - start < ABORT_S + EXIT_S
        assert ranks_ended_by("ncclCommAbort", ranks) == ALL_RANKS
        incident = ranks.incident()
        assert (incident["cause"], incident["rank"]) == ("comm_error", 2)
        assert incident["transport_error"] == "the fake link is down"
        assert incident["message"].endswith("error: the fake link is down")


@pytest.mark.parametrize(
    "script",
    [
        "ncclAllReduce 1 hang",
        "ncclAllGather 1 hang",
        "ncclCommGetAsyncError 1 hang",
        "watchdog-poll 1 hang",
    ],
)
def test_a_communicator_with_a_thread_stuck_inside_is_not_aborted(tmp_path, script):
    with spoilt_while_serving(tmp_path, script) as ranks:
        start = wait_until_spoilt(ranks)
        assert ranks.wait() == EX_SOFTWARE
        assert time.monotonic() - start < STALL_S + ABORT_S + EXIT_S
        assert ranks_ended_by("ncclCommAbort", ranks) == [0, 2]
        assert [rank["abort"] for rank in ranks.incident()["ranks"]] == ["returned", "gate_busy", "returned"]


def test_a_call_that_stays_in_progress_is_aborted(tmp_path):
    with spoilt_while_serving(tmp_path, "ncclAllReduce 1 pend") as ranks:
        assert ranks.wait() == EX_SOFTWARE
        assert ranks_ended_by("ncclCommAbort", ranks) == ALL_RANKS
        assert ranks.incident()["cause"] == "stall"


@pytest.mark.parametrize(
    "script",
    [
        "ncclGetVersion 0 fail",
        "ncclGetUniqueId 0 fail",
        "ncclCommInitRankConfig 1 fail",
        "ncclCommInitRankConfig 1 fail-later",
        "ncclCommInitRankConfig all fail",
    ],
)
def test_a_failed_set_up_is_unavailable_and_names_the_cause(tmp_path, script):
    with spoilt(tmp_path, script) as ranks:
        ranks.send("start-ranks")
        assert ranks.wait() == EX_UNAVAILABLE
        assert re.search(rf"error: .*{script.split()[0]}: \w+ error: the fake link is down", ranks.log())


@pytest.mark.parametrize(
    "script", ["ncclGetUniqueId 0 hang", "ncclCommInitRankConfig 1 hang", "ncclCommInitRankConfig 1 pend"]
)
def test_a_set_up_that_hangs_ends_at_the_start_timeout(tmp_path, script):
    with spoilt(tmp_path, script, **{"watchdog.start_timeout_s": 0.6}) as ranks:
        ranks.send("start-ranks")
        start = wait_until_spoilt(ranks)
        assert ranks.wait() == EX_SOFTWARE
        assert time.monotonic() - start < 0.6 + ABORT_S + EXIT_S
        assert ranks.incident()["stage"] == "starting"


def test_a_first_collective_that_hangs_suggests_disabling_peer_access(tmp_path):
    with spoilt(tmp_path, "ncclAllReduce 1 pend", **{"watchdog.start_timeout_s": 0.6}) as ranks:
        ranks.send("start-ranks")
        assert ranks.wait() == EX_SOFTWARE
        assert "NCCL_P2P_DISABLE=1" in ranks.log()


@pytest.mark.parametrize("action", ["fail", "fail-later", "pend"])
def test_a_communicator_that_cannot_be_finalized_is_aborted(tmp_path, action):
    with spoilt(tmp_path, f"ncclCommFinalize 1 {action}") as ranks:
        ranks.serve()
        assert ranks.stop() == 0
        assert ranks_ended_by("ncclCommDestroy", ranks) == [0, 2]
        assert ranks_ended_by("ncclCommAbort", ranks) == [1]


@pytest.mark.parametrize("call", ["ncclCommFinalize", "ncclCommDestroy"])
def test_a_shutdown_that_hangs_in_nccl_is_cut_short(tmp_path, call):
    with spoilt(tmp_path, f"{call} 1 hang", drain_timeout_s=0.6) as ranks:
        ranks.serve()
        assert ranks.stop() == 0
        assert "spoiling" in ranks.log()


@pytest.mark.parametrize(
    ("library", "version", "complaint"),
    [
        ("libnccl.so.404", "22809", "cannot load NCCL: libnccl.so.404"),
        ("libm.so.6", "22809", "libm.so.6 has no ncclGetVersion"),
        (FAKE_NCCL, "21205", "is NCCL 2.12.5; 2.18 or later is needed"),
    ],
    ids=["missing", "another library", "too old"],
)
def test_an_unusable_library_is_named(tmp_path, library, version, complaint):
    environment = {"FAKE_NCCL_VERSION": version}
    with Ranks(tmp_path, nccl=True, environment=environment, settings={"nccl.library": library}) as ranks:
        ranks.send("start-ranks")
        assert ranks.wait() == EX_UNAVAILABLE
        assert complaint in ranks.log()


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        ("abort-twice", "after its abort"),
        ("use-after-abort", "after its abort"),
        ("two-threads", "two threads"),
    ],
)
def test_the_fake_library_does_fail_on_misuse(misuse, complaint):
    tool = harness.BUILD / "tests/comm/misuse_nccl"
    result = subprocess.run([tool, misuse], capture_output=True, text=True, timeout=30)
    assert result.returncode == MISUSE_STATUS
    assert complaint in result.stderr
