"""Pulls of files that are already cached, with real GGUFs and the real llama.cpp."""

from pathlib import Path

import pytest

from app.core.errors import SourceError
from app.hub.sources import parse
from tests.fakes.checkpoints import write_llama
from tests.fakes.tiny_models import write_projector, write_tiny_model

FILE = "m-F32.gguf"
DAMAGE = {
    "no known signature": lambda _: b"<!doctype html>",
    "is truncated": lambda whole: whole[: len(whole) // 2],
    "is unfinished": lambda whole: whole[: len(whole) // 2].ljust(len(whole), b"\0"),
    "attn_q": lambda whole: whole.replace(b"blk.0.attn_q.weight", b"blk.0.attn_x.weight"),
}


def overwrite(path, start):
    with Path(path).open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 16)


@pytest.mark.parametrize("cause", DAMAGE)
def test_an_update_that_cannot_be_loaded_is_refused(get, hub, remote, tiny_model, cause):
    whole = tiny_model.read_bytes()
    remote.publish("o/r", {FILE: whole})
    files = get("o/r")
    remote.publish("o/r", {FILE: DAMAGE[cause](whole)})
    # A spelling that is new to the cache updates it too.
    for source, refresh in (("o/r", True), ("o/r:m-F32", False)):
        with pytest.raises(SourceError, match=f"the cached copy is kept.*{cause}"):
            get(source, refresh=refresh)
    assert (hub.fetch("o/r"), Path(files.model).read_bytes()) == (files, whole)
    assert hub.cache.repo(parse("o/r")).unfinished_bytes() == 0


def test_a_first_pull_of_a_web_page_is_refused(get, hub, remote):
    remote.publish("o/r", {FILE: b"<!doctype html>"})
    with pytest.raises(SourceError, match="no known signature"):
        get("o/r", refresh=True)
    assert not hub.is_local("o/r")


@pytest.mark.parametrize(
    ("name", "write"), [(FILE, write_tiny_model), ("mmproj.gguf", write_projector)]
)
def test_a_sound_update_replaces_a_model_or_a_side_file(get, remote, tmp_path, name, write):
    first = write(tmp_path / "first.gguf").read_bytes()
    for content in (first, first[:-4] + b"\0\0\x80\x3f" + b" "):
        remote.publish("o/r", {name: content})
        assert Path(get(f"o/r:{name}", refresh=True).model).read_bytes() == content


def test_a_pull_fetches_again_only_what_is_damaged(get, remote, tiny_model):
    published = {FILE: tiny_model.read_bytes(), "generation_config.json": b"{}".ljust(20)}
    remote.publish("o/r", published)
    files = get("o/r")
    for path, start in ((files.model, 0), (files.model, 100_000), (files.configs[0], 0)):
        overwrite(path, start)
        remote.downloads.clear()
        get("o/r", refresh=True)
        assert remote.downloads == [(Path(path).name, 0)]
        assert Path(path).read_bytes() == published[Path(path).name]


def test_a_file_is_kept_while_its_replacement_cannot_be_fetched(get, remote, tiny_model):
    remote.publish("o/r", {FILE: tiny_model.read_bytes()})
    overwrite(path := get("o/r").model, 100_000)
    remote.failures = [403]
    with pytest.raises(SourceError, match="refused access"):
        get("o/r", refresh=True)
    assert Path(path).exists()


@pytest.mark.parametrize("place", ["hub", "folder"])
def test_a_damaged_conversion_is_redone_by_a_pull(get, hub, remote, tmp_path, place):
    remote.publish("o/r", folder := write_llama(tmp_path / "llama"))
    source = "o/r" if place == "hub" else str(folder)
    whole = (path := Path(get(source).model)).read_bytes()
    overwrite(path, 0)
    assert Path(hub.fetch(source, refresh=True).model).read_bytes() == whole
