"""This machine's cards, processor and memory, as a build needs to know them."""

import os
import platform
import re
from pathlib import Path

from scripts.prerequisites import output

# One compile of a GPU kernel can take this much memory.
_BYTES_PER_JOB = 2 * 2**30
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _AMD, _INTEL = "0x10de", "0x1002", "0x8086"
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def gpus(backend: str) -> list[str]:
    """The architectures of this machine's GPUs for a backend, such as 89 or gfx1100."""
    found: list[str] = []
    if backend == "cuda":
        listed = output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        found = ["".join(parts) for parts in re.findall(r"^(\d+)\.(\d)\b", listed, re.MULTILINE)]
    elif backend == "rocm":
        # CPUs are listed too, with version 0.
        for node in _AMD_NODES.glob("*/properties"):
            versions = re.findall(r"gfx_target_version ([1-9]\d*)(\d\d)(\d\d)", _read(node))
            # With this, ROCm takes the card for another, and loads only that one's code.
            posing = re.findall(r"(\d+)\.(\d+)\.(\d+)", os.getenv("HSA_OVERRIDE_GFX_VERSION", ""))
            for parts in (posing or versions) if versions else ():
                found.append("gfx{}{:x}{:x}".format(*map(int, parts)))
    return sorted(set(found))


def has_nvidia_card() -> bool:
    """Whether one is plugged in, whatever the state of its driver."""
    return any(card.startswith(_NVIDIA) for card in _plugged_in())


def cards() -> set[str]:
    """A word for each kind of GPU here. Under WSL2, only its driver tells of a card."""
    return {*_plugged_in(), *gpus("cuda")}


def _plugged_in() -> list[str]:
    """The ids of the GPUs on the PCI bus, as VENDOR:DEVICE. Class 3 is display devices."""
    return [
        f"{vendor}:{_read(device / 'device').strip()}"
        for device in _PCI_DEVICES.glob("*")
        if (vendor := _read(device / "vendor").strip()) in (_NVIDIA, _AMD, _INTEL)
        and _read(device / "class").startswith("0x03")
    ]


def cpu() -> str:
    """All that decides whether code which is tuned to this processor runs on another."""
    features = re.search(r"^(?:flags|Features)\s*:(.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    model = features[1] if features else output("sysctl", "-n", "machdep.cpu.brand_string")
    return " ".join([platform.system(), platform.machine(), *platform.libc_ver(), model])


def compile_jobs() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(os.cpu_count() or 1, memory // _BYTES_PER_JOB))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
