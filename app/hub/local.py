"""Finds the files of a source that needs no download or conversion."""

from pathlib import Path

from app.core.loading import ModelFiles
from app.hub import selection
from app.hub.cache import Cache, fingerprint
from app.hub.sources import HubSource, LocalSource, list_folder


def locate(source: HubSource | LocalSource, cache: Cache) -> ModelFiles | None:
    if isinstance(source, HubSource):
        return cache.repo(source).find(source.selector, source.revision)
    path = source.path
    if not path.is_dir():
        names = [path.name, *(other.name for other in path.parent.glob("[!.]*"))]
        return _files(path.parent, selection.files_of(path.name, names, str(path.parent)))
    chosen = selection.choose(list_folder(path), source.selector, str(path))
    if chosen is not None:
        return _files(path, chosen)
    return cache.repo(source).find(source.selector, folder_state(path))


def folder_state(folder: Path) -> str:
    """Return a fingerprint that changes whenever a file that a conversion might read does."""
    names = [n for n in list_folder(folder) if n.endswith((".safetensors", ".json", ".jinja"))]
    stats = ((name, (folder / name).stat()) for name in names)
    return fingerprint([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def _files(folder: Path, chosen: selection.GgufFiles) -> ModelFiles:
    projector = chosen.projector and str(folder / chosen.projector)
    head = chosen.head and str(folder / chosen.head)
    return ModelFiles(str(folder / chosen.parts[0]), projector, head)
