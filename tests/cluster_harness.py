"""Several daemons as the hosts of one group. Needs only the standard library.

    with Network(hosts=2) as network, network.group(tmp_path, model) as (leader, follower):
        network.cut(1)

A Network gives each host a network namespace, all on one bridge, which takes root and iproute2. While it
lasts, the test's thread, and the threads that it starts, are on the leader's host. CPU ranks of different
hosts sum through /dev/shm, so cutting a link cuts the control channel alone.
"""

import contextlib
import ctypes
import os
import pathlib
import shutil
import signal
import subprocess
import tempfile
import unittest

import harness
from fault_harness import PROMPT_EXIT, incidents
from systemd_harness import Service

SECRET = "a secret that is long enough for a test\n"
CLONE_NEWNET = 0x40000000
CONTROL_PORT = 7000
READY_TIMEOUT_S = 90
# For a test in which nothing should time out, however slow the machine.
PATIENT = {"stall_timeout_s": 60}
# For one that waits for a timeout. Each host must get to run within three quarters of it.
HASTY = {"stall_timeout_s": 1.5, "abort_timeout_s": 0.3}

_libc = ctypes.CDLL(None, use_errno=True)


def _own_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _switch(namespace):
    assert _libc.setns(namespace, CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)


def address_of(host):
    return f"192.0.2.{host + 1}"


class Network:
    def __init__(self, hosts):
        self.hosts = hosts
        self.namespaces = []

    def __enter__(self):
        if not shutil.which("ip"):
            harness.lack("iproute2 is not installed")
        probe = ["unshare", "--net", "sh", "-c", "ip link add type veth && ip link add type bridge"]
        if subprocess.run(probe, capture_output=True).returncode:
            raise unittest.SkipTest("this process may not make network namespaces with a veth and a bridge")
        self.home = _own_namespace()
        for _ in range(self.hosts):
            assert _libc.unshare(CLONE_NEWNET) == 0
            self.namespaces.append(_own_namespace())
        _switch(self.namespaces[0])
        _ip("link add name net0 address 02:00:00:00:00:01 type bridge")
        for host, namespace in enumerate(self.namespaces):
            if host > 0:
                far_end = f"name net0 netns /proc/{os.getpid()}/fd/{namespace}"
                _ip(f"link add name port{host} master net0 up type veth peer {far_end}")
            with self.on(host):
                _ip("link set lo up", f"address add {address_of(host)}/24 dev net0", "link set net0 up")
        return self

    def __exit__(self, kind, value, traceback):
        _switch(self.home)
        for namespace in [self.home, *self.namespaces]:
            os.close(namespace)

    @contextlib.contextmanager
    def on(self, host):
        """Sockets and processes that this thread makes inside the block are that host's."""
        before = _own_namespace()
        _switch(self.namespaces[host])
        try:
            yield
        finally:
            _switch(before)
            os.close(before)

    def cut(self, host):
        """Packets to and from a follower vanish, and nobody is told."""
        _ip(f"link set port{host} nomaster")

    def mend(self, host):
        _ip(f"link set port{host} master net0")

    def section(self, host):
        return {"leader": f"{address_of(0)}:{CONTROL_PORT}", "hosts": self.hosts, "host": host}

    def daemon(self, host, folder, model, **options):
        return HostDaemon(self, host, folder / f"host-{host}", model, **options)

    @contextlib.contextmanager
    def group(self, folder, model, **options):
        """Every host's daemon, ready."""
        with contextlib.ExitStack() as stack:
            hosts = [stack.enter_context(self.daemon(i, folder, model, **options)) for i in range(self.hosts)]
            for host in hosts:
                host.wait_until_ready()
            yield hosts


class Loopback:
    """Stands in for a Network where the hosts share this machine's own."""

    def __init__(self, hosts):
        self.hosts = hosts
        self.port = harness.free_port()

    def on(self, host):
        return contextlib.nullcontext()

    def section(self, host):
        return {"leader": f"127.0.0.1:{self.port}", "hosts": self.hosts, "host": host}


