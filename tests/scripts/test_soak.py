"""A short run of each mode of the soak script."""

import re
import subprocess
import sys

import pytest

import harness
import systemd_harness
from fault_harness import STALL_S


def soak(model, *arguments):
    if reason := systemd_harness.why_unavailable():
        pytest.skip(reason)
    command = [sys.executable, harness.ROOT / "scripts/soak.py", "--model", model, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    return result.stdout


@pytest.mark.timed
def test_random_faults_never_hang(tiny_model):
    figures = soak(tiny_model, "faults", "--count=12", "--seed=1", f"--stall-timeout={STALL_S}")
    assert re.match(r"1\d faults in \d+ s with seed 1: no hang", figures)


def test_overload_raises_no_alarm_and_leaks_nothing(tiny_model):
    # A sanitizer holds on to freed memory, and finds leaks by itself.
    figures = soak(
        tiny_model, "overload", "--seconds=3", "--rounds=2", *["--max-growth=inf"] * harness.is_sanitized()
    )
    assert "no false alarm" in figures
