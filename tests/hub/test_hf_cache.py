import errno
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir

from app.config.settings import HubSettings
from app.core.errors import SourceError
from app.hub.sources import expand
from app.hub.store import Hub
from tests.fakes.checkpoints import write_llama
from tests.fakes.hub import add_to_hf_cache
from tests.fakes.ollama_store import snapshot

Q4, Q8, EYES = "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-m-F16.gguf"
OLD, NEW, OTHER = "a" * 40, "b" * 40, "c" * 40


def contents(files):
    return [Path(path).read_bytes() for path in (files.model, files.projector) if path]


def test_the_fake_cache_is_one_that_huggingface_hub_reads(hf_cache):
    add_to_hf_cache(hf_cache, "Acme/M", OLD, {Q4: b"four", "sub/a.json": b"{}"})
    (repo,) = scan_cache_dir(hf_cache).repos
    assert (repo.repo_id, repo.nb_files, repo.refs["main"].commit_hash) == ("Acme/M", 2, OLD)


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("same_disk", [True, False])
def test_a_file_from_an_earlier_commit_is_not_downloaded_again(
    get, hub, remote, hf_cache, monkeypatch, links, same_disk
):
    def cross(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if not same_disk:
        monkeypatch.setattr(os, "link", cross)
    add_to_hf_cache(hf_cache, "acme/m", OLD, {Q4: b"four", EYES: b"dim!"}, links=links)
    remote.publish("Acme/M", {Q4: b"four", EYES: b"eyes", "README.md": b"Later"})
    before = snapshot(hf_cache)
    files = get("Acme/M")
    assert contents(files) == [b"four", b"eyes"]
    assert Path(files.model).is_symlink() != same_disk
    assert remote.downloads == [(EYES, 0)]
    hub.remove("Acme/M")
    assert snapshot(hf_cache) == before


def test_a_copy_that_is_damaged_or_has_gone_is_downloaded(get, remote, hf_cache, monkeypatch):
    monkeypatch.setattr(Path, "hardlink_to", lambda *_: Path("/").read_bytes())
    folder = add_to_hf_cache(hf_cache, "Acme/M", OLD, {Q4: b"four", Q8: b"eight"})
    remote.publish("Acme/M", {Q4: b"four", Q8: b"eight"})
    (folder / Q8).write_bytes(b"8ight")
    assert contents(get("Acme/M:Q8_0")) == [b"eight"]
    assert (folder / Q8).read_bytes() == b"8ight"
    get("Acme/M")
    shutil.rmtree(hf_cache)
    assert contents(get("Acme/M")) == [b"four"]
    assert remote.downloads == [(Q8, 0), (Q4, 0)]


@pytest.fixture
def commits(hf_cache):
    """Files that came at two commits of main, and at one of another branch."""
    halves = {f"m-F16-0000{part}-of-00002.gguf": b"half" for part in (1, 2)}
    first, second = ({name: content} for name, content in halves.items())
    add_to_hf_cache(hf_cache, "Acme/M", OLD, {Q4: b"four", Q8: b"old eight", **first})
    add_to_hf_cache(hf_cache, "Acme/M", NEW, {Q8: b"eight", EYES: b"eyes", **second})
    add_to_hf_cache(hf_cache, "Acme/M", OTHER, {Q8: b"v2", "m-Q2_K.gguf": b"two"}, ref="v2")


def test_offline_the_cache_answers_for_the_hub(get, remote, settings, commits):
    assert contents(get("acme/m:q8_0", offline=True)) == [b"eight", b"eyes"]
    assert contents(get("Acme/M:Q8_0@v2", offline=True)) == [b"v2"]
    offline = Hub(HubSettings(**settings.model_dump() | {"offline": True}))
    assert contents(offline.fetch("Acme/M")) == [b"four", b"eyes"]
    for source in ("Acme/M:Q2_K", "Acme/M:F16", "Acme/M@v3"):
        with pytest.raises(SourceError, match=r"is not in the cache.*offline"):
            offline.fetch(source)
    assert remote.requests == 0


def test_offline_its_safetensors_are_converted(get, hf_cache, tmp_path):
    write_llama(folder := tmp_path / "llama")
    add_to_hf_cache(hf_cache, "Acme/L", OLD, {p.name: p.read_bytes() for p in folder.iterdir()})
    before = snapshot(hf_cache)
    assert contents(get("Acme/L", offline=True))[0].startswith(b"GGUF")
    assert snapshot(hf_cache) == before


def test_it_answers_for_a_hub_that_fails_but_never_updates_a_model(get, remote, commits):
    remote.publish("Acme/M", {Q8: b"newest"})
    get("Acme/M:Q8_0")
    remote.repositories.clear()
    assert contents(get("Acme/M:Q4_K_M")) == [b"four", b"eyes"]
    with pytest.raises(SourceError, match="not found on the Hub"):
        get("Acme/M:Q8_0", refresh=True)
    assert contents(get("Acme/M:Q8_0")) == [b"newest"]


@pytest.mark.parametrize("below", ["..", ".", "models--Acme--M"])
def test_as_a_folder_it_gives_each_model_once(hub, hf_cache, commits, below):
    found = {
        name: contents(hub.fetch(path)) for name, path in expand(f"{hf_cache}/{below}").items()
    }
    assert found == {
        "Acme/M:Q4_K_M": [b"four", b"eyes"],
        "Acme/M:Q8_0": [b"eight", b"eyes"],
        "Acme/M:Q2_K": [b"two", b"eyes"],
    }


def test_models_that_share_a_quantisation_go_by_their_files(hf_cache):
    add_to_hf_cache(hf_cache, "Acme/M", OLD, {"a-Q8_0.gguf": b"a", "b-Q8_0.gguf": b"b"})
    (hf_cache / "own.gguf").touch()
    assert list(expand(str(hf_cache))) == ["own", "Acme/M:a-Q8_0.gguf", "Acme/M:b-Q8_0.gguf"]
