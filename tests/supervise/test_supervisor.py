"""The watchdog, the fault path and the state directory, in a process that has ranks but no model."""

import json
import os
import pathlib
import signal
import socket
import time

import pytest

import harness
from fault_harness import ABORT_S, EX_SOFTWARE, EXIT_S, FAKE_NCCL, FAKE_NVML, STALL_S, Ranks, incidents

needs_nccl = pytest.mark.skipif(not FAKE_NCCL.exists(), reason="the build found no nccl.h")
needs_nvml = pytest.mark.skipif(not FAKE_NVML.exists(), reason="the build found no nvml.h")


def next_report(folder, **settings):
    """What the next process finds."""
    with Ranks(folder, settings=settings) as ranks:
        report = ranks.ask()
        assert ranks.stop() == 0
    return report


def counted(report):
    return {cause: count for cause, count in report["faults"].items() if count}


class Systemd:
    """Listens as systemd does."""

    def __init__(self, folder):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(folder / "notify"))
        self.socket.settimeout(30)
        self.environment = {"NOTIFY_SOCKET": str(folder / "notify"), "WATCHDOG_USEC": "400000"}

    def until(self, last):
        messages = []
        while not messages or not messages[-1].startswith(last):
            messages.append(self.socket.recv(4096).decode())
        return messages


@pytest.fixture
def systemd(tmp_path_factory):
    listener = Systemd(tmp_path_factory.mktemp("n"))  # a socket's path must be short
    with listener.socket:
        yield listener


# ---- The record


def test_a_fault_leaves_one_log_entry_one_file_and_a_count(tmp_path):
    with Ranks(tmp_path) as ranks:
        ranks.serve()
        ranks.wait_for_steps(3)
        ranks.send("wedge 2")
        assert ranks.wait() == EX_SOFTWARE
        (entry,) = ranks.log().splitlines()
        incident = ranks.incident()

    stall = f"stall (rank 2, cpu): no rank has advanced for {STALL_S:g} s"
    assert f"{stall}; rank 2 has not entered collective" in entry
    assert json.loads(pathlib.Path(entry.split("; see ")[1]).read_text()) == incident
    expected = {"version": 1, "pid": ranks.process.pid, "blame": "rank", "stage": "serving", "gpus": None}
    assert incident | expected == incident
    assert incident["versions"].keys() == {"tpd", "kernel", "transport"}
    waiting, _, wedged = incident["ranks"]
    assert (
        waiting["collectives_entered"] == waiting["collectives_left"] + 1 == wedged["collectives_entered"] + 1
    )
    assert wedged["steps_begun"] == wedged["steps_finished"] + 1

    report = next_report(tmp_path)
    assert (report["previous_ending"], report["incidents"]) == ("fault", [incident])
    assert (counted(report), report["restarts"]) == ({"stall": 1}, 1)
    report = next_report(tmp_path)
    assert (report["previous_ending"], counted(report), report["restarts"]) == ("clean", {"stall": 1}, 1)


def test_a_device_fault_casts_doubt_on_the_hardware(tmp_path):
    with Ranks(tmp_path) as ranks:
        ranks.serve()
        ranks.send("fail-device 1")
        assert ranks.wait() == EX_SOFTWARE
        assert (ranks.incident()["blame"], ranks.incident()["rank"]) == ("device", 1)
    assert next_report(tmp_path)["previous_ending"] == "device_fault"


def test_a_hung_engine_is_blamed(tmp_path):
    with Ranks(tmp_path) as ranks:
        ranks.ask("ready")
        ranks.send("hang-engine")
        assert ranks.wait() == EX_SOFTWARE
        assert (ranks.incident()["cause"], ranks.incident()["blame"]) == ("engine_hang", "engine")


def test_old_incidents_are_dropped_and_other_files_are_not(tmp_path):
    folder = tmp_path / "state/incidents"
    folder.mkdir(parents=True)
    for second in range(60):
        (folder / f"20200101T0000{second:02}.000Z-1.json").write_text("{torn")
    (folder / "notes.json").write_text("{}")
    with Ranks(tmp_path) as ranks:
        ranks.send("fail-device -1")
        assert ranks.wait() == EX_SOFTWARE
    names = sorted(path.name for path in folder.iterdir())
    assert (len(names), names[0], names[-1]) == (51, "20200101T000011.000Z-1.json", "notes.json")
    assert [incident["cause"] for incident in next_report(tmp_path)["incidents"]] == ["device_fault"]


