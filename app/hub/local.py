"""Finds the files of a source that needs no download or conversion."""

from pathlib import Path

from msgspec.structs import replace

from app.core.loading import ModelFiles
from app.hub import ollama, selection
from app.hub.cache import Cache, fingerprint
from app.hub.configs import config_files
from app.hub.sources import HubSource, LocalSource, list_folder


def locate(source: HubSource | LocalSource, cache: Cache) -> ModelFiles | None:
    if isinstance(source, HubSource):
        return cache.repo(source).find(source.selector, source.revision)
    path = source.path
    if store := ollama.find_store(path):
        path = ollama.choose(store, source.selector)
    if ollama.is_manifest(path):
        return ollama.Manifest(path).files()
    if not path.is_dir():
        return _around(path)
    names = list_folder(path)
    chosen = selection.choose(names, source.selector, str(path))
    if chosen is not None:
        return _filled(_files(path, chosen, names), _around(path / chosen.parts[0]))
    converted = cache.repo(source).find(source.selector, folder_state(path))
    return converted and replace(converted, configs=_paths(path, config_files(names)))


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


def _within(folder: Path, model: Path, *patterns: str) -> ModelFiles:
    paths = (model, *(path for pattern in patterns for path in folder.glob(pattern)))
    names = [path.relative_to(folder).as_posix() for path in paths]
    return _files(folder, selection.files_of(names[0], names, str(folder)), names)


def _files(folder: Path, chosen: selection.GgufFiles, names: list[str]) -> ModelFiles:
    projector = chosen.projector and str(folder / chosen.projector)
    head = chosen.head and str(folder / chosen.head)
    configs = config_files(names) if selection.is_one_model(names) else []
    return ModelFiles(str(folder / chosen.parts[0]), projector, head, _paths(folder, configs))


def _filled(files: ModelFiles, others: ModelFiles) -> ModelFiles:
    return replace(
        files,
        projector=files.projector or others.projector,
        head=files.head or others.head,
        configs=files.configs or others.configs,
    )


def _paths(folder: Path, names: list[str]) -> tuple[str, ...]:
    return tuple(str(folder / name) for name in names)
