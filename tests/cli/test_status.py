"""`tpd status`, against daemons that the tests start."""

import http.server
import json
import re
import subprocess
import threading

import pytest

import harness


def status(*arguments):
    return subprocess.run([harness.TPD, "status", *arguments], capture_output=True, text=True, timeout=60)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny_model):
    """Needs a key, and follows a process that a fault ended."""
    folder = tmp_path_factory.mktemp("status")
    (folder / "keys").write_text("# for the tests\n\nsecret\r\n")
    settings = {"devices": ["cpu", "cpu"], "served_name": "tiny", "api_key_file": str(folder / "keys")}
    with harness.Daemon(folder, tiny_model, watchdog={"probe_interval_s": 0.05}, **settings) as first:
        first.drill("device-fault", rank=1)
        assert first.process.wait(60) == 70
    with harness.Daemon(folder, tiny_model, **settings) as second:
        yield second


def test_shows_ranks_load_and_incidents(daemon):
    result = status("--config", daemon.config)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^Model: +tiny$", result.stdout, re.MULTILINE)
    assert f"pid {daemon.process.pid}," in result.stdout
    assert "0 running, 0 waiting" in result.stdout
    assert re.findall(r"^(\d) +cpu( +\d+){4}$", result.stdout, re.MULTILINE)[-1][0] == "1"
    assert "device_fault (rank 1, cpu)" in result.stdout


@pytest.mark.parametrize(
    "form", ["http://127.0.0.1:{}", "http://127.0.0.1:{}/v1/", "127.0.0.1:{}", "0.0.0.0:{}"]
)
def test_json_from_a_url(daemon, form):
    result = status("--json", "--url", form.format(daemon.port), "--key-file", daemon.folder / "keys")
    assert json.loads(result.stdout)["pid"] == daemon.process.pid


def test_says_when_the_key_is_missing_or_wrong(daemon):
    assert "needs an API key" in status("--url", daemon.url).stderr
    (daemon.folder / "wrong").write_text("wrong\n")
    result = status("--config", daemon.config, "--key-file", daemon.folder / "wrong")
    assert result.returncode == 78
    assert "refused the API key" in result.stderr


def test_reaches_a_unix_socket(tmp_path, tiny_model):
    with harness.Daemon(tmp_path, tiny_model, wait=False, listen=f"unix:{tmp_path}/s") as daemon:
        answer = harness.wait_for(lambda: status("--json", "--config", daemon.config).stdout, "an answer")
        assert json.loads(answer)["pid"] == daemon.process.pid


def test_no_daemon_exits_69(tmp_path):
    result = status("--url", f"unix:{tmp_path}/absent")
    assert result.returncode == 69
    assert f"no daemon answers at unix:{tmp_path}/absent" in result.stderr


def test_another_server_is_not_taken_for_tpd():
    class Other(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>")

    with http.server.HTTPServer(("127.0.0.1", 0), Other) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = status("--url", f"http://127.0.0.1:{server.server_port}")
    assert result.returncode == 69
    assert "is not tpd" in result.stderr
