"""Builds the bindings for other machines. The wheel chooses its CPU kernels when it is loaded."""

import argparse
import os
import re
import shutil
import tempfile
from pathlib import Path

from scripts.native import PACKAGE, Native, create_venv
from scripts.toolchain import Toolchain, exit_without_traceback, say


def build(root: Path, backend: str) -> Path:
    # The lock, since an image's build has only this line of it, and keeps its layer while it holds.
    (version,) = re.findall(rf"^{PACKAGE}==(\S+)", (root / "requirements.lock").read_text(), re.M)
    toolchain = Toolchain.for_other_machines(backend)
    with tempfile.TemporaryDirectory(prefix="corral-wheel-") as scratch:
        create_venv(Path(scratch, "venv"))
        wheel = Native(Path(scratch, "venv/bin/python"), version, toolchain).wheel()
    # A build tag, which must start with a digit, tells the backends' files apart.
    named = root / "dist" / wheel.name.replace(f"-{version}-", f"-{version}-1{backend}-")
    named.parent.mkdir(exist_ok=True)
    return shutil.copyfile(wheel, named)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with exit_without_traceback():
        backend = os.environ.get("BACKEND", "").lower() or "cpu"
        wheel = build(Path(__file__).resolve().parent.parent, backend)
        say(f"Wrote {wheel}. Install it with `make install WHEEL=` and its path or URL.")


if __name__ == "__main__":
    main()
