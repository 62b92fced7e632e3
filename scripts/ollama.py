"""Prints the path of a real Ollama for the tests, and fetches it on first use."""

from pathlib import Path

from scripts import conda
from scripts.native import cached
from scripts.toolchain import exit_without_traceback

# The release that Corral's dialect follows.
_VERSION = "0.24.0"
_FOLDER = f"ollama-{_VERSION}"


def _fetch(output: Path, scratch: Path) -> None:
    # The default build brings CUDA's libraries.
    conda.fetch("Ollama", _FOLDER, output, {"env": (f"ollama={_VERSION}=cpu*",)})


def main() -> None:
    with exit_without_traceback():
        print(cached(_FOLDER, _fetch) / "env/bin/ollama")


if __name__ == "__main__":
    main()
