"""/metrics, /status and the shipped alert rules."""

import re
import shutil
import subprocess

import pytest

import harness

ALERTS = harness.ROOT / "config/alerts.yml"


@pytest.fixture
def promtool():
    return shutil.which("promtool") or harness.lack("promtool is not installed")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny_model):
    settings = {"served_name": 'a "b"\\c', "devices": ["cpu", "cpu"]}
    with harness.Daemon(tmp_path_factory.mktemp("daemon"), tiny_model, **settings) as running:
        running.post("/v1/completions", prompt=[1, 2, 3], max_tokens=10, ignore_eos=True)
        list(running.stream("/v1/completions", prompt=[1, 2], max_tokens=5, ignore_eos=True))
        yield running


def test_counts_are_those_of_the_requests(daemon):
    assert daemon.metric("vllm:prompt_tokens_total") == 5
    assert daemon.metric("vllm:generation_tokens_total") == 15
    assert daemon.metric("vllm:request_success_total", finished_reason="length") == 2
    assert daemon.metric("vllm:time_to_first_token_seconds_count") == 2
    assert daemon.metric("vllm:inter_token_latency_seconds_bucket", le="+Inf") == 13
    assert daemon.metric("vllm:e2e_request_latency_seconds_sum") > 0
    assert daemon.metric("vllm:request_prompt_tokens_bucket", le="2") == 1
    assert daemon.metric("vllm:request_generation_tokens_sum") == 15
    queue, prefill, decode = (
        daemon.metric(f"vllm:request_{part}_time_seconds_sum") for part in ["queue", "prefill", "decode"]
    )
    assert min(queue, prefill, decode) > 0
    assert queue + prefill == pytest.approx(daemon.metric("vllm:time_to_first_token_seconds_sum"))
    assert queue + prefill + decode <= daemon.metric("vllm:e2e_request_latency_seconds_sum")
    assert daemon.metric("tpd_faults_total", cause="stall") == 0
    assert daemon.metric("tpd_rank_collectives_left_total", rank=1, device="cpu") > 0


def test_every_sample_is_well_formed_and_unique(daemon):
    samples = [line for line in daemon.get("/metrics").splitlines() if not line.startswith("# ")]
    model = re.escape(r'model_name="a \"b\"\\c"')
    for line in samples:
        assert re.fullmatch(rf'[a-z0-9_:]+{{{model}(,\w+="[^"]*")*}} [0-9.e+-]+', line), line
    assert len({line.rpartition(" ")[0] for line in samples}) == len(samples)


def test_status_describes_the_process(daemon):
    status = daemon.get("/status")
    assert (status["pid"], status["state"], status["model"]) == (daemon.process.pid, "ready", 'a "b"\\c')
    assert len(status["ranks"]) == 2 and status["incidents"] == [] and not status["keeps_requests"]


def test_every_metric_is_documented_and_alerts_use_only_those(daemon):
    types = dict(re.findall(r"^# TYPE (\S+) (\S+)", daemon.get("/metrics"), re.MULTILINE))
    manual = (harness.ROOT / "docs/monitoring.md").read_text()
    assert [name for name in types if f"`{name}`" not in manual] == []
    used = {name.removesuffix("_bucket") for name in re.findall(r"(?:vllm:|tpd_)\w+", ALERTS.read_text())}
    assert used and used <= types.keys()


def test_promtool_objects_only_to_the_colons_in_vllms_names(daemon, promtool):
    check = subprocess.run(
        [promtool, "check", "metrics"], input=daemon.get("/metrics"), capture_output=True, text=True
    )
    remarks = (check.stdout + check.stderr).splitlines()
    assert [line for line in remarks if not re.fullmatch(r"vllm:\w+ .* should not contain ':'", line)] == []


def test_promtool_accepts_the_alert_rules(promtool):
    subprocess.run([promtool, "check", "rules", ALERTS], check=True)
