"""Runs the shipped units under a private, real systemd. Needs root, cgroup2 and the standard library.

    with Service(tmp_path, model, devices=["cpu", "cpu"], unit={"WatchdogSec": 2}) as service:
        service.drill("wedge")
        assert service.wait_for_exit().status == 70
        service.wait_until_ready()

The manager is PID 1 of its own namespaces, with a folder as its root (see systemd_boot.sh), so it knows no
unit, file or setting of the host. It shares the host's network: a Service is a harness.Client.

TPD_TEST_SYSTEMD_ROOT  for a host without systemd: a folder with lib/systemd/{systemd,systemd-journald},
                       bin/{systemctl,journalctl}, and in lib/ the libraries that the host lacks
TPD_TEST_SYSTEMD_USER  1 makes Service use a user manager, which has no sandbox
TPD_TEST_DEVICES       the default for `devices`, such as cuda:0,cuda:0
TPD_TEST_NCCL          the default for `nccl.library`
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import unittest

import harness

UNITS = harness.ROOT / "systemd"
CARRIED = os.environ.get("TPD_TEST_SYSTEMD_ROOT")
SYSTEMD_ROOT = pathlib.Path(CARRIED or "/").resolve()
FORWARDED_VARIABLES = re.compile(r"(NCCL|CUDA)_\w+|(A|UB|T|L)SAN_OPTIONS|LD_LIBRARY_PATH")
SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|: runtime error: ")
EXIT_PROPERTIES = "ExecMainPID,ExecMainStatus,ExecMainExitTimestampMonotonic"
NO_START_LIMIT = {"StartLimitIntervalSec": 0}

TARGETS = ["default", "sysinit", "basic", "sockets", "multi-user", "shutdown"]
HOST_FILES_IN_ETC = ["passwd", "group", "nsswitch.conf", "hosts", "os-release", "ld.so.cache"]
JOURNALD_SOCKET = """
[Unit]
DefaultDependencies=no
[Socket]
ListenDatagram=/run/systemd/journal/socket
ListenStream=/run/systemd/journal/stdout
PassCredentials=yes
"""
JOURNALD_SERVICE = """
[Unit]
DefaultDependencies=no
Requires=systemd-journald.socket
After=systemd-journald.socket
[Service]
Type=notify
FileDescriptorStoreMax=64
ExecStart=/usr/bin/env {command}
StandardOutput=null
"""


def own_cgroup():
    mounts = [line.split() for line in pathlib.Path("/proc/mounts").read_text().splitlines()]
    top = next((fields[1] for fields in mounts if fields[2] == "cgroup2"), None)
    member = re.search(r"^0::(.*)", pathlib.Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    if not top or not member:
        return None
    # A container may be told its path on the host, yet have that very folder mounted as the top.
    nested = pathlib.Path(top + member[1])
    return nested if nested.is_dir() else pathlib.Path(top)


def why_unavailable():
    """The reason why no manager can run here, or None."""
    if os.geteuid() != 0:
        return "a private systemd needs root"
    if not (SYSTEMD_ROOT / "lib/systemd/systemd").exists():
        return "systemd is not installed"
    if not (cgroup := own_cgroup()) or not os.access(cgroup, os.W_OK):
        return "a private systemd needs a writable cgroup2 hierarchy"
    if subprocess.run(["unshare", "--mount", "--pid", "--fork", "true"], capture_output=True).returncode:
        return "this process may not make namespaces"
    return None


def unit_text(settings):
    """Sorts settings into their sections. A list gives a key several times."""
    sections = {}
    for key, values in settings.items():
        section = (
            "Unit" if key.startswith("StartLimit") else "Socket" if key.startswith("Listen") else "Service"
        )
        for value in values if isinstance(values, list) else [values]:
            sections.setdefault(section, []).append(f"{key}={value}\n")
    return "".join(f"[{section}]\n" + "".join(lines) for section, lines in sections.items())


def run_instead(tool):
    """A Service's `unit` for a test program that stands in for tpd."""
    return {"ExecStart": ["", f"/host{tool.resolve()} serve --config /etc/tpd/tpd.json"]}


