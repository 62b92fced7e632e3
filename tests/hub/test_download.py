import errno
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from app.core.errors import SourceError
from tests.fakes.hub import mock_hub

WEIGHTS = random.Random(0).randbytes(100_000)
FILE = "m-Q4_K_M.gguf"


@pytest.fixture(autouse=True)
def commit(remote, monkeypatch):
    # These files are any bytes. test_updates.py has those that must be models.
    monkeypatch.setattr("app.hub.vetting.fault", lambda *_: None)
    return remote.publish("Acme/M", {FILE: WEIGHTS, "m-Q8_0.gguf": b"eight"})


def content(files):
    return Path(files.model).read_bytes()


def test_only_the_chosen_file_is_downloaded_with_progress(get, remote):
    reports = []
    assert content(get("acme/m", report=reports.append)) == WEIGHTS
    assert remote.downloads == [(FILE, 0)]
    done = [report.done for report in reports]
    assert done == sorted(done)
    assert (done[0], done[-1]) == (0, len(WEIGHTS))
    assert {report.total for report in reports} == {len(WEIGHTS)}


def test_every_name_for_a_cached_model_needs_no_network(get, hub, remote, commit):
    files = get("Acme/M")
    requests = remote.requests
    for source in ("Acme/M", "acme/m:q4_k_m", f"Acme/M:{FILE}", "Acme/M@main", f"Acme/M@{commit}"):
        assert hub.is_local(source)
        assert hub.fetch(source) == files
    assert not hub.is_local("Acme/M:Q8_0")
    assert not hub.is_local("Acme/M@other")
    assert remote.requests == requests


def test_split_files_arrive_together_and_quantisations_share_the_projector(get, remote):
    parts = {f"Q4_0/v-Q4_0-0000{n}-of-00002.gguf": b"part %d" % n for n in (1, 2)}
    remote.publish("acme/v", {**parts, "v-Q8_0.gguf": b"eight", "mmproj-v-f16.gguf": b"eyes"})
    files = get("acme/v:Q4_0")
    assert content(files) == b"part 1"
    assert Path(files.model).with_name("v-Q4_0-00002-of-00002.gguf").read_bytes() == b"part 2"
    assert Path(files.projector).read_bytes() == b"eyes"
    assert get("acme/v:Q8_0").projector == files.projector
    assert len(remote.downloads) == 4


def test_revisions_are_kept_apart(get, remote):
    remote.publish("Acme/M", {FILE: b"older"}, revision="refs/pr/1")
    assert content(get("Acme/M@refs/pr/1")) == b"older"
    assert content(get("Acme/M")) == WEIGHTS
    assert content(get("Acme/M@refs/pr/1")) == b"older"


def test_a_refresh_downloads_only_what_changed_and_drops_the_old_copy(get, hub, remote):
    old = get("Acme/M")
    remote.publish("Acme/M", {FILE: WEIGHTS, "README.md": b"new"})
    assert get("Acme/M", refresh=True) == old
    assert len(remote.downloads) == 1
    remote.publish("Acme/M", {FILE: b"retrained"})
    assert content(get("Acme/M:Q4_K_M", refresh=True)) == b"retrained"
    assert content(hub.fetch("Acme/M")) == b"retrained"
    assert not Path(old.model).exists()


@pytest.mark.parametrize(
    ("first", "kept"), [("m-Q8_0.gguf", True), ("gone-Q8_0.gguf", False), ("m-DFlash.gguf", False)]
)
def test_a_refresh_keeps_the_default_file_while_it_is_a_model(get, remote, first, kept):
    remote.publish("acme/n", {first: b"first"})
    get("acme/n")
    remote.publish("acme/n", {FILE: b"new", "m-Q8_0.gguf": b"first", "m-DFlash.gguf": b"first"})
    assert content(get("acme/n", refresh=True)) == (b"first" if kept else b"new")
    assert len(remote.downloads) == (1 if kept else 2)


def test_dropped_connections_and_busy_replies_resume_where_they_stopped(get, remote):
    remote.cut_after, remote.failures = 30_000, [503, 429]
    assert content(get("Acme/M")) == WEIGHTS
    assert [start for _, start in remote.downloads] == [0, 0, 0, 30_000, 60_000, 90_000]


