import os

import pytest

from octavo_backend import host

GIB = 1 << 30


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.fixture(autouse=True)
def many_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)


def test_a_limit_on_a_parent_cgroup_binds(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/box",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/box/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        "sys/fs/cgroup/pod/memory.max": str(GIB),
        "sys/fs/cgroup/pod/memory.stat": f"anon {GIB // 4}\nfile {GIB // 2}\nshmem 0",
    }
    assert host.usable_cores(machine(tmp_path, files)) == 2
    assert host.free_memory(tmp_path) == GIB * 3 // 4


def test_version_1_inside_a_container(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": str(GIB),
        "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB // 2}\ntotal_cache {GIB // 4}",
    }
    assert host.usable_cores(machine(tmp_path, files)) == 1
    assert host.free_memory(tmp_path) == GIB // 2


def test_two_threads_of_a_core_count_once(tmp_path):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(cpu): f"{cpu % 32},{cpu % 32 + 32}" for cpu in range(64)}
    assert host.usable_cores(machine(tmp_path, files)) == 32
