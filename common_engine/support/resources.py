"""The cores, memory and descriptors that this process may really use, which a container caps below the machine's."""

import contextlib
import ctypes
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_MOST_FILES_ON_MACOS = 10_240  # whatever its hard limit says
_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu", root):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            # Rounded down, since a throttled thread stalls the whole step.
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be taken. Cached files count as free, since the system gives them up."""
    free = int(psutil.virtual_memory().available)
    for group in _cgroups("memory", root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            taken = int(stat.get("anon") or stat.get("total_rss") or 0) + int(stat.get("shmem") or 0)
            free = min(free, int(limit[0]) - taken)
    return max(free, 0)


def allow_many_connections() -> None:
    """Each stream takes a descriptor, and the usual soft limit is 1,024, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, _MOST_FILES_ON_MACOS):
        with contextlib.suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, soft), hard))
    return None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton"


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, in cgroup v1 and v2. Any of them can set a limit."""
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
    """glibc keeps freed memory until it is asked for it. Other C libraries have no such function."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def map_large_allocations() -> None:
    """Has glibc give each large buffer back when it is freed. It would otherwise keep those of up to 32 MiB."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 512 << 10)
