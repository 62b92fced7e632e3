"""Writes `spills.tar.xz`: a tiny model of each kind of memory, and prefixes that they spilled.

The archive in the repository was written by commit f184164, in the way that `write_archive.py`
describes.
"""

import os
import tarfile
import tempfile
from pathlib import Path

from tests.e2e.server import serve
from tests.fakes.tiny_models import write_tiny_model
from tests.upgrade.write_archive import PROMPT, complete, without_owner

ARCHIVE = Path(__file__).with_name("spills.tar.xz")
KINDS = ("plain", "hybrid", "sliding_window")
NEXT_TURN = PROMPT + "And then?"
KEYS = {"named": "sk-a-named-key", "admin": "sk-the-admin-key"}


def serve_from(folder, **options):
    models = {kind: {"source": str(folder / f"{kind}.gguf"), "gpu_layers": 0} for kind in KINDS}
    return serve(models, pool={"spill_dir": folder / "spill"}, **options)


def with_keys(folder, key, **named):
    return serve_from(folder, key=key, server={"api_keys": named, "admin_key": KEYS["admin"]})


def main(folder):
    for kind in KINDS:
        os.utime(write_tiny_model(folder / f"{kind}.gguf", kind, width=16), (1_700_000_000,) * 2)
    with serve_from(folder) as server:
        for kind in KINDS:
            complete(server, kind)
    for key in KEYS.values():
        with with_keys(folder, key, ann=KEYS["named"]) as server:
            complete(server, "plain")
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name, filter=without_owner)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
