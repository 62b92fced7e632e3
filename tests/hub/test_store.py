"""The Hub as the front uses it, with its real child process."""

import fcntl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from app.config.settings import HubSettings
from app.core.errors import SourceError
from app.hub.sources import parse
from app.hub.store import Hub
from tests.e2e.server import clean_environment, wait_until
from tests.fakes.checkpoints import write_llama

WEIGHTS = bytes(range(250)) * 4000


@pytest.fixture(autouse=True)
def _published(remote):
    remote.publish("acme/m", {"m-Q4_0.gguf": WEIGHTS, "m-Q8_0.gguf": b"eight"}, token="unknown")


def partial_bytes(hub):
    return sum(path.stat().st_size for path in hub.cache.folder.rglob("*.partial"))


def test_a_stalled_download_can_be_cancelled_and_then_resumed(hub, remote):
    remote.cut_after, remote.stall = 400_000, True
    cancelled = threading.Event()
    with ThreadPoolExecutor() as threads:
        fetch = threads.submit(hub.fetch, "acme/m", cancelled=cancelled)
        try:
            wait_until(lambda: partial_bytes(hub) == 400_000 or fetch.done())
            with pytest.raises(SourceError, match="being fetched"):
                hub.remove("acme/m")
        finally:
            cancelled.set()
        with pytest.raises(SourceError, match="cancelled"):
            fetch.result()

    remote.cut_after, remote.stall = None, False
    seen = []
    files = hub.fetch("acme/m", report=lambda event: seen.append((event.done, event.total)))
    assert Path(files.model).read_bytes() == WEIGHTS
    assert remote.downloads == [("m-Q4_0.gguf", 0), ("m-Q4_0.gguf", 400_000)]
    assert (seen[0], seen[-1]) == ((400_000, 1_000_000), (1_000_000, 1_000_000))


def test_the_child_ends_with_a_parent_that_is_killed(hub, remote):
    remote.cut_after, remote.stall = 400_000, True
    variables = {
        "CORRAL_HUB_CACHE_DIR": str(hub.cache.folder),
        "CORRAL_HUB_ENDPOINT": remote.url,
        "HF_TOKEN": "unknown",
    }
    command = [sys.executable, "-m", "app.cli", "pull", "acme/m"]
    with subprocess.Popen(command, env=clean_environment(variables)) as parent:
        try:
            wait_until(lambda: partial_bytes(hub) or parent.poll() is not None)
            [child] = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    # Only the child's death frees the lock.
    with hub.cache.repo(parse("acme/m")).fetching():
        assert partial_bytes(hub) <= 400_000
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)


def test_concurrent_callers_share_one_download_and_conversion(get, remote, tmp_path):
    remote.publish("acme/llama", write_llama(tmp_path / "llama"))
    reports = []
    with ThreadPoolExecutor() as threads:
        results = set(threads.map(lambda _: get("acme/llama", report=reports.append), range(4)))
    assert len(results) == 1
    assert remote.downloads.count(("model.safetensors", 0)) == 1
    assert [type(report).__name__ for report in reports].count("Converting") == 1


def test_offline_serves_the_cache_and_refuses_the_rest(get, settings, remote, monkeypatch):
    files = get("acme/m")
    requests = remote.requests
    offline = Hub(settings.model_copy(update={"offline": True}))
    assert offline.fetch("acme/m", refresh=True) == files
    with pytest.raises(SourceError, match="corral pull acme/m:Q8_0"):
        offline.fetch("acme/m:Q8_0")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(SourceError, match="HF_HUB_OFFLINE"):
        Hub(settings).fetch("acme/m:Q8_0")
    assert remote.requests == requests


def test_the_default_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Hub(HubSettings()).cache.folder == tmp_path / "corral"


def test_removing_one_quantisation_keeps_the_others_and_their_projector(get, hub, remote):
    remote.publish("acme/v", {"v-Q4_0.gguf": b"4", "v-Q8_0.gguf": b"8", "mmproj.gguf": b"eyes"})
    four, eight = get("acme/v:Q4_0"), get("acme/v:Q8_0")
    assert hub.remove("acme/v:q4_0") == ["acme/v:Q4_0"]
    assert not Path(four.model).exists()
    assert hub.fetch("acme/v:Q8_0") == eight
    assert hub.remove("acme/v") == ["acme/v:Q8_0"]
    assert hub.cache.repos() == []


def test_a_removal_waits_for_another_and_is_refused_only_by_a_fetch(get, hub, monkeypatch):
    get("acme/m:Q4_0"), get("acme/m:Q8_0")
    repo = hub.cache.repo(parse("acme/m"))
    with repo.fetching(), pytest.raises(SourceError, match="is being fetched"):
        hub.remove("acme/m:Q4_0")

    flock, waits = fcntl.flock, threading.Event()

    def noting(file, operation):
        if operation == fcntl.LOCK_EX and ".locks" in file.name:
            waits.set()
        flock(file, operation)

    with ThreadPoolExecutor() as threads:
        with repo.locked():
            monkeypatch.setattr(fcntl, "flock", noting)
            removal = threads.submit(hub.remove, "acme/m:Q4_0")
            wait_until(lambda: waits.is_set() or removal.done())
            assert not removal.done()
        assert removal.result() == ["acme/m:Q4_0"]


def test_removing_never_touches_a_users_files(get, hub, tmp_path):
    folder = write_llama(tmp_path / "mine")
    converted = get(str(folder))
    with pytest.raises(SourceError, match="is not in the cache"):
        hub.remove(str(folder / "model.safetensors"))
    moved = folder.rename(tmp_path / "moved")
    assert hub.remove(f"{folder}:Q8_0") == [f"{folder}:Q8_0"]
    assert not Path(converted.model).exists()
    assert (moved / "model.safetensors").exists()


def test_the_front_loads_no_heavy_library():
    code = "import sys, app.hub.store; print({'numpy', 'huggingface_hub'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
