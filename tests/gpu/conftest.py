"""Two NCCL ranks: on two GPUs where there are two, else both on one, which takes NCCL 2.30 or later.

The choice goes into the environment, where the systemd harness and the daemon find it.
"""

import os
import statistics
import subprocess

import pytest

if "TPD_TEST_DEVICES" not in os.environ:
    _count = subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True).count("GPU ")
    os.environ["TPD_TEST_DEVICES"] = "cuda:0,cuda:1" if _count > 1 else "cuda:0,cuda:0"
if os.environ["TPD_TEST_DEVICES"] == "cuda:0,cuda:0":
    os.environ.update(
        NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS="4", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
    )


@pytest.fixture(scope="session")
def assert_within_tolerance():
    """Errors may exceed a yardstick's, which come from rounding alone, by these ratios and no more."""

    def check(errors, yardstick):
        for name, values in ("tpd", errors), ("yardstick", yardstick):
            print(f"error of {name}: mean {statistics.fmean(values):.5f}, largest {max(values):.4f}")
        assert statistics.fmean(errors) <= 1.25 * statistics.fmean(yardstick)
        assert max(errors) <= 2 * max(yardstick)

    return check


@pytest.fixture(params=["one-rank", "two-ranks", "peer-memory"])
def gpu_settings(request):
    return {
        "devices": os.environ["TPD_TEST_DEVICES"].split(",")[: 1 if request.param == "one-rank" else 2],
        "nccl": {"library": os.environ.get("TPD_TEST_NCCL", "libnccl.so.2")},
        "peer_all_reduce": request.param == "peer-memory",
    }
