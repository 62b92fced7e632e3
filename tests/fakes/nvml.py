"""A fake NVIDIA driver library, which the real `pynvml` loads in any process given `.env`."""

import os
import subprocess
from pathlib import Path

from tests.fakes.sysfs import GIB, write_files


class FakeNvml:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        source, library = Path(__file__).with_suffix(".c"), self._folder / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        search = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
        self.env = {"FAKE_NVML": str(folder), "LD_LIBRARY_PATH": os.pathsep.join(search)}

    def write_gpu(self, index=0, **changes):
        """Adds a GPU or changes its readings. None makes a query unsupported."""
        values = {
            "pci_id": f"00000000:{0xA1 + index:02X}:00.0",
            "uuid": f"GPU-{index}bcdef01-2345-6789-abcd-ef0123456789",
            "total": 24 * GIB,
            "used": 6 * GIB,
            "percent": 80,
            "celsius": 66,
            "milliwatts": 250_500,
            **changes,
        }
        files = {name: "" if value is None else value for name, value in values.items()}
        write_files(self._folder / str(index), files)
