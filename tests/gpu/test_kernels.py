"""The kernels against their CPU twins, plainly and under compute-sanitizer."""

import shutil
import subprocess

import pytest

from harness import BUILD


@pytest.fixture(params=["test-kernels", "test-layers"])
def program(request):
    return BUILD / request.param


def test_each_kernel_agrees_with_its_cpu_twin(program):
    subprocess.run([program], check=True, timeout=120)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_kernels_are_clean_under_compute_sanitizer(program, tool):
    assert shutil.which("compute-sanitizer"), "compute-sanitizer, from the CUDA Toolkit, is not on the PATH"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--print-limit", "5"]
    subprocess.run([*command, program], check=True, timeout=600)