def test_an_unusable_state_directory_is_only_a_warning(tmp_path):
    (tmp_path / "state").write_text("a file")
    with Ranks(tmp_path) as ranks:
        ranks.serve()
        ranks.send("wedge 0")
        assert ranks.wait() == EX_SOFTWARE
        warning, entry = ranks.log().splitlines()
    assert "warning" in warning and str(tmp_path / "state") in warning
    assert "stall (rank 0, cpu)" in entry


@pytest.mark.parametrize("contents", [b"", b"\xff" * 4096, b"tpdrun1\0" + b"\xff" * 4096], ids=len)
def test_a_damaged_marker_is_replaced(tmp_path, contents):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/run-0").write_bytes(contents)
    report = next_report(tmp_path)
    assert (report["previous_ending"], report["incidents"], counted(report)) == ("clean", [], {})


# ---- Nothing delays the exit


def assert_exits_in_time(ranks, command):
    start = ranks.send(command)
    assert ranks.wait() == EX_SOFTWARE
    assert time.monotonic() - start < STALL_S + ABORT_S + EXIT_S


@pytest.mark.parametrize("obstacle", ["spoil-wake 0", "spoil-wake 1", "hang-watchdog", "spoil-abort 0"])
def test_the_exit_waits_for_no_thread_beyond_its_bound(tmp_path, obstacle):
    with Ranks(tmp_path) as ranks:
        ranks.serve()
        ranks.ask(obstacle)
        assert_exits_in_time(ranks, "fail-device 0")


def test_a_blocked_log_delays_neither_the_exit_nor_the_file(tmp_path):
    unread, stderr = os.pipe()
    with open(unread), open(stderr, "w"), Ranks(tmp_path, stderr=stderr) as ranks:
        ranks.serve()
        assert_exits_in_time(ranks, "wedge 0\nfill-log")
        assert ranks.incident()["ranks"][0]["abort"] == "returned"


@needs_nccl
@needs_nvml
def test_an_incident_has_the_state_of_the_gpus(tmp_path):
    with Ranks(tmp_path, nccl=True, environment={"LD_LIBRARY_PATH": str(FAKE_NVML.parent)}) as ranks:
        ranks.serve()
        assert_exits_in_time(ranks, "fail-device 1")
        gpus = ranks.incident()["gpus"]
    healthy = {
        "index": 0,
        "name": "Fake GPU",
        "uuid": "GPU-0",
        "pci_bus_id": "00000000:01:00.0",
        "memory_used_bytes": 16 << 30,
        "memory_total_bytes": 80 << 30,
        "utilization_percent": 100,
        "temperature_celsius": 91,
        "power_milliwatts": {"error": "Unknown Error"},
        "throttle_reasons": 8,
        "uncorrected_ecc_errors": 3,
    }
    assert gpus == {"driver": "580.1", "devices": [healthy, {"index": 1, "error": "GPU is lost"}]}


@needs_nccl
def test_a_hung_or_absent_nvml_costs_only_its_own_part_of_the_record(tmp_path):
    environment = {"LD_LIBRARY_PATH": str(FAKE_NVML.parent), "FAKE_NVML_HANG": "1"}
    with Ranks(tmp_path, nccl=True, environment=environment) as ranks:
        ranks.serve()
        assert_exits_in_time(ranks, "wedge 1")
        incident = ranks.incident()
    reason = "NVML did not answer in time" if FAKE_NVML.exists() else "tpd was built without nvml.h"
    assert incident["gpus"] == {"unavailable": reason}
    assert [rank["abort"] for rank in incident["ranks"]] == ["returned"] * 3


@pytest.mark.parametrize("exit_code", [0, 78])
def test_a_hung_shutdown_ends_with_the_code_that_was_asked_for(tmp_path, exit_code):
    with Ranks(tmp_path) as ranks:
        ranks.serve()
        start = ranks.send(f"hang-in-shutdown {exit_code}")
        assert ranks.wait() == exit_code
        assert time.monotonic() - start < 0.5 + EXIT_S
        assert "the shutdown did not finish in time" in ranks.log()
    assert next_report(tmp_path)["previous_ending"] == "clean"