class Manager:
    """A systemd with no units but those it is given. Call share() before entering it, the rest at any time.

    `journal` also runs journald. `writable_usr` lets packages be installed, into memory.
    """

    def __init__(self, folder, *, user=False, journal=False, writable_usr=False):
        if reason := why_unavailable():
            raise unittest.SkipTest(reason)  # pytest honours it
        self.root = folder / "root"
        self.user = user
        self.journal = journal
        self.writable_usr = writable_usr
        self.shared = set()
        self.console_text = bytearray()
        self.pid = None
        self._populate()

    def path(self, inside):
        """Where the test finds a file of the manager's /etc or /var."""
        return self.root / str(inside).lstrip("/")

    def write(self, inside, text, mode=0o644):
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)
        self.path(inside).chmod(mode)

    def add_unit(self, name, text):
        """`name` may be a drop-in, such as tpd.service.d/test.conf."""
        self.write(f"/etc/systemd/system/{name}", text)
        if self.pid:
            self.systemctl("daemon-reload")

    def share(self, path):
        """Shows a file or folder of the host read-only to every service; returns its path there."""
        path = pathlib.Path(path).resolve()
        if path.is_relative_to("/usr"):
            return str(path)
        assert not self.pid, "share() comes before the manager starts"
        entries = list(path.iterdir()) if path.is_dir() else []
        self.shared.add(path)
        # A snapshot in the Hugging Face cache is a folder of links to blobs.
        self.shared.update(entry.resolve() for entry in entries if entry.is_symlink() and entry.is_file())
        # Temporary folders are private to root, which the service is not.
        if path.is_relative_to(tempfile.gettempdir()):
            for entry in [path, *(entry for entry in entries if not entry.is_symlink())]:
                entry.chmod(entry.stat().st_mode | (0o055 if entry.is_dir() else 0o044))
        return f"/host{path}"

    def program(self, name):
        """The command for one of systemd's own programs, such as bin/systemctl."""
        if not CARRIED:
            return [f"/{name}"]
        return ["env", f"LD_LIBRARY_PATH=/host{SYSTEMD_ROOT}/lib", f"/host{SYSTEMD_ROOT}/{name}"]

    def run(self, *command, check=True):
        """Runs a command as root beside the manager."""
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--pid", "--uts", "--ipc", "--cgroup"]
        # Under a chroot, the top of the manager's mount namespace is still the real machine.
        enter += ["--root", "--wd"]
        result = subprocess.run(
            [*enter, *command], env=self._environment(), capture_output=True, text=True, timeout=300
        )
        assert not check or result.returncode == 0, f"{command}: {result.stdout}{result.stderr}"
        return result

    def systemctl_command(self):
        return [*self.program("bin/systemctl"), "--user" if self.user else "--system"]

    def systemctl(self, *arguments, check=True):
        return self.run(*self.systemctl_command(), *arguments, check=check)

    def show(self, unit):
        """The unit's properties, as text."""
        return dict(line.split("=", 1) for line in self.systemctl("show", unit).stdout.splitlines())

    def journal_entries(self, *matches):
        """Each entry's fields, oldest first. An entry may take a moment to arrive."""
        listing = self.run(*self.program("bin/journalctl"), "--all", "--output=json", *matches)
        return [json.loads(line) for line in listing.stdout.splitlines()]

    def console(self):
        """What the manager itself has logged."""
        return self.console_text.decode(errors="replace").replace("\r", "")

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.cgroup = pathlib.Path(tempfile.mkdtemp(prefix="tpd-test-", dir=own_cgroup()))
            self.cgroup.chmod(0o755)
            stack.callback(self._remove_cgroup)
            console = stack.enter_context(self._open_console())
            self._boot(console, stack)
            if self.journal:
                self.systemctl("start", "systemd-journald.service")
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, kind, value, traceback):
        self.cleanup.close()
        self.pid = None
        print(self.console())

    def _populate(self):
        self.path("/var/log").mkdir(parents=True)
        self.root.chmod(0o755)
        shutil.copytree("/etc/alternatives", self.path("/etc/alternatives"), symlinks=True)
        for name in HOST_FILES_IN_ETC:
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(f"/etc/{name}", self.path("/etc"))
        self.write("/etc/machine-id", os.urandom(16).hex() + "\n")
        for target in TARGETS:
            self.add_unit(f"{target}.target", "[Unit]\nDefaultDependencies=no\nAllowIsolate=yes\n")
        if CARRIED:
            self.shared.add(SYSTEMD_ROOT)
        if self.journal:
            command = " ".join(self.program("lib/systemd/systemd-journald"))
            self.add_unit("systemd-journald.socket", JOURNALD_SOCKET)
            self.add_unit("systemd-journald.service", JOURNALD_SERVICE.format(command=command))
            self.write("/etc/systemd/journald.conf", "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n")

    def _environment(self):
        return {
            "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": "/root",
            "container": "other",
            "XDG_RUNTIME_DIR": "/run/user/0",
            "XDG_CONFIG_HOME": "/var/lib",  # a user manager's StateDirectory=, until systemd 254
            "XDG_STATE_HOME": "/var/lib",
            "SYSTEMD_UNIT_PATH": "/etc/systemd/system:/usr/local/lib/systemd/system:/usr/lib/systemd/system",
            "SYSTEMD_GENERATOR_PATH": "/nonexistent",
            "SYSTEMD_ENVIRONMENT_GENERATOR_PATH": "/nonexistent",
            "SYSTEMD_COLORS": "0",
        }

    @contextlib.contextmanager
    def _open_console(self):
        """PID 1 logs to a terminal or nowhere."""
        reading, writing = os.openpty()

        def collect():
            with contextlib.suppress(OSError):
                while block := os.read(reading, 65536):
                    self.console_text += block

        collector = threading.Thread(target=collect, daemon=True)
        collector.start()
        try:
            yield writing
        finally:
            os.close(writing)
            collector.join(5)
            os.close(reading)

    def _boot(self, console, stack):
        self.write("/shared", "".join(f"{path}\n" for path in sorted(self.shared)))
        manager = [*self.program("lib/systemd/systemd"), "--log-target=console", "--show-status=no"]
        if self.user:
            manager = ["sh", "-c", '"$@" --user & wait', "sh", *manager]
        command = [
            *["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self.cgroup],
            *["setpriv", "--pdeathsig=KILL"],  # nothing outlives the test, even one that is killed
            *["unshare", "--cgroup", "--mount", "--pid", "--uts", "--ipc", "--kill-child"],
            *["sh", harness.ROOT / "tests/systemd_boot.sh", self.root, os.ttyname(console)],
            *["overlay" if self.writable_usr else "read-only", *manager],
        ]
        streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
        process = subprocess.Popen(command, env=self._environment(), umask=0o022, **streams)
        stack.callback(process.wait)
        stack.callback(process.kill)

        def is_listening():
            assert process.poll() is None, f"systemd did not start:\n{self.console()}"
            self.pid = self.host_pid(1)
            run = "run/user/0" if self.user else "run"
            top = pathlib.Path(f"/proc/{self.pid}/root")
            return (top / "shared").exists() and (top / run / "systemd/private").exists()

        harness.wait_for(is_listening, "systemd to start")

    def host_pid(self, inner_pid):
        """The test's number for a process that the manager knows as `inner_pid`, or None once it is gone."""
        depth = len(namespace_pids("self"))
        for folder, _, _ in os.walk(self.cgroup):
            with contextlib.suppress(OSError):
                for pid in pathlib.Path(folder, "cgroup.procs").read_text().split():
                    if namespace_pids(pid)[depth:] == [inner_pid]:
                        return int(pid)
        return None

    def _remove_cgroup(self):
        def is_removed():
            for folder, _, _ in os.walk(self.cgroup, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            return not self.cgroup.exists()

        harness.wait_for(is_removed, "the manager's processes to end")


def namespace_pids(pid):
    """A process's number in each of its PID namespaces, outermost first."""
    with contextlib.suppress(OSError):
        status = pathlib.Path(f"/proc/{pid}/status").read_text()
        return [int(number) for number in re.search(r"^NSpid:(.*)", status, re.MULTILINE)[1].split()]
    return []


@dataclasses.dataclass
class Exit:
    """How one main process ended."""

    pid: int  # as /status gave it
    code: str  # "exited", "killed" or "dumped"
    status: int  # the exit code, or the signal's number
    result: str  # systemd's verdict: "success", "exit-code", "signal", "watchdog", "timeout"...
    time: float  # on the clock of time.monotonic()


class Service(harness.Client):
    """The shipped unit, in a manager of its own, until the block ends. Keywords are configuration keys.

    unit         settings for a drop-in, such as {"WatchdogSec": 2} or NO_START_LIMIT
    environment  variables for the daemon
    api_keys     the text of /etc/tpd/api-keys; harness.ADMIN_KEY is always in /etc/tpd/admin-key
    socket       tpd.socket listens, instead of the daemon
    journal      the daemon logs to a real journald; see Manager.journal_entries()
    start, wait  whether entering the block starts the unit, and waits until it is ready

    Host paths in the configuration and the environment are shared read-only, and rewritten to match.
    A sanitizer's report from any of the unit's processes fails the test.
    """

    name = "tpd.service"

    def __init__(
        self,
        folder,
        model,
        *,
        unit=None,
        environment=None,
        api_keys=None,
        socket=False,
        journal=False,
        user=None,
        start=True,
        wait=True,
        **settings,
    ):
        super().__init__(harness.free_port())
        user = os.environ.get("TPD_TEST_SYSTEMD_USER") == "1" if user is None else user
        self.manager = manager = Manager(folder, user=user, journal=journal)
        self.should_start, self.should_wait = start, wait
        self.config = manager.path("/etc/tpd/tpd.json")
        self.state_dir = manager.path("/var/lib/tpd" if user else "/var/lib/private/tpd")

        defaults = {"model": model, "listen": f"127.0.0.1:{self.port}"}
        defaults["devices"] = os.environ.get("TPD_TEST_DEVICES", "cpu").split(",")
        if library := os.environ.get("TPD_TEST_NCCL"):
            defaults["nccl"] = {"library": os.path.abspath(library)}
        manager.write("/etc/tpd/tpd.json", json.dumps(self._share_paths(defaults | settings)))
        manager.write("/etc/tpd/admin-key", harness.ADMIN_KEY + "\n", mode=0o600)
        if api_keys is not None:
            manager.write("/etc/tpd/api-keys", api_keys, mode=0o600)

        manager.share(harness.ROOT)
        text = (UNITS / self.name).read_text().replace("/usr/local/bin", manager.share(harness.BUILD))
        manager.add_unit(self.name, text.partition("# The sandbox.")[0] if user else text)
        manager.add_unit(f"{self.name}.d/harness.conf", unit_text(self._instruments(environment or {})))
        self.override(**unit or {})
        self.entry = "tpd.socket" if socket else self.name
        if socket:
            manager.add_unit("tpd.socket", (UNITS / "tpd.socket").read_text().replace("8000", str(self.port)))

    def _share_paths(self, value):
        if isinstance(value, dict):
            return {key: self._share_paths(member) for key, member in value.items()}
        if isinstance(value, str | pathlib.Path):
            parts = str(value).split(":")
            shareable = [part.startswith("/") and os.path.exists(part) for part in parts]
            return ":".join(self.manager.share(p) if s else p for p, s in zip(parts, shareable, strict=True))
        return value

    def _instruments(self, environment):
        inherited = {name: text for name, text in os.environ.items() if FORWARDED_VARIABLES.fullmatch(name)}
        variables = self._share_paths(inherited | environment)
        # The service cannot write where `make test-sanitizers` collects reports, so they go to its log.
        for name in [name for name in variables if name.endswith("SAN_OPTIONS")]:
            variables[name] += ":log_path=stderr"
        show = " ".join([*self.manager.systemctl_command(), "show", "%n", "-p", EXIT_PROPERTIES])
        record = f"echo code=$$EXIT_CODE result=$$SERVICE_RESULT $$({show}) >>/var/log/exits"
        settings = {
            "Environment": [f'"{name}={text}"'.replace("%", "%%") for name, text in variables.items()],
            "ExecStartPre": "",  # a test leaves the host's kernel modules alone
            "ExecStopPost": f'+/bin/sh -c "{record}"',
        }
        if not self.manager.journal:
            settings["StandardOutput"] = "append:/var/log/tpd"
        if harness.is_sanitized() and not self.manager.user:
            # LeakSanitizer traces the process's threads; ThreadSanitizer may turn address randomisation off.
            settings |= {"SystemCallFilter": "ptrace", "LockPersonality": "no"}
        return settings

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.manager)
            stack.callback(lambda: print(self.log()))
            if self.should_start:
                self.manager.systemctl("start", *["--no-block"] * (self.entry == self.name), self.entry)
                if self.should_wait:
                    self.wait_until_ready()
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, kind, value, traceback):
        with self.cleanup:
            if not kind:
                was_running = self.show("SubState") == "running"
                self.stop()
                assert not SANITIZER_REPORT.search(self.log()), "a sanitizer reported an error"
                assert not was_running or self.exits()[-1].result == "success", self.exits()

    def override(self, **settings):
        """Replaces the test's drop-in. It applies from the next start."""
        self.manager.add_unit(f"{self.name}.d/test.conf", unit_text(settings))

    def start(self, wait=True):
        self.manager.systemctl("start", *["--no-block"] * (not wait), self.name)

    def restart(self, wait=True):
        self.manager.systemctl("restart", *["--no-block"] * (not wait), self.name)

    def stop(self, wait=True):
        self.manager.systemctl("stop", *["--no-block"] * (not wait), *{self.entry, self.name})

    def show(self, name):
        """One property of the unit, as text: ActiveState, NRestarts, StatusText, NFileDescriptorStore..."""
        return self.manager.systemctl("show", "--value", "--property", name, self.name).stdout.strip()

    def main_pid(self):
        """As /status and exits() give it; 0 between processes."""
        return int(self.show("MainPID"))

    def host_pid(self):
        """The main process, for os.kill() and /proc. Waits for there to be one."""
        return harness.wait_for(lambda: self.manager.host_pid(self.main_pid()), "a main process")

    def kill(self, number=signal.SIGKILL):
        """Signals the main process, and returns the time at which it did."""
        os.kill(self.host_pid(), number)
        return time.monotonic()

    def exits(self):
        """Every main process that has ended, oldest first."""
        path = self.manager.path("/var/log/exits")
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [
            Exit(
                pid=int(fields["ExecMainPID"]),
                code=fields["code"],
                status=int(fields["ExecMainStatus"]),
                result=fields["result"],
                time=int(fields["ExecMainExitTimestampMonotonic"]) / 1e6,
            )
            for fields in (dict(word.split("=") for word in line.split()) for line in lines)
            if fields["code"]  # empty for a start that was refused
        ]

    def wait_for_exit(self, index=0, timeout=60):
        """exits()[index], once it has happened."""
        return harness.wait_for(lambda: self.exits()[index:], f"exit number {index}", timeout)[0]

    def wait_until_ready(self, timeout=240):
        """After a fault or a kill, call wait_for_exit() first: the old process may still look ready."""

        def is_ready():
            # With tpd.socket, this request is what starts the service.
            healthy = self.is_healthy()
            state = self.show("SubState")
            assert state != "failed", f"{self.name} has failed: {self.exits()}"
            if not (healthy and state == "running"):
                time.sleep(0.04)  # each look costs several processes
            return healthy and state == "running"

        harness.wait_for(is_ready, "the service to be ready", timeout)

    def log(self):
        """What every process of the unit has written."""
        if self.manager.journal:
            entries = self.manager.journal_entries("SYSLOG_IDENTIFIER=tpd")
            return "".join(f"{entry['MESSAGE']}\n" for entry in entries)
        path = self.manager.path("/var/log/tpd")
        return path.read_text(errors="replace") if path.exists() else ""
