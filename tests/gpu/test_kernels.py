"""The kernels against their CPU twins, plainly and under compute-sanitizer.

On Hopper the second set of kernels is the one that other cards run; elsewhere both sets are the same.
"""

import os
import shutil
import subprocess

import pytest

from harness import BUILD


@pytest.fixture(params=["test-kernels", "test-layers", "test-quantised"])
def program(request):
    return BUILD / request.param


@pytest.fixture(params=["", "portable"], ids=["best", "portable"])
def environment(request):
    return os.environ | {"TPD_GPU_KERNELS": request.param}


def test_each_kernel_agrees_with_its_cpu_twin(program, environment):
    subprocess.run([program], check=True, timeout=120, env=environment)


def test_kernels_are_clean_under_compute_sanitizer(program, environment):
    assert shutil.which("compute-sanitizer"), "compute-sanitizer, from the CUDA Toolkit, is not on the PATH"
    command = ["timeout", "600", "compute-sanitizer", "--error-exitcode", "9", "--print-limit", "5", "--tool"]
    tools = ["memcheck", "racecheck", "synccheck"]
    runs = {tool: subprocess.Popen([*command, tool, program], env=environment) for tool in tools}
    assert {tool: run.wait() for tool, run in runs.items()} == dict.fromkeys(tools, 0)


def test_an_unknown_set_of_kernels_is_refused_by_name():
    environment = os.environ | {"TPD_GPU_KERNELS": "fast"}
    run = subprocess.run(
        [BUILD / "test-layers"], env=environment, capture_output=True, text=True, timeout=120
    )
    assert run.returncode != 0
    assert "TPD_GPU_KERNELS=fast names no kernels; unset it, or use portable" in run.stdout + run.stderr
