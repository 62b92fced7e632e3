"""Creates and removes the folder of spilled prefixes, which is private since it holds prompts."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from app.config.settings import PoolSettings
from app.core.errors import ConfigError
from app.core.loading import SpillStore

_PREFIX = "corral-spill-"
_OWNER_ONLY = 0o700
# Systems that keep /tmp in memory keep this one on a disk.
_DISK_TEMP = Path("/var/tmp")
_MAX_DEFAULT_IN_MEMORY = 2**32


@contextmanager
def spill_store(settings: PoolSettings) -> Iterator[SpillStore | None]:
    if not settings.spill_size:
        yield None
        return
    with ExitStack() as stack:
        try:
            if settings.spill_dir:
                folder = _kept_folder(settings.spill_dir)
            else:
                folder = stack.enter_context(_private_folder())
        except OSError as error:
            raise ConfigError(
                f"Cannot make a folder for spilled prompts: {error}. Set pool.spill_dir to a "
                "folder of your own, or pool.spill_size = 0 to keep none."
            ) from error
        is_chosen = "spill_size" in settings.model_fields_set
        size = settings.spill_size if is_chosen else min(settings.spill_size, _fair_share(folder))
        yield SpillStore(str(folder), int(size))


def _fair_share(folder: Path) -> int:
    """Half of the space that the store could take, or less where that space is memory."""
    space = shutil.disk_usage(folder).free
    for entry in folder.iterdir():
        with suppress(OSError):
            space += entry.stat().st_size
    return min(space // 4, _MAX_DEFAULT_IN_MEMORY) if _is_in_memory(folder) else space // 2


def _is_in_memory(folder: Path) -> bool:
    path = folder.resolve()
    mounts = [
        each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)
    ]
    # Of several mounts at one point, the last hides the others.
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")


def _temporary_root() -> Path:
    usual = Path(tempfile.gettempdir())
    may_move = (
        usual == Path("/tmp") and "TMPDIR" not in os.environ and os.access(_DISK_TEMP, os.W_OK)
    )
    return _DISK_TEMP if may_move and _is_in_memory(usual) else usual


def _kept_folder(parent: Path) -> Path:
    # It gets a subfolder, because the operator may have named a folder that others use too.
    folder = parent / "prefixes"
    parent.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
    folder.mkdir(_OWNER_ONLY, exist_ok=True)
    folder.chmod(_OWNER_ONLY)
    return folder


@contextmanager
def _private_folder() -> Iterator[Path]:
    root = _temporary_root()
    _remove_abandoned(root)
    unnamed = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=root))
    with _locked(unnamed):
        # It is named only once locked, or a server starting now could take it for abandoned.
        folder = unnamed.rename(unnamed.with_name(unnamed.name.removeprefix(".")))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(root: Path) -> None:
    """Clear up after servers that were killed. A live one holds its folder's lock."""
    for folder in root.glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(folder):
            if folder.stat().st_uid == os.getuid():
                shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
