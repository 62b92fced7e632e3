"""Which CUDA toolkit suits which card and driver, and the toolkit that NVIDIA publishes on PyPI."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scripts.prerequisites import output

# The release that llama.cpp's own builds use. To move it, also renew PYPI below.
VERSION = "13.5.1"
PACKAGES = f"cuda-toolkit[nvcc,nvvm,crt,cccl,nvml,cudart,cublas]=={VERSION}"
# Where those packages go, below site-packages.
FOLDER = "nvidia/cu13"
# The first driver of each release. Native code needs only that of its major release.
_DRIVERS = {(11, 0): 450, (12, 0): 525, (12, 8): 570, (12, 9): 575, (13, 0): 580}
# "real" is native code, "virtual" is compiled on first use by a driver that is at least as new as
# the toolkit, and a bare number is both.
_COMMON = (
    "50-virtual", "61-virtual", "70-virtual", "75", "80", "86-real", "89-real", "90", "103-real",
    "120a-real", "121a-real",
)  # fmt: skip
_MODULE_VERSION = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class Toolkit:
    """A release of CUDA, and the architectures that it compiles for, such as 89 for 8.9."""

    release: tuple[int, int]
    architectures: tuple[int, ...]

    @classmethod
    def of(cls, nvcc: Sequence[str]) -> "Toolkit | None":
        release = re.search(r"release (\d+)\.(\d+)", output(*nvcc, "--version"))
        known = re.findall(r"sm_(\d+)", output(*nvcc, "--list-gpu-code"))
        if not (release and known):
            return None
        return cls((int(release[1]), int(release[2])), tuple(map(int, known)))

    def __str__(self) -> str:
        return "CUDA {}.{}".format(*self.release)

    def obstacle(self, cards: Sequence[int]) -> str | None:
        """Why its native code would not run on these cards and this driver, and what to do."""
        for card in cards:
            if card not in self.architectures:
                fix = "CUDA 12" if card < min(self.architectures) else "a newer CUDA toolkit"
                return f"{self} cannot compile for compute capability {card / 10}. Install {fix}."
        needed, found = _first_driver((self.release[0], 0)), driver()
        if found and found < needed:
            return (
                f"{self} needs NVIDIA driver {needed} or later, and this machine has {found}. "
                "Update the driver, or install a CUDA toolkit that it supports."
            )
        return None

    def common_architectures(self) -> list[str]:
        """What to compile for when the card is not known."""
        known = set(self.architectures)
        if platform.machine() == "aarch64" and 121 not in known:
            # ggml would choose 120a's kernels for a DGX Spark, which cannot run them.
            known.discard(120)
        return [name for name in _COMMON if int(re.split(r"\D", name)[0]) in known]

    def driver_notice(self) -> str:
        """What a build for other machines needs of them."""
        needed, found = _first_driver(self.release), driver()
        here = f" This machine's driver, {found}, is too old." if found and found < needed else ""
        return f"This build, with {self}, is for NVIDIA driver {needed} or later.{here}"


PYPI = Toolkit((13, 5), (75, 80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121))


def driver() -> int | None:
    """The driver's branch, such as 580. An image's build has no nvidia-smi, but sees /proc."""
    text = output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    if not text and _MODULE_VERSION.exists():
        text = _MODULE_VERSION.read_text()
    version = re.search(r"\b(\d{3,})\.\d", text)
    return int(version[1]) if version else None


def out_of_reach() -> list[str]:
    """The major releases whose code this machine's driver is too old to run."""
    found, majors = driver(), sorted({major for major, _ in _DRIVERS})
    return [f"no CUDA {major}" for major in majors if found and found < _first_driver((major, 0))]


def _first_driver(release: tuple[int, int]) -> int:
    return max((first for since, first in _DRIVERS.items() if since <= release), default=0)


def add_link_names(home: Path) -> None:
    """Make the links that a wheel cannot hold, and that the linker and CMake look for."""
    (home / "lib64").symlink_to("lib")
    for library in list(home.glob("lib/*.so.*")):
        library.with_name(library.name.split(".so.")[0] + ".so").symlink_to(library.name)


def driver_stub(home: Path) -> str:
    """C source with every function of the driver's library. PyPI has no stub to link against."""
    names = set(re.findall(r"\bcu[A-Z]\w+", (home / "include/cuda.h").read_text()))
    return "".join(f"void {name}(void) {{}}\n" for name in sorted(names))
