"""The model cache on disk, with one folder for each repository or converted local folder.

Each of those has a subfolder for each set of files, named after their content, and an index that
says which request gave which files. Files appear by renaming and the index is written last, so
readers need no lock and a writer may be killed at any moment.
"""

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec

from app.config.settings import HubSettings
from app.core.errors import SourceError
from app.core.loading import ModelFiles
from app.hub import selection
from app.hub.integrity import is_whole
from app.hub.sources import DEFAULT_REVISION, HubSource, LocalSource

# Raise it with any change that makes a conversion write a different file.
CONVERTER_VERSION = 1


class CacheEntry(msgspec.Struct, frozen=True, kw_only=True):
    """One cached model, as index.json stores it. Its fields are a released format."""

    # A repository, or the path of a converted folder.
    origin: str
    # `variant` is the best name for these files. `selectors` has every name known to give them.
    variant: str
    selectors: frozenset[str]
    revision: str = DEFAULT_REVISION
    # For a folder, a fingerprint of its files.
    commit: str
    # Each file's size, by its path in the repository's folder. The model's first part comes first.
    files: dict[str, int]
    projector: str | None = None
    head: str | None = None
    configs: tuple[str, ...] = ()
    # The converter's version, or None if the files were downloaded as they are.
    converter: int | None = None

    @property
    def is_outdated(self) -> bool:
        return self.converter is not None and self.converter < CONVERTER_VERSION

    @property
    def source(self) -> str:
        return str(HubSource(self.origin, self.variant, self.revision))

    def matches(self, selector: str, revision: str) -> bool:
        return selector.casefold() in self.selectors and revision in (self.revision, self.commit)


