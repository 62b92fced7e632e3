"""Model files that change under a worker."""

import os
from pathlib import Path

import pytest

from app.config.model import ModelSettings
from app.core.errors import CorralError, ModelLoadError
from app.core.jobs import Load, Shutdown
from app.core.loading import ModelFiles
from app.pool.files import FileChange, FileStamps
from app.pool.sources import Sources
from tests.fakes.pool import Reply
from tests.pool.harness import HELLO, generate, running, until

NEW = [Reply(pieces=["New"])]
FILES = {
    "m-00001-of-00002.gguf": True,
    "m-00002-of-00002.gguf": True,
    "draft-00001-of-00002.gguf": True,
    "draft-00002-of-00002.gguf": True,
    "mmproj.gguf": False,
    "lora.gguf": False,
    "mtp-m.gguf": True,
}


def overwrite(path):
    with Path(path).open("ab") as file:
        file.write(b" ")


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(("name", "is_mapped"), FILES.items())
def test_every_file_of_a_model_is_watched(tmp_path, name, is_mapped, mmap):
    paths = [str(tmp_path / each) for each in FILES]
    for path in paths:
        overwrite(path)
    settings = ModelSettings(source=paths[0], adapters={"x": {"path": paths[5]}}, mmap=mmap)
    stamps = FileStamps(Sources(ModelFiles(paths[0], paths[4], paths[6]), paths[2]), settings)
    path = tmp_path / name
    path.chmod(0o600)
    assert stamps.change() is None
    overwrite(path)
    assert stamps.change() == FileChange(str(path), corrupts=is_mapped and mmap)
    path.rename(tmp_path / "old")
    assert stamps.change() is None
    overwrite(path)
    assert stamps.change() == FileChange(str(path), corrupts=False)


async def test_a_worker_whose_file_was_replaced_as_it_loaded_never_serves_or_spills(tmp_path):
    async with running(tmp_path, {"a": {"script": {"load": "gate"}}}) as h:
        request = await h.enqueue("a")
        await until(lambda: h.status("a").progress == 0.5)
        h.rewrite("a", replies=NEW)
        h.open_gate("a")
        assert await request == "New"
        assert not h.commands("a", Shutdown)


async def test_a_replaced_file_is_loaded_once_the_running_requests_have_finished(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        stream = await h.occupy("a")
        h.rewrite("a", replies=NEW)
        request = await h.enqueue("a")
        h.open_gate("a")
        assert [await stream, await request] == [HELLO, "New"]
        assert h.metric("model_evictions_total", model="a", reason="changed") == 1


@pytest.mark.parametrize("noticed_by", ["timer", "death"])
async def test_an_overwritten_file_fails_its_requests_by_name(tmp_path, noticed_by):
    async with running(tmp_path, {"a": {"preload": True}}) as h:
        stream = await h.occupy("a")
        overwrite(tmp_path / "a.json")
        if noticed_by == "death":
            os.kill(h.status("a").pid, 9)
        with pytest.raises(CorralError, match=r"a\.json was overwritten in place"):
            await stream
        await until(lambda: h.loaded() == {"a"})
        assert len(h.commands("a", Load)) == 2
        assert not h.commands("a", Shutdown)
        assert h.metric("worker_crashes_total", model="a") == 0


async def test_a_reply_that_ends_before_the_next_check_is_not_trusted(tmp_path):
    async with running(tmp_path, {"a": {}}) as h, h.lease("a") as lease:
        overwrite(tmp_path / "a.json")
        with pytest.raises(CorralError, match="overwritten in place"):
            async with lease.run(generate()) as events:
                _ = [event async for event in events]


async def test_a_repaired_file_does_not_wait_out_the_backoff(tmp_path, monkeypatch):
    monkeypatch.setattr("app.pool.failures._CRASH_LOOP", 1)
    async with running(tmp_path, {"a": {"script": {"load": "fail"}}}) as h:
        for _ in range(2):
            with pytest.raises(ModelLoadError):
                await h.ask("a")
        assert len(h.commands("a", Load)) == 1
        h.rewrite("a")
        assert await h.ask("a") == HELLO


async def test_writing_over_a_head_that_is_not_loaded_fails_no_request(tmp_path):
    overwrite(head := tmp_path / "mtp-a.gguf")
    async with running(tmp_path, {"a": {"draft_source": str(head)}}) as h:
        stream = await h.occupy("a")
        overwrite(head)
        request = await h.enqueue("a")
        h.open_gate("a")
        assert [await stream, await request] == [HELLO, HELLO]
        assert h.metric("model_evictions_total", model="a", reason="changed") == 1
