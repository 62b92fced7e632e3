"""The pages of a mapped model file that the process no longer needs."""

import ctypes
import mmap
import os
from pathlib import Path

from app.llama.handles import file_parts
from app.llama.tensors import read_tensors

_MAPS = Path("/proc/self/maps")
# Norms and biases are smaller than this, and are never repacked.
_SMALL_TENSOR_BYTES = 2**17
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def release_pages(path: str) -> None:
    """Repacking copies weights and leaves the originals resident, which nearly doubles them.

    The pages that are still in use come back from the page cache when they are next read. A fault
    may bring back 2 MB at once, so those of small tensors, which lie all over the file, stay.
    """
    files = {os.fsencode(Path(part).resolve()) for part in file_parts(path)}
    kept = {file: _small_tensors(file) for file in files}
    for line in _MAPS.read_bytes().splitlines() if _MAPS.exists() else ():
        span, permissions, offset, *_, name = line.split(maxsplit=5)
        if name in files and b"w" not in permissions:
            start, end = (int(address, 16) for address in span.split(b"-"))
            origin = start - int(offset, 16)
            for first, last in kept[name]:
                _release(start, min(end, origin + first))
                start = max(start, origin + last)
            _release(start, end)


def _release(start: int, end: int) -> None:
    """Only the whole pages in between."""
    start += -start % mmap.PAGESIZE
    end -= end % mmap.PAGESIZE
    if start < end:
        _madvise(start, end - start, mmap.MADV_DONTNEED)


def _small_tensors(file: bytes) -> list[tuple[int, int]]:
    """Where each starts and ends in the file, in order."""
    tensors = read_tensors(file) or ()
    return sorted((each.start, each.end) for each in tensors if each.size < _SMALL_TENSOR_BYTES)
