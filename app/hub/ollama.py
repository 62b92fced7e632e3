"""Reads Ollama's model store, and never writes to it.

A store has a manifest for each model, at `manifests/HOST/NAMESPACE/NAME/TAG`. It lists the model's
layers, which are files in `blobs/` that are named after their digests. A manifest's path is a
source like any other file's.

Newer releases put a name in `manifests-v2`, as a link to a blob. That is a manifest, or a list with
one for each runner. What they leave in `manifests` is for a downgrade, and may be out of date.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from app.core.defaults import ModelDefaults
from app.core.errors import SourceError
from app.core.loading import ModelFiles
from app.hub.selection import suggest

T = TypeVar("T")

_MEDIA_TYPE = "application/vnd.ollama.image."
_HOSTS, _NAMESPACE, _TAG = ("registry.ollama.ai", "ollama.com"), "library", "latest"
# A name in the later one wins.
_LAYOUTS = ("manifests", "manifests-v2")
# The runners that read GGUF, best first. The last two are names for Ollama's own engine.
_RUNNERS = ("llamacpp", "ggml", "ollama")
# Such a name only keeps an older Ollama from deleting the blobs of a model that was converted.
_PLACEHOLDER = re.compile(r"llamacpp:[0-9a-f]{64}")
# What Ollama samples with unless a model says otherwise. Its models were tried with these.
DEFAULT_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
# Corral's placement decides these, and none changes what a model writes.
_PLACEMENT = frozenset({
    "num_gpu", "main_gpu", "num_thread", "num_batch", "use_mmap", "use_mlock", "low_vram",
    "numa", "f16_kv", "num_keep",
})  # fmt: skip
_RENAMED = {"penalize_newline": "penalize_nl"}
# A model that was created with no template gets this one, which formats nothing.
_NO_TEMPLATE = "{{ .Prompt }}"


# The pattern keeps a blob's path inside the store.
_Digest = Annotated[str, msgspec.Meta(pattern=r"^sha256[:-][0-9a-fA-F]{64}$")]


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: _Digest
    size: int


class _Document(msgspec.Struct):
    """A manifest, a list of them, or a list's reference to one by its digest."""

    config: _Layer | None = None
    layers: list[_Layer] | None = None
    manifests: "list[_Document] | None" = None
    runner: str = ""
    digest: _Digest | None = None


class _Config(msgspec.Struct):
    renderer: str = ""
    remote_host: str = ""


class _Parameters(msgspec.Struct):
    """The parameters that are not samplers."""

    stop: tuple[str, ...] | None = None
    num_ctx: int = 0
    num_predict: int = 0


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str = ""


def find_store(folder: Path) -> Path | None:
    """The store that a folder is, or that it holds as `~/.ollama` does."""
    return next(filter(_is_store, (folder, folder / "models")), None)


def is_manifest(path: Path) -> bool:
    above = path.parents
    return len(above) > 4 and above[3].name in _LAYOUTS and _is_store(above[4])


def manifests(store: Path) -> dict[str, Path]:
    """Map each model's name, as `ollama list` shows it, to its manifest."""
    found: dict[str, Path] = {}
    for folder in (store / layout for layout in _LAYOUTS):
        if os.path.exists(folder) and not os.access(folder, os.R_OK | os.X_OK):  # noqa: PTH110
            raise SourceError(f"The folder {folder} cannot be read: check its permissions.")
        paths = sorted(folder.glob("/".join(["[!.]*"] * 4)))
        found |= {model_name(path): path for path in paths if os.path.isfile(path)}  # noqa: PTH113
    return {name: path for name, path in found.items() if not _PLACEHOLDER.fullmatch(name)}


def model_name(manifest: Path) -> str:
    host, namespace, name, tag = manifest.parts[-4:]
    if host not in _HOSTS:
        return f"{host}/{namespace}/{name}:{tag}"
    return f"{name}:{tag}" if namespace == _NAMESPACE else f"{namespace}/{name}:{tag}"


def choose(store: Path, name: str) -> Path:
    """The manifest of the model with this name. No name will do for a store of one model."""
    found = manifests(store)
    if not found:
        raise SourceError(f"Ollama's store at {store} holds no model. Get one with `ollama pull`.")
    if not name and len(found) > 1:
        raise SourceError(
            f"Ollama's store at {store} holds several models. "
            f"Name one, as in {store}:{next(iter(found))}."
        )
    for each, path in found.items():
        if not name or each.casefold() in (name.casefold(), f"{name.casefold()}:{_TAG}"):
            return path
    raise SourceError(f"Ollama's store at {store} has no {name}. {suggest(name, list(found))}")


