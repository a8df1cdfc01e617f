"""`make install` and `make deb`. Real installations go into a private systemd's own /usr and /etc."""

import json
import os
import shutil
import subprocess

import pytest

import harness
import systemd_harness

pytestmark = pytest.mark.skipif(harness.is_sanitized(), reason="a sanitizer's build is not installed")
needs_debian = pytest.mark.skipif(
    not shutil.which("dpkg-shlibdeps") or bool(systemd_harness.CARRIED), reason="needs dpkg-dev and systemd"
)


def make(*arguments):
    """Installs the CUDA library where it has been built, which takes minutes."""
    variables = [f"BUILD={os.path.relpath(harness.BUILD, harness.ROOT)}"]
    if not (harness.BUILD / "libtpd-cuda.so").exists():
        variables.append("CUDA_LIBRARY=")
    subprocess.run(["make", "-C", harness.ROOT, *variables, *arguments], check=True)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def debian_machine(folder):
    """A manager whose package database says what its /usr, the host's, holds."""
    manager = systemd_harness.Manager(folder, writable_usr=True, journal=True)
    manager.path("/var/lib/dpkg/updates").mkdir(parents=True)
    shutil.copy("/var/lib/dpkg/status", manager.path("/var/lib/dpkg"))
    return manager


def start_serving(manager, tiny_model):
    """Sets the service up as docs/operations.md says, with the model where `tpd pull --system` puts it."""
    cached = "/var/cache/tpd/hub/models--test--tiny"
    manager.write(f"{cached}/refs/main", "0" * 40)
    shutil.copytree(tiny_model, manager.path(f"{cached}/snapshots/{'0' * 40}"))
    manager.run("chmod", "-R", "a+rX", "/var/cache")
    client = harness.Client(harness.free_port())
    config = {"model": "test/tiny", "listen": f"127.0.0.1:{client.port}", "devices": ["cpu"]}
    manager.write("/etc/tpd/tpd.json", json.dumps(config))
    manager.write("/etc/tpd/api-keys", "secret\n", mode=0o600)
    manager.add_unit("tpd.service.d/test.conf", "[Service]\nExecStartPre=\n")  # spare the host's modules
    manager.systemctl("enable", "--now", "tpd")

    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "ignore_eos": True}
    status, answer = client.request("POST", "/v1/chat/completions", body, {"Authorization": "Bearer secret"})
    assert (status, answer["usage"]["completion_tokens"]) == (200, 4)
    assert manager.show("tpd")["DynamicUser"] == "yes"
    assert json.loads(manager.run("tpd", "status", "--json").stdout)["pid"] == int(
        manager.show("tpd")["MainPID"]
    )
    return client


def test_install_follows_the_prefix_and_keeps_the_configuration(tmp_path):
    where = [f"DESTDIR={tmp_path}", "PREFIX=/opt/tpd"]
    make("install", *where)
    top = tmp_path / "opt/tpd"
    assert {"bin/tpd", "share/man/man1/tpd.1", "lib/systemd/system/tpd.socket"} <= files_in(top)
    assert "share/bash-completion/completions/tpd" in files_in(top)
    for name in ("tpd.service", "tpd@.service"):
        unit = (top / "lib/systemd/system" / name).read_text()
        assert "ExecStart=/opt/tpd/bin/tpd serve --config /opt/tpd/etc/tpd/%N.json" in unit

    config = top / "etc/tpd/tpd.json"
    config.write_text("mine")
    make("install", *where)
    make("uninstall", *where)
    assert files_in(tmp_path) == {"opt/tpd/etc/tpd/tpd.json"}
    assert config.read_text() == "mine"


@needs_debian
def test_package_installs_serves_upgrades_and_purges(tmp_path, tiny_model):
    manager = debian_machine(tmp_path)
    make("deb")
    package = max(harness.BUILD.glob("tpd_*.deb"), key=lambda path: path.stat().st_mtime)
    depends = subprocess.check_output(["dpkg-deb", "--field", package, "Depends"], text=True)
    assert "libev4" in depends
    assert not any(name in depends for name in ("cuda", "cublas", "nccl", "nvidia"))
    shutil.copy(package, manager.path("/tpd.deb"))

    with manager:
        manager.run("dpkg", "--install", "/tpd.deb")
        client = start_serving(manager, tiny_model)
        first_process = manager.show("tpd")["MainPID"]

        manager.run("dpkg", "--install", "/tpd.deb")
        harness.wait_for(lambda: manager.show("tpd")["MainPID"] not in ("0", first_process), "a new process")
        harness.wait_for(client.is_healthy, "the new process to be ready")

        manager.run("dpkg", "--purge", "tpd")
        assert not client.is_healthy()
        assert files_in(manager.path("/etc/tpd")) == {"api-keys"}
        assert not list(manager.path("/var").glob("*/**/tpd"))


@needs_debian
@pytest.mark.skipif(not (harness.ROOT / ".git").exists(), reason="this is not a Git checkout")
def test_installation_from_a_clone_serves_once_the_clone_is_gone(tmp_path, tiny_model):
    manager = debian_machine(tmp_path)
    clone = manager.path("/clone")
    subprocess.run(["git", "clone", "--quiet", harness.ROOT, clone], check=True)
    # Where the sources are those that were just compiled, compiling them again would show nothing.
    if not subprocess.check_output(["git", "-C", harness.ROOT, "status", "--porcelain", "src", "include"]):
        for name in ("flags", "src"):
            shutil.copytree(
                harness.BUILD / name,
                clone / "build" / name,
                copy_function=shutil.copy,
                ignore=shutil.ignore_patterns("*.d"),
            )

    with manager:
        manager.run("make", "-C", "/clone", "install", "NVCC=")
        shutil.rmtree(clone)
        start_serving(manager, tiny_model)
