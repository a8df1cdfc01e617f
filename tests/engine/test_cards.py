"""Which GPUs are taken, what is said of them, and what they need of NCCL and of the CUDA library."""

import os
import re
import subprocess

import pytest

import harness
from faulty_harness import check, faulty, incident_of, like_cards, over_fake_nccl


@pytest.mark.parametrize(
    ("cards", "taken"),
    [
        ("T400:86:4 H100:90:80 H100:90:80", [1, 2]),
        ("4090:89:24 H100:90:80 4090:89:24 V100:70:900", [1]),
        ("A:90:80 B:90:80 A:90:80 B:90:80 B:90:80", [0, 2]),  # the model does not split over three
    ],
)
def test_auto_takes_the_like_cards_with_the_most_memory(cards, taken, tmp_path, tiny_model):
    status, said = check(faulty(tmp_path, tiny_model, cards=cards, peer_all_reduce=False))
    assert status == 0 and "unlike" not in said
    assert list(map(int, re.findall(r"rank \d on cuda:(\d)", said))) == taken


@pytest.mark.parametrize(("other", "portable_ranks"), [("H200:90:141", 0), ("A100:80:80", 2)])
def test_a_list_of_unlike_cards_gets_a_warning_and_one_set_of_kernels(
    other, portable_ranks, tmp_path, tiny_model
):
    status, said = check(faulty(tmp_path, tiny_model, cards=f"H100:90:80 {other}", devices="cuda:0,cuda:1"))
    assert status == 0
    assert f"warning: the GPUs are unlike: cuda:0 is H100 and cuda:1 is {other[:4]}" in said
    assert said.count("(the kernels of every card)") == portable_ranks


@pytest.mark.parametrize(("card", "status"), [("unified", 0), ("discrete", os.EX_UNAVAILABLE)])
def test_unified_memory_is_as_free_as_the_host_says(card, status, tmp_path, tiny_model):
    options = {"cards": f"{card}:121:128", "gpu_memory_fraction": 1}
    assert check(faulty(tmp_path, tiny_model, "occupied", at_start=True, **options))[0] == status


def test_status_and_incidents_name_each_ranks_card(tmp_path, tiny_model):
    def status(daemon):
        return subprocess.check_output([harness.TPD, "status", "--url", daemon.url], text=True)

    options = {"cards": like_cards(3), "devices": "cuda:2,cuda:0", "watchdog": {"probe_interval_s": 0.05}}
    with faulty(tmp_path, tiny_model, **options) as daemon:
        assert re.search(r"\n0 +ffff:02:00.0 +GPU-2\n1 +ffff:00:00.0 +GPU-0\n", status(daemon))
        daemon.drill("device-fault", rank=0)
        incident = incident_of(daemon)
    assert (incident["uuid"], incident["pci_address"]) == ("GPU-2", "ffff:02:00.0")
    assert [rank["uuid"] for rank in incident["ranks"]] == ["GPU-2", "GPU-0"]
    blame = "device_fault (rank 0, cuda:2) on GPU-2 at ffff:02:00.0"
    assert blame in daemon.log()
    with faulty(tmp_path, tiny_model) as daemon:
        assert blame in status(daemon)


@pytest.mark.parametrize(
    ("capability", "version", "needed"), [(120, 22601, "2.26.2"), (100, 22403, "2.25.1"), (120, 22602, None)]
)
def test_an_nccl_that_is_too_old_for_the_card_is_refused(capability, version, needed, tmp_path, tiny_model):
    options = over_fake_nccl(FAKE_NCCL_VERSION=str(version)) | {"peer_all_reduce": False}
    status, said = check(
        faulty(tmp_path, tiny_model, cards=f"B:{capability}:32 B:{capability}:32", **options)
    )
    assert status == (os.EX_UNAVAILABLE if needed else 0)
    assert (
        not needed or f"cuda:0 (B): compute capability {capability / 10} needs NCCL {needed} or later" in said
    )


@pytest.mark.parametrize(
    ("environment", "settings"),
    [
        ({}, "interface lo, InfiniBand off 1, graph registration 0"),
        (
            {"NCCL_SOCKET_IFNAME": "eth1", "NCCL_GRAPH_REGISTER": "1"},
            "eth1, InfiniBand off 0, graph registration 1",
        ),
    ],
)
def test_on_one_host_nccl_stays_on_loopback_unless_told_otherwise(
    environment, settings, tmp_path, tiny_model
):
    daemon = faulty(tmp_path, tiny_model, **over_fake_nccl(**environment))
    for inherited in {"NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE", "NCCL_GRAPH_REGISTER"} - environment.keys():
        daemon.environment.pop(inherited, None)
    status, said = check(daemon)
    assert status == 0 and settings in said


@pytest.mark.parametrize("interface", ["", 'const char cuda_interface[] = "another";'])
def test_a_cuda_library_of_another_build_is_refused(interface, tmp_path, tiny_model):
    library = tmp_path / "libtpd-cuda.so"
    source = f"const char cuda_backend[256] = {{0}}; {interface}"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    command = [harness.TPD, "check", tiny_model]
    environment = os.environ | {"TPD_CUDA_LIBRARY": str(library)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == os.EX_CONFIG
    assert f"{library} belongs to another build of tpd" in result.stderr
