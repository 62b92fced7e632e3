"""Creates and removes the folder of spilled prefixes, which is private since it holds prompts."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from app.config.settings import PoolSettings
from app.core.errors import ConfigError
from app.core.loading import SpillStore

_PREFIX = "corral-spill-"
_OWNER_ONLY = 0o700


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
        yield SpillStore(str(folder), int(settings.spill_size))


def _kept_folder(parent: Path) -> Path:
    # It gets a subfolder, because the operator may have named a folder that others use too.
    folder = parent / "prefixes"
    parent.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
    folder.mkdir(_OWNER_ONLY, exist_ok=True)
    folder.chmod(_OWNER_ONLY)
    return folder


@contextmanager
def _private_folder() -> Iterator[Path]:
    _remove_abandoned()
    unnamed = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}"))
    with _locked(unnamed):
        # It is named only once locked, or a server starting now could take it for abandoned.
        folder = unnamed.rename(unnamed.with_name(unnamed.name.removeprefix(".")))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    """Clear up after servers that were killed. A live one holds its folder's lock."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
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
