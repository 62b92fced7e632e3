"""Writes a model store as Ollama does. tests/e2e/test_ollama_store.py checks a real one."""

import hashlib
import json
from pathlib import Path


def add_model(store, name, model, *, config=None, **layers):
    """Each layer is a path, a text or a JSON value. Returns the manifest's path."""
    name, _, tag = name.rpartition(":")
    place = ["registry.ollama.ai", "library", *name.split("/")]
    place = place[: 3 - len(place[2:])] + place[2:]
    layers = {"model": model, **layers}
    document = {
        "schemaVersion": 2,
        "config": _layer(store, "application/vnd.docker.container.image.v1+json", config or {}),
        "layers": [
            _layer(store, f"application/vnd.ollama.image.{kind}", content)
            for kind, content in layers.items()
            if content is not None
        ],
    }
    path = Path(store, "manifests", *place, tag)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def link_name(store, name, target):
    """Gives a library model a name as Ollama 0.40 does: a link to a manifest, or to a list.

    `target` is a manifest's text, or `{runner: text}`, in which None was never pulled.
    """
    if isinstance(target, dict):
        kind = "application/vnd.docker.distribution.manifest.v2+json"
        absent = {"mediaType": kind, "digest": f"sha256:{'0' * 64}"}
        listed = [
            {**(_layer(store, kind, text) if text else absent), "runner": runner}
            for runner, text in target.items()
        ]
        target = {"mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": listed}
    _layer(store, "", target)
    path = Path(store, "manifests-v2", "ollama.com", "library", *name.split(":"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(f"../../../../blobs/{blob_of(store, target).name}")
    return path


def blob_of(store, content):
    return Path(store, "blobs", f"sha256-{hashlib.sha256(_bytes(content)).hexdigest()}")


def snapshot(folder):
    """A value that changes if anything below the folder is written."""
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def _layer(store, media_type, content):
    blob = blob_of(store, content)
    blob.parent.mkdir(parents=True, exist_ok=True)
    if not blob.exists():
        blob.write_bytes(_bytes(content))
    digest = blob.name.replace("-", ":")
    return {"mediaType": media_type, "digest": digest, "size": blob.stat().st_size}


def _bytes(content):
    if isinstance(content, Path):
        return content.read_bytes()
    return (content if isinstance(content, str) else json.dumps(content)).encode()