class RepoCache:
    """The cached files of one repository or converted folder, with their index and their lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index = folder / "index.json"
        self._scratch = folder / "scratch"

    @property
    def origin(self) -> str:
        """The repository or folder. Until a fetch has ended, it is read from the folder's name."""
        entries = self.entries()
        return entries[0].origin if entries else self.folder.name.replace("--", "/")

    def entries(self) -> list[CacheEntry]:
        try:
            return msgspec.json.decode(self._index.read_bytes(), type=list[CacheEntry])
        except (OSError, msgspec.DecodeError):
            # Files that are intact are found again by the next fetch.
            return []

    def find(self, selector: str, revision: str, *, outdated: bool = False) -> ModelFiles | None:
        for entry in self.entries():
            wanted = entry.matches(selector, revision) and entry.is_outdated == outdated
            if wanted and self.is_intact(entry):
                return self.files(entry)
        return None

    def default(self, names: Sequence[str], revision: str) -> str:
        """An update keeps the quantisation in use, even if another would be the default now."""
        defaults = (entry for entry in self.entries() if entry.matches("", revision))
        cached = {Path(next(iter(entry.files))).name for entry in defaults}
        same = [name for name in selection.models(names) if Path(name).name in cached]
        return same[0] if len(same) == 1 else ""

    def files(self, entry: CacheEntry) -> ModelFiles:
        projector = entry.projector and str(self.folder / entry.projector)
        head = entry.head and str(self.folder / entry.head)
        configs = tuple(str(self.folder / name) for name in entry.configs)
        return ModelFiles(str(self.folder / next(iter(entry.files))), projector, head, configs)

    def is_intact(self, entry: CacheEntry) -> bool:
        return all(size_of(self.folder / name) == size for name, size in entry.files.items())

    def unfinished_bytes(self) -> int:
        return sum(map(size_of, self._unfinished()))

    def discard_unfinished(self) -> None:
        """Raises a `SourceError` while a fetch is running."""
        with self.locked():
            for path in self._unfinished():
                path.unlink()
            if not self.entries():
                shutil.rmtree(self.folder, ignore_errors=True)

    def _unfinished(self) -> list[Path]:
        listed = {self.folder / name for entry in self.entries() for name in entry.files}
        others = set(self.folder.glob("*/**/*")) - listed
        return [path for path in others if path.is_file() and not path.is_symlink()]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock that every change needs. The kernel frees it if the process dies.

        It waits for a short change, such as a delete, and refuses to wait for a fetch.
        """
        with self.between_fetches(), self._open_lock(".locks") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Wait for that lock, behind a second one that tells others that this may take long."""
        with self._open_lock(".fetches") as sign, self._open_lock(".locks") as lock:
            fcntl.flock(sign, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextmanager
    def between_fetches(self) -> Iterator[None]:
        """Keep fetches from starting, or raise if one is running. It never waits."""
        with self._open_lock(".fetches") as sign:
            try:
                fcntl.flock(sign, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SourceError(
                    f"A model of {self.origin} is being fetched. Try again afterwards."
                ) from None
            yield

    def is_idle(self) -> bool:
        with suppress(SourceError, OSError), self.between_fetches():
            return True
        return False

    def _open_lock(self, kind: str) -> IO[str]:
        # A lock is outside this folder, since its holder may delete the folder.
        path = self.folder.parent / kind / self.folder.name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("a+")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Give the lock's holder an empty folder, for work that cannot be resumed."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(parents=True, exist_ok=True)
        try:
            yield self._scratch
        finally:
            self._discard_scratch()

    def sweep(self) -> None:
        """Delete the scratch folder that a killed fetch left. A running fetch keeps its own."""
        if self._scratch.exists():
            with suppress(SourceError, OSError), self.locked():
                self._discard_scratch()

    def _discard_scratch(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        # The repository's folder is removed too, if it is now empty.
        with suppress(OSError):
            self.folder.rmdir()

    def add(self, new: CacheEntry) -> None:
        """Add an entry, which replaces an older copy and takes its selectors from other entries."""
        kept = []
        for old in self.entries():
            if old.revision != new.revision:
                kept.append(old)
            elif old.variant == new.variant:
                new = msgspec.structs.replace(new, selectors=old.selectors | new.selectors)
            else:
                kept.append(msgspec.structs.replace(old, selectors=old.selectors - new.selectors))
        self.keep([*kept, new])

    def keep(self, entries: Sequence[CacheEntry]) -> None:
        """Rewrite the index, then delete the files that only the dropped entries used."""
        unused = _subfolders(self.entries()) - _subfolders(entries)
        write_json(self._index, entries)
        self._delete(unused)

    def reject(self, entry: CacheEntry) -> None:
        """Delete the files of an entry that was never added, unless another entry has them."""
        self._delete(_subfolders([entry]) - _subfolders(self.entries()))

    def _delete(self, subfolders: set[str]) -> None:
        for name in subfolders:
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def discard_damaged(self) -> None:
        for entry in self.entries():
            for name, size in entry.files.items():
                path = self.folder / name
                # The Hub has no checksum for a converted file.
                is_converted = entry.converter is not None and name not in entry.configs
                if size_of(path) != size or (is_converted and not is_whole(str(path))):
                    path.unlink(missing_ok=True)


class Cache:
    """The whole cache folder, which finds the `RepoCache` of a source."""

    def __init__(self, settings: HubSettings) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.folder = (settings.cache_dir or home / "corral").expanduser().absolute()
        self._models = self.folder / "models"

    def repo(self, source: HubSource | LocalSource) -> RepoCache:
        if isinstance(source, HubSource):
            # The Hub ignores case, and allows no "--" in a name.
            return RepoCache(self._models / source.repository.lower().replace("/", "--"))
        return RepoCache(self._models / f"folder-{fingerprint(str(source.path))}")

    def repos(self) -> list[RepoCache]:
        return [RepoCache(folder) for folder in sorted(self._models.glob("[!.]*/"))]

    def entries(self) -> list[CacheEntry]:
        return [entry for repo in self.repos() for entry in repo.entries()]


def fingerprint(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def publish(partial: Path, path: Path) -> None:
    """Rename a finished file, after making sure that its bytes would survive a power cut."""
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, value: object) -> None:
    content, partial = msgspec.json.encode(value), partial_path(path)
    try:
        partial.write_bytes(content)
        publish(partial, path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or len(content) > size_of(path):
            raise
        # Deleting a model must work on a full disk. A shorter list fits where the old one is.
        with path.open("r+b") as file:
            file.write(content.ljust(size_of(path)))
    finally:
        partial.unlink(missing_ok=True)


def is_superseded(path: str) -> bool:
    """Whether it was a file of a cache, whose index has since been given others."""
    folder = Path(path).parent.parent
    listed = [folder / name for entry in RepoCache(folder).entries() for name in entry.files]
    return bool(listed) and Path(path) not in listed


def require_space(folder: Path, needed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise SourceError(
            f"The disk is too full: this model needs {needed / 1e6:,.0f} MB more in {folder}, and "
            f"{free / 1e6:,.0f} MB are free. Free some with `corral rm`, or set hub.cache_dir."
        )


def _subfolders(entries: Sequence[CacheEntry]) -> set[str]:
    return {Path(name).parts[0] for entry in entries for name in entry.files}