class Manifest:
    """One model of a store. Any fault is a `SourceError` that names the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._name = model_name(path)
        document = self._decode(path, _Document)
        if document.manifests:
            document = self._for_llama_cpp(document.manifests)
        if not document.config:
            raise self._fault(path, "is damaged (it has no config)")
        self._layers = document.layers or []
        self._config = self._decode(self._blob(document.config), _Config)

    def files(self) -> ModelFiles:
        """The model's files, once every layer that it needs has been found whole."""
        if self._config.remote_host:
            raise SourceError(
                f"{self._name} runs at {self._config.remote_host}, so {self._path} lists no "
                "weights. Use a model that runs locally."
            )
        weights = self._blobs("model")
        if len(weights) != 1:
            raise self._not_gguf()
        self.defaults()
        return ModelFiles(
            str(weights[0]),
            next(map(str, self._blobs("projector")), None),
            adapters=tuple(map(str, self._blobs("adapter"))),
            manifest=str(self._path),
        )

    def defaults(self) -> ModelDefaults:
        """Its sampling parameters have yet to be validated."""
        known = self._json("params", _Parameters) or _Parameters()
        others = self._json("params", dict[str, Any]) or {}
        skipped = _PLACEMENT.union(_Parameters.__struct_fields__)
        sampling = {_RENAMED.get(key, key): v for key, v in others.items() if key not in skipped}
        messages = self._json("messages", list[_Message]) or []
        template = (self._text("template") or self._text("prompt")).strip()
        return ModelDefaults(
            sampling=DEFAULT_SAMPLING | sampling,
            # Zero and less mean no limit.
            max_tokens=known.num_predict if known.num_predict > 0 else None,
            stop=tuple(filter(None, known.stop or ())),
            context=known.num_ctx if known.num_ctx > 0 else None,
            system=self._text("system"),
            messages=tuple((message.role, message.content) for message in messages),
            has_go_template=bool(self._config.renderer) or template not in ("", _NO_TEMPLATE),
        )

    def _for_llama_cpp(self, listed: list[_Document]) -> _Document:
        """A list may name manifests that were never pulled, so those that are here come first."""
        usable = [each for runner in _RUNNERS for each in listed if each.runner.lower() == runner]
        if not usable:
            raise self._not_gguf()
        for each in usable:
            if each.config or not each.digest:
                return each
            if os.path.exists(path := self._path_of(each.digest)):  # noqa: PTH110
                return self._decode(path, _Document)
        raise self._fault(path, "is missing")

    def _path_of(self, digest: str) -> Path:
        return self._path.parents[4] / "blobs" / digest.replace(":", "-")

    def _blobs(self, kind: str) -> list[Path]:
        return [self._blob(each) for each in self._layers if each.media_type == _MEDIA_TYPE + kind]

    def _blob(self, layer: _Layer) -> Path:
        path = self._path_of(layer.digest)
        try:
            size = path.stat().st_size
        except OSError as error:
            raise self._fault(path, f"cannot be read ({error.strerror})") from None
        if size != layer.size:
            raise self._fault(path, f"has {size:,} bytes instead of {layer.size:,}")
        return path

    def _text(self, kind: str) -> str:
        """As in Ollama, the last layer of a kind is the one that counts."""
        blobs = self._blobs(kind)
        return self._read(blobs[-1]).decode(errors="replace") if blobs else ""

    def _json(self, kind: str, shape: type[T]) -> T | None:
        blobs = self._blobs(kind)
        return self._decode(blobs[-1], shape) if blobs else None

    def _decode(self, path: Path, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self._read(path), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._fault(path, f"is damaged ({error})") from None

    def _read(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise self._fault(path, f"cannot be read ({error.strerror})") from None

    def _not_gguf(self) -> SourceError:
        return SourceError(
            f"{self._name} is not stored as one GGUF file ({self._path}), so llama.cpp cannot "
            "load it. Serve a GGUF build of it: https://huggingface.co/models?library=gguf"
        )

    def _fault(self, path: Path, problem: str) -> SourceError:
        return SourceError(
            f"{path} {problem}, and Ollama's model {self._name} needs it. "
            f"Run `ollama pull {self._name}` against Ollama's own server, or create the model "
            "again."
        )


def _is_store(folder: Path) -> bool:
    # Unlike Path's, this check takes a folder that cannot be searched as absent.
    blobs, *layouts = (os.path.isdir(folder / name) for name in ("blobs", *_LAYOUTS))  # noqa: PTH112
    return blobs and any(layouts)
