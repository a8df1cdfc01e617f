"""The CPU backend plans with the least memory that the host and its cgroups allow."""

import subprocess

import pytest

import harness

HOST = {"proc/meminfo": "MemTotal:  1000 kB\nMemFree:  1 kB\nMemAvailable:  500 kB\n"}
CASES = {
    "no cgroup": ({}, [512000, 1024000]),
    "a limit on a parent, whose page cache is free to take": (
        {
            "proc/self/cgroup": "0::/system.slice/tpd.service\n",
            "sys/fs/cgroup/system.slice/tpd.service/memory.max": "max\n",
            "sys/fs/cgroup/system.slice/memory.max": "9000\n",
            "sys/fs/cgroup/system.slice/memory.current": "8000\n",
            "sys/fs/cgroup/system.slice/memory.stat": "anon 5000\ninactive_file 2000\nactive_file 1000\n",
        },
        [4000, 9000],
    ),
    "a container that is over its limit": (
        {
            "proc/self/cgroup": "0::/\n",
            "sys/fs/cgroup/memory.max": "70\n",
            "sys/fs/cgroup/memory.current": "80\n",
        },
        [0, 70],
    ),
    "version 1": (
        {
            "proc/self/cgroup": "5:cpu:/other\n4:memory:/box\n",
            "sys/fs/cgroup/memory/box/memory.limit_in_bytes": "600\n",
            "sys/fs/cgroup/memory/box/memory.usage_in_bytes": "500\n",
            "sys/fs/cgroup/memory/box/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
        },
        [150, 600],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_free_and_total_memory(tmp_path, case):
    files, expected = CASES[case]
    for name, text in (HOST | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    printed = subprocess.check_output([harness.BUILD / "tests" / "device" / "tool_host_memory", tmp_path])
    assert [int(number) for number in printed.split()] == expected
