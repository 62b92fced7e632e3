"""Reads GPUs' memory and load from NVML and amdgpu's sysfs, which needs no GPU context."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from app.core.devices import Device, GpuReading
from app.pool.hardware.host import read_number, read_text

Vendor = Literal["nvidia", "amdgpu"]

# Each level filters what the one before it left. Within a level, the first that is set counts.
_VISIBILITY: dict[Vendor, list[tuple[str, ...]]] = {
    "nvidia": [("CUDA_VISIBLE_DEVICES",)],
    "amdgpu": [("ROCR_VISIBLE_DEVICES",), ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")],
}
_HEAPS: tuple[str, ...] = ("vram", "gtt")
_PCI_ID = re.compile(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


@dataclass(frozen=True)
class Sensor:
    """One GPU as its vendor's driver lists it, with the function that reads it."""

    vendor: Vendor
    # Its place among the vendor's GPUs, in PCI order.
    index: int
    pci_id: str
    uuid: str
    # It takes the name to report, and gives None if the driver does not answer.
    read: Callable[[str], GpuReading | None]
    # If it is integrated, the memory that the firmware keeps from the host for it.
    carve_out: int = 0


def find_sensors(devices: Sequence[Device], sysfs: Path) -> dict[str, Sensor]:
    """Sensors by ggml's device name. A GPU that this build cannot use is named by its vendor."""
    names = {_pci_id(device.pci_id): device.name for device in reversed(devices) if device.pci_id}
    integrated = {
        _pci_id(d.pci_id): d.backend for d in reversed(devices) if d.pci_id and d.type == "igpu"
    }
    found: dict[str, Sensor] = {}
    for sensors in (_nvidia_sensors(), _amd_sensors(sysfs, integrated)):
        # The vendor's runtime has already applied the visibility variables to what ggml lists.
        listed = {names[sensor.pci_id]: sensor for sensor in sensors if sensor.pci_id in names}
        found |= listed or {f"{s.vendor}{s.index}": s for s in _visible(sensors)}
    return found


def _pci_id(text: str) -> str:
    """NVML writes an eight-digit domain in capitals, and everyone else four in lower case."""
    match = _PCI_ID.match(text.lower())
    return f"{int(match[1], 16):04x}:{match[2]}" if match else text


def _visible(sensors: list[Sensor]) -> list[Sensor]:
    for variables in _VISIBILITY[sensors[0].vendor] if sensors else ():
        values = [os.environ[name] for name in variables if name in os.environ]
        if values:
            sensors = _select(sensors, values[0])
    return sensors


def _select(sensors: list[Sensor], choice: str) -> list[Sensor]:
    """`choice` lists indices or UUID prefixes. As in CUDA, it ends at the first invalid one."""
    selected: list[Sensor] = []
    for entry in map(str.strip, choice.split(",")):
        matches = [
            sensor
            for index, sensor in enumerate(sensors)
            if entry == str(index) or (entry.startswith("GPU-") and sensor.uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        selected += matches
    return selected


def _nvidia_sensors() -> list[Sensor]:
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    sensors = []
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            pci_id = _pci_id(pynvml.nvmlDeviceGetPciInfo(handle).busId)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
        except pynvml.NVMLError:
            continue
        sensors.append(Sensor("nvidia", index, pci_id, uuid, partial(_read_nvidia, handle)))
    return sensors


def _read_nvidia(handle: object, name: str) -> GpuReading | None:
    import pynvml

    def query(function: Callable[..., Any], *arguments: int) -> Any:
        try:
            return function(handle, *arguments)
        except pynvml.NVMLError:
            return None

    memory = query(pynvml.nvmlDeviceGetMemoryInfo)
    if memory is None:
        return None
    rates = query(pynvml.nvmlDeviceGetUtilizationRates)
    return GpuReading(
        name,
        used=memory.total - memory.free,
        total=memory.total,
        utilization=rates.gpu / 100 if rates else None,
        temperature=query(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        power=_scaled(query(pynvml.nvmlDeviceGetPowerUsage), 1000),
    )


def _amd_sensors(sysfs: Path, integrated: dict[str, str]) -> list[Sensor]:
    """`integrated` has the backend of each integrated GPU, by PCI id."""
    files = sysfs.glob("class/drm/card*/device/mem_info_vram_total")
    # A card's `device` links to a folder named for its PCI id.
    folders = sorted({file.parent.resolve() for file in files}, key=lambda folder: folder.name)
    sensors = []
    for index, folder in enumerate(folders):
        vram, gtt = (read_number(folder / f"mem_info_{heap}_total") or 0 for heap in _HEAPS)
        # An integrated GPU's VRAM is a carve-out, and its GTT is host memory.
        heaps = _HEAPS if folder.name in integrated else ("vram",)
        if integrated.get(folder.name) == "ROCm":
            # Vulkan fills both. For ROCm, the kernel allocates only from the larger.
            heaps = ("gtt",) if vram < gtt else ("vram",)
        uuid, read = f"GPU-{read_text(folder / 'unique_id')}", partial(_read_amd, folder, heaps)
        sensors.append(Sensor("amdgpu", index, folder.name, uuid, read, vram * ("vram" in heaps)))
    return sensors


def _read_amd(folder: Path, heaps: Sequence[str], name: str) -> GpuReading | None:
    used = total = 0
    for heap in heaps:
        heap_used = read_number(folder / f"mem_info_{heap}_used")
        heap_total = read_number(folder / f"mem_info_{heap}_total")
        if heap_used is None or heap_total is None:
            return None
        used, total = used + heap_used, total + heap_total

    def monitor(*names: str) -> int | None:
        values = (read_number(file) for name in names for file in folder.glob(f"hwmon/*/{name}"))
        return next((value for value in values if value is not None), None)

    return GpuReading(
        name,
        used,
        total,
        utilization=_scaled(read_number(folder / "gpu_busy_percent"), 100),
        temperature=_scaled(monitor("temp1_input"), 1000),
        power=_scaled(monitor("power1_average", "power1_input"), 1_000_000),
    )


def _scaled(value: int | None, units: int) -> float | None:
    return None if value is None else value / units
