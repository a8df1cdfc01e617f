"""The shipped units: what systemd makes of them, and what they give the daemon."""

import json
import os
import re
import shutil
import subprocess

import pytest

import harness
from systemd_harness import UNITS, Service

needs_analyser = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")


def complete(client, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return client.request("POST", "/v1/completions", {"prompt": "Hello", "max_tokens": 4}, headers)[0]


@needs_analyser
def test_systemd_finds_nothing_wrong(tmp_path):
    service = (UNITS / "tpd.service").read_text().replace("/usr/local/bin", str(harness.BUILD))
    (tmp_path / "tpd.service").write_text(service)
    (tmp_path / "tpd@.service").write_text(service)
    shutil.copy(UNITS / "tpd.socket", tmp_path)
    command = ["systemd-analyze", "verify", "--man=no", "--recursive-errors=no", *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "tpd" not in result.stderr


@needs_analyser
def test_exposure_is_at_most_two_and_a_half():
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=25", UNITS / "tpd.service"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_daemon_runs_confined_and_is_told_the_size_of_its_store(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, user=False) as service:
        assert complete(service) == 200
        with open(f"/proc/{service.host_pid()}/status") as lines:
            status = dict(line.rstrip("\n").split(":\t", 1) for line in lines)
        assert "0" not in status["Uid"].split()
        assert (status["NoNewPrivs"], status["Seccomp"], int(status["CapBnd"], 16)) == ("1", "2", 0)
        assert service.show("LimitCORE") == "0"
        assert f"TPD_FDSTORE={service.show('FileDescriptorStoreMax')}" in service.show("Environment").split()


def test_keys_that_only_root_can_read_arrive_as_credentials(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, api_keys="first\nsecond\n") as service:
        assert [complete(service, key) for key in (None, "wrong", "first", "second")] == [401, 401, 200, 200]


def test_missing_key_files_mean_no_keys_and_no_drills(tmp_path, tiny_model):
    service = Service(tmp_path, tiny_model)
    service.manager.path("/etc/tpd/admin-key").unlink()
    with service:
        assert complete(service) == 200
        assert service.request("POST", "/admin/drill", {"fault": "wedge", "rank": 0})[0] == 404


def test_first_client_of_the_socket_unit_starts_the_daemon(tmp_path, tiny_model):
    ignored = harness.free_port()
    with Service(tmp_path, tiny_model, socket=True, wait=False, listen=f"127.0.0.1:{ignored}") as service:
        assert service.show("ActiveState") == "inactive"
        assert complete(service) == 200
        assert not harness.Client(ignored).is_healthy()

        service.kill()
        service.wait_for_exit()
        assert complete(service) == 200


def test_template_serves_two_models_side_by_side(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, start=False, user=False) as service:
        manager = service.manager
        for name in ("tpd.service", "tpd.service.d/harness.conf"):
            text = manager.path(f"/etc/systemd/system/{name}").read_text()
            manager.add_unit(name.replace("tpd", "tpd@"), text)
        clients = {name: harness.Client(harness.free_port()) for name in ("small", "v2.5")}
        for name, client in clients.items():
            own = {"served_name": name, "listen": f"127.0.0.1:{client.port}", "gpu_memory_fraction": 0.3}
            manager.write(
                f"/etc/tpd/tpd@{name}.json", json.dumps(json.loads(service.config.read_text()) | own)
            )
            manager.systemctl("start", f"tpd@{name}")

        for name, client in clients.items():
            assert client.get("/v1/models")["data"][0]["id"] == name
            assert complete(client) == 200
            assert any(manager.path(f"/var/lib/private/tpd@{name}").iterdir())
        manager.systemctl("stop", "tpd@small")
        assert complete(clients["v2.5"]) == 200


def test_wrong_configuration_is_not_tried_again(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, wait=False, max_contxt=64) as service:
        harness.wait_for(lambda: service.show("ActiveState") == "failed", "the unit to fail")
        assert [(end.code, end.status) for end in service.exits()] == [("exited", 78)]
        assert '"max_context"' in service.log()


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a GPU")
def test_auto_never_falls_back_to_the_cpu(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, wait=False, devices="auto", device_wait_s=0) as service:
        assert service.wait_for_exit().status == 69
        assert "GPU" in service.log() or "CUDA" in service.log()


# Stands in for NVIDIA's program. Its nodes are of the major "mem", with minors that no device has.
FAKE_MODPROBE = """#!/bin/sh
if [ "$1" = -u ]; then exec mknod /dev/nvidia-made-uvm c 1 210; fi
while [ "$1" = -c ]; do mknod "/dev/nvidia-made-$2" c 1 "$2" || exit; shift 2; done
"""


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a GPU")
def test_the_unit_makes_every_device_node_in_spite_of_its_device_policy(tmp_path, tiny_model):
    shipped = (UNITS / "tpd.service").read_text()
    emulated = shipped.replace("/proc/driver/nvidia", "/etc/driver").replace("char-nvidia*", "char-mem")
    unit = {
        key: re.findall(rf"^{key}=(.*)", emulated, re.MULTILINE) for key in ("ExecStartPre", "DeviceAllow")
    }
    service = Service(
        tmp_path, tiny_model, user=False, unit=unit | {"ExecSearchPath": "/etc/fakes:/usr/bin:/bin"}
    )
    service.manager.write("/etc/fakes/nvidia-modprobe", FAKE_MODPROBE, mode=0o755)
    for minor in (200, 201):
        service.manager.write(
            f"/etc/driver/gpus/{minor}/information", f"Model: \t X\nDevice Minor: \t {minor}\n"
        )
    with service:
        made = re.findall(r"nvidia-made-(\w+)", service.manager.run("ls", "/dev").stdout)
        assert sorted(made) == ["200", "201", "255", "uvm"]
