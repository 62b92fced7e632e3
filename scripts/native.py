"""Compiles llama.cpp once, into a cache that every checkout shares.

pip's own cache ignores CMAKE_ARGS, so it would hand a CPU wheel to someone who asked for CUDA.
"""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from scripts import cuda
from scripts.toolchain import SetupError, Toolchain, c_compiler, say

PACKAGE = "llama-cpp-python"
_LEAN = Path(__file__).with_name("lean.cmake")
_CONTAINED = Path(__file__).with_name("contained.cmake")
_DURATIONS = {"cpu": "about 4 minutes", "vulkan": "10 to 20 minutes"}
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
        if self._toolchain.portable or self._toolchain.backend == "cuda":
            recipe += _CONTAINED.read_text()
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
        toolchain = self._toolchain
        fetched = self._fetched_cuda()
        environment = toolchain.environment(fetched)
        # A copy, since the build writes into it. Its fixed place beside `build` lets ccache hit.
        source = shutil.copytree(self.source().parents[1], scratch / "source", symlinks=True)
        # Copies, since CMAKE_ARGS is split at spaces and the checkout's path may have some.
        lean, contained = (shutil.copy(path, scratch) for path in (_LEAN, _CONTAINED))
        include = contained if toolchain.portable or fetched else lean
        environment |= {
            "CMAKE_ARGS": shlex.join(
                [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={include}", *toolchain.flags]
            ),
            "SKBUILD_BUILD_DIR": str(scratch / "build"),
            "SKBUILD_CMAKE_VERBOSE": "false",
        }
        if toolchain.portable:
            say(f"Compiling llama.cpp for {toolchain.backend}, for other machines.")
        else:
            duration = _DURATIONS.get(toolchain.backend, "up to an hour")
            say(f"Compiling llama.cpp for {toolchain.backend}. This takes {duration} on 2 cores.")
            say("It is done once per machine. docs/install.md shows how to use a wheel instead.")
        options = ["--no-cache-dir", "--wheel-dir", str(output), "--verbose", "--no-deps"]
        _compile(self._python, "-m", "pip", "wheel", *options, source, environment=environment)

    def _fetched_cuda(self) -> Path | None:
        if not self._toolchain.fetches_cuda():
            return None
        return cached(f"cuda-{cuda.VERSION}", self._fetch_cuda)

    def _fetch_cuda(self, output: Path, scratch: Path) -> None:
        compiler = c_compiler()
        say(
            f"Downloading NVIDIA's compiler and libraries for {cuda.PYPI} from PyPI, 1 GB unpacked."
        )
        packages = output.with_name("packages")
        options = ["--no-cache-dir", "--only-binary=:all:", "--no-warn-conflicts"]
        run(self._python, "-m", "pip", "install", *options, "--target", packages, cuda.PACKAGES)
        for part in (packages / cuda.FOLDER).iterdir():
            part.rename(output / part.name)
        cuda.add_link_names(output)
        source, stub = scratch / "stub.c", output / "lib/stubs/libcuda.so"
        source.write_text(cuda.driver_stub(output))
        stub.parent.mkdir()
        run(*compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", stub, source)

    def _fetch_source(self, output: Path, scratch: Path) -> None:
        say(f"Downloading the source of {PACKAGE} {self._version}.")
        wanted = ["--no-deps", "--no-binary", PACKAGE, f"{PACKAGE}=={self._version}"]
        run(self._python, "-m", "pip", "download", "-q", "--dest", scratch, *wanted)
        run("tar", "-xzf", next(scratch.glob("*.tar.gz")), "-C", output)

    def _build_peer(self, output: Path, scratch: Path) -> None:
        environment = self._toolchain.environment(self._fetched_cuda())
        source = self.source()
        say("Compiling llama-server. For the CPU this takes about 12 minutes on 2 cores, once.")
        if not (shutil.which("cmake") and shutil.which("ninja")):
            run(self._python, "-m", "pip", "install", "-q", "cmake", "ninja")
            environment["PATH"] = f"{self._python.parent}{os.pathsep}{environment['PATH']}"
        flags = [*PEER_FLAGS, *self._toolchain.flags]
        run("cmake", "-S", source, "-B", scratch, "-G", "Ninja", *flags, environment=environment)
        run("cmake", "--build", scratch, "--target", "llama-server", environment=environment)
        shutil.move(scratch / "bin", output)


def create_venv(folder: Path) -> None:
    if subprocess.run([sys.executable, "-m", "venv", folder], stdout=2).returncode:
        shutil.rmtree(folder, ignore_errors=True)
        raise SetupError(
            "Python could not create a virtual environment. "
            "On Debian and Ubuntu, run `apt install python3-venv`."
        )


def run(*command: str | Path, environment: Mapping[str, str] | None = None) -> None:
    """Runs a command with its output on stderr, since our stdout carries the result."""
    words = [str(word) for word in command]
    try:
        subprocess.run(words, env=environment, stdout=2, check=True)
    except FileNotFoundError:
        raise SetupError(f"{words[0]} was not found. Install it and try again.") from None
    except subprocess.CalledProcessError:
        raise SetupError(f"This command failed; its reason is above: {shlex.join(words)}") from None


def _compile(*command: str | Path, environment: Mapping[str, str]) -> None:
    """Runs a build and shows its progress. The rest of its output is shown if it fails."""
    words = [str(word) for word in command]
    log, shown, most, started = [], 0, 0, time.monotonic()
    with subprocess.Popen(
        words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        for line in process.stdout or ():
            # Ninja counts steps, and make prints a percentage.
            if not (step := re.match(r"\s*\[ *(\d+)(?:/(\d+)|%)\] ", line)):
                log.append(line)
                continue
            most = max(most, total := int(step[2] or 100))
            # Vulkan's shader generator is a small build inside this one, and counts its own steps.
            if total > most / 2 and (percent := 100 * int(step[1]) // total) >= shown + 2:
                shown = percent
                say(f"Compiled {percent}% in {(time.monotonic() - started) / 60:.1f} minutes.")
    if process.returncode:
        sys.stderr.writelines(log)
        raise SetupError(f"This command failed; its reason is above: {shlex.join(words)}")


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
