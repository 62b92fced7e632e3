"""Reads Hugging Face's own cache, and never writes to it.

A repository is a folder `models--OWNER--NAME`. Its `snapshots/COMMIT` folders hold the files that
were downloaded at each commit, usually as links to `blobs/CHECKSUM`. `refs/BRANCH` holds a commit.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from app.core.errors import SourceError
from app.hub import selection

_PREFIX = "models--"


class _File(NamedTuple):
    size: int
    blob_id: str


class CachedRepository:
    """What the cache holds of a repository. It takes the Hub's place when that is out of reach."""

    pipeline = None

    def __init__(self, folder: Path, revision: str | None) -> None:
        """With no revision, it has the files of every branch."""
        self.name = folder.name.removeprefix(_PREFIX).replace("--", "/")
        snapshots = _snapshots(folder, revision)
        self.commit = snapshots[0].name if snapshots else ""
        # A snapshot has only what was asked for at its commit, so older ones fill it in.
        self.paths: dict[str, Path] = {}
        for snapshot in reversed(snapshots):
            paths = (path for path in snapshot.rglob("*") if path.is_file())
            found = {path.relative_to(snapshot).as_posix(): path for path in paths}
            for name, path in found.items():
                # Parts from two commits need not belong together.
                if found.keys() >= set(selection.numbered_parts(name)):
                    self.paths[name] = path
        self.files = {name: _describe(path) for name, path in self.paths.items()}

    def models(self) -> dict[str, str]:
        """Each GGUF model's file, by `owner/repo:QUANT`."""
        names = list(self.paths)
        return {
            f"{self.name}:{selection.selectors(names, model)[0]}": str(self.paths[model])
            for model in selection.models(names)
        }

    def download(self, targets: Mapping[str, Path], _progress: object = None) -> None:
        for name, path in targets.items():
            if not path.exists():
                link(self.paths[name], path)

    def download_headers(self, targets: Mapping[str, Path]) -> None:
        """A new hard link would look like a change to a load that is reading the file."""
        for name, path in targets.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.symlink_to(self.paths[name])


def find(repository: str, selector: str, revision: str) -> CachedRepository | None:
    """The repository, if the user's cache holds the model that is asked for."""
    for folder in _folders(repository):
        with suppress(SourceError, OSError):
            cached = CachedRepository(folder, revision)
            names = list(cached.files)
            if selection.choose(names, selector, "") or selection.safetensors(names, ""):
                return cached
    return None


def copies(repository: str, name: str, checksum: str) -> list[Path]:
    """The files in the user's cache that may be this one, at whichever commit they came."""
    found = []
    for folder in _folders(repository):
        found += [folder / "blobs" / checksum, *(s / name for s in folder.glob("snapshots/*"))]
    return list(dict.fromkeys(Path(os.path.realpath(path)) for path in found))


def link(copy: Path, path: Path) -> None:
    """A hard link outlives Hugging Face's copy. It cannot reach another disk, or another user's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.hardlink_to(copy.resolve())
    except OSError:
        path.symlink_to(copy.resolve())


def repository_of(path: Path) -> Path | None:
    """The folder of the cached repository that has this file in a snapshot."""
    snapshots = (each for each in path.parents if each.name == "snapshots")
    return next((each.parent for each in snapshots if each.parent.name.startswith(_PREFIX)), None)


def _folders(repository: str) -> Iterator[Path]:
    """It follows huggingface_hub's variables, since the front does not import that."""
    variables = os.environ
    home = variables.get("HF_HOME") or f"{variables.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    root = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    # The Hub ignores case, and a folder is named as its repository was typed.
    wanted = (_PREFIX + repository.replace("/", "--")).casefold()
    with suppress(OSError):
        folders = Path(os.path.expandvars(root)).expanduser().absolute().iterdir()
        yield from (folder for folder in folders if folder.name.casefold() == wanted)


def _snapshots(folder: Path, revision: str | None) -> list[Path]:
    """Those that may hold the revision's files, best first."""
    refs = {
        path.relative_to(folder / "refs").as_posix(): path.read_text(errors="replace").strip()
        for path in folder.glob("refs/**/*")
        if path.is_file()
    }
    head = refs.get(revision or "main", revision)

    def is_wanted(commit: str) -> bool:
        # A snapshot that no ref names is taken for an earlier commit of main.
        is_earlier = revision == "main" and commit not in refs.values()
        return commit == head or is_earlier or revision is None

    def rank(snapshot: Path) -> tuple[bool, bool, float]:
        # Safetensors must be converted with the configs of their own commit.
        return any(snapshot.glob("*.safetensors")), snapshot.name == head, snapshot.stat().st_mtime

    wanted = (each for each in folder.glob("snapshots/*") if is_wanted(each.name))
    return sorted(wanted, key=rank, reverse=True)


def _describe(path: Path) -> _File:
    status = path.stat()
    return _File(status.st_size, f"{path.resolve()} {status.st_mtime_ns}")
