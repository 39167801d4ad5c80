"""How much memory and cache and how many cores this process may use."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def default_threads(root: Path = Path("/")) -> int:
    """Return how many cores this process may use, by its affinity and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    settings = _cgroup_settings(root, ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min([cores, *(math.ceil(quota / period) for quota, period in settings)])


@cache
def physical_memory(root: Path = Path("/")) -> int:
    """Return the bytes that the machine has, or that this process's cgroup allows."""
    if not hasattr(os, "sysconf"):
        return 2**47
    settings = _cgroup_settings(root, ["memory.limit_in_bytes"], ["memory.max"])
    return min(
        [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(n for (n,) in settings)]
    )


@cache
def cache_bytes(root: Path = Path("/")) -> int:
    """Return one thread's part of the second-level cache, or 0 if the system does not say."""
    with suppress(OSError, ValueError, ZeroDivisionError):
        for folder in root.glob("sys/devices/system/cpu/cpu0/cache/index*"):
            if int((folder / "level").read_text()) == 2:
                kilobytes = int((folder / "size").read_text().strip().removesuffix("K"))
                sharers = int((folder / "shared_cpu_map").read_text().replace(",", ""), 16)
                return 1024 * kilobytes // sharers.bit_count()
    return 0


def _cgroup_settings(root: Path, version_1: list[str], version_2: list[str]) -> Iterator[list[int]]:
    """Yield the numbers in some files, for each cgroup above this process that sets them."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for level in (Path(group), *Path(group).parents):
                folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
                with suppress(OSError, ValueError):
                    texts = [
                        (folder / f).read_text() for f in (version_1 if controllers else version_2)
                    ]
                    if min(numbers := list(map(int, " ".join(texts).split()))) > 0:
                        yield numbers
