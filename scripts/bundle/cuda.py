"""Completes a CUDA toolkit that was put together from Python packages.

Such a toolkit has nvcc, but often no cuBLAS, no nvml.h and no stub of the driver's library.
"""

import ctypes
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from scripts.toolchain import Toolchain


def link_spare_parts(prefix: Path, package_folders: Iterable[Path]) -> None:
    """Link those files from NVIDIA's wheels and the driver into `prefix`, under their usual names.

    The compilers look here last, so a toolkit's own files prevail.
    """
    shutil.rmtree(prefix, ignore_errors=True)
    links: dict[str, Path] = {}
    for folder in package_folders:
        for pattern in "include/cublas*.h", "include/nvml.h", "lib/libcublas*.so.*":
            for path in folder.glob(f"nvidia/cu13/{pattern}"):
                name = f"{path.parent.name}/{path.name}"
                links.setdefault(name, path)
                links.setdefault(re.sub(r"\.so\..*", ".so", name), path)
    if driver := _driver():
        links["lib/libcuda.so"] = driver
    for name, path in links.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).symlink_to(path)


def environment(prefix: Path, toolchain: Toolchain) -> dict[str, str]:
    """Return the toolchain's environment, with `prefix` last in the compilers' search paths."""
    own = dict(os.environ)
    for variable, folder in ("CPLUS_INCLUDE_PATH", "include"), ("LIBRARY_PATH", "lib"):
        os.environ[variable] = os.pathsep.join(
            filter(None, [own.get(variable), f"{prefix}/{folder}"])
        )
    try:
        variables = toolchain.environment()
    finally:
        os.environ.clear()
        os.environ.update(own)
    # LIBRARY_PATH was only for the toolchain's checks. CMake leaves its folders out of the RPATH,
    # so the libraries would link but not load.
    del variables["LIBRARY_PATH"]
    return own | variables


def _driver() -> Path | None:
    """Ask the dynamic loader where libcuda is, since that differs between container runtimes."""
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
    mapped = re.search(r" (/.*/libcuda\.so.*)", Path("/proc/self/maps").read_text())
    return Path(mapped[1]) if mapped else None
