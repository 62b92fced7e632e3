"""The build cache, when two checkouts want the same thing at once."""

from concurrent.futures import ThreadPoolExecutor

from scripts import native
from tests.e2e.server import wait_until


def test_a_second_build_waits_for_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILD_CACHE", str(tmp_path))
    built, said = [], []
    monkeypatch.setattr(native, "say", said.append)

    def build(output, scratch):
        built.append(output)
        wait_until(lambda: said or len(built) > 1, "the second build")

    with ThreadPoolExecutor() as threads:
        folders = set(threads.map(native.cached, ["wheel"] * 2, [build] * 2))

    assert len(built) == 1
    assert folders == {tmp_path / "wheel"}
