"""A sum that is corrupted, at any size and on either path, keeps the daemon from READY or is a fault."""

import os
import re

import pytest

from fault_harness import STALL_S, complete
from faulty_harness import FORCED, check, faulty, incident_of, like_cards, over_fake_nccl

NO_IDLE_PROBES = {"watchdog": {"probe_interval_s": 3600}}


@pytest.mark.parametrize(
    ("defect", "rows"), [("wrong-sum", 1), ("wrong-sum", 16), ("wrong-sum", 48), ("wrong-everywhere", 48)]
)
def test_a_wrong_sum_of_any_size_keeps_the_daemon_from_ready(defect, rows, tmp_path, tiny_model):
    with faulty(tmp_path, tiny_model, defect, rows=rows, at_start=True, wait=False) as daemon:
        incident = incident_of(daemon)
    assert (incident["cause"], incident["stage"]) == ("bad_result", "starting")
    assert incident["rank"] == 1 or defect == "wrong-everywhere"
    assert f"a test sum of {rows} row" in incident["message"] and "NCCL_P2P_DISABLE=1" in incident["message"]


@pytest.mark.parametrize(
    ("defect", "path"), [("wrong-sum", "shared memory"), ("wrong-peer-sum", "peer memory")]
)
def test_idle_probes_try_both_paths_with_several_sizes(defect, path, tmp_path, tiny_model):
    options = {"cards": like_cards(2), "environment": FORCED, "watchdog": {"probe_interval_s": 0.05}}
    with faulty(tmp_path, tiny_model, defect, rows=16, **options) as daemon:
        daemon.trigger()
        incident = incident_of(daemon)
    assert (incident["cause"], incident["rank"], incident["stage"]) == ("bad_result", 1, "serving")
    assert f"rows through {path} gave rank 1" in incident["message"]


@pytest.mark.parametrize(("ranks", "rows", "blamed"), [(2, 1, None), (4, 20, 3)])
def test_a_wrong_sum_in_a_step_shows_in_the_hidden_rows(ranks, rows, blamed, tmp_path, tiny_model):
    """With 20 rows, it is in a row of the prompt that nothing samples."""
    with faulty(
        tmp_path, tiny_model, "wrong-sum", rows=rows, devices=["cpu"] * ranks, **NO_IDLE_PROBES
    ) as daemon:
        daemon.trigger()
        answer = complete(daemon, list(range(30)), max_tokens=8)
        incident = incident_of(daemon)
    assert (answer.ending, answer.text) == ("error", "")
    assert (incident["cause"], incident["rank"]) == ("bad_result", blamed)
    assert "hidden rows" in incident["message"]


@pytest.mark.parametrize(
    ("cards", "defect", "options", "verdict"),
    [
        (like_cards(2), "", {"environment": FORCED}, "tpd: sums of up to 16 rows go through peer memory"),
        (like_cards(2), "wrong-peer-sum", {"environment": FORCED, "rows": 16}, "16 rows was wrong; ACS"),
        (
            like_cards(2),
            "lost-peer-sum",
            {},
            "warning: peer_all_reduce is not used: a test sum of 1 row never",
        ),
        (like_cards(2), "peers-lost-later", {}, "not used: a test sum of 1 row never"),
        ("apart:90:80 apart:90:80", "", {}, "tpd: peer_all_reduce is not used: the GPUs cannot reach"),
        ("apart:90:80 apart:90:80", "", {"peer_all_reduce": True}, "warning: peer_all_reduce is not used"),
        (like_cards(2), "", {"environment": {"NCCL_P2P_DISABLE": "1"}}, "not used: NCCL_P2P_DISABLE is set"),
        (like_cards(2), "wrong-peer-sum", {"environment": FORCED, "peer_all_reduce": False}, None),
        (like_cards(1), "", {}, None),
    ],
)
def test_peer_memory_is_used_only_where_it_passes(cards, defect, options, verdict, tmp_path, tiny_model):
    status, said = check(faulty(tmp_path, tiny_model, defect, cards=cards, at_start=True, **options))
    assert status == 0
    assert verdict in said if verdict else not re.search("peer memory|peer_all_reduce", said)
    assert ("go through peer memory" in said) == ("go through" in (verdict or ""))


def test_peer_memory_that_is_slower_is_not_used(tmp_path, tiny_model):
    status, said = check(faulty(tmp_path, tiny_model, "slow-peer-sum", cards=like_cards(2), at_start=True))
    assert status == 0
    peers, other = map(float, re.search(r"takes ([\d.]+) us through peer memory and ([\d.]+)", said).groups())
    assert ("not used: it is no faster" in said) == (peers >= other)


# ---- tpd check --links


def sums_in(report):
    """For each path, the verdict on each size."""
    return {
        path: {
            int(rows): verdict
            for rows, verdict in re.findall(r"^ +(\d+) .*[0-9]  ([A-Za-z ]+)$", table, re.MULTILINE)
        }
        for path, table in re.findall(r"Sums through (.*)\n((?:.+\n)+)", report)
    }


def test_links_shows_access_sums_and_rates_without_the_weights(tmp_path, tiny_model):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_bytes((tiny_model / "config.json").read_bytes())
    status, report = check(faulty(tmp_path, tmp_path / "model", cards=like_cards(4)), "--links")
    assert status == 0
    assert "rank 2 on cuda:2: H100, ffff:02:00.0, GPU-2; peer access to ranks 0, 1, 3\n" in report
    assert sums_in(report) == {
        "peer memory": dict.fromkeys([1, 4, 16], "right"),
        "shared memory": dict.fromkeys([1, 4, 16, 48], "right"),
    }
    rates = re.findall(r"^ +(\d+) +[\d.]+ +([\d.]+)$", report.partition("Tokens/s")[2], re.MULTILINE)
    assert [ranks for ranks, rate in rates if float(rate) > 0] == ["1", "2", "4"]


@pytest.mark.parametrize(
    ("defect", "path", "verdicts"),
    [
        ("lost-peer-sum", "peer memory", {1: "right", 4: "NEVER ARRIVED"}),
        ("wrong-sum", "shared memory", {1: "right", 4: "WRONG", 16: "WRONG", 48: "WRONG"}),
    ],
)
def test_links_names_the_sizes_that_fail_and_a_cause(defect, path, verdicts, tmp_path, tiny_model):
    status, report = check(
        faulty(tmp_path, tiny_model, defect, cards=like_cards(2), rows=4, at_start=True), "--links"
    )
    assert status == os.EX_UNAVAILABLE
    assert sums_in(report.partition("tpd: ")[0])[path] == verdicts
    assert "not every sum was right; ACS" in report


def test_links_has_a_deadline_and_keeps_what_it_had_found(tmp_path, tiny_model):
    options = over_fake_nccl(FAKE_NCCL="ncclAllReduce 1 pend") | {
        "watchdog": {"start_timeout_s": 2 * STALL_S}
    }
    status, report = check(
        faulty(tmp_path, tiny_model, cards="apart:90:80 apart:90:80", **options), "--links"
    )
    assert status == os.EX_SOFTWARE
    assert "peer access to none" in report and "Sums through NCCL" in report and "ACS or an IOMMU" in report
