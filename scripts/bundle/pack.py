"""Writes build/bundle: Corral, llama.cpp's source, and the wheels for another host's Python."""

import argparse
import hashlib
import platform
import re
import shutil
import tempfile
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path

from scripts.bundle.contents import SOURCE, WHEELS, Manifest
from scripts.bundle.source import write_trimmed
from scripts.native import PACKAGE, Native, create_venv, run
from scripts.toolchain import SetupError, Toolchain, exit_without_traceback, say

_ROOT = Path(__file__).resolve().parents[2]
_OLDEST_PYTHON = 11
# pip is here because Debian's Python comes without it, and nvidia-nvml-dev for its nvml.h.
_BUILD_TOOLS = ("pip", "ninja", "nvidia-nvml-dev==13.0.*")
_TEST_TOOLS = ("pytest", "pytest-asyncio")
# pip matches each tag exactly. llguidance's wheel needs glibc 2.31, that of Ubuntu 20.04.
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 32)))
_RUN = """\
#!/bin/sh
# Builds, tests and benchmarks Corral on this host, with no network. See selftest.md.
bundle=$(dirname "$0")
case $(python3 -V 2>&1) in
"Python {python}."*) default=python3 ;;
*) default=$(command -v python{python} || echo python3) ;;
esac
exec "${{PYTHON:-$default}}" -B -c '
import sys
sys.path[0] = sys.argv.pop(1)
from scripts.bundle.run import main
main()' "$bundle" "$@"
"""


def pack(output: Path, python_version: str, host_packages: Sequence[str]) -> None:
    if not (minor := re.fullmatch(r"3\.(\d+)", python_version)) or int(minor[1]) < _OLDEST_PYTHON:
        raise SetupError(
            f"HOST_PYTHON={python_version} is not a version that Corral runs on. "
            f"Give 3.{_OLDEST_PYTHON} or a later one, such as 3.12."
        )
    with tempfile.TemporaryDirectory(prefix="corral-bundle-") as scratch:
        bundle = Path(scratch, "bundle")
        bundle.mkdir()
        create_venv(Path(scratch, "venv"))
        _fill(bundle, Path(scratch, "venv/bin/python"), python_version, host_packages)
        shutil.rmtree(output, ignore_errors=True)
        shutil.copytree(bundle, output)
    source, wheels, total = (_megabytes(output / part) for part in (SOURCE, WHEELS, ""))
    say(f"Wrote {output}: {total:.1f} MB, with {source:.1f} of source and {wheels:.1f} of wheels.")


def _fill(bundle: Path, python: Path, python_version: str, host_packages: Sequence[str]) -> None:
    requirements: list[str] = _project(_ROOT)["project"]["dependencies"]
    pin = next(line for line in requirements if line.startswith(PACKAGE))
    version = pin.split("==")[1]
    source = Native(python, version, Toolchain.for_backend("cpu")).source().parents[1]
    bindings = _project(source)
    requirements.remove(pin)
    requirements += [*bindings["project"]["dependencies"], *bindings["build-system"]["requires"]]

    say(f"Downloading wheels for Python {python_version}.")
    wheels = bundle / WHEELS
    _download(python, wheels, python_version, [*requirements, *_BUILD_TOOLS, *_TEST_TOOLS])
    left_out = leave_out(wheels, host_packages)
    run(python, "-m", "pip", "--disable-pip-version-check", "wheel", "-q", "--no-deps",
        "--wheel-dir", wheels, _ROOT)  # fmt: skip
    write_trimmed(source, bundle / SOURCE)
    for folder in "scripts", "tests":
        ignored = shutil.ignore_patterns("__pycache__", "node_modules")
        shutil.copytree(_ROOT / folder, bundle / folder, ignore=ignored)
    for name in "pyproject.toml", "LICENSE", "docs/selftest.md":
        shutil.copy(_ROOT / name, bundle)
    (bundle / "run").write_text(_RUN.format(python=python_version))
    (bundle / "run").chmod(0o755)
    Manifest(
        python=python_version,
        machine=platform.machine(),
        bindings_version=version,
        host_packages=left_out,
        source_digest=_digest([bundle / SOURCE]),
        digest=_digest(bundle.rglob("*")),
    ).write(bundle)


def leave_out(wheels: Path, names: Sequence[str]) -> dict[str, str]:
    """Deletes these packages' wheels, and returns their versions."""
    found = {_normal(wheel.name.split("-")[0]): wheel for wheel in wheels.glob("*.whl")}
    # The host's pip is out of sight until this one has made an environment.
    found.pop("pip", None)
    versions = {}
    for name in dict.fromkeys(map(_normal, names)):
        if name not in found:
            raise SetupError(
                f"HOST_PACKAGES names {name}, which cannot be left out. "
                f"Choose from {', '.join(sorted(found))}."
            )
        versions[name] = found[name].name.split("-")[1]
        found[name].unlink()
    return versions


def _download(python: Path, wheels: Path, python_version: str, requirements: list[str]) -> None:
    run(
        python,
        *("-m", "pip", "--disable-pip-version-check", "download", "-q", f"--dest={wheels}"),
        *("--only-binary=:all:", "--python-version", python_version),
        *(f"--platform={tag}_{platform.machine()}" for tag in _PLATFORMS),
        f"--constraint={_ROOT / 'requirements.lock'}",
        *requirements,
    )


def _project(folder: Path) -> dict[str, dict[str, list[str]]]:
    return tomllib.loads((folder / "pyproject.toml").read_text())


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, paths)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the host's version, such as 3.12")
    parser.add_argument("--host-packages", default="", help="packages to leave out")
    arguments = parser.parse_args()
    with exit_without_traceback():
        names = arguments.host_packages.replace(",", " ").split()
        pack(_ROOT / "build" / "bundle", arguments.python, names)


if __name__ == "__main__":
    main()
