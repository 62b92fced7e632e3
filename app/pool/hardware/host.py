"""The cores and memory that this process may really use."""

import ctypes
import math
import os
import platform
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_SYSFS = Path("/sys")
_MEMBERSHIP = Path("/proc/self/cgroup")
# The limit, the usage and the page-cache counters' prefix in cgroup v2, then in v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    # Past this one the kernel throttles instead of killing, which is no better.
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_STATUS_SIZE = re.compile(r"^(\w+):\s*(\d+) kB$", re.MULTILINE)
_ATOMS = ("cpu_atom", "cpu_lowpower")
# Of the fastest core's. It is meant to keep Arm's middle cores, and leave out its little ones.
_BIG_CORE_CAPACITY = 0.6


class HostMemory(NamedTuple):
    """The bytes of host memory that this process has, within its cgroups' limits."""

    total: int
    free: int


class Cores(NamedTuple):
    """The processors that this process has, within its affinity mask and its cgroups' quota."""

    # Physical cores, without the efficiency cores of a processor that has both kinds.
    fast: int
    physical: int
    logical: int


def usable_cores(sysfs: Path = _SYSFS, membership: Path = _MEMBERSHIP) -> int:
    """How many threads llama.cpp should get. They work in lockstep, at the slowest one's pace."""
    return count_cores(sysfs, membership).fast


def count_cores(sysfs: Path = _SYSFS, membership: Path = _MEMBERSHIP) -> Cores:
    if not hasattr(os, "sched_getaffinity"):  # macOS has neither a mask nor a quota.
        physical = psutil.cpu_count(logical=False) or 1
        logical = psutil.cpu_count(logical=True) or physical
        return Cores(_apple_performance_cores() or physical, physical, logical)
    cpus = os.sched_getaffinity(0)
    folders = {cpu: sysfs / f"devices/system/cpu/cpu{cpu}" for cpu in cpus}
    core_of = {
        cpu: read_text(folder / "topology/thread_siblings_list") or str(cpu)
        for cpu, folder in folders.items()
    }
    # Arm ranks its cores by capacity. Intel lists its efficiency cores under their counters' name.
    capacity = {cpu: read_number(folder / "cpu_capacity") or 0 for cpu, folder in folders.items()}
    least = _BIG_CORE_CAPACITY * max(capacity.values())
    big = {cpu for cpu in cpus if capacity[cpu] >= least}
    efficient = {cpu for name in _ATOMS for cpu in _cpu_list(sysfs / f"devices/{name}/cpus")}
    fast = {core_of[cpu] for cpu in big - efficient or big}
    quota = min(map(_cpu_quota, _cgroups("cpu", sysfs, membership)), default=math.inf)
    counts = len(fast), len(set(core_of.values())), len(cpus)
    return Cores(*(max(1, math.floor(min(count, quota))) for count in counts))


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", read_text(Path("/proc/cpuinfo")))
    return name[1] if name else platform.processor() or platform.machine()


def host_memory(sysfs: Path = _SYSFS, membership: Path = _MEMBERSHIP) -> HostMemory:
    """Page cache counts as free, since the kernel gives it up on demand."""
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for group in _cgroups("memory", sysfs, membership):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            if (limit := read_number(group / limit_file)) is not None:
                used = (read_number(group / usage_file) or 0) - _page_cache(group, prefix)
                total, free = min(total, limit), min(free, limit - max(used, 0))
    return HostMemory(total, max(free, 0))


def mapped_weights(held: int, workers: Iterable[int]) -> int:
    """How much of these workers' `held` bytes is page cache, which the kernel counts as free."""
    sizes: Counter[str] = Counter()
    for pid in workers:
        for name, size in _STATUS_SIZE.findall(read_text(Path(f"/proc/{pid}/status"))):
            sizes[name] += int(size) * 1024
    # Not every mapped page is needed: weights that were repacked leave their originals behind.
    needed = held - (sizes["VmRSS"] - sizes["RssFile"])
    return max(min(needed, sizes["RssFile"]) - sizes["VmLck"], 0)


def read_text(path: Path) -> str:
    """The text is empty if the file is missing, or if its driver refuses the read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.isdigit() else None


def _cpu_list(path: Path) -> Iterator[int]:
    """Reads the kernel's notation, such as "0-3,8"."""
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", read_text(path)):
        yield from range(int(first), int(last or first) + 1)


def _apple_performance_cores() -> int:
    count, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    if sysctl := getattr(ctypes.CDLL(None), "sysctlbyname", None):
        name = b"hw.perflevel0.physicalcpu"
        sysctl(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


def _cgroups(controller: str, sysfs: Path, membership: Path) -> Iterator[Path]:
    """The process's group and every ancestor: each one's limit applies."""
    for line in read_text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = sysfs / "fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _cpu_quota(group: Path) -> float:
    quota, _, period = read_text(group / "cpu.max").partition(" ")
    if not quota:
        quota = read_text(group / "cpu.cfs_quota_us")
        period = read_text(group / "cpu.cfs_period_us")
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else math.inf


def _page_cache(group: Path, prefix: str) -> int:
    counters = dict(line.split()[:2] for line in read_text(group / "memory.stat").splitlines())
    return sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
