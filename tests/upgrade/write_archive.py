"""Writes `stored.tar.xz`: a model cache and a spill store, as an earlier Corral leaves them.

The archive in the repository was written by commit 4d61f1b, from generated models:

    mkdir old && git archive 4d61f1b | tar -x -C old
    cd old && PYTHONPATH=. python ../tests/upgrade/write_archive.py

It is an archive because a spilled prefix's key holds its model's modification time, which git
does not keep. The key holds llama.cpp's version too, so write it again when that pin changes.
"""

import os
import tarfile
import tempfile
from pathlib import Path

from app.config.settings import HubSettings
from app.hub.store import Hub
from tests.e2e.server import serve
from tests.fakes.checkpoints import write_llama
from tests.fakes.hub import mock_hub
from tests.fakes.tiny_models import write_tiny_model

ARCHIVE = Path(__file__).with_name("stored.tar.xz")
MODELS = {
    "downloaded": {"source": "corral/downloaded", "gpu_layers": 0},
    # Options that are set, so that the key is checked for more than their defaults.
    "converted": {
        "source": "corral/converted",
        "gpu_layers": 0,
        "cache_type_k": "q8_0",
        "rope_scaling": "yarn",
        "rope_freq_scale": 0.5,
        "yarn_beta_fast": 16.0,
        "yarn_original_context": 128,
    },
}
PROMPT = "A long day of rain kept all of us indoors. " * 4


def serve_from(folder, hub_url):
    hub = {"cache_dir": folder / "cache", "endpoint": hub_url}
    return serve(MODELS, hub=hub, pool={"spill_dir": folder / "spill"})


def complete(server, model, **fields):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 5}
    return server.http.post("/v1/completions", json=body | fields).raise_for_status().json()


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(folder):
    with mock_hub() as remote:
        model = write_tiny_model(folder / "tiny.gguf", layers=1, width=32)
        remote.publish("corral/downloaded", {"tiny-F32.gguf": model.read_bytes()})
        remote.publish("corral/converted", write_llama(folder / "checkpoint"))
        hub = Hub(HubSettings(cache_dir=folder / "cache", endpoint=remote.url))
        for table in MODELS.values():
            # Whole seconds, which every archive and file system keeps exactly.
            os.utime(hub.fetch(table["source"]).model, (1_700_000_000,) * 2)
        with serve_from(folder, remote.url) as server:
            for name in MODELS:
                complete(server, name)
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in ("cache", "spill"):
            archive.add(folder / name, name, filter=without_owner)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
