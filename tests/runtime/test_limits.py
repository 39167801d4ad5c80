import os

import pytest

from octavo.runtime.limits import cache_bytes, default_threads, physical_memory


def machine(root, groups, files):
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)


def test_the_tightest_ancestor_counts_in_version_2(tmp_path):
    files = {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}
    files |= {"pod/memory.max": "9000000", "pod/app/memory.max": "5000000", "memory.max": "max"}
    root = machine(tmp_path, "0::/pod/app", files)
    assert (default_threads(root), physical_memory(root)) == (3, 5_000_000)


def test_version_1(tmp_path):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    files |= {"cpu,cpuacct/a/cpu.cfs_quota_us": "-1", "cpu,cpuacct/a/cpu.cfs_period_us": "100000"}
    files |= {"memory/a/memory.limit_in_bytes": "7000000"}
    root = machine(tmp_path, "4:cpu,cpuacct:/a\n3:memory:/a", files)
    assert (default_threads(root), physical_memory(root)) == (1, 7_000_000)


def test_no_cgroups(tmp_path):
    assert default_threads(tmp_path) == 64 and physical_memory(tmp_path) > 10**8


def test_threads_divide_the_cache_that_they_share(tmp_path):
    caches = [("1", "48K", "0,1"), ("2", "2048K", "00000001,00000001"), ("3", "32768K", "f,f")]
    for number, texts in enumerate(caches):
        folder = tmp_path / f"host/sys/devices/system/cpu/cpu0/cache/index{number}"
        folder.mkdir(parents=True)
        for name, text in zip(("level", "size", "shared_cpu_map"), texts, strict=True):
            (folder / name).write_text(f"{text}\n")
    assert (cache_bytes(tmp_path / "host"), cache_bytes(tmp_path)) == (2**20, 0)
