"""Finds the files of a source that needs no download or conversion."""

import time
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from app.core.loading import ModelFiles
from app.hub import hf_cache, ollama, selection
from app.hub.cache import Cache, fingerprint
from app.hub.configs import config_files
from app.hub.sources import HubSource, LocalSource, list_folder

# Two changes to a folder within this time can give it the same timestamp.
_CLOCK_TICK_SECONDS = 0.02


def locate(source: HubSource | LocalSource, cache: Cache) -> ModelFiles | None:
    if isinstance(source, HubSource):
        return cache.repo(source).find(source.selector, source.revision)
    path = source.path
    if store := ollama.find_store(path):
        path = ollama.choose(store, source.selector)
    if ollama.is_manifest(path):
        return ollama.Manifest(path).files()
    if not path.is_dir():
        return _filled(_around(path), _in_other_snapshots(path))
    names = list_folder(path)
    chosen = selection.choose(names, source.selector, str(path))
    if chosen is not None:
        files = _files(path, chosen, selection.Listing(names))
        return _filled(files, _around(path / chosen.parts[0]))
    converted = cache.repo(source).find(source.selector, folder_state(path))
    configs = tuple(str(path / name) for name in config_files(names))
    return converted and replace(converted, configs=configs)


def folder_state(folder: Path) -> str:
    """Return a fingerprint that changes whenever a file that a conversion might read does."""
    names = [n for n in list_folder(folder) if n.endswith((".safetensors", ".json", ".jinja"))]
    stats = ((name, (folder / name).stat()) for name in names)
    return fingerprint([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def _around(model: Path) -> ModelFiles:
    """A GGUF with the side files beside it, or above it if its folder is one quantisation's."""
    files = _within(model.parent, model, "[!.]*")
    if not selection.quantization(model.parent.name):
        return files
    return _filled(files, _within(model.parent.parent, model, "[!.]*", "[!.]*/[!.]*"))


def _in_other_snapshots(model: Path) -> ModelFiles:
    """In Hugging Face's cache, a side file is under the commit at which it was downloaded."""
    if folder := hf_cache.repository_of(model):
        with suppress(OSError):
            paths = hf_cache.CachedRepository(folder, None).paths
            for name in (name for name, path in paths.items() if path == model):
                chosen = selection.Listing(list(paths)).files_of(name, str(folder))
                return chosen.at(paths.__getitem__, config_files(paths))
    return ModelFiles(str(model))


def _within(folder: Path, model: Path, *patterns: str) -> ModelFiles:
    name, listing = model.relative_to(folder).as_posix(), _listing(folder, patterns, _state(model))
    if name not in listing.names:
        # It is hidden, or newer than the listing.
        listing = selection.Listing([name, *_glob(folder, patterns)])
    return _files(folder, listing.files_of(name, str(folder)), listing)


@lru_cache(maxsize=64)
def _listing(folder: Path, patterns: tuple[str, ...], _state: Hashable) -> selection.Listing:
    """It is shared by a folder's models, or describing them all would take quadratic time."""
    return selection.Listing(_glob(folder, patterns))


def _state(model: Path) -> Hashable:
    """A value that changes with the names beside a model, and in any case every second."""
    with suppress(OSError):
        status, now = model.parent.stat(), time.time()
        if abs(now - status.st_ctime) > _CLOCK_TICK_SECONDS:
            return status.st_ctime_ns, int(now)
    return object()


def _glob(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths]


def _files(folder: Path, chosen: selection.GgufFiles, listing: selection.Listing) -> ModelFiles:
    return chosen.at(folder.joinpath, config_files(listing.names) if listing.is_one_model else [])


def _filled(files: ModelFiles, others: ModelFiles) -> ModelFiles:
    return replace(
        files,
        projector=files.projector or others.projector,
        head=files.head or others.head,
        configs=files.configs or others.configs,
    )
