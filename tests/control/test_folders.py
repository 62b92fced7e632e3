import asyncio
import os
import shutil
import threading

import gguf
import pytest

from app.control import folders
from app.hub import selection
from tests.e2e.server import launch
from tests.fakes.pool import write_script
from tests.fakes.tiny_models import write_lora
from tests.pool.harness import until


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "served").mkdir()
    write_script(folder / "a.gguf")
    return folder


async def test_a_file_is_listed_once_it_is_whole_and_dropped_when_it_goes(live, tmp_path):
    (folder := tmp_path / "models").mkdir()
    write_script(folder / "a.gguf")
    whole = (folder / "a.gguf").read_bytes()
    await live.start(folder)
    pid = live.state.pool.status("a").pid
    (folder / "b.gguf").write_bytes(whole[:20])
    write_script(folder / "c-00001-of-00002.gguf")
    assert await live.listed() == ["a"]
    (folder / "b.gguf").write_bytes(whole)
    assert (await live.complete("b")).is_success
    write_script(folder / "c-00002-of-00002.gguf")
    assert await live.listed() == ["a", "b", "c"]
    assert not any((await live.reload()).json()["models"].values())
    (folder / "b.gguf").unlink()
    assert (await live.complete("b")).status_code == 404
    assert live.state.pool.status("a").pid == pid
    for path in folder.iterdir():
        path.unlink()
    assert (await live.reload()).is_success
    assert await live.listed() == []


async def test_a_file_that_is_arriving_at_start_up_is_listed_once_it_is_whole(live, tmp_path):
    (folder := tmp_path / "models").mkdir()
    write_script(folder / "a.gguf")
    whole = (folder / "a.gguf").read_bytes()
    for name in ("b.gguf", "old.gguf"):
        (folder / name).write_bytes(whole[:20])
    write_script(folder / "c-00001-of-00002.gguf")
    for name in ("old.gguf", "c-00001-of-00002.gguf"):
        os.utime(folder / name, (0, 0))
    await live.start(folder)
    assert await live.listed() == ["a"]
    assert (await live.reload()).is_success
    (folder / "b.gguf").write_bytes(whole)
    assert sorted(await live.listed()) == ["a", "b"]
    assert (await live.complete("b")).is_success


async def test_a_folder_whose_only_model_is_partial_is_not_ready(live, tmp_path):
    (folder := tmp_path / "models").mkdir()
    (folder / "a.gguf").write_bytes(b"{")
    await live.start(folder)
    await live.listed()
    assert (await live.http.get("/ready")).status_code == 503


@pytest.mark.parametrize("is_open", [True, False], ids=["paused", "stopped"])
@pytest.mark.parametrize("gap", [(0.85, 1), (0.98, 1), (0.4, 0.9)])
async def test_a_file_with_its_full_length_is_not_listed_until_it_is_filled(
    live, folder, tiny_model, gap, is_open
):
    whole = tiny_model.read_bytes()
    start, end = (int(share * len(whole)) for share in gap)
    await live.start(folder)
    with (folder / "b.gguf").open("wb", buffering=0) as file:
        file.write(whole[:start] + bytes(end - start) + whole[end:])
        if not is_open:
            file.close()
        assert await live.listed() == ["a"]
        reply = await live.complete("b")
        assert reply.status_code == 404
        assert ("still being written" if is_open else "b.gguf is unfinished") in reply.text
    (folder / "b.gguf").write_bytes(whole)
    assert await live.listed() == ["a", "b"]


async def test_a_whole_file_is_listed_once_its_writer_closes_it(live, folder):
    await live.start(folder)
    write_script(folder / "b.gguf")
    with (folder / "b.gguf").open("ab"):
        assert await live.listed() == ["a"]
    with (folder / "b.gguf").open("rb"):
        assert await live.listed() == ["a", "b"]


def test_an_unfinished_file_is_never_loaded_however_it_is_named(tiny_model, tmp_path):
    whole, path = tiny_model.read_bytes(), tmp_path / "m.gguf"
    path.write_bytes(whole[: len(whole) * 85 // 100].ljust(len(whole), b"\0"))
    body = {"model": "m", "prompt": "Hi", "max_tokens": 2}
    with launch(path) as server:
        # A preload that began later could find the old file, and fail the last request with it.
        server.wait_for_log("failed to load")
        assert "m.gguf is unfinished" in server.http.post("/v1/completions", json=body).text
        path.write_bytes(whole)
        assert server.http.post("/v1/completions", json=body).is_success


async def test_a_model_with_matrices_of_zeros_is_listed_and_an_adapter_is_not(
    live, folder, tiny_model
):
    await live.start(folder)
    for tensor in gguf.GGUFReader(shutil.copy(tiny_model, folder / "b.gguf"), "r+").tensors:
        if any(part in tensor.name for part in ("attn_output", "0.ffn_down", "0.attn_norm")):
            tensor.data[:] = 0
    del tensor
    write_lora(folder / "lora.gguf")
    assert await live.listed() == ["a", "b"]


@pytest.mark.parametrize("route", ["/v1/models", "/api/tags", "/page/chat-models"])
async def test_a_listing_does_the_same_work_for_each_model(live, tmp_path, monkeypatch, route):
    monkeypatch.setattr("app.hub.local._state", lambda model: model.parent.stat().st_ctime_ns)
    calls, stem = [], selection.stem
    monkeypatch.setattr(selection, "stem", lambda name: calls.append(name) or stem(name))

    async def work(count):
        (folder := tmp_path / str(count)).mkdir()
        write_script(folder / "first.gguf")
        await live.start(folder)
        monkeypatch.setattr(live.state.pool._placer, "traits", lambda _: pytest.fail("It probed."))
        for index in range(1, count):
            write_script(folder / f"m{index}.gguf")
        calls.clear()
        assert (await live.http.get(route)).text.count('"m7') >= 1
        return len(calls)

    assert await work(80) < 2.2 * await work(40)


async def test_a_scan_reads_a_bounded_amount_and_the_next_goes_on(live, folder, monkeypatch):
    monkeypatch.setattr(folders, "_HEADER_BYTES_PER_SCAN", 1)
    await live.start(folder)
    (folder / "old.gguf").write_text("<html>")
    os.utime(folder / "old.gguf", (0, 0))
    write_script(folder / "b.gguf")
    assert await live.listed() == ["a", "b", "old"]
    assert await live.listed() == ["a", "b"]


async def test_a_reload_does_not_wait_for_a_scan(live, folder, monkeypatch):
    await live.start(folder)
    write_script(folder / "b.gguf")
    began, released, check = threading.Event(), threading.Event(), folders.require_whole
    monkeypatch.setattr(
        folders, "require_whole", lambda path: (began.set(), released.wait(60)) and check(path)
    )
    request = asyncio.create_task(live.complete("b"))
    await until(began.is_set)
    await live.state.reloader.reload()
    assert not request.done()
    assert "b" not in live.state.pool.names()
    released.set()
    assert (await request).is_success


async def test_a_reload_may_name_a_file_that_no_scan_has_seen(live, folder):
    await live.start(folder)
    write_script(folder / "b.gguf")
    assert (await live.reload(pool={"default_model": "b"})).is_success
    assert (await live.complete(None)).json()["model"] == "b"
