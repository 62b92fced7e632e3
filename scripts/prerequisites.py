"""Checks for the headers and libraries that a GPU build needs, by compiling small programs.

Without this a build would stop many minutes in, with an error that names no package.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# The release that added VK_EXT_layer_settings, which ggml uses unconditionally.
_VULKAN_PATCH = 272
_RECENT_VULKAN = f"""
#include <vulkan/vulkan_core.h>
static_assert(VK_HEADER_VERSION >= {_VULKAN_PATCH}, "too old");
"""


@dataclass(frozen=True)
class _Part:
    """A header or library. It is present if `source` compiles and links with `libraries`."""

    name: str
    package: str
    source: str = ""
    libraries: tuple[str, ...] = ()


def missing_for_cuda(nvcc: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Each part that nvcc cannot find, with the package from NVIDIA's repository that has it."""
    parts = [
        _Part("cuBLAS", "libcublas-dev", _has("cublas_v2.h"), ("-lcublas", "-lcublasLt")),
        _Part("nvml.h", "cuda-nvml-dev", _has("nvml.h")),
    ]
    if not any("GGML_CUDA_NO_VMM" in flag for flag in flags):
        parts.append(_Part("libcuda.so", "cuda-driver-dev", libraries=("-lcuda",)))
    return _missing(nvcc, parts)


def compiles_cuda(nvcc: Sequence[str]) -> bool:
    """Whether nvcc works at all. An old one refuses a new GCC, and a new glibc's headers."""
    return _links([*nvcc, "-x", "cu"])


def missing_for_rocm(hipconfig: str, compiler: Sequence[str]) -> list[str]:
    """Each part that this ROCm lacks, with its package in AMD's repository and in Debian."""
    version = re.match(r"(\d+)\.(\d+)", output(hipconfig, "--version"))
    if version and (int(version[1]), int(version[2])) < (6, 3):
        return [f"ROCm 6.3 or later (this is {version[0]})"]
    parts = [
        _Part("HIP's headers", "hip-dev or libamdhip64-dev", _has("hip/hip_runtime.h")),
        _Part("hipBLAS", "hipblas-dev or libhipblas-dev", _has("hipblas/hipblas.h")),
        _Part("rocBLAS", "rocblas-dev or librocblas-dev", _has("rocblas/rocblas.h")),
    ]
    return _missing([*compiler, f"-I{output(hipconfig, '-R')}/include"], parts)


def compiles_every_arm_kernel(compiler: Sequence[str]) -> bool:
    """The newest of ggml's Arm kernels need GCC 14."""
    return _links([*compiler, "-march=armv9.2-a+sme"])


def missing_for_vulkan(compiler: Sequence[str]) -> list[str]:
    """Each part that is neither in VULKAN_SDK nor on the system, with its Debian package."""
    sdk = os.environ.get("VULKAN_SDK")
    search = [f"-I{sdk}/include", f"-L{sdk}/lib"] if sdk else []
    headers = _has("vulkan/vulkan.hpp") + _RECENT_VULKAN
    parts = [
        _Part(f"Vulkan headers of 1.3.{_VULKAN_PATCH} or later", "libvulkan-dev", headers),
        _Part("libvulkan.so", "libvulkan-dev", libraries=("-lvulkan",)),
        _Part("the SPIR-V headers", "spirv-headers", _has("spirv/unified1/spirv.hpp")),
    ]
    glslc = (sdk and shutil.which("glslc", path=f"{sdk}/bin")) or shutil.which("glslc")
    return ([] if glslc else ["glslc (package glslc)"]) + _missing([*compiler, *search], parts)


def output(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", check=True, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()


def _has(header: str) -> str:
    return f"#if !__has_include(<{header}>)\n#error missing\n#endif\n"


def _missing(compiler: Sequence[str], parts: Sequence[_Part]) -> list[str]:
    absent = [part for part in parts if not _links(compiler, part.source, part.libraries)]
    # If the compiler can build nothing at all, as nvcc with too new a GCC, the parts may be
    # present.
    if absent and not _links(compiler):
        return []
    return [f"{part.name} (package {part.package})" for part in absent]


def _links(compiler: Sequence[str], source: str = "", libraries: Sequence[str] = ()) -> bool:
    if not shutil.which(compiler[0]):
        return False
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "check.cpp")
        program.write_text(f"{source}\nint main() {{}}\n")
        command = [*compiler, str(program), "-o", f"{folder}/check", *libraries]
        return subprocess.run(command, capture_output=True).returncode == 0
