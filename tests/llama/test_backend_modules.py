"""A wheel for other machines, whose backends are loaded at run time."""

import subprocess

import pytest

from app.llama import library, private


def test_a_gpu_backend_that_does_not_load_is_not_skipped(tmp_path, monkeypatch):
    link = ["cc", "-shared", "-x", "c", "/dev/null", "-x", "none", "-Wl,--no-as-needed"]
    subprocess.run([*link, "-Wl,-soname,libcuda.so.0", "-o", tmp_path / "gone.so"], check=True)
    subprocess.run([*link, tmp_path / "gone.so", "-o", tmp_path / "libggml-cuda.so"], check=True)
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    monkeypatch.setattr(private, "backend_count", lambda: 0)

    with pytest.raises(SystemExit, match=r"libcuda\.so\.0, which comes with the NVIDIA driver"):
        library.start()
