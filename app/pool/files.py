"""Notices when the files that a model was loaded from are replaced or written to."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from app.config.model import ModelSettings
from app.core.errors import ModelLoadError, SourceError
from app.hub import selection
from app.hub.cache import is_superseded
from app.pool.sources import Sources

# How often the files of a busy model are checked, besides at each request's start and end.
_CHECK_SECONDS = 1.0


class FileChangedError(ModelLoadError):
    """A file changed while it was being loaded, so the worker may hold parts of two models."""


class Stamp(NamedTuple):
    """What `stat` says about a file."""

    inode: int
    size: int
    modified: int
    # A rename, a new link or a new mode moves this too.
    touched: int


class FileChange(NamedTuple):
    """A file that is no longer the one that a worker loaded."""

    path: str
    # The worker has this very file mapped, so its weights changed with it.
    corrupts: bool

    def __str__(self) -> str:
        return f"{self.path} was {'overwritten in place' if self.corrupts else 'replaced'}"


class FileStamps:
    """The state, at one moment, of a model's parts, projector, drafters and adapters."""

    def __init__(self, sources: Sources, settings: ModelSettings) -> None:
        # The model's next load will have other weights than these.
        self.is_superseded = False
        self._head = _parts(sources.files.head)
        weights = [*_parts(sources.files.model), *_parts(sources.draft), *self._head]
        adapters = (str(adapter.path) for adapter in settings.adapters.values())
        paths = (*weights, *_parts(sources.files.projector), *adapters)
        # Ollama never changes a blob. It writes a manifest that names others.
        paths += tuple(filter(None, [sources.files.manifest]))
        self._stamps = {path: _stamp(path) for path in paths}
        contents = {path: s and s._replace(touched=0) for path, s in self._stamps.items()}
        decisive = (*_parts(sources.files.model), *_parts(sources.files.projector))
        self._weights = [contents.get(path) for path in decisive], sources.files.adapters
        self._adapters = {
            name: (contents[str(each.path)], each.scale, each.fixed)
            for name, each in settings.adapters.items()
        }
        # llama.cpp copies projectors and adapters into memory.
        self._mapped = set(weights if settings.mmap else ())

    def computes_like(self, other: "FileStamps", adapter: str | None) -> bool:
        """Whether two loads give a request the same logits. A drafter changes only their speed."""
        return (self._weights, self._applied(adapter)) == (other._weights, other._applied(adapter))

    def _applied(self, chosen: str | None) -> list[tuple[Stamp | None, float]]:
        adapters = self._adapters.items()
        return [(s, scale) for name, (s, scale, fixed) in adapters if fixed or name == chosen]

    def note_unused_head(self) -> None:
        """The worker does not map the side file. It is still watched, since a new one may suit."""
        self._mapped.difference_update(self._head)

    def touched(self) -> str | None:
        """A file to which anything at all has happened, even being moved away and back."""
        return next((path for path, then in self._stamps.items() if _stamp(path) != then), None)

    def can_resume(self) -> bool:
        """Whether a paused reply could go on after the next load."""
        return not self.is_superseded and all(Path(path).exists() for path in self._stamps)

    def require_untouched(self) -> None:
        if path := self.touched():
            raise FileChangedError(
                f"{path} changed while it was being loaded. Try again once it is complete."
            )

    def change(self) -> FileChange | None:
        """The most serious change of content. A deleted file is none, since its worker is sound."""
        return max(self._changes(), key=lambda change: change.corrupts, default=None)

    def _changes(self) -> Iterator[FileChange]:
        for path, then in self._stamps.items():
            now = _stamp(path)
            if now and then and now._replace(touched=then.touched) != then:
                yield FileChange(path, now.inode == then.inode and path in self._mapped)
            elif then and not now and is_superseded(path):
                # Another process has pulled an update, which the cache keeps under a new name.
                yield FileChange(path, corrupts=False)


def with_later_parts(paths: Iterable[str | None]) -> list[str]:
    """These files, with every part of those that are split."""
    return [part for path in paths for part in _parts(path)]


def _parts(first: str | None) -> list[str]:
    if not first:
        return []
    path = Path(first)
    with suppress(SourceError, OSError):
        names = [path.name, *(other.name for other in path.parent.iterdir())]
        return [str(path.with_name(name)) for name in selection.parts(path.name, names, first)]
    # The load will say what is missing.
    return [first]


def _stamp(path: str) -> Stamp | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class FileWatch:
    """Reports each change to `files`, which are those of the present worker, if there is one."""

    def __init__(
        self, is_busy: Callable[[], bool], on_change: Callable[[FileChange], None]
    ) -> None:
        self.files: FileStamps | None = None
        self._is_busy = is_busy
        self._on_change = on_change
        self._timer: asyncio.TimerHandle | None = None

    def check(self) -> None:
        if self.files and (change := self.files.change()):
            self._on_change(change)

    def keep_checking(self) -> None:
        """Check for as long as the model is busy. An idle server sets no timers."""
        if self._is_busy() and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._ring)

    def _ring(self) -> None:
        self._timer = None
        self.check()
        self.keep_checking()