def test_a_download_that_stops_advancing_fails_and_can_start_again(get, hub, remote):
    remote.cut_after, remote.honours_ranges = 30_000, False
    with pytest.raises(SourceError, match=r"interrupted at 30,000 of 100,000 bytes.*resumes"):
        get("Acme/M")
    assert not hub.is_local("Acme/M")
    remote.cut_after = None
    assert content(get("Acme/M")) == WEIGHTS


def test_damage_in_transit_is_caught_and_not_kept(get, remote):
    remote.corrupts = True
    with pytest.raises(SourceError, match="does not match the Hub's checksum"):
        get("Acme/M")
    remote.corrupts = False
    assert content(get("Acme/M")) == WEIGHTS


def test_a_cached_file_that_was_truncated_is_fetched_again(get, hub):
    Path(get("Acme/M").model).write_bytes(WEIGHTS[:10])
    assert not hub.is_local("Acme/M")
    assert content(get("Acme/M")) == WEIGHTS


def test_a_damaged_index_costs_no_download(get, hub, remote):
    files = get("Acme/M")
    next(hub.cache.folder.rglob("index.json")).write_text("{")
    assert get("Acme/M") == files
    assert len(remote.downloads) == 1


def test_too_little_space_is_refused_before_downloading(get, remote, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=99_999))
    with pytest.raises(SourceError, match=r"disk is too full.*mes modèles.*hub.cache_dir"):
        get("Acme/M")
    assert remote.downloads == []


def test_a_disk_that_fills_during_a_download_is_named(get, hub, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(SourceError, match="the disk is full"):
        get("Acme/M")
    assert not hub.is_local("Acme/M")


def test_a_cache_folder_that_cannot_be_made_is_named(get, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SourceError, match=r"could not be stored in .*file.*Not a directory"):
        get("Acme/M", cache_dir=tmp_path / "file")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("acme/mispelt", "acme/mispelt was not found.*spelling"),
        ("acme/private", "if it is private, set HF_TOKEN"),
        ("acme/gated", "is gated. Accept its terms at http.*/acme/gated"),
        ("acme/m@nope", "no branch, tag or commit called nope"),
        ("acme/m:Q4_KM", "Did you mean Q4_K_M"),
        ("acme/m:m-Q8.gguf", "Did you mean m-Q8_0.gguf"),
        ("acme/pickled", "holds no GGUF model and no model.safetensors"),
        ("acme/a--b", "not a valid repository name"),
    ],
)
def test_each_fault_gets_one_helpful_line(get, remote, source, message):
    remote.publish("acme/private", {FILE: b"x"}, token="secret")
    remote.publish("acme/gated", {FILE: b"x"}, token="secret", gated=True)
    remote.publish("acme/pickled", {"pytorch_model.bin": b"x"})
    with pytest.raises(SourceError, match=message) as raised:
        get(source)
    assert "\n" not in raised.value.message


def test_the_token_comes_from_the_settings_or_the_environment(get, remote, monkeypatch):
    remote.publish("acme/gated", {FILE: b"a", "m-Q8_0.gguf": b"b"}, token="secret", gated=True)
    assert content(get("acme/gated", token="secret")) == b"a"
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert content(get("acme/gated:Q8_0", token=None)) == b"b"


def test_an_unreachable_hub_is_named(get):
    with mock_hub() as stopped:
        pass
    with pytest.raises(SourceError, match=f"could not be fetched from {stopped.url}.*network"):
        get("Acme/M", endpoint=stopped.url)


def test_an_mtp_head_is_downloaded_with_its_model(get, hub, remote):
    names = ("h-Q8_0.gguf", "mtp-h-Q4_K_M.gguf", "dflash-h-Q4_K_M.gguf")
    remote.publish("acme/h", {name: name.encode() for name in names})
    files = get("acme/h")
    assert (content(files), Path(files.head).read_text()) == (b"h-Q8_0.gguf", names[1])
    assert sorted(name for name, _ in remote.downloads) == list(names[:2])
    assert hub.fetch("acme/h") == files
