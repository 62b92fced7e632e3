"""Which backend to build llama.cpp for, with which flags, and whether the tools are there."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from scripts.prerequisites import missing_for_cuda, missing_for_vulkan

BACKENDS = ("cpu", "cuda", "rocm", "vulkan")
_FLAGS = {
    "cpu": (),
    "cuda": ("-DGGML_CUDA=ON",),
    "rocm": ("-DGGML_HIP=ON",),
    "vulkan": ("-DGGML_VULKAN=ON",),
}
_TOOLKITS = {
    "cuda": ("nvcc", "CUDA_HOME", "/usr/local/cuda", "the CUDA toolkit"),
    "rocm": ("hipconfig", "ROCM_PATH", "/opt/rocm", "ROCm 6.3 or later with the HIP SDK"),
}
# A path in one of these may supply a missing part in a way that only CMake understands.
_SEARCH_VARIABLES = (
    "CMAKE_ARGS",
    "CMAKE_PREFIX_PATH",
    "CUDAToolkit_ROOT",
    "CUDAFLAGS",
    "CXXFLAGS",
    "LDFLAGS",
)
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_RENDER_NODES = Path("/dev/dri")


class SetupError(Exception):
    """Something that the user can fix. It is printed without a traceback."""


@contextmanager
def exit_without_traceback() -> Iterator[None]:
    """End a script with one line for a `SetupError`, and with status 130 for Ctrl-C."""
    try:
        yield
    except SetupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Toolchain:
    """The backend, CMake flags and hardware that together determine a build."""

    backend: str
    flags: tuple[str, ...]
    # The build is tuned to these processors, and may crash on others.
    hardware: str

    @classmethod
    def for_backend(cls, backend: str) -> "Toolchain":
        if backend == "auto":
            backend = detect_backend()
        if backend not in BACKENDS:
            raise SetupError(f"BACKEND={backend} is unknown. Use auto, {', '.join(BACKENDS)}.")
        flags = ["-DGGML_RPC=ON", *_FLAGS[backend]]
        if backend == "vulkan" and (sdk := os.environ.get("VULKAN_SDK")):
            # The wheel loads this SDK's libvulkan, so the folder belongs in the cache's key.
            flags.append(f"-DVulkan_ROOT={sdk}")
        flags += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        return cls(backend, tuple(flags), " ".join([_cpu(), *gpus(backend)]))

    def environment(self) -> dict[str, str]:
        """The variables to compile under. Raises if a tool is missing."""
        environment = dict(os.environ)
        # ggml takes this to mean a build for unknown hardware, and turns all SIMD off.
        environment.pop("SOURCE_DATE_EPOCH", None)
        _require_compiler("CC", "C", ("cc", "gcc", "clang"))
        compiler = _cxx()
        if self.backend == "vulkan":
            self._require(missing_for_vulkan(compiler))
        if self.backend not in _TOOLKITS:
            return environment
        tool = toolkit(self.backend)
        if tool is None:
            name, variable, _, product = _TOOLKITS[self.backend]
            raise SetupError(
                f"BACKEND={self.backend} needs {name}, which was not found. "
                f"Install {product}, set {variable} to its folder, or use BACKEND=cpu."
            )
        if self.backend == "cuda":
            environment["CUDACXX"] = environment.get("CUDACXX") or tool
            self._require(missing_for_cuda(shlex.split(environment["CUDACXX"]), self.flags))
            return environment
        hip = {"HIPCXX": f"{_output(tool, '-l')}/clang", "HIP_PATH": _output(tool, "-R")}
        return hip | environment

    def _require(self, missing: list[str]) -> None:
        if not missing:
            return
        problem = f"BACKEND={self.backend} needs {', '.join(missing)}."
        hints = [name for name in _SEARCH_VARIABLES if "/" in os.environ.get(name, "")]
        if not hints:
            raise SetupError(f"{problem} Install as docs/install.md shows, or use BACKEND=cpu.")
        say(f"{problem} Going on, since {hints[0]} may say where to look.")


def detect_backend() -> str:
    for backend, (name, _, _, product) in _TOOLKITS.items():
        if not gpus(backend):
            continue
        if toolkit(backend):
            return backend
        say(f"A {backend} GPU is present but {name} is not. Install {product} for {backend}.")
    return "vulkan" if _vulkan_is_ready() else "cpu"


def _vulkan_is_ready() -> bool:
    """Whether there is a Vulkan GPU and all that its build needs. Says what a GPU lacks."""
    if not shutil.which("vulkaninfo"):
        if any(_RENDER_NODES.glob("renderD*")):
            say("To look for a Vulkan GPU, install vulkaninfo (package vulkan-tools).")
        return False
    # The two types that ggml uses unasked. A software device is slower than the CPU backend.
    if not re.search("_TYPE_(DISCRETE|INTEGRATED)_GPU", _output("vulkaninfo", "--summary")):
        for node in _RENDER_NODES.glob("renderD*"):
            if not os.access(node, os.R_OK | os.W_OK):
                say(f"This user cannot open {node}. To use that GPU, join the group that owns it.")
        return False
    if missing := missing_for_vulkan(_cxx()):
        say(f"A Vulkan GPU is present. To use it, install {', '.join(missing)}.")
    return not missing


def gpus(backend: str) -> list[str]:
    """The architectures of this machine's GPUs for a backend."""
    found: list[str] = []
    if backend == "cuda":
        found = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()
    elif backend == "rocm":
        # CPUs are listed too, with version 0.
        for node in _AMD_NODES.glob("*/properties"):
            found += re.findall(r"gfx_target_version ([1-9]\d*)", _read(node))
    return sorted(set(found))


def toolkit(backend: str) -> str | None:
    name, variable, default_home, _ = _TOOLKITS[backend]
    home = Path(os.environ.get(variable, default_home))
    return shutil.which(name) or shutil.which(name, path=home / "bin")


def _cxx() -> list[str]:
    return _require_compiler("CXX", "C++", ("c++", "g++", "clang++"))


def _require_compiler(variable: str, language: str, names: tuple[str, ...]) -> list[str]:
    chosen = shlex.split(os.environ.get(variable, ""))
    candidates = chosen[:1] or names
    found = next(filter(shutil.which, candidates), None)
    if found is None:
        raise SetupError(
            f"No {language} compiler was found (tried {', '.join(candidates)}). Install one: "
            "`apt install build-essential`, `dnf install gcc-c++` or `xcode-select --install`."
        )
    return [found, *chosen[1:]]


def _cpu() -> str:
    features = re.search(r"^(?:flags|Features)\s*:(.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    model = features[1] if features else _output("sysctl", "-n", "machdep.cpu.brand_string")
    return " ".join([platform.system(), platform.machine(), *platform.libc_ver(), model])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _output(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
