"""The installer, with stand-ins for pip and for the vendors' tools."""

import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from scripts import lavapipe, machine, toolchain
from scripts.install import Installer
from scripts.toolchain import SetupError, Toolchain
from tests.scripts.stand_ins import (
    ROOT,
    VERSION,
    installed_flags,
    verbs,
    write_program,
    write_vulkaninfo,
)

pytestmark = pytest.mark.usefixtures("tools")

WHEEL = f"llama_cpp_python-{VERSION}-1cpu-py3-none-linux_x86_64.whl"


@pytest.mark.parametrize(
    ("programs", "amd_version", "backend"),
    [
        ([], 0, "cpu"),
        (["nvcc"], 0, "cpu"),
        (["nvidia-smi"], 0, "cuda"),
        (["nvidia-smi", "nvcc"], 0, "cuda"),
        (["hipconfig"], 0, "cpu"),
        ([], 110000, "cpu"),
        (["hipconfig"], 110000, "rocm"),
    ],
)
def test_a_backend_needs_its_gpu_and_only_rocm_needs_its_toolchain(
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


@pytest.mark.parametrize(
    ("types", "programs", "backend"),
    [
        (["INTEGRATED_GPU"], ["glslc"], "vulkan"),
        (["CPU", "DISCRETE_GPU"], ["glslc"], "vulkan"),
        (["CPU"], ["glslc"], "cpu"),
        ([], ["glslc"], "cpu"),
        (["DISCRETE_GPU"], [], "cpu"),
        (["DISCRETE_GPU"], ["glslc", "nvidia-smi"], "cuda"),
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
    # Too old for PyPI's toolkit to stand in.
    write_program(tools / "nvidia-smi", "echo 6.1")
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
    monkeypatch.setattr(machine, "cpu", lambda: "another")
    assert verbs(install()) == ["wheel", "install"]


def test_a_failed_build_is_not_cached(install, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BROKEN", "1")
    with pytest.raises(SetupError, match="pip wheel"):
        install()
    left = {path.name for path in (tmp_path / "BUILD_CACHE").iterdir()}
    assert left == {"locks", f"source-{VERSION}"}
    assert "the compiler's complaint" in capsys.readouterr().err


def test_a_build_shows_its_progress_and_not_its_log(install, capsys):
    install()
    said = capsys.readouterr().err
    assert re.findall(r"Compiled (\d+)%", said) == ["25", "75", "100"]
    assert "complaint" not in said


@pytest.mark.parametrize("place", ["", "https://user:secret@host.invalid/v1/"])
def test_a_wheel_needs_no_compiler_and_is_remembered(
    install, tools, tmp_path, monkeypatch, capsys, place
):
    (tools / "c++").unlink()
    (tmp_path / WHEEL).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WHEEL", place + WHEEL)

    calls = install()
    assert verbs(calls) == ["install", "install"]
    assert calls[0].endswith(place + WHEEL if place else str(tmp_path / WHEEL))
    assert "secret" not in capsys.readouterr().err
    assert install() == []
    monkeypatch.delenv("WHEEL")
    (tmp_path / WHEEL).unlink()
    assert install() == []

    write_program(tools / "c++")
    monkeypatch.setenv("BACKEND", "auto")
    assert verbs(install()) == ["wheel", "install"]


def test_a_pattern_may_name_one_wheel(install, tmp_path, monkeypatch):
    (tmp_path / WHEEL).touch()
    monkeypatch.setenv("WHEEL", f"{tmp_path}/*.whl")
    assert install()[0].endswith(WHEEL)
    (tmp_path / WHEEL.replace("cpu", "cuda")).touch()
    with pytest.raises(SetupError, match=r"1cpu.* and .*1cuda.*Name one"):
        install()


def test_a_remembered_wheel_does_not_outlive_its_version(install, monkeypatch):
    monkeypatch.setenv("WHEEL", f"https://host.invalid/{WHEEL}")
    install()
    monkeypatch.delenv("WHEEL")
    monkeypatch.setattr(Installer, "_pinned_version", lambda _: "9.9.9")
    with pytest.raises(
        SetupError, match=r"wheel of llama-cpp-python 9\.9\.9.*WHEEL=.*BACKEND=auto"
    ):
        install()


@pytest.mark.parametrize(
    ("wheel", "backend", "message"),
    [
        (f"/nowhere/{WHEEL}", "", "neither a file nor a URL"),
        (f"https://host.invalid/{WHEEL.replace(VERSION, VERSION + '1')}", "", f"-{VERSION}-*.whl"),
        (f"https://host.invalid/{WHEEL}", "cuda", "not both"),
    ],
)
def test_an_unusable_wheel_is_refused(install, monkeypatch, wheel, backend, message):
    monkeypatch.setenv("WHEEL", wheel)
    monkeypatch.setenv("BACKEND", backend)
    with pytest.raises(SetupError, match=re.escape(message)):
        install()


def test_a_wheel_that_cannot_be_fetched_leaves_the_earlier_one(install, monkeypatch):
    monkeypatch.setenv("WHEEL", f"https://host.invalid/{WHEEL}")
    install()
    monkeypatch.setenv("WHEEL", f"https://host.invalid/missing/{WHEEL}")
    with pytest.raises(SetupError, match="This command failed"):
        install()
    monkeypatch.delenv("WHEEL")
    assert install() == []


def test_a_wheel_that_does_not_load_is_not_kept(install, tmp_path, monkeypatch):
    install()
    write_program(tmp_path / "checkout/.venv/lib/python3/site-packages/llama_cpp/lib/libllama.so")
    monkeypatch.setenv("WHEEL", f"https://host.invalid/{WHEEL}")
    with pytest.raises(SetupError, match="does not load here"):
        install()
    monkeypatch.delenv("WHEEL")
    assert verbs(install()) == ["install"]


def test_a_wheel_for_other_machines_is_named_for_its_backend(build_wheel, monkeypatch):
    first = build_wheel("cpu")
    assert parse_wheel_filename(first.name)[2] == (1, "cpu")
    assert "-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON" in first.read_text()
    # This machine's processor has no part in it.
    monkeypatch.setattr(machine, "cpu", lambda: "another")
    monkeypatch.setenv("BROKEN", "1")
    assert build_wheel("cpu") == first


@pytest.mark.parametrize(
    ("compiler", "flag"),
    [("", "ALL_VARIANTS=ON"), ("case $1 in *+sme) exit 1; esac", "ARM_ARCH=armv8.2-a+dotprod")],
)
def test_an_arm_wheel_has_the_kernels_that_its_compiler_knows(
    build_wheel, tools, monkeypatch, compiler, flag
):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    write_program(tools / "c++", compiler)
    assert f"-DGGML_CPU_{flag}" in build_wheel("cpu").read_text()


def test_windows_is_sent_to_wsl2(monkeypatch):
    monkeypatch.undo()
    script = "import sys; sys.platform = 'win32'; import scripts.install"
    for command in [sys.executable, "-c", script], ["make", "OS=Windows_NT", "help"]:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode and "WSL2" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("cuda", "nvidia-smi lists no GPU"),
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
