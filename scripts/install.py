"""Brings .venv up to date. It does nothing, quickly, when nothing has changed."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

from scripts.native import PACKAGE, Native, run
from scripts.toolchain import SetupError, Toolchain, exit_without_traceback, say


class Installer:
    """Creates the virtual environment, and repeats only the steps whose inputs have changed."""

    def __init__(self, root: Path, venv: str = ".venv") -> None:
        self._root = root
        self._venv = root / venv
        self._python = self._venv / "bin" / "python"
        self._lock = root / "requirements.lock"
        self._project = tomllib.loads((root / "pyproject.toml").read_text())

    def install(self, groups: list[str]) -> Native:
        backend = os.environ.get("BACKEND", "").lower() or self._recall("backend") or "auto"
        native = Native(self._python, self._pinned_version(), Toolchain.for_backend(backend))
        self._create_venv()
        # First, or pip would compile the bindings by itself, with none of our flags.
        self._once("llama-cpp", native.key, lambda: self._install_wheel(native.wheel()))
        self._remember("backend", backend)
        self._install_packages("corral", ["--editable", str(self._root)])
        for group in groups:
            self._install_packages(group, self._project["dependency-groups"][group])
        # pip compiles no editable package, and under PYTHONDONTWRITEBYTECODE nor would Python.
        run(self._python, "-m", "compileall", "-q", self._root / "app")
        return native

    def _pinned_version(self) -> str:
        requirements: list[str] = self._project["project"]["dependencies"]
        return next(line for line in requirements if line.startswith(PACKAGE)).split("==")[1]

    def _create_venv(self) -> None:
        if self._python.exists():
            return
        if self._venv.exists():
            raise SetupError(f"{self._python} is gone. Delete {self._venv} and try again.")
        say(f"Creating {self._venv}.")
        if subprocess.run([sys.executable, "-m", "venv", self._venv], stdout=2).returncode:
            shutil.rmtree(self._venv, ignore_errors=True)
            raise SetupError(
                "Python could not create a virtual environment. "
                "On Debian and Ubuntu, run `apt install python3-venv`."
            )

    def _install_wheel(self, wheel: Path) -> None:
        say(f"Installing {wheel}.")
        # Every backend's wheel has the same name and version, so pip must be forced.
        self._pip("--force-reinstall", "--no-deps", str(wheel))

    def _install_packages(self, name: str, requirements: list[str]) -> None:
        def install() -> None:
            say(f"Installing Python packages ({name}).")
            self._pip("--constraint", str(self._lock), *requirements)

        recipe = repr((requirements, self._project["project"], self._lock.read_text()))
        self._once(f"packages-{name}", hashlib.sha256(recipe.encode()).hexdigest(), install)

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
        native = Installer(root, arguments.venv).install(arguments.groups)
        if arguments.path:
            print(native.peer() if arguments.path == "peer" else native.source())


if __name__ == "__main__":
    main()
