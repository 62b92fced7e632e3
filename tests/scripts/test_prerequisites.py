"""What a GPU build lacks, asked of a real compiler that sees only a made-up toolkit."""

import subprocess

import pytest

from scripts.prerequisites import missing_for_cuda, missing_for_vulkan

# Without the system's headers, or the answers would depend on what this machine has installed.
COMPILER = ["c++", "-nostdinc"]
HEADERS = {
    "vulkan/vulkan.hpp": "",
    "vulkan/vulkan_core.h": "#define VK_HEADER_VERSION 272",
    "spirv/unified1/spirv.hpp": "",
    "cublas_v2.h": "",
    "nvml.h": "",
}


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    for name, text in HEADERS.items():
        (tmp_path / "include" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "include" / name).write_text(f"{text}\n")
    for folder in "bin", "lib":
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/glslc").touch(0o755)
    for name in "vulkan", "cublas", "cublasLt", "cuda":
        subprocess.run(["ar", "rc", tmp_path / f"lib/lib{name}.a"], check=True)
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path))
    return tmp_path


def missing(sdk, flags=()):
    nvcc = [*COMPILER, f"-I{sdk}/include", f"-L{sdk}/lib"]
    return missing_for_cuda(nvcc, flags) + missing_for_vulkan(COMPILER)


def test_a_whole_toolkit_lacks_nothing(sdk):
    assert missing(sdk) == []


@pytest.mark.parametrize(
    ("header", "package"),
    [
        ("vulkan/vulkan.hpp", "libvulkan-dev"),
        ("spirv/unified1/spirv.hpp", "spirv-headers"),
        ("cublas_v2.h", "libcublas-dev"),
        ("nvml.h", "cuda-nvml-dev"),
    ],
)
def test_a_missing_header_is_named_with_its_package(sdk, header, package):
    (sdk / "include" / header).unlink()
    (part,) = missing(sdk)
    assert f"(package {package})" in part


@pytest.mark.parametrize(
    ("library", "package"),
    [("vulkan", "libvulkan-dev"), ("cublasLt", "libcublas-dev"), ("cuda", "cuda-driver-dev")],
)
def test_a_library_that_does_not_link_is_named_with_its_package(sdk, library, package):
    # Spoiled and not deleted, or the linker might find the system's.
    (sdk / f"lib/lib{library}.a").write_text("not a library")
    (part,) = missing(sdk)
    assert f"(package {package})" in part


def test_cuda_without_virtual_memory_needs_no_libcuda(sdk):
    (sdk / "lib/libcuda.a").write_text("not a library")
    assert missing(sdk, ["-DGGML_CUDA_NO_VMM=ON"]) == []


@pytest.mark.parametrize("nvcc", ["false", "no-such-nvcc"])
def test_no_part_is_blamed_for_a_compiler_that_builds_nothing(nvcc):
    assert missing_for_cuda([nvcc], []) == []


def test_old_vulkan_headers_are_refused(sdk):
    (sdk / "include/vulkan/vulkan_core.h").write_text("#define VK_HEADER_VERSION 239\n")
    assert missing(sdk) == ["Vulkan headers of 1.3.272 or later (package libvulkan-dev)"]
