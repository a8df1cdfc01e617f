"""The shipped dashboard and alert rules, with Prometheus's own programs."""

import json
import re
import shutil
import subprocess
import urllib.parse

import pytest
import yaml

import harness

ALERTS = harness.ROOT / "config/alerts.yml"
DASHBOARD = json.loads((harness.ROOT / "config/grafana.json").read_text())
FIRST_TOKEN = "vllm:time_to_first_token_seconds_bucket"

# For each alert, series with a value a minute: those that fire it at 20 minutes, and those that do not.
# "1+2x20" counts up from 1 by 2, twenty times.
CASES = {
    "TpdDown": ({"up": "1x17 0x2"}, {"up": "1x19 0"}),
    "TpdUnhealthy": ({"tpd_healthy": "1x8 0x11"}, {"tpd_healthy": "1x14 0x5"}),
    "TpdFault": (
        {'tpd_faults_total cause="stall"': "0x18 1 1"},
        {'tpd_faults_total cause="stall"': "0 1x19"},
    ),
    "TpdRestartingOften": ({"tpd_restarts_total": "0x14 1+1x5"}, {"tpd_restarts_total": "9x17 10+1x2"}),
    "TpdRequestCausesFaults": (
        {"tpd_requests_quarantined_total": "0x17 1x2", "tpd_start_time_seconds": "0x17 1070x2"},
        {"tpd_requests_quarantined_total": "1x20", "tpd_start_time_seconds": "0x20"},
    ),
    "TpdRejectingRequests": (
        {"tpd_requests_rejected_total": "0+1x20"},
        {"tpd_requests_rejected_total": "0x18 9 9"},
    ),
    "TpdRequestMemoryFull": (
        {"tpd_requests_over_budget_total": "0+1x20"},
        {"tpd_requests_over_budget_total": "0x14 1+1x5"},
    ),
    "TpdRequestsNotKept": (
        {"tpd_requests_unkept_total": "0x18 1 1"},
        {"tpd_requests_unkept_total": "0 1x19"},
    ),
    "TpdCacheTooSmall": ({"vllm:num_preemptions_total": "0+12x20"}, {"vllm:num_preemptions_total": "0+3x20"}),
    "TpdSlowFirstToken": tuple(
        {f'{FIRST_TOKEN} le="{bound}"': f"0+{quick if bound == 10 else 100}x20" for bound in [10, 20, "+Inf"]}
        for quick in [90, 99]
    ),
}


def installed(name):
    return shutil.which(name) or harness.lack(f"{name} is not installed")


def alert_test(series, firing):
    """One of promtool's tests, in which only the alerts in `firing` may fire."""
    inputs = []
    for name, values in series.items():
        metric, *labels = name.split()
        selector = ",".join(['job="tpd"', 'instance="host:8000"', *labels])
        inputs.append({"series": f"{metric}{{{selector}}}", "values": values})
    samples = [{"labels": f'{{alertname="{name}",instance="host:8000"}}', "value": 1} for name in firing]
    query = 'count by (alertname, instance) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": "20m", "exp_samples": samples}
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def test_each_alert_fires_for_its_trouble_and_not_for_less(tmp_path):
    rules = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    assert [rule["alert"] for rule in rules] == list(CASES)
    tests = [alert_test(trouble, [name]) for name, (trouble, _) in CASES.items()]
    tests += [alert_test(less, []) for _, less in CASES.values()]
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    subprocess.run([installed("promtool"), "test", "rules", tmp_path / "tests.yml"], check=True)


@pytest.fixture
def daemon(tmp_path, tiny_model):
    drafting = {"TPD_SPECULATION": "always"}
    with harness.Daemon(tmp_path / "daemon", tiny_model, environment=drafting, cpu_threads=1) as running:
        yield running


@pytest.fixture
def prometheus(tmp_path, daemon):
    job = {"job_name": "tpd", "static_configs": [{"targets": [f"127.0.0.1:{daemon.port}"]}]}
    config = {"global": {"scrape_interval": "250ms"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    client = harness.Client(harness.free_port())
    command = [installed("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address=127.0.0.1:{client.port}", "--scrape.discovery-reload-interval=100ms"]
    process = subprocess.Popen(command, cwd=tmp_path)

    def is_ready():
        assert process.poll() is None
        try:
            return client.request("GET", "/-/ready")[0] == 200
        except OSError:
            return False

    try:
        harness.wait_for(is_ready, "Prometheus to start")
        yield client
    finally:
        process.kill()
        process.wait()


def values_of(prometheus, query):
    for name, value in {
        "$instance": r"127\\.0\\.0\\.1:.*",
        "$__rate_interval": "5m",
        "$__range": "1h",
    }.items():
        query = query.replace(name, value)
    answer = prometheus.get("/api/v1/query?" + urllib.parse.urlencode({"query": query}))
    return [sample["value"][1] for sample in answer["data"]["result"]]


@pytest.mark.timed
def test_every_query_of_the_dashboard_finds_numbers_in_a_real_prometheus(daemon, prometheus):
    harness.wait_for(lambda: values_of(prometheus, "tpd_healthy"), "the first scrape")
    daemon.post("/v1/completions", prompt=[1] * 60, max_tokens=20, logit_bias={"1": 100})  # easy to draft
    daemon.request("GET", "/nowhere")
    harness.wait_for(lambda: values_of(prometheus, "tpd_request_errors_total > 0"), "a later scrape")

    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert len(queries) > 20
    assert [query for query in queries if set(values_of(prometheus, query)) <= {"NaN"}] == []
    metric, label = re.fullmatch(
        r"label_values\((\w+), (\w+)\)", DASHBOARD["templating"]["list"][1]["query"]
    ).groups()
    assert prometheus.get(f"/api/v1/label/{label}/values?match[]={metric}")["data"] == [
        f"127.0.0.1:{daemon.port}"
    ]
