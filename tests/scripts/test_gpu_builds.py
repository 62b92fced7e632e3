"""Which toolkit compiles for which cards, and what a user hears when none can."""

import re

import pytest

from scripts import cuda, toolchain
from scripts.toolchain import SetupError, Toolchain
from tests.fakes.sysfs import write_files
from tests.scripts.stand_ins import installed_flags, verbs, write_program, write_vulkaninfo

ARCHITECTURES = {
    "12.0": "50 52 53 60 61 62 70 72 75 80 86 87 89 90",
    "12.8": "50 52 53 60 61 62 70 72 75 80 86 87 89 90 100 101 120",
    "13.0": "75 80 86 87 88 89 90 100 110 103 120 121",
}
TURING_TO_HOPPER = "75;80;86-real;89-real;90"


def write_driver(tools, version, *cards):
    listed = f"printf '%s\\n' {' '.join(cards)}"
    write_program(tools / "nvidia-smi", f"case $1 in *cap) {listed};; *) echo {version}; esac")


def write_nvcc(tools, release, compile="true"):
    write_program(
        tools / "nvcc",
        f"""case $1 in
        --version) echo "Cuda compilation tools, release {release}, V{release}.93";;
        --list-gpu-code) printf 'sm_%s\\n' {ARCHITECTURES[release]};;
        *) {compile}; esac""",
    )


def write_amd_card(tmp_path, *versions):
    nodes = {f"{n}/properties": f"gfx_target_version {each}" for n, each in enumerate(versions)}
    write_files(tmp_path / "nodes", nodes)


def test_a_driver_alone_gets_the_toolkit_once_and_native_code_for_its_cards(
    install, tools, tmp_path
):
    write_driver(tools, "580.65.06", "8.9", "12.0", "8.9")
    home = tmp_path / f"BUILD_CACHE/cuda-{cuda.VERSION}"

    calls = install()
    assert cuda.PACKAGES in calls[0]
    assert f"nvcc={home}/bin/nvcc " in installed_flags(calls)
    assert "contained.cmake" in installed_flags(calls)
    assert "-DCMAKE_CUDA_ARCHITECTURES=120-real;89-real" in installed_flags(calls)
    assert (home / "lib64/libcublas.so").read_text() == "cublas\n"
    assert install() == []

    write_driver(tools, "590.44.01", "8.6")
    assert verbs(install()) == ["wheel", "install"]


@pytest.mark.parametrize(
    ("release", "compile", "driver", "card", "passed_over"),
    [
        ("12.8", "true", "580.65", "8.9", None),
        ("12.0", "true", "550.54", "8.9", None),
        ("12.8", "true", "580.65", "6.1", None),
        ("12.0", "true", "580.65", "12.0", "CUDA 12.0 does not suit"),
        ("13.0", 'case "$*" in *-lcublas*) exit 1; esac', "580.65", "8.9", "lacks cuBLAS"),
        ("12.0", 'case "$*" in *"-x cu"*) exit 1; esac', "580.65", "8.9", "C++ compiler"),
    ],
)
def test_the_machine_s_toolkit_is_used_if_it_works(
    install, tools, capsys, release, compile, driver, card, passed_over
):
    write_driver(tools, driver, card)
    write_nvcc(tools, release, compile)

    assert (f"nvcc={tools}/nvcc " in installed_flags(install())) == (not passed_over)
    assert (passed_over or "for cuda") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("release", "driver", "card", "reason"),
    [
        (None, "570.86.10", "8.9", "driver 580 or later, and this machine has 570. Update"),
        ("13.0", "550.54.14", "8.9", "driver 580 or later, and this machine has 550. Update"),
        (None, "580.65.06", "6.1", "compute capability 6.1. Install CUDA 12"),
        (None, "610.10", "14.0", "compute capability 14.0. Install a newer"),
    ],
)
def test_without_a_fit_toolkit_the_next_backend_is_used_and_the_reason_given(
    install, tools, monkeypatch, capsys, release, driver, card, reason
):
    write_driver(tools, driver, card)
    if release:
        write_nvcc(tools, release)

    assert toolchain.detect_backend() == "cpu"
    said = capsys.readouterr().err
    assert reason in said and "vulkan-tools" in said and "run on the CPU" in said

    write_vulkaninfo(tools, "DISCRETE_GPU")
    write_program(tools / "glslc")
    assert toolchain.detect_backend() == "vulkan"
    assert reason in capsys.readouterr().err

    monkeypatch.setenv("BACKEND", "cuda")
    with pytest.raises(SetupError, match=reason):
        install()


@pytest.mark.parametrize(("kind", "is_mentioned"), [("0x030000", True), ("0x060400", False)])
def test_a_card_whose_driver_does_not_answer_is_mentioned(
    tools, tmp_path, capsys, kind, is_mentioned
):
    write_files(tmp_path / "pci/0000:01:00.0", {"vendor": "0x10de", "class": kind})
    write_program(tools / "nvidia-smi", "echo Driver/library version mismatch; exit 18")

    assert toolchain.detect_backend() == "cpu"
    assert ("NVIDIA driver" in capsys.readouterr().err) == is_mentioned


