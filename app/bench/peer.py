"""Prepares `corral bench --peer`: finds llama-server, gets the models and looks for GPUs."""

import asyncio
import shutil
import tempfile
from pathlib import Path

from rich.console import Console

from app.bench.benchmark import Benchmark
from app.bench.comparison import SERVERS, Comparison, Setup
from app.bench.random_model import SHAPES, write_random_model
from app.bench.results import Results
from app.config.load import load_settings
from app.config.settings import PoolSettings
from app.core.errors import ConfigError
from app.hub.store import Hub
from app.pool.hardware.devices import Devices
from app.pool.hardware.host import usable_cores

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0"
_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2:F16"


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
    with tempfile.TemporaryDirectory() as scratch:
        if random_shape:
            model, embedder = _write_model(random_shape, Path(scratch)), None
        else:
            hub = Hub(load_settings().hub)
            with Console(stderr=True).status("Fetching the models"):
                model = hub.fetch(model or _MODEL).model
                embedder = hub.fetch(embedder or _EMBEDDING_MODEL).model
        devices = Devices(PoolSettings())
        asyncio.run(devices.discover())
        gpus = tuple(device.description for device in devices.list() if device.is_gpu)
        # Each server sizes itself to a GPU's free memory, and a random model may be large.
        one_at_a_time = bool(gpus or random_shape)
        threads, usual_scale = threads or usable_cores(), benchmark.scale == 1
        setup = Setup(Path(binary), model, embedder, threads, usual_scale, gpus, one_at_a_time)
        described = setup.describe() | {"scale": str(benchmark.scale)}
        judged = usual_scale and not random_shape
        results = Results(setup=described, servers=list(SERVERS), judged=judged)
        benchmark.run(Comparison(setup, benchmark.output or Path(scratch)), results)


def _write_model(shape: str, folder: Path) -> str:
    if shape not in SHAPES:
        raise ConfigError(f"--random-model {shape} is unknown. Choose from {', '.join(SHAPES)}.")
    with Console(stderr=True).status("Writing the model"):
        return str(write_random_model(folder / f"random-{shape}.gguf", SHAPES[shape]))
