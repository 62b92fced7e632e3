"""Corral and llama-server, built from a bundle.

Both use one CMake tree and its shared libraries, so the GPU's kernels are compiled once, and
Ninja resumes a compile that was stopped.
"""

import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from scripts.bundle import cuda
from scripts.bundle.contents import SOURCE, WHEELS, Manifest
from scripts.bundle.shell import Shell
from scripts.bundle.source import LLAMA_CPP
from scripts.native import PEER_FLAGS, Native, cache_dir
from scripts.toolchain import SetupError, Toolchain


class Installation:
    """The virtual environment and the CMake tree that are built from a bundle.

    They live in the build cache, since copying the bundle again would replace anything inside it.
    """

    def __init__(self, bundle: Path, manifest: Manifest, toolchain: Toolchain) -> None:
        self.bundle = bundle
        self.backend = toolchain.backend
        self._manifest = manifest
        self._toolchain = toolchain
        key = Native(Path(sys.executable), manifest.bindings_version, toolchain).key
        self._native = cache_dir() / f"bundle-{key}-{manifest.source_digest}"
        self._source, self._tree = self._native / "source", self._native / "tree"
        self.folder = self._native / f"corral-{manifest.digest}"
        self.bin = self.folder / "venv" / "bin"
        self.peer = self._tree / "bin" / "llama-server"
        self._packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.bin.parent}))

    def install_packages(self, shell: Shell) -> None:
        host_folders = self._host_folders(shell)
        self._unpack(shell)
        shell.run(sys.executable, "-m", "venv", "--clear", "--without-pip", self.bin.parent)
        wheels = sorted((self.bundle / WHEELS).glob("*.whl"))
        pip = next(wheel for wheel in wheels if wheel.name.startswith("pip-")) / "pip"
        install = (self.bin / "python", pip, "--isolated", "install", "-q", "--no-index")
        shell.run(*install, "--no-deps", *wheels)
        # Not --system-site-packages, which shows nothing if the host's Python is a venv itself.
        (self._packages / "host.pth").write_text("".join(f"{path}\n" for path in host_folders))
        # Only the bindings' Python. Their libraries are the tree's.
        uncompiled = ("--no-build-isolation", "--config-settings=wheel.cmake=false")
        shell.run(*install, "--no-deps", "--ignore-installed", *uncompiled, self._source)
        (self._packages / "llama_cpp" / "lib").symlink_to(self._tree / "bin")

    def compile(self, shell: Shell, *targets: str) -> None:
        flags = [*PEER_FLAGS, "-DLLAMA_BUILD_APP=OFF", *self._toolchain.flags]
        if self.backend == "cuda":
            spare = self._native / "cuda"
            cuda.link_spare_parts(spare, [self._packages, *map(Path, sys.path)])
            environment = cuda.environment(spare, self._toolchain)
            flags.append(f"-DCMAKE_SYSTEM_PREFIX_PATH={spare}")
        else:
            environment = self._toolchain.environment()
        environment["PATH"] += f"{os.pathsep}{self.bin}"
        # Otherwise CMake would stamp ggml with the commit of whatever repository holds the cache.
        environment["GIT_CEILING_DIRECTORIES"] = str(self._native)
        if not (ninja := shutil.which("ninja", path=environment["PATH"])):
            raise SetupError("Ninja was not found. Install it, or remove it from HOST_PACKAGES.")
        flags += ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
        source = self._source / LLAMA_CPP
        shell.run("cmake", "-S", source, "-B", self._tree, *flags, environment=environment)
        # Not through CMake, which may exit on a signal before Ninja has stopped the compilers.
        jobs = environment.get("CMAKE_BUILD_PARALLEL_LEVEL")
        options = [f"-j{jobs}"] if jobs else []
        shell.run(ninja, "-C", self._tree, *options, *targets, environment=environment)

    def _unpack(self, shell: Shell) -> None:
        if not self._source.exists():
            partial = self._source.with_name("partial-source")
            partial.mkdir(parents=True, exist_ok=True)
            shell.run("tar", "-xzf", self.bundle / SOURCE, "-C", partial)
            partial.rename(self._source)

    def _host_folders(self, shell: Shell) -> list[str]:
        """Where this Python keeps the packages that the bundle left out."""
        folders = []
        for name, locked in self._manifest.host_packages.items():
            try:
                found = metadata.distribution(name)
            except metadata.PackageNotFoundError:
                raise SetupError(
                    f"This bundle leaves out {name}, which {sys.executable} does not have. Set "
                    f"PYTHON to a Python that has it, or make a bundle without it in HOST_PACKAGES."
                ) from None
            shell.say(f"Using this host's {name} {found.version}. Corral is tested with {locked}.")
            folders.append(str(found.locate_file("")))
        return list(dict.fromkeys(folders))
