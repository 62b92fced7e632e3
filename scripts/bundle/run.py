"""Builds, tests and benchmarks Corral on this host, with no network.

Steps that are done are not repeated, so after a stop the same command goes on.
"""

import argparse
import os
import platform
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from scripts.bundle.contents import Manifest
from scripts.bundle.installation import Installation
from scripts.bundle.shell import OutOfTimeError, Shell
from scripts.bundle.steps import STEPS, Steps
from scripts.toolchain import SetupError, Toolchain

_BUNDLE = Path(__file__).resolve().parents[2]


def choose(typed: Sequence[str]) -> list[str]:
    """`race` stands for every workload's step."""
    if unknown := [name for name in typed if name not in (*STEPS, "race")]:
        raise SetupError(f"There is no step {unknown[0]}. Choose from {', '.join(STEPS)}, race.")
    races = "race" in typed
    return [name for name in STEPS if name in typed or (races and name.startswith("race-"))]


def _with_needs(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        yield from _with_needs(STEPS[name].needs)
        yield name


def work_through(names: Sequence[str], steps: Steps, *, again: bool) -> None:
    def stamp(name: str) -> Path:
        # A step is done only for the options that it ran with.
        race = f"-{steps.shape}-{steps.repetitions}" if name.startswith("race-") else ""
        device = f"-{steps.device}" if name == "selftest" and steps.device else ""
        return steps.installation.folder / f"done-{name}{race}{device}"

    for name in names if again else ():
        stamp(name).unlink(missing_ok=True)
    for name in dict.fromkeys(_with_needs(names)):
        if stamp(name).exists():
            steps.shell.say(f"{name}: already done")
            continue
        steps.shell.say(f"{name}: starting")
        started = time.monotonic()
        STEPS[name].run(steps)
        stamp(name).touch()
        steps.shell.say(f"{name}: done in {time.monotonic() - started:.0f} s")


def check_host(manifest: Manifest) -> None:
    version = ".".join(platform.python_version_tuple()[:2])
    if version != manifest.python:
        raise SetupError(
            f"This bundle is for Python {manifest.python}, but {sys.executable} is {version}. "
            f"Set PYTHON to the right one, or use `make bundle HOST_PYTHON={version}`."
        )
    if platform.machine() != manifest.machine:
        raise SetupError(
            f"This bundle is for {manifest.machine}, but this host is {platform.machine()}. "
            "Make the bundle on a machine of the host's type."
        )


def choose_toolchain() -> Toolchain:
    wanted = os.environ.get("BACKEND", "").lower() or "auto"
    toolchain = Toolchain.for_backend(wanted)
    if toolchain.backend == "cpu" and wanted == "auto":
        raise SetupError(
            "No GPU was found together with its build tools. Check `nvidia-smi` and `nvcc`, or "
            "name the backend, as in BACKEND=cuda or BACKEND=cpu."
        )
    return toolchain


def _run(arguments: argparse.Namespace) -> int:
    names = choose(arguments.steps)
    manifest = Manifest.read(_BUNDLE)
    check_host(manifest)
    toolchain = choose_toolchain()
    names = names or [name for name in STEPS if name != "gpu-tests" or toolchain.backend != "cpu"]
    installation = Installation(_BUNDLE, manifest, toolchain)
    # Kept with the stamps, so that each run can hand over the results of the runs before it.
    results = installation.folder / "results"
    for folder in results, arguments.results:
        folder.mkdir(parents=True, exist_ok=True)
    shell = Shell(results / "run.log", arguments.time_limit)
    shell.say(f"Backend {toolchain.backend}. Corral is {installation.bin / 'corral'}")
    options = arguments.device, arguments.shape, arguments.repetitions
    try:
        work_through(names, Steps(installation, shell, results, *options), again=arguments.again)
    except OutOfTimeError:
        shell.say("The time limit was reached. Run ./run again to go on.")
        return os.EX_TEMPFAIL
    except SetupError as error:
        shell.say(f"error: {error}")
        return 1
    finally:
        shutil.copytree(results, arguments.results, dirs_exist_ok=True)
        print(f"==> The results are in {arguments.results}.", flush=True)
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("./run", description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help=f"{', '.join(STEPS)}, or race; all by default")
    add("--time-limit", type=_positive, metavar="SECONDS", help="then stop, with status 75")
    add("--results", type=Path, default=_BUNDLE / "results", metavar="DIR", help="where they go")
    add("--again", action="store_true", help="repeat the steps, even if they are done")
    add("--device", metavar="NAME", help="for the self-test; the backend's first by default")
    add("--shape", default="8b", help="of the race's random model: 8b (the default), 1b or small")
    add("--repetitions", type=_positive, default=3, metavar="N", help="of each workload; 3")
    # A supervisor's signal must stop the compilers too, as Ctrl-C does.
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, signal.default_int_handler)
    try:
        sys.exit(_run(parser.parse_args()))
    except (SetupError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