class _OnHost:
    """Starts a daemon on its host, and asks it from there."""

    def __enter__(self):
        with self.network.on(self.host):
            return super().__enter__()

    def open(self, *arguments):
        with self.network.on(self.host):
            return super().open(*arguments)

    def status(self):
        """/status, or {} while nothing answers."""
        try:
            return self.get("/status")
        except OSError:
            return {}

    def wait_for_status(self, text):
        harness.wait_for(lambda: text in self.status().get("status", ""), f"the status {text!r}")
        return self.status()


class HostDaemon(_OnHost, harness.Daemon):
    """Entering does not wait until it is ready, since that takes the other hosts."""

    def __init__(
        self, network, host, folder, model, *, secret=SECRET, program=None, environment=None, **keys
    ):
        self.network, self.host = network, host
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "secret").write_text(secret)
        cluster = network.section(host) | {"secret_file": str(folder / "secret")} | keys.pop("cluster", {})
        keys = {"cpu_threads": 1, "watchdog": PATIENT, "cluster": cluster} | keys
        super().__init__(folder, model, wait=False, environment=PROMPT_EXIT | (environment or {}), **keys)
        if program:
            self.command[self.command.index(harness.TPD)] = program

    def __exit__(self, kind, value, traceback):
        """Once one host stops, the others may exit by themselves, with 69."""
        was_running = self.process.poll() is None
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.exit_code()
        print(f"---- host {self.host}")
        super().__exit__(kind, value, traceback)
        assert kind or not was_running or self.process.returncode in (0, os.EX_UNAVAILABLE), self.log()

    def exit_code(self):
        return self.process.wait(60)

    def incidents(self):
        return incidents(self.folder / "state")


class HostService(_OnHost, Service):
    """The shipped unit, under a systemd of its own. `shared_memory` is a folder to take as /dev/shm."""

    def __init__(self, network, host, folder, model, shared_memory, **options):
        self.network, self.host = network, host
        super().__init__(
            folder / f"host-{host}", model, cluster=network.section(host), start=False, **options
        )
        self.manager.write("/etc/tpd/cluster-secret", SECRET, mode=0o600)
        self.shared_memory = shared_memory and self.manager.share(shared_memory)

    def __enter__(self):
        super().__enter__()
        if self.shared_memory:
            mount = 'mount --bind "$0" /dev/shm && mount -o remount,bind,rw /dev/shm'
            self.manager.run("sh", "-c", mount, self.shared_memory)
        return self

    def incidents(self):
        return incidents(self.state_dir)


@contextlib.contextmanager
def services(network, folder, model, *, on_cpu=True, options_of=lambda host: {}, **options):
    """Every host's unit, not started yet."""
    with contextlib.ExitStack() as stack:
        memory = None
        if on_cpu:
            memory = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            memory.chmod(0o1777)
        hosts = [
            stack.enter_context(
                HostService(network, host, folder, model, memory, **options | options_of(host))
            )
            for host in range(network.hosts)
        ]
        yield hosts
        # A Service checks how its last process ended, so none may be between two groups when it is stopped.
        stop_in_order(hosts)


def start(hosts):
    for host in hosts:
        host.start(wait=False)
    for host in hosts:
        host.wait_until_ready(READY_TIMEOUT_S)


def stop_in_order(hosts):
    leader, *followers = hosts
    exits = [len(follower.exits()) for follower in followers]
    was_formed = leader.is_healthy()
    leader.stop()
    assert not was_formed or leader.exits()[-1].result == "success", leader.exits()
    for follower, count in zip(followers, exits, strict=True):
        if was_formed:
            follower.wait_for_exit(count)


def form_again(hosts, disturb):
    """Calls `disturb`, and returns how each host's process ended, once the next group is ready."""
    counts = [len(host.exits()) for host in hosts]
    disturb()
    endings = [host.wait_for_exit(count) for host, count in zip(hosts, counts, strict=True)]
    for host in hosts:
        host.wait_until_ready(READY_TIMEOUT_S)
    return [signal.Signals(end.status).name if end.code == "killed" else end.status for end in endings]
