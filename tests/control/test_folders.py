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
