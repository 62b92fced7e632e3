"""Which backend to build llama.cpp for, with which flags, and whether the tools are there."""

import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from scripts import cuda, machine
from scripts.prerequisites import (
    compiles_cuda,
    compiles_every_arm_kernel,
    missing_for_cuda,
    missing_for_rocm,
    missing_for_vulkan,
    output,
)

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
# The CMake variable that says which cards to compile for, and a pattern for all its spellings.
_TARGETS = {
    "cuda": ("CMAKE_CUDA_ARCHITECTURES", "CUDA_ARCHITECTURES"),
    "rocm": ("GPU_TARGETS", "GPU_TARGETS|HIP_ARCHITECTURES"),
}
_COMMON_AMD_TARGETS = (
    "gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151",
    "gfx1200", "gfx1201",
)  # fmt: skip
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
    # Out of the repr, which names the build in the cache. The flags already tell.
    portable: bool = field(default=False, repr=False)

    @classmethod
    def for_backend(cls, backend: str) -> "Toolchain":
        """A build for this machine's processor and cards."""
        if backend == "auto":
            backend = detect_backend()
        if backend not in BACKENDS:
            raise SetupError(f"BACKEND={backend} is unknown. Use auto, {', '.join(BACKENDS)}.")
        found = machine.gpus(backend)
        targets, hardware = found, [machine.cpu(), *found]
        if backend == "cuda":
            # Native code only: an older driver than the toolkit's cannot compile its virtual code.
            targets = [f"{name}-real" for name in found]
            # The driver is checked only for a compile, so an old one must miss a newer one's build.
            hardware += cuda.out_of_reach()
        return cls(backend, _flags(backend, targets), " ".join(hardware))

    @classmethod
    def for_other_machines(cls, backend: str) -> "Toolchain":
        """A build for every processor of this machine's type, and for the common cards."""
        if backend not in BACKENDS:
            raise SetupError(f"A wheel has no BACKEND={backend}. Use {', '.join(BACKENDS)}.")
        if platform.system() != "Linux":
            raise SetupError("Wheels for other machines are built only on Linux.")
        hardware = [platform.machine(), *platform.libc_ver()]
        targets: Sequence[str] = _COMMON_AMD_TARGETS
        if backend == "cuda":
            kit = _named_toolkit() or cuda.PYPI
            say(kit.driver_notice())
            targets = kit.common_architectures()
            hardware += [str(kit), os.environ.get("CUDACXX", "")]
        flags = ("-DGGML_NATIVE=OFF", "-DGGML_BACKEND_DL=ON", _cpu_kernels())
        return cls(backend, flags + _flags(backend, targets), " ".join(hardware), portable=True)

    def fetches_cuda(self) -> bool:
        """Whether to compile with PyPI's toolkit. Raises if no toolkit suits this machine."""
        if self.backend != "cuda" or os.environ.get("CUDACXX"):
            return False
        if self.portable:
            return True
        if obstacle := _cuda_obstacle():
            raise SetupError(f"{obstacle} Or use BACKEND=vulkan.")
        if not (nvcc := toolkit("cuda")):
            if not (machine.gpus("cuda") or _names_targets("cuda")):
                raise SetupError(
                    "nvidia-smi lists no GPU to compile for. Check the driver, or name one, as in "
                    "CMAKE_ARGS=-DCMAKE_CUDA_ARCHITECTURES=89-real."
                )
            return True
        if cuda.PYPI.obstacle(_cards()) or not (fault := self._fault_of(nvcc)):
            return False
        say(f"Passing over {nvcc}, since {fault}.")
        return True

    def environment(self, fetched_cuda: Path | None = None) -> dict[str, str]:
        """The variables to compile under. Raises if a tool is missing."""
        environment = dict(os.environ)
        # ggml takes this to mean a build for unknown hardware, and turns all SIMD off.
        environment.pop("SOURCE_DATE_EPOCH", None)
        c_compiler()
        compiler = _cxx()
        if self.backend == "vulkan":
            self._require(missing_for_vulkan(compiler))
        if self.backend not in _TOOLKITS:
            return environment
        environment.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(machine.compile_jobs()))
        if fetched_cuda:
            if len(compiler) == 1 and (environment.get("CXX") or not shutil.which("gcc")):
                # nvcc would otherwise run `gcc`.
                environment.setdefault("CUDAHOSTCXX", compiler[0])
            return environment | {
                "CUDACXX": str(fetched_cuda / "bin/nvcc"),
                "CUDAToolkit_ROOT": str(fetched_cuda),
                "CORRAL_FETCHED_CUDA": str(fetched_cuda),
            }
        if self.backend == "cuda":
            environment["CUDACXX"] = environment.get("CUDACXX") or self._tool()
            self._require(missing_for_cuda(shlex.split(environment["CUDACXX"]), self.flags))
            return environment
        hipconfig = self._tool()
        self._require(missing_for_rocm(hipconfig, compiler))
        hip = {"HIPCXX": f"{output(hipconfig, '-l')}/clang", "HIP_PATH": output(hipconfig, "-R")}
        return hip | environment

    def _tool(self) -> str:
        if tool := toolkit(self.backend):
            return tool
        name, variable, _, product = _TOOLKITS[self.backend]
        raise SetupError(
            f"BACKEND={self.backend} needs {name}, which was not found. "
            f"Install {product}, set {variable} to its folder, or use BACKEND=cpu."
        )

    def _fault_of(self, nvcc: str) -> str | None:
        if (kit := cuda.Toolkit.of([nvcc])) and kit.obstacle(_cards()):
            return f"{kit} does not suit this card and driver"
        if _search_hint():
            return None
        if missing := missing_for_cuda([nvcc], self.flags):
            return f"it lacks {', '.join(missing)}"
        if not (os.environ.get("CUDAHOSTCXX") or compiles_cuda([nvcc])):
            return "it does not work with this machine's C++ compiler"
        return None

    def _require(self, missing: list[str]) -> None:
        if not missing:
            return
        problem = f"BACKEND={self.backend} needs {', '.join(missing)}."
        if not (hint := _search_hint()):
            raise SetupError(f"{problem} Install as docs/install.md shows, or use BACKEND=cpu.")
        say(f"{problem} Going on, since {hint} may say where to look.")


