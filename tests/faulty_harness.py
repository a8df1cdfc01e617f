"""Runs tool_faulty, whose CPU ranks have defects and may pose as GPUs. Its head comment has the variables."""

import bisect
import os
import subprocess

import harness
from fault_harness import FAKE_NCCL, PROMPT_EXIT, incidents

TOOL = harness.BUILD / "tests/engine/tool_faulty"
SMALL = {"max_step_tokens": 48, "max_sequences": 4, "kv_cache_tokens": 4096, "cpu_threads": 1}
FORCED = {"TPD_FORCE_PEERS": "1"}
ROOMS = range(0, 32 << 20, 32 << 10)


def like_cards(count):
    return " ".join(["H100:90:80"] * count)


def faulty(folder, model, defect="", *, cards=None, rows=1, at_start=False, environment=None, **options):
    """Two CPU ranks, or what `auto` takes of the cards. Unless `at_start`, trigger() brings the defect on."""
    variables = {"FAULTY_DEFECT": defect, "FAULTY_TRIGGER": str(folder / "trigger"), "FAULTY_ROWS": str(rows)}
    variables |= {"FAULTY_CARDS": cards} if cards else {}
    settings = SMALL | {"devices": "auto" if cards else ["cpu", "cpu"]} | options
    daemon = harness.Daemon(
        folder, model, environment=PROMPT_EXIT | variables | (environment or {}), **settings
    )
    daemon.command[0] = TOOL
    daemon.trigger = (folder / "trigger").touch
    if at_start:
        daemon.trigger()
    return daemon


def over_fake_nccl(**environment):
    """Options for faulty()."""
    if not FAKE_NCCL.exists():
        harness.lack("the build found no nccl.h")
    environment["NCCL_TRANSPORT"] = str(FAKE_NCCL.with_name("libnccl-transport.so"))
    return {"environment": environment, "nccl": {"library": str(FAKE_NCCL)}}


def check(daemon, *flags):
    """`tpd check` with the settings of a daemon that was not started. Returns its status and all it said."""
    command = [TOOL, "check", "--config", daemon.config, *flags]
    result = subprocess.run(command, env=daemon.environment, capture_output=True, text=True, timeout=120)
    print(result.stdout + result.stderr)
    return result.returncode, result.stdout + result.stderr


def least_room(daemon):
    """The first of ROOMS with which a daemon that was not started would start."""

    def starts(room):
        environment = daemon.environment | {"FAULTY_ROOM": str(room)}
        result = subprocess.run(
            [TOOL, "check", "--config", daemon.config], env=environment, capture_output=True
        )
        assert result.returncode in (0, os.EX_UNAVAILABLE), result.stderr
        return result.returncode == 0

    return ROOMS[bisect.bisect_left(ROOMS, True, key=starts)]


def incident_of(daemon):
    assert daemon.process.wait(60) == os.EX_SOFTWARE
    (incident,) = incidents(daemon.folder / "state")
    return incident
