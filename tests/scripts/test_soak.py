"""A short run of each mode of the soak script."""

import re
import subprocess
import sys

import pytest

import harness
import systemd_harness
from fault_harness import STALL_S


def soak(*arguments):
    if reason := systemd_harness.why_unavailable():
        pytest.skip(reason)
    command = [sys.executable, harness.ROOT / "scripts/soak.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    return result.stdout


@pytest.mark.timed
def test_random_faults_never_hang(tiny_model):
    figures = soak("--model", tiny_model, "faults", "--count=12", "--seed=1", f"--stall-timeout={STALL_S}")
    assert re.match(r"1\d faults in \d+ s with seed 1: no hang", figures)


def test_overload_raises_no_alarm_and_leaks_nothing(tiny_model):
    # A sanitizer holds on to freed memory, and finds leaks by itself.
    figures = soak(
        "--model",
        tiny_model,
        "overload",
        "--seconds=3",
        "--rounds=2",
        *["--max-growth=inf"] * harness.is_sanitized(),
    )
    assert "no false alarm" in figures


@pytest.mark.timed
@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_kills_and_flipped_bits_under_cache_pressure_change_no_answer(kind):
    figures = soak("kills", "--count=4", "--seed=1", "--kinds", kind)
    assert re.search(r"4 kills, [1-9]\d* exact answers, .* [1-9]\d* pages", figures)
