"""Signals and reloads: only a request to stop leaves the service down, and a wrong reload changes nothing."""

import json
import signal
import socket
import subprocess

import pytest

import harness
from harness import Wire
from streams import receive
from systemd_harness import NO_START_LIMIT, Service

MEANINGLESS = ["USR1", "ALRM", "VTALRM", "PROF", "IO", "PWR", "STKFLT", "XFSZ", "PIPE", "RTMIN", "RTMAX"]
REQUEST = {"prompt": "a", "max_tokens": 20, "seed": 1}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def accepted(client, keys=("", "old", "new", "other")):
    return [key for key in keys if client.request("GET", "/v1/models", headers=bearer(key))[0] == 200]


def reload(daemon):
    command = [harness.TPD, "reload", "--pid", str(daemon.process.pid)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_without_systemd_signals_do_no_harm_and_keys_are_reloaded(tmp_path, tiny_model):
    keys = tmp_path / "keys"
    keys.write_text("old\n")
    with harness.Daemon(tmp_path, tiny_model, api_key_file=str(keys)) as daemon:
        assert "requests need an API key; there is 1" in daemon.log()
        for name in MEANINGLESS:
            daemon.process.send_signal(getattr(signal, f"SIG{name}"))
        keys.write_text("new # since today\n")
        daemon.process.send_signal(signal.SIGHUP)
        harness.wait_for(lambda: accepted(daemon) == ["new"], "the new key")

        keys.write_text("other\n")
        harness.change_config(daemon.config, max_queue=7)
        result = reload(daemon)
        assert result.returncode == 0 and "max_queue has changed" in result.stdout
        assert accepted(daemon) == ["other"]


def test_a_wrong_reload_names_the_cause_and_changes_nothing(tmp_path, tiny_model):
    keys, empty = tmp_path / "keys", tmp_path / "empty"
    keys.write_text("old\n")
    empty.write_text("# nobody\n")
    with (
        harness.Daemon(tmp_path, tiny_model, api_key_file=str(keys)) as daemon,
        socket.create_server(("127.0.0.1", 0)) as taken,
    ):
        keys.write_text("new\n")
        sound = json.loads(daemon.config.read_text())
        for change, cause in [
            ({"images": True}, "no vision tower"),
            ({"max_contxt": 8}, "max_context"),
            ({"api_key_file": None}, "no API key left"),
            ({"api_key_file": str(empty)}, "has no key"),
            ({"admin_key_file": str(tmp_path / "absent")}, "absent"),
            ({"model": str(tmp_path)}, "config.json"),
            ({"max_context": 1 << 20}, "the model has only"),
            ({"devices": ["cpu"] * 7}, "does not split"),
            ({"devices": ["cuda:63"]}, "GPU"),
            ({"kv_cache_tokens": 1 << 30}, "lower max_context or kv_cache_tokens"),
            ({"cluster": {"hosts": 2, "leader": "127.0.0.1:1"}}, "shared secret"),
            ({"listen": "nowhere"}, "HOST:PORT"),
            ({"listen": f"127.0.0.1:{taken.getsockname()[1]}"}, "already in use"),
        ]:
            daemon.config.write_text(json.dumps(sound | change))
            result = reload(daemon)
            assert result.returncode == 78 and cause in result.stderr, change
            assert accepted(daemon) == ["old"]
    assert reload(daemon).returncode == 69


def test_require_api_key_refuses_to_serve_openly(tmp_path, tiny_model):
    with harness.Daemon(tmp_path, tiny_model, require_api_key=True, wait=False) as daemon:
        assert daemon.process.wait(60) == 78 and "require_api_key" in daemon.log()


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny_model):
    """Its keys come from where a drop-in says, and the usual file is a decoy."""
    unit = NO_START_LIMIT | {"LoadCredential": "api-keys:/etc/tpd/own-keys"}
    with Service(tmp_path_factory.mktemp("unit"), tiny_model, unit=unit, api_keys="other\n") as running:
        yield running


def reload_unit(service):
    return service.manager.systemctl("reload", service.name, check=False).returncode


def test_reloads_that_hand_over_do_not_use_up_the_start_limit(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, unit={"StartLimitBurst": 2}) as service:
        for count in range(3):
            harness.change_config(service.config, max_queue=count)
            assert reload_unit(service) == 0
            assert service.wait_for_exit(count).status == 75
            service.wait_until_ready()


def test_a_signal_by_hand_does_not_leave_the_unit_down(service):
    assert "requests need no API key" in service.log()
    with Wire(service.port) as wire:
        wire.ask("GET", "/health")
        service.kill(signal.SIGHUP)
        harness.wait_for(lambda: "reloaded" in service.log(), "the reload")
        before = len(service.exits())
        service.manager.systemctl("kill", "--signal=USR2", "--kill-who=main", service.name)
        ending = service.wait_for_exit(before)
        assert (ending.status, ending.result) == (75, "success")
        assert wire.ask("POST", "/v1/completions", REQUEST)[0] == 200
    service.wait_until_ready()
    assert service.get("/status")["incidents"] == []


def test_systemctl_reload_brings_the_keys_that_only_root_can_read(service):
    def set_keys(text):
        service.manager.write("/etc/tpd/own-keys", text, mode=0o600)

    pid = service.main_pid()
    for key in ["old", "new"]:
        set_keys(key)
        assert reload_unit(service) == 0 and accepted(service) == [key]

    reloads = service.log().count('only "systemctl reload"')
    service.kill(signal.SIGHUP)
    harness.wait_for(lambda: service.log().count('only "systemctl reload"') > reloads, "the reload")
    set_keys("old\nt\x1bwo")
    assert reload_unit(service) != 0 and "/etc/tpd/own-keys, line 2" in service.log()
    service.manager.path("/etc/tpd/own-keys").unlink()
    assert reload_unit(service) != 0 and "no API key left" in service.log()
    assert accepted(service) == ["new"] and service.main_pid() == pid

    set_keys("old")
    with Wire(service.port) as wire:
        request = harness.request_bytes("POST", "/v1/completions", REQUEST, bearer("new"))
        wire.send(request)
        expected = receive(wire)
        wire.send(request[:-1])
        harness.change_config(service.config, served_name="renamed")
        assert reload_unit(service) == 0
        wire.send(request[-1:])
        assert receive(wire) == expected
    assert service.request("GET", "/v1/models", headers=bearer("old"))[1]["data"][0]["id"] == "renamed"
    assert service.exits()[-1].status == 75
    service.wait_until_ready()
