"""Tells whether anything else is using the devices, which would make timings meaningless."""

import asyncio
import hashlib
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from app.core.devices import format_size
from app.core.errors import UnavailableError
from app.pool.hardware.devices import Devices

# A card that draws a desktop is never quite idle, and its memory comes and goes.
_BUSY_GPU = 0.25
_MEMORY_DRIFT = 2**29
_LEAST_CPU_SHARE = 0.8
_LOOK_SECONDS = 0.1
# Drivers go on reporting a worker's load and memory for a second or so after it has gone.
_MOST_LOOKS, _QUIET_LOOKS = 50, 3


class BusyError(UnavailableError):
    """Another program is using a device that is to be timed."""


class Quiet:
    """Watches these GPUs, and as many of the CPU's threads as the model would use."""

    def __init__(self, devices: Devices, gpus: Collection[str], threads: int) -> None:
        self._devices = devices
        self._gpus = gpus
        self._threads = threads
        self._used = {gpu.name: gpu.used for gpu in devices.readings()}

    async def require(self) -> None:
        """Wait for a few quiet moments in a row, and raise if they do not come."""
        quiet, problem = 0, None
        for _ in range(_MOST_LOOKS):
            found = await self._look()
            quiet, problem = 0 if found else quiet + 1, found or problem
            if quiet == _QUIET_LOOKS:
                return
        raise BusyError(f"{problem} Stop the other work, and run `corral tune` again.")

    async def _look(self) -> str | None:
        share = await asyncio.to_thread(cpu_share, self._threads)
        await self._devices.sample()
        for gpu in self._devices.readings():
            if gpu.name not in self._gpus:
                continue
            if gpu.utilization and gpu.utilization > _BUSY_GPU:
                return f"{gpu.name} is {gpu.utilization:.0%} busy."
            if (taken := gpu.used - self._used.get(gpu.name, gpu.used)) > _MEMORY_DRIFT:
                return f"{gpu.name} is busy: another program has taken {format_size(taken)}."
        if share < _LEAST_CPU_SHARE:
            return f"The CPU is busy: tuning gets only {share:.0%} of the time that it asks for."
        return None


def cpu_share(threads: int) -> float:
    """The share of the time for which this many threads get to run.

    It is tried, since the kernel's counters show a container all of its host's load.
    """
    # One start for all, or threads that a busy CPU started in turn would each have it to itself.
    block, began = bytes(2**18), time.monotonic()

    def spin(_: int) -> float:
        ran = time.thread_time()
        while time.monotonic() - began < _LOOK_SECONDS:
            hashlib.sha256(block)  # It lets go of the GIL.
        return (time.thread_time() - ran) / (time.monotonic() - began)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(spin, range(threads))) / threads
