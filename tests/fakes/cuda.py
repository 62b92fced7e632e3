"""Fake CUDA cards, which llama.cpp finds and computes on in any process given `.env`."""

import subprocess
from pathlib import Path

import llama_cpp

from tests.fakes.sysfs import GIB
from tests.llama_source import SOURCE


class FakeCuda:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        library, ggml = self._folder / "libcards.so", Path(llama_cpp.__file__).with_name("lib")
        headers = [f"-I{SOURCE / 'ggml' / part}" for part in ("include", "src")]
        linked = [f"-L{ggml}", f"-Wl,-rpath,{ggml}", "-lggml-cpu", "-lggml-base"]
        source = Path(__file__).with_suffix(".c")
        command = ["cc", "-shared", "-fPIC", *headers, "-o", library, source, *linked]
        subprocess.run(command, check=True)
        self.env = {
            "FAKE_CUDA": str(folder),
            "LD_PRELOAD": str(library),
            "CUDA_VISIBLE_DEVICES": "0,1,2,3",
        }

    def write_card(self, index=0, *, total=8 * GIB, free=None):
        """Adds a card, or has another program take all but `free` bytes, which ours then share."""
        draft = self._folder / "draft"
        draft.write_text(f"{total} {0 if free is None else total - free}")
        draft.replace(self._folder / str(index))

    def opened_by(self, pid):
        """The cards on which that process has made a context."""
        logs = sorted(self._folder.glob("*.opened"))
        return [int(log.stem) for log in logs if str(pid) in log.read_text().split()]
