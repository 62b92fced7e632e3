"""A made-up machine to install on."""

import shutil

import pytest

from scripts import cuda, machine, toolchain, wheel
from scripts.install import Installer
from tests.scripts.stand_ins import FAKE_PYTHON, ROOT, VERSION, write_program


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """The only folder on PATH, on a machine with compilers and no GPU."""
    folder = tmp_path / "bin"
    for compiler in "cc", "c++":
        write_program(folder / compiler)
    unset = ("BACKEND", "WHEEL", "CC", "CXX", "CUDACXX", "VULKAN_SDK", "HSA_OVERRIDE_GFX_VERSION")
    for name in *unset, *toolchain._SEARCH_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name in "CUDA_HOME", "ROCM_PATH", "BUILD_CACHE", "CALLS":
        monkeypatch.setenv(name, str(tmp_path / name))
    (tmp_path / f"BUILD_CACHE/source-{VERSION}/bindings/vendor/llama.cpp").mkdir(parents=True)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(machine, "_AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(toolchain, "_RENDER_NODES", tmp_path / "dri")
    monkeypatch.setattr(machine, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(cuda, "_MODULE_VERSION", tmp_path / "module-version")
    return folder


@pytest.fixture
def install(tools, tmp_path):
    """Installs into a checkout, and returns what pip was asked to do."""

    def run(checkout="checkout", venv=".venv"):
        root = tmp_path / checkout
        if not (root / venv).exists():
            write_program(root / venv / "bin/python", FAKE_PYTHON)
            for name in "pyproject.toml", "requirements.lock":
                shutil.copy(ROOT / name, root)
        calls = tmp_path / "CALLS"
        calls.write_text("")
        Installer(root, venv).install([])
        return calls.read_text().splitlines()

    return run


@pytest.fixture
def build_wheel(tools, tmp_path, monkeypatch):
    shutil.copy(ROOT / "requirements.lock", tmp_path)
    monkeypatch.setattr(
        wheel, "create_venv", lambda folder: write_program(folder / "bin/python", FAKE_PYTHON)
    )
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    return lambda backend: wheel.build(tmp_path, backend)
