"""The pages of a mapped model file that the process no longer needs."""

import ctypes
import mmap
import os
from pathlib import Path

from app.llama.handles import file_parts

_MAPS = Path("/proc/self/maps")
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def release_pages(path: str) -> None:
    """Repacking copies weights and leaves the originals resident, which nearly doubles them.

    The pages that are still in use come back from the page cache when they are next read.
    """
    files = {os.fsencode(Path(part).resolve()) for part in file_parts(path)}
    for line in _MAPS.read_bytes().splitlines() if _MAPS.exists() else ():
        span, permissions, *_, name = line.split(maxsplit=5)
        if name in files and b"w" not in permissions:
            start, end = (int(address, 16) for address in span.split(b"-"))
            _madvise(start, end - start, mmap.MADV_DONTNEED)