def test_a_cached_build_is_not_used_with_a_driver_that_is_too_old_for_it(
    install, tools, monkeypatch
):
    monkeypatch.setenv("BACKEND", "cuda")
    write_driver(tools, "580.65.06", "8.9")
    install()
    write_driver(tools, "590.44.01", "8.9")
    assert install() == []

    write_driver(tools, "550.54.14", "8.9")
    for checkout in "checkout", "another checkout":
        with pytest.raises(SetupError, match="driver 580 or later, and this machine has 550"):
            install(checkout)
    write_nvcc(tools, "12.0")
    assert f"nvcc={tools}/nvcc " in installed_flags(install())
    (tools / "nvcc").unlink()
    assert install() == []


@pytest.mark.parametrize("vendor", ["0x10de", "0x1002", "0x8086", None])
def test_a_card_that_came_after_the_cpu_was_chosen_is_mentioned(
    install, tools, tmp_path, monkeypatch, capsys, vendor
):
    def is_mentioned(backend=""):
        monkeypatch.setenv("BACKEND", backend)
        install()
        return "BACKEND=auto" in capsys.readouterr().err

    write_files(tmp_path / "pci/0000:00:02.0", {"vendor": "0x8086", "class": "0x030000"})
    assert not is_mentioned("cpu")
    # A server's management chip.
    write_files(tmp_path / "pci/0000:03:00.0", {"vendor": "0x1a03", "class": "0x030000"})
    assert not is_mentioned()
    if vendor:
        card = {"vendor": vendor, "device": "0x2684", "class": "0x030000"}
        write_files(tmp_path / "pci/0000:01:00.0", card)
    else:
        # WSL2 shows a card only through its driver.
        write_driver(tools, "580.65.06", "8.9")
    assert is_mentioned() and is_mentioned()
    assert not is_mentioned("cpu") and not is_mentioned()


def test_named_architectures_outrank_the_cards(install, tools, monkeypatch):
    write_driver(tools, "580.65.06", "6.1", "8.6")
    monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_CUDA_ARCHITECTURES=86")

    assert re.findall(r"ARCHITECTURES=(\S+)", installed_flags(install())) == ["86"]


@pytest.mark.parametrize(
    ("release", "machine", "driver", "compiled"),
    [
        (None, "x86_64", 580, f"{TURING_TO_HOPPER};103-real;120a-real;121a-real"),
        ("12.8", "x86_64", 570, f"50-virtual;61-virtual;70-virtual;{TURING_TO_HOPPER};120a-real"),
        ("12.8", "aarch64", 570, f"50-virtual;61-virtual;70-virtual;{TURING_TO_HOPPER}"),
        ("13.0", "aarch64", 580, f"{TURING_TO_HOPPER};103-real;120a-real;121a-real"),
    ],
)
def test_a_wheel_is_for_the_common_cards_and_says_first_which_driver_it_needs(
    build_wheel, tools, tmp_path, monkeypatch, capsys, release, machine, driver, compiled
):
    monkeypatch.setattr("platform.machine", lambda: machine)
    write_files(tmp_path, {"module-version": "NVRM version: Module for x86_64  550.54.14  Release"})
    if release:
        write_nvcc(tools, release)
        monkeypatch.setenv("CUDACXX", "nvcc")

    assert f"'-DCMAKE_CUDA_ARCHITECTURES={compiled}'" in build_wheel("cuda").read_text()
    first = capsys.readouterr().err.splitlines()[0]
    assert f"driver {driver} or later" in first and "550, is too old" in first


@pytest.mark.parametrize(
    ("versions", "override", "targets"),
    [
        ([0, 110000], "", "gfx1100"),
        ([0, 90010, 120001], "", "gfx1201;gfx90a"),
        ([0, 100301], "10.3.0", "gfx1030"),
    ],
)
def test_rocm_compiles_for_the_cards_as_its_runtime_sees_them(
    tools, tmp_path, monkeypatch, versions, override, targets
):
    write_amd_card(tmp_path, *versions)
    write_program(tools / "hipconfig", "echo 6.4.43484-9999")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", override)

    assert f"-DGPU_TARGETS={targets}" in Toolchain.for_backend("auto").flags


@pytest.mark.parametrize(
    ("version", "absent", "reason"),
    [("5.7.31921", "nothing", "ROCm 6.3 or later"), ("6.4.43484", "hipblas", "libhipblas-dev")],
)
def test_an_old_or_partial_rocm_is_passed_over(
    install, tools, tmp_path, monkeypatch, capsys, version, absent, reason
):
    write_amd_card(tmp_path, 110000)
    write_program(tools / "hipconfig", f"echo {version}")
    write_program(tools / "c++", f'read -r line < "$2"; case $line in *{absent}*) exit 1; esac')

    assert toolchain.detect_backend() == "cpu"
    assert reason in capsys.readouterr().err
    monkeypatch.setenv("BACKEND", "rocm")
    with pytest.raises(SetupError, match=reason):
        install()