def _flags(backend: str, targets: Sequence[str]) -> tuple[str, ...]:
    flags = ["-DGGML_RPC=ON", *_FLAGS[backend]]
    if backend == "vulkan" and (sdk := os.environ.get("VULKAN_SDK")):
        # The wheel loads this SDK's libvulkan, so the folder belongs in the cache's key.
        flags.append(f"-DVulkan_ROOT={sdk}")
    if backend in _TARGETS and targets and not _names_targets(backend):
        flags.append(f"-D{_TARGETS[backend][0]}={';'.join(targets)}")
    return (*flags, *shlex.split(os.environ.get("CMAKE_ARGS", "")))


def _names_targets(backend: str) -> bool:
    return bool(re.search(_TARGETS[backend][1], os.environ.get("CMAKE_ARGS", "")))


def _search_hint() -> str | None:
    return next((name for name in _SEARCH_VARIABLES if "/" in os.environ.get(name, "")), None)


def _cpu_kernels() -> str:
    if platform.machine() == "aarch64" and not compiles_every_arm_kernel(_cxx()):
        say("This compiler is older than GCC 14, so the CPU kernels are only those for Armv8.2.")
        return "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16"
    return "-DGGML_CPU_ALL_VARIANTS=ON"


def detect_backend() -> str:
    """The best backend that can be built. Says why each GPU's own backend was passed over."""
    passed_over = False
    for backend, vendor, obstacle_of in (
        ("cuda", "NVIDIA", _cuda_obstacle),
        ("rocm", "AMD", _rocm_obstacle),
    ):
        if machine.gpus(backend):
            if not (obstacle := obstacle_of()):
                return backend
        elif backend == "cuda" and machine.has_nvidia_card():
            obstacle = "nvidia-smi does not list it. Install a current NVIDIA driver, and reboot."
        else:
            continue
        say(f"An {vendor} GPU is present, but {obstacle}")
        passed_over = True
    backend = "vulkan" if _vulkan_is_ready(has_gpu=passed_over) else "cpu"
    if passed_over:
        say("Using Vulkan instead." if backend == "vulkan" else "Models will run on the CPU.")
    return backend


def _cuda_obstacle() -> str | None:
    """Why neither this machine's toolkit nor PyPI's can build for its cards."""
    cards = _cards()
    if kit := _named_toolkit():
        return kit.obstacle(cards)
    if nvcc := toolkit("cuda"):
        kit = cuda.Toolkit.of([nvcc])
        if not (kit and kit.obstacle(cards)):
            return None
    return cuda.PYPI.obstacle(cards)


def _named_toolkit() -> cuda.Toolkit | None:
    if not (nvcc := os.environ.get("CUDACXX")):
        return None
    if not (kit := cuda.Toolkit.of(shlex.split(nvcc))):
        raise SetupError(f"CUDACXX={nvcc} is not a working nvcc. Correct it, or unset it.")
    return kit


def _cards() -> list[int]:
    """The architectures that the toolkit must know. Those that the user names are their affair."""
    return [] if _names_targets("cuda") else [int(name) for name in machine.gpus("cuda")]


def _rocm_obstacle() -> str | None:
    if not (hipconfig := toolkit("rocm")):
        return f"hipconfig was not found. To use ROCm, install {_TOOLKITS['rocm'][3]}."
    if not _search_hint() and (missing := missing_for_rocm(hipconfig, _cxx())):
        return f"its ROCm build needs {', '.join(missing)}."
    return None


def _vulkan_is_ready(*, has_gpu: bool) -> bool:
    """Whether there is a Vulkan GPU and all that its build needs. Says what a GPU lacks."""
    if not shutil.which("vulkaninfo"):
        if has_gpu or any(_RENDER_NODES.glob("renderD*")):
            say("To use a GPU through Vulkan, install vulkan-tools and what docs/install.md lists.")
        return False
    # The two types that ggml uses unasked. A software device is slower than the CPU backend.
    if not re.search("_TYPE_(DISCRETE|INTEGRATED)_GPU", output("vulkaninfo", "--summary")):
        for node in _RENDER_NODES.glob("renderD*"):
            if not os.access(node, os.R_OK | os.W_OK):
                say(f"This user cannot open {node}. To use that GPU, join the group that owns it.")
        return False
    if missing := missing_for_vulkan(_cxx()):
        say(f"A Vulkan GPU is present. To use it, install {', '.join(missing)}.")
    return not missing


def toolkit(backend: str) -> str | None:
    name, variable, default_home, _ = _TOOLKITS[backend]
    home = Path(os.environ.get(variable, default_home))
    return shutil.which(name) or shutil.which(name, path=home / "bin")


def c_compiler() -> list[str]:
    return _require_compiler("CC", "C", ("cc", "gcc", "clang"))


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