# ---- Deaths


def test_a_kill_is_recorded_by_the_next_process_and_not_blamed_on_the_watchdog(tmp_path):
    with Ranks(tmp_path) as ranks:
        ranks.serve()
    report = next_report(tmp_path)
    (incident,) = report["incidents"]
    assert (incident["cause"], incident["blame"], incident["pid"]) == ("killed", "unknown", ranks.process.pid)
    assert (report["previous_ending"], counted(report), report["restarts"]) == ("killed", {"killed": 1}, 1)
    assert next_report(tmp_path)["incidents"] == [incident]


def test_a_kill_after_the_watchdog_stopped_is_blamed_on_it(tmp_path):
    with Ranks(tmp_path) as ranks:
        ranks.serve()
        marker = (tmp_path / "state/run-0").read_bytes()
        ranks.ask("hang-watchdog")
        harness.wait_for(lambda: (tmp_path / "state/run-0").read_bytes() != marker, "the deputy's note")
        assert not ranks.ask()["healthy"]
    (incident,) = next_report(tmp_path)["incidents"]
    assert (incident["cause"], incident["blame"]) == ("watchdog_hang", "watchdog")


@pytest.mark.parametrize("how", ["crash", "overflow-stack", signal.SIGABRT])
def test_a_crash_is_recorded_by_the_next_process(tmp_path, how):
    # These crashes are wanted, so a sanitizer's report of one stays out of the collected reports.
    with Ranks(
        tmp_path, environment=dict.fromkeys(["ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"], "")
    ) as ranks:
        ranks.serve()
        if isinstance(how, str):
            ranks.send(how)
        else:
            ranks.process.send_signal(how)
        assert ranks.wait() not in (0, EX_SOFTWARE)
    report = next_report(tmp_path)
    assert (report["previous_ending"], counted(report)) == ("crash", {"crash": 1})
    assert "crashed with signal" in report["incidents"][0]["message"]


def test_a_handover_is_a_clean_ending(tmp_path):
    with Ranks(tmp_path) as ranks:
        ranks.serve()
        ranks.send("hand-over")
        assert ranks.wait() == 0
    report = next_report(tmp_path)
    assert (report["previous_ending"], report["incidents"], report["restarts"]) == ("clean", [], 0)


def test_daemons_that_share_a_state_directory_keep_their_own_histories(tmp_path):
    with Ranks(tmp_path, settings={"listen": "127.0.0.1:1"}) as first:
        first.ask()
        with Ranks(tmp_path, settings={"listen": "127.0.0.1:2"}) as second:
            assert second.ask()["previous_ending"] == "clean"
        assert first.stop() == 0
    assert incidents(first.state_dir) == []
    assert next_report(tmp_path, listen="127.0.0.1:2")["previous_ending"] == "killed"
    assert next_report(tmp_path, listen="127.0.0.1:1")["restarts"] == 0


# ---- systemd


def test_a_slow_start_extends_systemds_timeout_and_pings_begin_at_ready(tmp_path, systemd):
    settings = {"watchdog.start_timeout_s": 0.4}
    with Ranks(tmp_path, environment=systemd.environment, settings=settings) as ranks:
        ranks.send("load-slowly 1200\nready")
        starting = systemd.until("READY=1")
        assert len(starting) > 3
        assert all(message.startswith("EXTEND_TIMEOUT_USEC=") for message in starting[:-1])
        systemd.until("WATCHDOG=1")
        ranks.process.stdin.close()
        systemd.until("STOPPING=1")
        assert ranks.wait() == 0


def test_pings_end_before_a_stall_is_a_fault(tmp_path, systemd):
    settings = {"watchdog.stall_timeout_s": 2}
    with Ranks(tmp_path, environment=systemd.environment, settings=settings) as ranks:
        ranks.serve()
        assert ranks.ask("wedge 0")["healthy"]
        last_ping = None
        while not systemd.until(("WATCHDOG=1", "STATUS=Fault"))[-1].startswith("STATUS"):
            last_ping = time.monotonic()
        assert time.monotonic() - last_ping > 0.5
        assert ranks.wait() == EX_SOFTWARE
        assert "warning: WatchdogSec=0.4" in ranks.log()
