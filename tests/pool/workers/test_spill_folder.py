import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from app.config.settings import PoolSettings
from app.core.errors import ConfigError
from app.core.jobs import Load, Shutdown
from app.pool.workers.spill_folder import spill_store
from tests.pool.harness import running


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def mode(folder):
    return stat.S_IMODE(Path(folder).stat().st_mode)


def test_the_default_folder_is_private_and_removed(tmp_path):
    with spill_store(PoolSettings()) as store:
        assert mode(store.directory) == 0o700
        Path(store.directory, "prefix").touch()
    assert not list(tmp_path.iterdir())


def test_a_killed_servers_folder_is_removed_and_a_live_ones_is_not(tmp_path):
    abandoned = tmp_path / "corral-spill-old"
    abandoned.mkdir()
    (abandoned / "prefix").touch()
    with spill_store(PoolSettings()) as first, spill_store(PoolSettings()) as second:
        assert set(map(str, tmp_path.iterdir())) == {first.directory, second.directory}


def test_a_shared_parent_keeps_its_permissions(tmp_path):
    tmp_path.chmod(0o755)
    with spill_store(PoolSettings(spill_dir=tmp_path)) as store:
        assert (mode(tmp_path), mode(store.directory)) == (0o755, 0o700)


@pytest.mark.parametrize(
    ("file_system", "free", "chosen", "expected"),
    [
        ("ext4", 500, None, 32),
        ("ext4", 20, None, 10),
        ("tmpfs", 8, None, 2),
        ("tmpfs", 64, None, 4),
        ("ext4", 20, 32, 32),
    ],
)
def test_the_default_size_suits_the_disk(
    monkeypatch, tmp_path, file_system, free, chosen, expected
):
    mounts = [
        SimpleNamespace(mountpoint=at, fstype=kind)
        for at, kind in [("/", "xfs"), (str(tmp_path), file_system)]
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free * 2**30))
    with spill_store(PoolSettings(**{"spill_size": f"{chosen}GiB"} if chosen else {})) as store:
        assert store.max_bytes == expected * 2**30


def test_a_size_of_zero_turns_it_off():
    with spill_store(PoolSettings(spill_size=0)) as store:
        assert store is None


def test_an_unusable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    settings = PoolSettings(spill_dir=tmp_path / "file")
    with pytest.raises(ConfigError, match=r"file.*pool\.spill_dir"), spill_store(settings):
        pass


@pytest.mark.parametrize("kept", [False, True])
async def test_workers_spill_at_exit_only_into_a_folder_that_is_kept(tmp_path, kept):
    async with running(tmp_path, {"a": {}}, spill_dir=tmp_path / "new" if kept else None) as h:
        await h.ask("a")
    (load,) = h.commands("a", Load)
    assert bool(h.commands("a", Shutdown)) == kept
    assert (Path(load.spec.spill.directory) in list(tmp_path.rglob("*"))) == kept
