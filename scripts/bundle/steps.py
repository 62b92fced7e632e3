"""What `./run` does, in order."""

import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.bundle.installation import Installation
from scripts.bundle.shell import Shell
from scripts.toolchain import SetupError

# The others need a trained model: one that closes a JSON string, copies a passage or embeds.
_WORKLOADS = ("single", "crowd", "shared", "turns", "stall")
_RACERS = {"Corral", "llama-server"}
_WORKLOAD_LIMIT = "6m"
# Named, so that a GPU which cannot be opened fails the self-test, and the CPU does not pass for it.
_FIRST_DEVICE = {"cpu": "CPU", "cuda": "CUDA0", "rocm": "ROCm0", "vulkan": "Vulkan0"}
_WRITE_MODEL = (
    "import pathlib, sys; from app.bench.random_model import SHAPES, write_random_model; "
    "write_random_model(pathlib.Path(sys.argv[1]), SHAPES[sys.argv[2]])"
)
_TUNE_CONFIG = """server.state_dir = "state"
models.random.source = "./random.gguf"
models.random.devices = [{device}]
"""


@dataclass(frozen=True)
class Step:
    """One step of `./run`, and the steps that must be done before it."""

    run: Callable[["Steps"], None]
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Steps:
    """The actions of the steps, with the options and folders that they share."""

    installation: Installation
    shell: Shell
    results: Path
    device: str | None
    shape: str
    repetitions: int

    def install(self) -> None:
        self.installation.install_packages(self.shell)

    def build(self) -> None:
        self.installation.compile(self.shell, "llama", "mtmd")

    def selftest(self) -> None:
        device = self.device or _FIRST_DEVICE[self.installation.backend]
        self._corral("selftest", "--device", device, report=self.results / "selftest.txt")

    def tune(self) -> None:
        """The model goes with its folder, so the host's own state is left alone."""
        device = self.device or _FIRST_DEVICE[self.installation.backend]
        with TemporaryDirectory(prefix="corral-") as folder:
            model, config = Path(folder, "random.gguf"), Path(folder, "corral.toml")
            self.shell.run(self.installation.bin / "python", "-c", _WRITE_MODEL, model, self.shape)
            config.write_text(_TUNE_CONFIG.format(device=json.dumps(device)))
            self._corral("tune", "random", "--config", config, report=self.results / "tune.txt")

    def build_server(self) -> None:
        self.installation.compile(self.shell, "llama-server")

    def race(self, workload: str) -> None:
        output = self.installation.folder / f"race-{self.shape}"
        try:
            self._corral(
                *("bench", f"--peer={self.installation.peer}", "--random-model", self.shape),
                *("--workloads", workload, "--repetitions", str(self.repetitions)),
                *("--time-limit", _WORKLOAD_LIMIT, f"--output={output}"),
                *(["--merge"] if (output / "results.json").exists() else []),
            )
        finally:
            # The servers' logs too, since a host may be gone by the time anyone asks for them.
            if output.exists():
                shutil.copytree(output, self.results, dirs_exist_ok=True)
        # Earlier workloads are merged in, and would make this one pass whatever it did.
        runs = json.loads((output / "results.json").read_text())["measurements"]
        clean = {run["server"] for run in runs if run["workload"] == workload and not run["errors"]}
        if missing := _RACERS - clean:
            raise SetupError(f"{' and '.join(sorted(missing))} completed no run of {workload}.")

    def gpu_tests(self) -> None:
        bundle = self.installation.bundle
        self.shell.run(
            self.installation.bin / "python",
            *("-B", "-m", "pytest", "-m", "gpu", "-rs", "-p", "asyncio", "-p", "no:cacheprovider"),
            *offline_gpu_tests(bundle),
            # The host's packages may include plugins.
            environment=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            folder=bundle,
            report=self.results / "gpu-tests.txt",
        )

    def _corral(self, *arguments: str | Path, report: Path | None = None) -> None:
        self.shell.run(self.installation.bin / "corral", *arguments, report=report)


def offline_gpu_tests(root: Path) -> list[Path]:
    """List the GPU tests that need no trained model and no tool that the bundle lacks."""
    texts = {path: path.read_text() for path in root.glob("tests/**/test_*.py")}
    marked = (path for path, text in texts.items() if "pytest.mark.gpu" in text)
    return sorted(path for path in marked if not re.search("real_(models|server)", texts[path]))


STEPS = {
    "install": Step(Steps.install),
    "build": Step(Steps.build, ("install",)),
    "selftest": Step(Steps.selftest, ("build",)),
    "tune": Step(Steps.tune, ("build",)),
    "build-server": Step(Steps.build_server, ("build",)),
    **{
        f"race-{name}": Step(partial(Steps.race, workload=name), ("build-server",))
        for name in _WORKLOADS
    },
    "gpu-tests": Step(Steps.gpu_tests, ("build",)),
}
