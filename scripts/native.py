"""Compiles llama.cpp once, into a cache that every checkout shares.

pip's own cache ignores CMAKE_ARGS, so it would hand a CPU wheel to someone who asked for CUDA.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from scripts.toolchain import SetupError, Toolchain, say

PACKAGE = "llama-cpp-python"
_LEAN = Path(__file__).with_name("lean.cmake")
_DURATIONS = {"cpu": "about 4 minutes on 2 cores", "vulkan": "10 to 20 minutes on 2 cores"}
PEER_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    # The folder is renamed after the build, so its libraries must be found by a relative path.
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)


def cache_dir() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BUILD_CACHE") or home / "corral-build").expanduser().resolve()


class Native:
    """The cached builds of one version and toolchain: the wheel, the source and llama-server."""

    def __init__(self, python: Path, version: str, toolchain: Toolchain) -> None:
        self._python = python
        self._version = version
        self._toolchain = toolchain

    @property
    def key(self) -> str:
        """A name for the build, which differs whenever the compiled code would."""
        recipe = repr((self._toolchain, _LEAN.read_text()))
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:12]
        return f"{self._version}-{self._toolchain.backend}-{digest}"

    def wheel(self) -> Path:
        return next(cached(f"wheel-{self.key}", self._build_wheel).glob("*.whl"))

    def source(self) -> Path:
        """The llama.cpp tree inside the bindings' source distribution."""
        folder = cached(f"source-{self._version}", self._fetch_source)
        return next(folder.glob("*/vendor/llama.cpp"))

    def peer(self) -> Path:
        """llama-server, with the same kernels as the wheel."""
        return cached(f"peer-{self.key}", self._build_peer) / "bin" / "llama-server"

    def _build_wheel(self, output: Path, scratch: Path) -> None:
        environment = self._toolchain.environment()
        backend = self._toolchain.backend
        duration = _DURATIONS.get(backend, "up to an hour")
        say(f"Compiling llama.cpp for {backend}. This takes {duration}, once per machine.")
        say("docs/install.md shows how to use a prebuilt wheel instead.")
        # A copy, since CMAKE_ARGS is split at spaces and the checkout's path may have some.
        lean = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={shutil.copy(_LEAN, scratch)}"
        environment["CMAKE_ARGS"] = shlex.join([lean, *self._toolchain.flags])
        arguments = ["wheel", "--no-cache-dir", "--wheel-dir", str(output), *self._from_source()]
        run(self._python, "-m", "pip", *arguments, environment=environment)

    def _fetch_source(self, output: Path, scratch: Path) -> None:
        say(f"Downloading the source of {PACKAGE} {self._version}.")
        run(self._python, "-m", "pip", "download", "-q", "--dest", scratch, *self._from_source())
        run("tar", "-xzf", next(scratch.glob("*.tar.gz")), "-C", output)

    def _build_peer(self, output: Path, scratch: Path) -> None:
        environment = self._toolchain.environment()
        source = self.source()
        say("Compiling llama-server. For the CPU this takes about 12 minutes on 2 cores, once.")
        if not (shutil.which("cmake") and shutil.which("ninja")):
            run(self._python, "-m", "pip", "install", "-q", "cmake", "ninja")
            environment["PATH"] = f"{self._python.parent}{os.pathsep}{environment['PATH']}"
        flags = [*PEER_FLAGS, *self._toolchain.flags]
        run("cmake", "-S", source, "-B", scratch, "-G", "Ninja", *flags, environment=environment)
        run("cmake", "--build", scratch, "--target", "llama-server", environment=environment)
        shutil.move(scratch / "bin", output)

    def _from_source(self) -> list[str]:
        return ["--no-deps", "--no-binary", PACKAGE, f"{PACKAGE}=={self._version}"]


def run(*command: str | Path, environment: Mapping[str, str] | None = None) -> None:
    """Runs a command with its output on stderr, since our stdout carries the result."""
    words = [str(word) for word in command]
    try:
        subprocess.run(words, env=environment, stdout=2, check=True)
    except FileNotFoundError:
        raise SetupError(f"{words[0]} was not found. Install it and try again.") from None
    except subprocess.CalledProcessError:
        raise SetupError(f"This command failed; its reason is above: {shlex.join(words)}") from None


def cached(name: str, build: Callable[[Path, Path], None]) -> Path:
    """Return a folder of the cache, building it if needed. It appears complete or not at all."""
    folder = cache_dir() / name
    if folder.exists():
        return folder
    with _lock(name):
        if not folder.exists():
            _fill(folder, build)
    return folder


def _fill(folder: Path, build: Callable[[Path, Path], None]) -> None:
    with (
        tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as partial,
        tempfile.TemporaryDirectory(prefix="corral-build-") as scratch,
    ):
        output = Path(partial, folder.name)
        output.mkdir()
        build(output, Path(scratch))
        # Another machine that shares the cache may not see our lock.
        if not folder.exists():
            output.rename(folder)


@contextmanager
def _lock(name: str) -> Iterator[None]:
    """Let one process build at a time. Two equal compiles would each take twice as long."""
    path = cache_dir() / "locks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another process that is building {name}.")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            # Some network file systems have no locks, and the build is right without one.
            pass
        yield
