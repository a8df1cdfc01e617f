"""Two NCCL ranks: on two GPUs where there are two, else both on one, which takes NCCL 2.30 or later.

The choice goes into the environment, where the systemd harness and the daemon find it.
"""

import functools
import os
import statistics
import subprocess

import pytest

import make_checkpoint
from harness import BUILD

FEW = {"num_hidden_layers": 2, "vocab_size": 32768, "eos_token_id": 32767}
HYBRID = make_checkpoint.SHAPES["qwen3.5-27b"]["text_config"] | FEW
WIDE_MODELS = {
    "dense": ("llama-3.1-8b", FEW),
    "fp8": ("llama-3.1-8b-fp8", FEW),
    "4-bit": ("llama-3.1-8b-awq", FEW),
    "experts": ("qwen3-30b-a3b", FEW),
    "hybrid": (
        "qwen3.5-27b",
        {"text_config": HYBRID | {"layer_types": ["linear_attention", "full_attention"]}},
    ),
}
SHARING = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "4"}


@functools.cache
def gpu_count():
    return subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True).count("GPU ")


if "TPD_TEST_DEVICES" not in os.environ:
    os.environ["TPD_TEST_DEVICES"] = "cuda:0,cuda:1" if gpu_count() > 1 else "cuda:0,cuda:0"
if os.environ["TPD_TEST_DEVICES"] == "cuda:0,cuda:0":
    os.environ.update(SHARING)
os.environ["TPD_FORCE_PEERS"] = "1"  # no test depends on which path is faster


@pytest.fixture(scope="session")
def assert_within_tolerance():
    """Errors may exceed a yardstick's, which come from rounding alone, by these ratios and no more."""

    def check(errors, yardstick):
        for name, values in ("tpd", errors), ("yardstick", yardstick):
            print(f"error of {name}: mean {statistics.fmean(values):.5f}, largest {max(values):.4f}")
        assert statistics.fmean(errors) <= 1.25 * statistics.fmean(yardstick)
        assert max(errors) <= 2 * max(yardstick)

    return check


@pytest.fixture(scope="session")
def wide_models(tmp_path_factory):
    """Gives the folder of a kind of model, at a real width but with two layers."""
    root = tmp_path_factory.mktemp("wide")
    return functools.cache(
        lambda kind: make_checkpoint.write(root / kind, WIDE_MODELS[kind][0], **WIDE_MODELS[kind][1])
    )


@pytest.fixture(scope="session")
def as_an_a100():
    """The environment in which a program runs the sm_80 build's PTX, with no more than the least GPU has."""
    return {"TPD_GPU_KERNELS": "portable", "TPD_CUDA_LIBRARY": str(BUILD / "sm80" / "libtpd-cuda.so")}


@pytest.fixture(params=["one-rank", "two-ranks", "peer-memory"])
def gpu_settings(request, as_an_a100):
    return {
        "devices": os.environ["TPD_TEST_DEVICES"].split(",")[
            : 1 if request.param in ("one-rank", "portable") else 2
        ],
        "nccl": {"library": os.environ.get("TPD_TEST_NCCL", "libnccl.so.2")},
        "peer_all_reduce": request.param == "peer-memory",
        "environment": as_an_a100 if request.param == "portable" else {},
    }


@pytest.fixture(params=[2, 4, 8])
def group_settings(request):
    """So many ranks, each on a GPU of its own if there are enough, else all on the first."""
    is_shared = gpu_count() < request.param
    return {
        "devices": [f"cuda:{0 if is_shared else i}" for i in range(request.param)],
        "nccl": {"library": os.environ.get("TPD_TEST_NCCL", "libnccl.so.2")},
        # Without more queues, ranks on one GPU would wait in the same one.
        "environment": SHARING | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"} if is_shared else {},
    }
