import mmap
import os
from types import SimpleNamespace

import pytest

from app.pool.hardware import host
from tests.fakes.sysfs import GIB, write_files

V2 = "0::/pod/app"
V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n0::/"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores with two threads each, and 40 of 64 GiB available."""
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    memory = SimpleNamespace(total=64 * GIB, available=40 * GIB)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: memory)
    topology = {f"cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    write_files(tmp_path / "devices/system/cpu", topology)

    def in_cgroup(membership, files):
        write_files(tmp_path, {"membership": membership})
        write_files(tmp_path / "fs/cgroup", files)
        return tmp_path, tmp_path / "membership"

    return in_cgroup


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 8),
        (V2, {"pod/app/cpu.max": "max 100000"}, 8),
        (V2, {"pod/app/cpu.max": "350000 100000"}, 3),
        (V2, {"pod/app/cpu.max": "50000 100000"}, 1),
        (V2, {"pod/app/cpu.max": "600000 100000", "pod/cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": 500000, "cpu/cpu.cfs_period_us": 100000}, 5),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_cores_follow_the_quota(machine, membership, files, cores):
    assert host.usable_cores(*machine(membership, files)) == cores


def test_a_system_with_no_affinity_mask_gives_its_physical_cores(machine, monkeypatch):
    monkeypatch.delattr(host.os, "sched_getaffinity")
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 12 if logical else 6)
    assert host.usable_cores(*machine("", {})) == 6


def test_cores_follow_the_affinity_mask(machine, monkeypatch):
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: {0, 8, 1})
    assert host.usable_cores(*machine("", {})) == 2


@pytest.mark.parametrize(
    ("mask", "quota", "cores"),
    [
        (range(32), "max", (8, 24, 32)),
        (range(12, 20), "max", (2, 6, 8)),
        (range(16, 32), "max", (16, 16, 16)),
        (range(32), "1200000", (8, 12, 12)),
        (range(32), "400000", (4, 4, 4)),
    ],
)
def test_intels_efficiency_cores_are_left_out(machine, monkeypatch, tmp_path, mask, quota, cores):
    """An i9-14900K: 8 cores of two threads, and then 16 efficiency cores."""
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(mask))
    siblings = [f"{n & ~1}-{n | 1}" if n < 16 else n for n in range(32)]
    topology = {f"cpu{n}/topology/thread_siblings_list": each for n, each in enumerate(siblings)}
    write_files(tmp_path / "devices/system/cpu", topology)
    write_files(tmp_path / "devices", {"cpu_core/cpus": "0-15", "cpu_atom/cpus": "16-30,31"})
    paths = machine(V2, {"pod/app/cpu.max": f"{quota} 100000"})
    assert host.count_cores(*paths) == cores
    assert host.usable_cores(*paths) == cores[0]


@pytest.mark.parametrize(
    ("capacities", "cores"),
    [
        ([414] * 4 + [1024] * 4, 4),
        ([325] * 4 + [870] * 3 + [1024], 4),
        ([718] * 10 + [1024] * 10, 20),
        ([414] * 4, 4),
    ],
)
def test_arms_little_cores_are_left_out(machine, monkeypatch, tmp_path, capacities, cores):
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(len(capacities))))
    for cpu, capacity in enumerate(capacities):
        files = {"cpu_capacity": capacity, "topology/thread_siblings_list": cpu}
        write_files(tmp_path / f"devices/system/cpu/cpu{cpu}", files)
    assert host.usable_cores(*machine("", {})) == cores


V2_LIMIT = {"pod/app/memory.max": 8 * GIB, "pod/app/memory.current": 5 * GIB}
V1_LIMIT = {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.usage_in_bytes": 5 * GIB}


@pytest.mark.parametrize(
    ("membership", "files", "total", "free"),
    [
        ("", {}, 64, 40),
        (V2, {"pod/app/memory.max": "max", "pod/app/memory.current": GIB}, 64, 40),
        (V2, V2_LIMIT, 8, 3),
        (V2, V2_LIMIT | {"pod/app/memory.stat": f"active_file {GIB}\ninactive_file {GIB}"}, 8, 5),
        (V2, V2_LIMIT | {"pod/memory.max": 16 * GIB, "pod/memory.current": 15 * GIB}, 8, 1),
        (V1, V1_LIMIT | {"memory/memory.stat": f"cache 7\ntotal_inactive_file {GIB}"}, 8, 4),
        (V1, V1_LIMIT | {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64, 40),
    ],
)
def test_memory_follows_the_tightest_limit(machine, membership, files, total, free):
    assert host.host_memory(*machine(membership, files)) == (total * GIB, free * GIB)


def test_mapped_weights_are_those_that_no_private_memory_accounts_for(tmp_path):
    size, me = 64 * 2**20, [os.getpid()]
    (tmp_path / "weights").write_bytes(bytes(size))
    usage = host.psutil.Process().memory_info()
    private = usage.rss - usage.shared
    with (
        (tmp_path / "weights").open("rb") as file,
        mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ),
    ):
        assert host.mapped_weights(private + size, me) == pytest.approx(size, 0.1)
        # As after repacking, when the mapping is no longer read.
        assert host.mapped_weights(private // 2, me) == 0
    assert host.mapped_weights(size, []) == 0


def test_a_throttling_limit_counts_too(machine):
    files = {"pod/memory.max": "max", "pod/memory.high": 8 * GIB, "pod/memory.current": GIB}
    assert host.host_memory(*machine(V2, files)) == (8 * GIB, 7 * GIB)
