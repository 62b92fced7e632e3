"""Devices as ggml names them, and arithmetic on amounts of memory by device."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

from app.core.loading import MemoryKind, MemoryUse

HOST = "CPU"

DeviceType = Literal["cpu", "gpu", "igpu", "accelerator"]
# Bytes by device name.
Memory = Mapping[str, int]

_RPC_NAME = re.compile(r"RPC(\d+)(\.\d+)?")
_CARD_NAME = re.compile(r"(CUDA|ROCm)(\d+)")


class Device(Struct, frozen=True):
    """The CPU, a GPU, or a device of an RPC server, as ggml lists it."""

    index: int
    name: str
    description: str
    type: DeviceType
    backend: str
    total_bytes: int
    free_bytes: int
    pci_id: str | None = None

    @property
    def is_gpu(self) -> bool:
        return self.type in ("gpu", "igpu")

    def reading(self, held: int = 0) -> "GpuReading":
        """`held` is memory in use that `free_bytes` does not show."""
        used = self.total_bytes - self.free_bytes + held
        return GpuReading(self.name, min(used, self.total_bytes), self.total_bytes)


class GpuReading(Struct, frozen=True):
    """What a GPU's driver reports now: bytes, a fraction from 0 to 1, degrees Celsius and watts."""

    name: str
    used: int
    total: int
    utilization: float | None = None
    temperature: float | None = None
    power: float | None = None


class BuildInfo(Struct, frozen=True):
    """The version of llama.cpp that is installed, and the backends that it was built with."""

    llama_cpp: str
    backends: tuple[str, ...]


def rpc_device_name(server: int, device: int = 0) -> str:
    """The name follows `rpc_servers`, because ggml's own numbers shift when a server is down."""
    return f"RPC{server}.{device}" if device else f"RPC{server}"


def rpc_server_of(device_name: str) -> int | None:
    match = _RPC_NAME.fullmatch(device_name)
    return int(match[1]) if match else None


def is_remote(device_name: str) -> bool:
    return rpc_server_of(device_name) is not None


def card_of(device_name: str) -> tuple[str, int] | None:
    """The backend and index of a CUDA or ROCm card. One body of code drives both."""
    match = _CARD_NAME.fullmatch(device_name)
    return (match[1], int(match[2])) if match else None


def is_later_card(device_name: str) -> bool:
    """Whether it is such a card and not the first. A process aborts if it opens a full one."""
    card = card_of(device_name)
    return bool(card and card[1])


def merge_memory(uses: Iterable[MemoryUse]) -> tuple[MemoryUse, ...]:
    """One entry for each device and kind that has any bytes."""
    sizes: Counter[tuple[str, MemoryKind]] = Counter()
    for use in uses:
        sizes[use.device, use.kind] += use.bytes
    return tuple(MemoryUse(*key, size) for key, size in sorted(sizes.items()) if size)


def bytes_by_device(uses: Iterable[MemoryUse]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for use in uses:
        sizes[use.device] += use.bytes
    return sizes


def total(memories: Iterable[Memory]) -> Counter[str]:
    summed: Counter[str] = Counter()
    for memory in memories:
        summed.update(memory)
    return summed


def shortfall(need: Memory, room: Memory) -> Counter[str]:
    """How much of `need` does not fit in `room`, on each device that is short."""
    return Counter(need) - Counter(room)


def format_size(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
