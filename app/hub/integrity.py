"""Tells whether a GGUF is whole, from its header and a few of its bytes.

Downloaders give a file its full length first. llama.cpp loads such a file, and answers nonsense.
"""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from app.core.errors import SourceError
from app.core.loading import ModelFiles
from app.hub.gguf_header import GgufHeader, read_header
from app.hub.selection import numbered_parts

_SAMPLE_BYTES = 4096
# Zeros can end a whole file, as rows that pad its vocabulary, but those are under 1% of it.
_TAIL_SHARE, _TAIL_SAMPLES = 0.01, 8
# Some programs, such as a torrent client, keep a finished file open for writing.
_SETTLED_SECONDS = 600


class Writers:
    """The files that are open for writing, in the processes that this one may look at.

    A lease would tell of every process, but NFS and SMB refuse leases on finished files too.
    """

    def require_closed(self, path: str) -> None:
        with _reading(path):
            is_recent = time.time() - Path(path).stat().st_ctime < _SETTLED_SECONDS
        if is_recent and (pid := self._pids.get(os.path.realpath(path))):
            raise SourceError(
                f"{path} is still being written by process {pid}. Try again once that is done."
            )

    @cached_property
    def _pids(self) -> dict[str, str]:
        pids = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError), os.scandir(process / "fd") as links:
                for link in links:
                    with suppress(OSError):
                        if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                            pids[os.readlink(link)] = process.name  # noqa: PTH115
        return pids


def weight_files(files: ModelFiles) -> list[str]:
    """Every part of a model, and its projector."""
    return [*numbered_parts(files.model), *filter(None, [files.projector])]


def require_whole(path: str) -> GgufHeader:
    header = read_header(path)
    with _reading(path):
        size = Path(path).stat().st_size
    if size < header.end:
        raise SourceError(
            f"{path} is truncated: it has {size:,} of {header.end:,} bytes. Fetch or copy it again."
        )
    _require_filled(path, header)
    return header


def is_whole(path: str) -> bool:
    with suppress(SourceError):
        return bool(require_whole(path))
    return False


def require_written(paths: Iterable[str]) -> None:
    """Raise only for what llama.cpp would not notice. It explains the other faults better."""
    writers = Writers()
    for path in paths:
        writers.require_closed(path)
        try:
            header = read_header(path)
        except SourceError:
            continue
        _require_filled(path, header)


def _require_filled(path: str, header: GgufHeader) -> None:
    """Every layer has a norm. A matrix or an unused norm may be zeros, but not two that adjoin."""
    with _reading(path), Path(path).open("rb") as file:

        def is_blank(start: int, size: int) -> bool:
            data = os.pread(file.fileno(), min(size, _SAMPLE_BYTES), start)
            return bool(data) and data.count(0) == len(data)

        step = int(header.end * _TAIL_SHARE / _TAIL_SAMPLES)
        tail = [(header.end - step * (n + 1), step) for n in range(_TAIL_SAMPLES)]
        has_blank_tail = header.tensors > 0 and all(is_blank(*each) for each in tail)
        edges = (max(0, start - _SAMPLE_BYTES // 2) for start in header.norms)
        if has_blank_tail or any(is_blank(start, _SAMPLE_BYTES) for start in edges):
            raise SourceError(
                f"{path} is unfinished: it has its full length, but some of its weights are "
                "still zeros. Let its download finish, or fetch or copy it again."
            )


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(f"{path} cannot be read: {error.strerror}.") from None
