"""The installer, with stand-ins for pip and for the vendors' tools."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts import lavapipe, toolchain
from scripts.install import Installer
from scripts.toolchain import SetupError, Toolchain

ROOT = Path(__file__).parents[2]
# Logs each call, and leaves a wheel that holds the flags it was built with.
FAKE_PYTHON = """
[ "$2" != compileall ] || { echo "$4" > "$CALLS.compiled"; exit; }
echo "$3 $*" >> "$CALLS"
[ -z "$BROKEN" ] || exit 1
[ "$3" != wheel ] || echo "$CMAKE_ARGS epoch=$SOURCE_DATE_EPOCH" > "$6/llama.whl"
"""


def write_program(path, body=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    """The only folder on PATH, on a machine with compilers and no GPU."""
    folder = tmp_path / "bin"
    for compiler in "cc", "c++":
        write_program(folder / compiler)
    for name in "BACKEND", "CC", "CXX", "CUDACXX", "VULKAN_SDK", *toolchain._SEARCH_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name in "CUDA_HOME", "ROCM_PATH", "BUILD_CACHE", "CALLS":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(toolchain, "_AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(toolchain, "_RENDER_NODES", tmp_path / "dri")
    return folder


@pytest.fixture
def install(tmp_path):
    """Installs into a checkout, and returns what pip was asked to do."""

    def run(checkout="checkout", venv=".venv"):
        root = tmp_path / checkout
        if not (root / venv).exists():
            write_program(root / venv / "bin/python", FAKE_PYTHON)
            for name in "pyproject.toml", "requirements.lock":
                (root / name).write_text((ROOT / name).read_text())
        calls = tmp_path / "CALLS"
        calls.write_text("")
        Installer(root, venv).install([])
        return calls.read_text().splitlines()

    return run


def write_vulkaninfo(tools, *types):
    lines = [f"echo 'deviceType = PHYSICAL_DEVICE_TYPE_{name}'" for name in types]
    write_program(tools / "vulkaninfo", "\n".join(lines))


def verbs(calls):
    return [call.split()[0] for call in calls]


def installed_flags(calls):
    forced = next(call for call in calls if "--force-reinstall" in call)
    return Path(forced.split("--no-deps ")[1]).read_text()


@pytest.mark.parametrize(
    ("programs", "amd_version", "backend"),
    [
        ([], 0, "cpu"),
        (["nvcc"], 0, "cpu"),
        (["nvidia-smi"], 0, "cpu"),
        (["nvidia-smi", "nvcc"], 0, "cuda"),
        (["hipconfig"], 0, "cpu"),
        ([], 110000, "cpu"),
        (["hipconfig"], 110000, "rocm"),
    ],
)
def test_a_backend_needs_both_its_gpu_and_its_toolchain(
    tools, tmp_path, programs, amd_version, backend
):
    for name in programs:
        write_program(tools / name, "echo 9.0")
    node = tmp_path / "nodes/0/properties"
    node.parent.mkdir(parents=True)
    node.write_text(f"simd_count 0\ngfx_target_version {amd_version}\n")
    assert Toolchain.for_backend("auto").backend == backend


def test_a_gpu_that_the_user_cannot_open_is_mentioned(tools, tmp_path, capsys):
    write_vulkaninfo(tools, "CPU")
    (tmp_path / "dri").mkdir()
    # Not even root can open a dangling link.
    (tmp_path / "dri/renderD128").symlink_to("nowhere")
    assert toolchain.detect_backend() == "cpu"
    assert "cannot open" in capsys.readouterr().err


def test_a_gpu_without_its_toolchain_is_mentioned(tools, capsys):
    write_program(tools / "nvidia-smi", "echo 9.0")
    toolchain.detect_backend()
    assert "CUDA toolkit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("types", "programs", "backend"),
    [
        (["INTEGRATED_GPU"], ["glslc"], "vulkan"),
        (["CPU", "DISCRETE_GPU"], ["glslc"], "vulkan"),
        (["CPU"], ["glslc"], "cpu"),
        ([], ["glslc"], "cpu"),
        (["DISCRETE_GPU"], [], "cpu"),
        (["DISCRETE_GPU"], ["glslc", "nvidia-smi"], "vulkan"),
        (["DISCRETE_GPU"], ["glslc", "nvidia-smi", "nvcc"], "cuda"),
    ],
)
def test_vulkan_is_chosen_for_a_real_gpu_with_nothing_better(tools, types, programs, backend):
    write_vulkaninfo(tools, *types)
    for name in programs:
        write_program(tools / name, "echo 9.0")
    assert Toolchain.for_backend("auto").backend == backend


def test_only_a_machine_with_a_gpu_hears_what_vulkan_needs(tools, tmp_path, capsys):
    def said():
        toolchain.detect_backend()
        return capsys.readouterr().err

    assert said() == ""
    write_program(tmp_path / "dri/renderD128")
    assert "vulkan-tools" in said()
    write_vulkaninfo(tools, "CPU")
    assert said() == ""
    write_vulkaninfo(tools, "INTEGRATED_GPU")
    assert "package glslc" in said()


def test_another_vulkan_sdk_rebuilds(install, tools, monkeypatch):
    write_program(tools / "glslc")
    monkeypatch.setenv("BACKEND", "vulkan")
    assert "-DGGML_VULKAN=ON" in installed_flags(install())
    monkeypatch.setenv("VULKAN_SDK", "/sdk")
    assert "-DVulkan_ROOT=/sdk" in installed_flags(install())


def test_a_second_venv_leaves_the_first_its_backend(install, tools, monkeypatch):
    install()
    write_program(tools / "glslc")
    monkeypatch.setenv("BACKEND", "vulkan")
    assert "VULKAN" in installed_flags(install(venv=".venv-vulkan"))
    monkeypatch.delenv("BACKEND")
    assert install() == []


def test_lavapipe_names_micromamba():
    with pytest.raises(SetupError, match="micromamba was not found"):
        lavapipe.environment()


@pytest.mark.parametrize(
    ("variable", "value"),
    [("CMAKE_ARGS", "-DCMAKE_CUDA_FLAGS=-I/nvml/include"), ("CUDAFLAGS", "-I/nvml/include")],
)
def test_a_missing_part_stops_the_build_unless_the_flags_hold_a_path(
    install, tools, monkeypatch, capsys, variable, value
):
    write_program(tools / "nvcc", 'read -r line < "$1"; case $line in *nvml.h*) exit 1; esac')
    monkeypatch.setenv("BACKEND", "cuda")
    with pytest.raises(SetupError, match="package cuda-nvml-dev"):
        install()
    monkeypatch.setenv(variable, value)
    assert "wheel" in verbs(install())
    assert "package cuda-nvml-dev" in capsys.readouterr().err


def test_it_compiles_once_for_all_checkouts(install, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1")
    first = install()
    assert verbs(first) == ["wheel", "install", "install"]
    assert installed_flags(first).endswith("-DGGML_RPC=ON epoch=\n")
    assert install() == []
    assert verbs(install("another checkout")) == ["install", "install"]


def test_our_own_code_is_left_compiled(install, tmp_path):
    install()
    assert (tmp_path / "CALLS.compiled").read_text() == f"{tmp_path / 'checkout/app'}\n"


def test_a_new_backend_rebuilds_and_is_remembered(install, tools, monkeypatch):
    install()
    write_program(tools / "nvcc")
    monkeypatch.setenv("BACKEND", "CUDA")
    assert "-DGGML_CUDA=ON" in installed_flags(install())
    monkeypatch.delenv("BACKEND")
    assert install() == []
    monkeypatch.setenv("BACKEND", "auto")
    back = install()
    assert verbs(back) == ["install"]
    assert "CUDA" not in installed_flags(back)


def test_new_flags_or_another_processor_rebuild(install, monkeypatch):
    install()
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_BLAS=ON")
    assert "-DGGML_BLAS=ON" in installed_flags(install())
    monkeypatch.setattr(toolchain, "_cpu", lambda: "another")
    assert verbs(install()) == ["wheel", "install"]


def test_a_failed_build_is_not_cached(install, tmp_path, monkeypatch):
    monkeypatch.setenv("BROKEN", "1")
    with pytest.raises(SetupError, match="pip wheel"):
        install()
    assert {path.name for path in (tmp_path / "BUILD_CACHE").iterdir()} <= {"locks"}


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("cuda", "needs nvcc"),
        ("rocm", "needs hipconfig"),
        ("vulkan", "needs glslc (package glslc)"),
        ("tpu", "auto, cpu"),
        ("cpu", "No C++"),
    ],
)
def test_what_is_missing_is_named(install, tools, monkeypatch, backend, message):
    monkeypatch.setenv("BACKEND", backend)
    if backend == "cpu":
        (tools / "c++").unlink()
    with pytest.raises(SetupError, match=re.escape(message)):
        install()


def test_the_lock_satisfies_the_project_and_names_no_host():
    text = (ROOT / "requirements.lock").read_text()
    assert "://" not in text
    locked = re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for line in project["project"]["dependencies"] + project["dependency-groups"]["dev"]:
        wanted = Requirement(line)
        versions = [version for name, version in locked if name == canonicalize_name(wanted.name)]
        assert versions and all(v in wanted.specifier for v in versions), f"{line}: run `make lock`"
