"""Brings .venv up to date. It does nothing, quickly, when nothing has changed."""

import argparse
import ctypes
import hashlib
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from scripts import machine
from scripts.native import PACKAGE, Native, create_venv, run
from scripts.toolchain import SetupError, Toolchain, exit_without_traceback, say

# What is remembered in place of a backend, once a wheel has been given.
_GIVEN = "wheel"


class Installer:
    """Creates the virtual environment, and repeats only the steps whose inputs have changed."""

    def __init__(self, root: Path, venv: str = ".venv") -> None:
        self._root = root
        self._venv = root / venv
        self._python = self._venv / "bin" / "python"
        self._lock = root / "requirements.lock"
        self._project = tomllib.loads((root / "pyproject.toml").read_text())

    def install(self, groups: list[str]) -> None:
        # The bindings come first, or pip would compile them by itself, with none of our flags.
        if wheel := os.environ.get("WHEEL"):
            self._install_given(wheel)
        elif self._backend() != _GIVEN:
            self._install_compiled()
        elif not self._recall("llama-cpp").startswith(f"{self._pinned_version()} "):
            raise SetupError(
                f"{self._venv} has no working wheel of {PACKAGE} {self._pinned_version()}. "
                "Give one with WHEEL=, or compile it with BACKEND=auto."
            )
        self._install_packages("corral", ["--editable", str(self._root)])
        for group in groups:
            self._install_packages(group, self._project["dependency-groups"][group])
        # pip compiles no editable package, and under PYTHONDONTWRITEBYTECODE nor would Python.
        run(self._python, "-m", "compileall", "-q", self._root / "app")

    def native(self) -> Native:
        backend = "auto" if self._backend() == _GIVEN else self._backend()
        return Native(self._python, self._pinned_version(), Toolchain.for_backend(backend))

    def _backend(self) -> str:
        return os.environ.get("BACKEND", "").lower() or self._recall("backend") or "auto"

    def _install_compiled(self) -> None:
        native = self.native()
        self._create_venv()
        self._once("llama-cpp", native.key, lambda: self._install_wheel(str(native.wheel())))
        self._remember("backend", self._backend())
        if self._backend() == "cpu":
            self._mention_new_cards()

    def _mention_new_cards(self) -> None:
        """Whoever chose the CPU chose it over the cards of that time, and over no others."""
        cards = machine.cards()
        if os.environ.get("BACKEND"):
            self._remember("cards", " ".join(cards))
        elif cards.difference(self._recall("cards").split()):
            say(
                "A GPU is present, but BACKEND=cpu is remembered. To use the GPU, run "
                "`make install BACKEND=auto`. Pass BACKEND=cpu once more to end this notice."
            )

    def _install_given(self, wheel: str) -> None:
        if os.environ.get("BACKEND"):
            raise SetupError(
                "A wheel has its backend built in, so give WHEEL or BACKEND, not both."
            )
        version = self._pinned_version()
        if "://" in wheel:
            name, identity = Path(unquote(urlsplit(wheel).path)).name, wheel
        else:
            path = _find(wheel)
            wheel, name, identity = str(path), path.name, f"{path} {path.stat().st_mtime_ns}"
        prefix = f"{PACKAGE.replace('-', '_')}-{version}"
        if not re.fullmatch(rf"{re.escape(prefix)}[-+].*\.whl", name):
            raise SetupError(f"WHEEL names {name}, but Corral needs {prefix}-*.whl, by that name.")

        earlier = self._recall("llama-cpp")

        def install() -> None:
            try:
                self._install_wheel(wheel)
            except SetupError:
                # A pip that fails leaves the earlier wheel, and this machine may have no compiler.
                self._remember("llama-cpp", earlier)
                raise
            self._check_it_loads()

        self._create_venv()
        # A digest, since a URL may hold a password.
        self._once("llama-cpp", f"{version} {_digest(identity)}", install)
        self._remember("backend", _GIVEN)

    def _check_it_loads(self) -> None:
        """A wheel's name does not say which glibc and libstdc++ it was built for."""
        for library in self._venv.glob("lib/python*/site-packages/llama_cpp/lib/libllama.so"):
            try:
                ctypes.CDLL(str(library))
            except OSError as error:
                raise SetupError(
                    f"This wheel does not load here ({error}). Use one for this machine's GPU, "
                    "built on a system no newer than this one, or compile with BACKEND=auto."
                ) from None

    def _pinned_version(self) -> str:
        requirements: list[str] = self._project["project"]["dependencies"]
        return next(line for line in requirements if line.startswith(PACKAGE)).split("==")[1]

    def _create_venv(self) -> None:
        if self._python.exists():
            return
        if self._venv.exists():
            raise SetupError(f"{self._python} is gone. Delete {self._venv} and try again.")
        say(f"Creating {self._venv}.")
        create_venv(self._venv)

    def _install_wheel(self, wheel: str) -> None:
        say(f"Installing {Path(urlsplit(wheel).path).name if '://' in wheel else wheel}.")
        # Every backend's wheel has the same name and version, so pip must be forced.
        self._pip("--force-reinstall", "--no-deps", wheel)

    def _install_packages(self, name: str, requirements: list[str]) -> None:
        def install() -> None:
            say(f"Installing Python packages ({name}).")
            self._pip("--constraint", str(self._lock), *requirements)

        recipe = repr((requirements, self._project["project"], self._lock.read_text()))
        self._once(f"packages-{name}", _digest(recipe), install)

    def _pip(self, *arguments: str) -> None:
        run(self._python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *arguments)

    def _once(self, step: str, key: str, action: Callable[[], None]) -> None:
        if self._recall(step) != key:
            # An interrupted step leaves neither the old state nor the new.
            self._remember(step, "")
            action()
            self._remember(step, key)

    def _recall(self, name: str) -> str:
        stamp = self._venv / "stamps" / name
        return stamp.read_text() if stamp.exists() else ""

    def _remember(self, name: str, value: str) -> None:
        stamp = self._venv / "stamps" / name
        stamp.parent.mkdir(exist_ok=True)
        stamp.write_text(value)


def _find(pattern: str) -> Path:
    """No shell expands the `*` in `WHEEL=dist/*.whl`."""
    path = Path(pattern).expanduser().resolve()
    found = [path] if path.is_file() else sorted(filter(Path.is_file, path.parent.glob(path.name)))
    if not found:
        raise SetupError(f"WHEEL={pattern} is neither a file nor a URL.")
    if len(found) > 1:
        raise SetupError(f"WHEEL={pattern} matches {' and '.join(map(str, found))}. Name one.")
    return found[0]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help="dependency groups of pyproject.toml to add")
    parser.add_argument(
        "--path", choices=["peer", "source"], help="also get llama-server, or llama.cpp's source"
    )
    parser.add_argument("--venv", default=".venv", help="the virtual environment to install into")
    arguments = parser.parse_args()
    with exit_without_traceback():
        root = Path(__file__).resolve().parent.parent
        installer = Installer(root, arguments.venv)
        installer.install(arguments.groups)
        if arguments.path:
            native = installer.native()
            print(native.peer() if arguments.path == "peer" else native.source())


if __name__ == "__main__":
    main()
