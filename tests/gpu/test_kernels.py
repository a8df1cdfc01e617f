"""The kernels against their CPU twins, plainly and under compute-sanitizer.

On Hopper the second set of kernels is the one that other cards run; elsewhere both sets are the same.
"""

import os
import shutil
import subprocess

import pytest

from harness import BUILD

KERNELS = ["", "portable"]


@pytest.fixture(params=["test-kernels", "test-layers", "test-quantised"])
def program(request):
    return BUILD / request.param


def environment(kernels):
    return os.environ | {"TPD_GPU_KERNELS": kernels}


@pytest.mark.parametrize("kernels", KERNELS, ids=["best", "portable"])
def test_each_kernel_agrees_with_its_cpu_twin(program, kernels):
    subprocess.run([program], check=True, timeout=120, env=environment(kernels))


def selection(program, tool, kernels):
    """The portable path leaves prompts to cuBLASLt, in whose largest kernels racecheck reports races.

    Excluding those kernels by name crashes compute-sanitizer 13.0, so that one run leaves the prompts out.
    """
    return (
        ["quantised_*"]
        if (program.name, tool, kernels) == ("test-quantised", "racecheck", "portable")
        else []
    )


def test_kernels_are_clean_under_compute_sanitizer(program):
    assert shutil.which("compute-sanitizer"), "compute-sanitizer, from the CUDA Toolkit, is not on the PATH"
    command = ["timeout", "600", "compute-sanitizer", "--error-exitcode", "9", "--print-limit", "5", "--tool"]
    runs = {
        (tool, kernels): subprocess.Popen(
            [*command, tool, program, *selection(program, tool, kernels)], env=environment(kernels)
        )
        for tool in ("memcheck", "racecheck", "synccheck")
        for kernels in KERNELS
    }
    assert {name: run.wait() for name, run in runs.items()} == dict.fromkeys(runs, 0)


def test_an_unknown_set_of_kernels_is_refused_by_name():
    run = subprocess.run(
        [BUILD / "test-layers"], env=environment("fast"), capture_output=True, text=True, timeout=120
    )
    assert run.returncode != 0
    assert "TPD_GPU_KERNELS=fast names no kernels; unset it, or use portable" in run.stdout + run.stderr
