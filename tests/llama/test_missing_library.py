"""A build of llama.cpp on a machine that lacks a library it was linked to."""

import subprocess

import pytest

from tests.e2e.server import CORRAL, PATIENCE, ROOT, clean_environment
from tests.fakes.tiny_models import write_tiny_model


def run_corral(folder, needed, *arguments):
    """Runs a command on an empty libllama that needs a library which is gone."""
    link = ["cc", "-shared", "-x", "c", "/dev/null", "-x", "none", "-Wl,--no-as-needed"]
    subprocess.run([*link, f"-Wl,-soname,{needed}", "-o", folder / "gone.so"], check=True)
    subprocess.run([*link, folder / "gone.so", "-o", folder / "libllama.so"], check=True)
    return subprocess.run(
        [*CORRAL, *arguments],
        cwd=ROOT,
        env=clean_environment({"LLAMA_CPP_LIB_PATH": str(folder)}),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


# No machine has these versions, so the result is the same with a real driver.
@pytest.mark.parametrize(
    ("needed", "fix"),
    [
        ("libcuda.so.0", "--gpus all"),
        ("libcublas.so.0", "LD_LIBRARY_PATH"),
        ("libvulkan.so.0", "libvulkan1"),
        ("libamdhip64.so.0", "ROCm"),
        ("libcurious.so.0", "cannot open shared object file"),
    ],
)
def test_the_library_and_the_fix_are_named(tmp_path, needed, fix):
    done = run_corral(tmp_path, needed, "devices")

    assert done.returncode == 1
    assert needed in done.stderr and fix in done.stderr


def test_a_server_that_cannot_load_llama_cpp_ends_and_does_not_look_ready(tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf")
    done = run_corral(tmp_path, "libcuda.so.0", "serve", model, "--port", "0")

    assert done.returncode == 1
    assert "--gpus all" in done.stderr and "Ready" not in done.stdout
