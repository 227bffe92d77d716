"""The cores, memory and file descriptors that this process may use, which a container caps below the machine's."""

import contextlib
import ctypes
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

# macOS refuses a higher limit than this, whatever its hard limit says.
_MAX_FILES_ON_MACOS = 10_240
# These are the numbers of the options in glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the number of cores that the CPU affinity and the cgroup quotas allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu", root):
        quota = _words(group / "cpu.max")
        if not quota:
            quota = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            # The quota is rounded down, since a throttled thread stalls the whole step.
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def numa_nodes(root: Path = Path("/")) -> dict[int, list[int]]:
    """Returns the CPUs of each NUMA node that the affinity allows. Outside Linux there are none."""
    nodes = {}
    for folder in root.glob("sys/devices/system/node/node[0-9]*"):
        cpus = {int(path.name.removeprefix("cpu")) for path in folder.glob("cpu[0-9]*")}
        if allowed_cpus := cpus & os.sched_getaffinity(0):
            nodes[int(folder.name.removeprefix("node"))] = sorted(allowed_cpus)
    return dict(sorted(nodes.items()))


def usable_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that can still be allocated. The page cache counts as free, since the system reclaims it."""
    free = int(psutil.virtual_memory().available)
    for group in _cgroups("memory", root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            used = int(stat.get("anon") or stat.get("total_rss") or 0) + int(stat.get("shmem") or 0)
            free = min(free, int(limit[0]) - used)
    return max(free, 0)


def allow_many_connections() -> None:
    """Raises the limit on open files. Each stream takes one, and the usual soft limit is 1,024, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, _MAX_FILES_ON_MACOS):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, soft), hard))
            return


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton"


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yields this process's cgroups and their ancestors, in v1 and v2, since any of them can set a limit."""
    for entry in _words(root / "proc/self/cgroup"):
        _, _, rest = entry.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def return_freed_memory() -> None:
    """Has glibc give freed memory back to the system, which it otherwise keeps. Other C libraries lack the call."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Has glibc keep up to 64 MiB that is freed. Each step would otherwise fault its activations' pages in again."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def map_large_allocations() -> None:
    """Has glibc give each large buffer back when it is freed. It would otherwise keep those of up to 32 MiB."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 512 << 10)
