import platform
import sys
from pathlib import Path

import pytest

from app.pool.workers.process import WorkerProcess

MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
LIBRARY, VERSION = platform.libc_ver()
# In any other mode, glibc has no need or no means to ask.
needs_advice = pytest.mark.skipif(
    not (MODE.exists() and "[madvise]" in MODE.read_text())
    or LIBRARY != "glibc"
    or tuple(map(int, VERSION.split(".")[:2])) < (2, 35),
    reason="needs glibc 2.35 and transparent huge pages on request",
)
ALLOCATE = """
buffer = bytearray(2**26)
print(any("hg" in line.split() for line in open("/proc/self/smaps") if "VmFlags" in line))
"""


async def output_of(script):
    process = WorkerProcess("model", [sys.executable, "-c", script])
    with process.socket:
        assert await process.wait(30)
    return process.log_since(0)


@needs_advice
@pytest.mark.parametrize(
    ("tunables", "advised"),
    [("", True), ("glibc.malloc.arena_max=4", True), ("glibc.malloc.hugetlb=0", False)],
)
async def test_a_worker_asks_for_huge_pages_unless_told_not_to(monkeypatch, tunables, advised):
    monkeypatch.setenv("GLIBC_TUNABLES", tunables)

    assert await output_of(ALLOCATE) == str(advised)


async def test_a_worker_keeps_the_users_tunables(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.arena_max=4")

    seen = await output_of("import os; print(os.environ['GLIBC_TUNABLES'])")

    assert seen == "glibc.malloc.hugetlb=1:glibc.malloc.arena_max=4"
