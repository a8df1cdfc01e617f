"""The kernels against their CPU twins and one another, plainly and under compute-sanitizer."""

import itertools
import os
import shutil
import subprocess

import pytest

from harness import BUILD

PROGRAMS = [
    "test-kernels",
    "test-layers",
    "test-quantised",
    "test-families",
    "test-stamps",
    "test-rounds",
    "test-tower",
]


@pytest.mark.parametrize("kernels", ["best", "portable", "sm80"])
@pytest.mark.parametrize("program", [*PROGRAMS, "test-bits"])
def test_each_kernel_agrees_with_its_twins(program, kernels, as_an_a100):
    variables = {"best": {}, "portable": {"TPD_GPU_KERNELS": "portable"}, "sm80": as_an_a100}[kernels]
    subprocess.run([BUILD / program], check=True, timeout=300, env=os.environ | variables)


@pytest.mark.parametrize("program", PROGRAMS)
def test_kernels_are_clean_under_compute_sanitizer(program, tmp_path):
    assert shutil.which("compute-sanitizer"), "compute-sanitizer, from the CUDA Toolkit, is not on the PATH"
    command = ["timeout", "600", "compute-sanitizer", "--error-exitcode", "9", "--print-limit", "5", "--tool"]
    runs = {}
    for tool, kernels in itertools.product(["memcheck", "racecheck", "synccheck"], ["", "portable"]):
        report = tmp_path / f"{tool} of the {kernels or 'best'} kernels"
        variables = {"TPD_GPU_KERNELS": kernels}
        if (tool, kernels) == ("racecheck", "portable"):
            # It looks within a block, and larger products only add blocks, at minutes of CPU time each.
            variables["TPD_TEST_LARGEST_PRODUCT"] = "2e8"
        with report.open("w") as output:
            runs[report] = subprocess.Popen(
                [*command, tool, BUILD / program],
                env=os.environ | variables,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
    failed = [report for report, run in runs.items() if run.wait() != 0]
    for report in failed:
        print(f"{report.name} ended with {runs[report].returncode}:\n{report.read_text()}")
    assert [report.name for report in failed] == []


def test_an_unknown_set_of_kernels_is_refused_by_name():
    run = subprocess.run(
        [BUILD / "test-layers"],
        env=os.environ | {"TPD_GPU_KERNELS": "fast"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode != 0
    assert "TPD_GPU_KERNELS=fast names no kernels; unset it, or use portable" in run.stdout + run.stderr
