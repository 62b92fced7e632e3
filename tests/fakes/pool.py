"""The real pool on scripted workers and imaginary devices."""

import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from app.core.devices import BuildInfo, Device, shortfall
from app.core.errors import ModelLoadError, SourceError
from app.core.loading import LoadOptions, MemoryUse
from app.core.probing import ModelTraits
from app.hub.facts import ModelFacts, read_facts
from app.hub.gguf_header import GgufHeader
from app.pool.placement.fit import DoesNotFitError
from app.pool.placement.margins import Margins
from app.pool.planning.placer import Placement
from app.pool.pool import Pool
from tests.fakes.worker import GGUF_HEADER, Reply, Script, commands_of, jobs_of, read_script

__all__ = ["Reply", "Script", "commands_of", "jobs_of", "scripted_pool", "write_script"]

_RUN_WORKER = (
    f"import runpy, sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
    "runpy.run_module('tests.fakes.worker', run_name='__main__')"
)
WORKER_COMMAND = (sys.executable, "-c", _RUN_WORKER)
_PLENTY = 2**40


def write_script(path, **fields):
    """Write a `Script`, and return the path to give as a model's source."""
    # Renamed into place, since a worker may be reading the old one.
    partial = Path(f"{path}.partial")
    header = b"" if Path(path).suffix == ".json" else GGUF_HEADER
    partial.write_bytes(header + msgspec.json.encode(Script(**fields)))
    partial.replace(path)
    return str(path)


class ScriptedPlacer:
    """A model takes its script's memory, and a device has what `pool.memory_budget` gives it."""

    def __init__(self, settings):
        self.capacity = {"CPU": _PLENTY, **settings.memory_budget}
        # Memory that the driver does not report as free yet.
        self.lagging = {}
        self.readings = 0
        # What `gpu_use` gives, one call after another.
        self.gauge = iter(())
        self.margins = Margins()

    async def refresh(self):
        pass

    async def gpu_use(self):
        return next(self.gauge, {})

    async def measure_runtime(self, model, buffers, before):
        return self.margins.measure(model, buffers, before, await self.gpu_use())

    def room(self, held, freed):
        self.readings += 1
        return {
            name: size - held.get(name, 0) - max(self.lagging.get(name, 0) - freed.get(name, 0), 0)
            for name, size in self.capacity.items()
        }

    async def traits(self, files):
        return ModelTraits(
            architecture="scripted",
            parameters=1_000_000,
            quantization="F16",
            trained_context=self._script(files).context,
            layer_bytes=(1, 1, 1),
        )

    def _script(self, files):
        try:
            return read_script(files.model)
        except msgspec.DecodeError:
            raise ModelLoadError(f"{files.model} is not a script.") from None

    async def plan(self, files, model, *, held, freed, draft, shrink, others, places):
        script = self._script(files)
        if shortfall(script.memory, self.room(held, freed)):
            raise DoesNotFitError("It does not fit.")
        context = (model.context or script.context) // (2 if shrink else 1)
        threads = model.threads or 1
        return Placement(
            LoadOptions(task=script.task, context=context, cache_tokens=context, threads=threads),
            tuple(MemoryUse(name, "weights", size) for name, size in script.memory.items()),
            await self.traits(files),
            degraded=shrink,
        )


class FakeDevices:
    build = BuildInfo("scripted", ("CPU",))
    warnings = []

    def __init__(self, readings=()):
        self._readings = readings

    def monitored(self, held):
        return nullcontext()

    async def discover(self):
        pass

    async def sample(self):
        pass

    def list(self):
        return [Device(0, "CPU", "Imaginary", "cpu", "CPU", _PLENTY, _PLENTY)]

    def readings(self):
        return [*self._readings]


def scripted_facts(files):
    """A script has the header that a model with its task would have."""
    try:
        task = read_script(files.model).task
    except msgspec.DecodeError:
        return read_facts(files)
    metadata = {"general.architecture": "scripted", "scripted.attention.causal": task == "generate"}
    header = GgufHeader(metadata, 0, frozenset(), has_rank_head=task == "rerank")
    with suppress(SourceError):
        return replace(read_facts(files), header=header)
    return ModelFacts(header=header)


def scripted_pool(settings, models, hub, devices, metrics, **options):
    """Takes `Pool`'s arguments. It ignores `devices`, whose discovery would load llama.cpp."""
    options = {"placer": ScriptedPlacer(settings), "worker_command": WORKER_COMMAND, **options}
    return Pool(settings, models, hub, FakeDevices(), metrics, read_facts=scripted_facts, **options)
