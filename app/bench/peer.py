"""Prepares `corral bench --peer`: finds llama-server, gets the models and looks for GPUs."""

import asyncio
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from app.bench.benchmark import Benchmark, notes
from app.bench.comparison import SERVERS, Comparison, Setup
from app.bench.models import Models, UnavailableError
from app.bench.results import Results
from app.bench.workloads import models_of
from app.config.load import load_settings
from app.config.settings import PoolSettings
from app.core.errors import ConfigError
from app.hub.store import Hub
from app.pool.hardware.devices import Devices
from app.pool.hardware.host import processor, usable_cores


def compare_with_peer(
    benchmark: Benchmark,
    peer: str,
    model: str | None,
    embedder: str | None,
    random_shape: str | None,
    threads: int | None,
) -> None:
    if not (binary := shutil.which(Path(peer).expanduser())):
        raise ConfigError(f"--peer {peer} is not a program. `make bench` builds llama-server.")
    needed = {needed for name in benchmark.workloads for needed in models_of(name)}
    if (model or random_shape) and not needed & {"chat", "embed"}:
        raise ConfigError(
            f"`{benchmark.workloads[0]}` has a model of its own, so leave out "
            f"{'--model' if model else '--random-model'}. To run it on another model, start the "
            "servers yourself and give their URLs."
        )
    with tempfile.TemporaryDirectory() as scratch:
        models = Models(Hub(load_settings().hub), Path(scratch), model, embedder, random_shape)
        benchmark = replace(benchmark, workloads=_get_models(benchmark.workloads, models))
        devices = Devices(PoolSettings())
        asyncio.run(devices.discover())
        gpus = tuple(device.description for device in devices.list() if device.is_gpu)
        # Each server sizes itself to a GPU's free memory, and a random model may be large.
        one_at_a_time = bool(gpus or random_shape)
        threads, usual_scale = threads or usable_cores(), benchmark.scale == 1
        setup = Setup(Path(binary), models.files, threads, usual_scale, one_at_a_time)
        described = {
            "processor": processor(),
            **({"GPUs": ", ".join(gpus)} if gpus else {}),
            "threads": str(threads),
            **models.describe(),
            "scale": str(benchmark.scale),
        }
        judged = usual_scale and not random_shape
        results = Results(setup=described, servers=list(SERVERS), judged=judged)
        benchmark.run(Comparison(setup, benchmark.output or Path(scratch)), results)


def _get_models(workloads: Sequence[str], models: Models) -> list[str]:
    """Get the models that these workloads need, and return the workloads that can run."""
    runnable, skipped = [], defaultdict(list)
    with notes.status("Getting the models"):
        for name in workloads:
            try:
                for model in models_of(name):
                    models.get(model)
                runnable.append(name)
            except UnavailableError as error:
                skipped[error.message].append(name)
    problems = [f"Skipping {', '.join(names)}, {reason}" for reason, names in skipped.items()]
    if not runnable:
        raise ConfigError(" ".join(problems))
    for problem in problems:
        notes.print(f"warning: {problem}")
    return runnable
