"""Parses a source as a user typed it. Nothing here uses the network."""

import os
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar
from urllib.parse import unquote

from app.core.errors import SourceError
from app.hub import hf_cache, ollama, selection

DEFAULT_REVISION = "main"

_NAME = r"\w[\w.-]*"
_HUB = re.compile(rf"({_NAME}/{_NAME})/?(?::([^@]+))?(?:@(\S+))?", re.ASCII)
_SITE = re.compile(r"(?:https?://)?(?:huggingface\.co|hf\.co)/|hf://")
_PAGE = re.compile(rf"({_NAME}/{_NAME})/(?:blob|resolve|tree)/([^/?]+)/?([^?]+)?(?:\?.*)?")
_OLLAMA_HINT = (
    "Give the folder that OLLAMA_MODELS names, or /usr/share/ollama/.ollama if Ollama runs as a "
    "Linux service."
)


@dataclass(frozen=True)
class LocalSource:
    """A file or folder on this machine."""

    path: Path
    # A quantisation or a file's name; empty for the default.
    selector: str = ""
    revision: ClassVar[str] = DEFAULT_REVISION


@dataclass(frozen=True)
class HubSource:
    """A Hugging Face repository, with the quantisation or file and the revision that are wanted."""

    repository: str
    selector: str = ""
    revision: str = DEFAULT_REVISION

    def __str__(self) -> str:
        selector = f":{self.selector}" if self.selector else ""
        revision = "" if self.revision == DEFAULT_REVISION else f"@{self.revision}"
        return f"{self.repository}{selector}{revision}"

    @property
    def uri(self) -> str:
        """A spelling that no file or folder can be mistaken for."""
        return f"hf://{self}"


def parse(source: str) -> LocalSource | HubSource:
    """Anything that exists on disk is local, even if it could also name a repository."""
    source = source.strip()
    on_disk = None if source.startswith("hf://") else _on_disk(source)
    if found := on_disk or _on_hub(source):
        return found
    if source.startswith(("/", ".", "~")) or selection.is_gguf(source):
        hint = f" {_OLLAMA_HINT}" if ".ollama" in Path(source).parts else ""
        raise SourceError(f"There is no file or folder at {_absolute(source)}.{hint}")
    raise SourceError(
        f"{source!r} is not a file, a folder or a Hub repository. Give a path, or "
        "owner/repo[:QUANT or FILE][@REVISION], such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )


def parse_hub(source: str) -> HubSource | None:
    """For a source from a request. It never looks at the disk, so it reveals nothing about it."""
    found = _on_hub(source.strip())
    # A page's address can hold characters that the short spelling cannot.
    return found if found and _on_hub(found.uri) == found else None


def expand(source: str, configured: Collection[str] = ()) -> dict[str, str]:
    """Map the id of each model in a command-line source to a source for that model alone.

    `configured` has the names that the command would also have taken.
    """
    try:
        parsed = parse(source)
    except SourceError as error:
        hint = f" Configured models: {', '.join(configured)}." if configured else ""
        raise SourceError(error.message + hint) from None
    if isinstance(parsed, HubSource):
        return {source: source}
    path = parsed.path
    if ollama.is_manifest(path):
        return {ollama.model_name(path): str(path)}
    if store := ollama.find_store(path):
        if not parsed.selector and (found := folder_models(store)):
            return found
        return expand(str(ollama.choose(store, parsed.selector)))
    if not path.is_dir():
        return {selection.stem(path.name): str(path)}
    if parsed.selector:
        return {f"{path.name}:{parsed.selector}": f"{path}:{parsed.selector}"}
    if found := folder_models(path):
        return found
    if path.name == ".ollama":
        raise SourceError(f"{path} holds none of Ollama's models that can be read. {_OLLAMA_HINT}")
    selection.safetensors(list_folder(path), str(path))
    return {path.name: str(path)}


def folder_models(path: Path) -> dict[str, str]:
    """Map the id of each GGUF model below a folder to its file, or to its Ollama manifest."""
    if store := ollama.find_store(path):
        return {name: str(manifest) for name, manifest in ollama.manifests(store).items()}
    names, repositories = [], set()
    for name in filter(selection.is_gguf, list_folder(path)):
        repository = hf_cache.repository_of(path / name)
        if repository and repository.is_relative_to(path):
            repositories.add(repository)
        else:
            names.append(name)
    models = selection.models(names)
    uses = Counter(selection.stem(name) for name in models)

    def model_id(name: str) -> str:
        stem = selection.stem(name)
        return stem if uses[stem] == 1 else Path(name).with_name(stem).as_posix()

    found = {model_id(name): str(path / name) for name in models}
    for repository in sorted(repositories):
        with suppress(OSError):
            found |= hf_cache.CachedRepository(repository, None).models()
    return found


def list_folder(folder: Path) -> list[str]:
    """List the files below a folder that are not hidden, by their relative paths."""
    if not os.access(folder, os.R_OK | os.X_OK):
        raise SourceError(f"The folder {folder} cannot be read: check its permissions.")
    names: list[str] = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders[:] = [
            name
            for name in folders
            # A link back up the tree would never end.
            if not name.startswith(".")
            and not here.resolve().is_relative_to((here / name).resolve())
        ]
        visible = (here / name for name in files if not name.startswith("."))
        names += (path.relative_to(folder).as_posix() for path in visible if path.is_file())
    return sorted(names)


def _absolute(text: str) -> Path:
    # Links stay unresolved: a split model's parts are found by their names.
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111


def _on_disk(source: str) -> LocalSource | None:
    # Unlike Path's, these checks take a name that is too long or unreadable as absent.
    if source and os.path.exists(_absolute(source)):  # noqa: PTH110
        return LocalSource(_absolute(source))
    folder, _, selector = source.rpartition(":")
    if folder and os.path.isdir(_absolute(folder)):  # noqa: PTH112
        return LocalSource(_absolute(folder), selector)
    # One of Ollama's names has a colon of its own.
    store, _, name = folder.rpartition(":")
    if store and ollama.find_store(_absolute(store)):
        return LocalSource(_absolute(store), f"{name}:{selector}")
    return None


def _on_hub(source: str) -> HubSource | None:
    if site := _SITE.match(source):
        source = source[site.end() :]
        if page := _PAGE.fullmatch(source):
            return HubSource(page[1], unquote(page[3] or ""), unquote(page[2]))
    match = _HUB.fullmatch(source)
    # models/name.gguf is far more often a mistyped path than a repository.
    if match is None or (selection.is_gguf(source) and match[1] == source and not site):
        return None
    return HubSource(match[1], match[2] or "", match[3] or DEFAULT_REVISION)
