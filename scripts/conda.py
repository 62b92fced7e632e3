"""Fetches programs that the tests need from conda-forge."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from scripts.native import cache_dir, run
from scripts.toolchain import SetupError, say


def fetch(what: str, folder: str, output: Path, prefixes: Mapping[str, Sequence[str]]) -> None:
    """Install each prefix's packages below `output`, which is to become `folder` in the cache."""
    if not shutil.which("micromamba"):
        raise SetupError(
            f"micromamba was not found. It fetches {what} from conda-forge. "
            "Install it, put it on PATH, and try again."
        )
    say(f"Fetching {what}, once per machine.")
    create = ["micromamba", "create", "-qy", "--override-channels", "--channel", "conda-forge"]
    for name, packages in prefixes.items():
        # Packages hold their own path, and the folder moves once it is whole.
        final = cache_dir() / folder / name
        run(*create, "--prefix", output / name, "--relocate-prefix", final, *packages)
