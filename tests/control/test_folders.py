import os

from tests.fakes.pool import write_script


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
    assert await live.listed() == ["a", "old"]
    assert (await live.reload()).is_success
    (folder / "b.gguf").write_bytes(whole)
    assert sorted(await live.listed()) == ["a", "b", "old"]
    assert (await live.complete("b")).is_success


async def test_a_folder_whose_only_model_is_partial_is_not_ready(live, tmp_path):
    (folder := tmp_path / "models").mkdir()
    (folder / "a.gguf").write_bytes(b"{")
    await live.start(folder)
    await live.listed()
    assert (await live.http.get("/ready")).status_code == 503
