"""The CUDA image's compile line, with stand-ins for nvcc and for the compile."""

import os
import shutil

import pytest

from tests.deploy.tools import DOCKER, instructions, run
from tests.e2e.server import ROOT

CUDA_12_8 = "50 52 53 60 61 62 70 72 75 80 86 87 89 90 100 101 120"
CUDA_13_0 = "75 80 86 87 88 89 90 100 110 103 120 121"


@pytest.mark.parametrize(
    ("known", "asked", "compiled"),
    [
        (
            CUDA_12_8,
            "",
            "50-virtual;61-virtual;70-virtual;75-virtual;80;86-real;89-real;90;120a-real",
        ),
        (CUDA_13_0, "", "75-virtual;80;86-real;89-real;90;103-real;120a-real;121a-real"),
        (CUDA_13_0, "86;89", "86;89"),
    ],
)
def test_the_architectures_suit_the_toolkit(tmp_path, known, asked, compiled):
    (tmp_path / "nvcc").write_text(f"#!/bin/sh\nprintf 'sm_%s\\n' {known}\n")
    (tmp_path / "nvcc").chmod(0o755)
    (tmp_path / "docker").mkdir()
    (tmp_path / "docker/compile.sh").write_text('printf "%s\\n" "$@"')
    shutil.copy(DOCKER / "cuda-architectures.sh", tmp_path / "docker")
    (line,) = [line for line in instructions(ROOT / "Dockerfile.cuda", "RUN") if "compile" in line]
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "CUDA_ARCHITECTURES": asked}

    flags = run("sh", "-c", line, cwd=tmp_path, env=variables).splitlines()

    assert f"-DCMAKE_CUDA_ARCHITECTURES={compiled}" in flags
