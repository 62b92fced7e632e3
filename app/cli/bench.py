"""`corral bench`."""

import asyncio
import random
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from app.cli.options import DEFAULT_URL, ApiKeyOption
from app.core.errors import ConfigError

if TYPE_CHECKING:
    from app.bench.comparison import Setup

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0"
_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2:F16"

# The chat model and the embedder.
_Files = tuple[str, str | None]


def bench(
    urls: Annotated[
        list[str] | None,
        Argument(metavar="[URL]...", help="Servers. The first is compared with the others."),
    ] = None,
    peer: Annotated[
        str | None,
        Option(metavar="FILE", help="Start Corral and this llama-server, and compare them."),
    ] = None,
    model: Annotated[
        str | None, Option("--model", "-m", help="A model's id, or with --peer its source.")
    ] = None,
    embedding_model: Annotated[
        str | None, Option(help="Likewise. Without one, servers at URLs skip `embed`.")
    ] = None,
    random_model: Annotated[
        str | None,
        Option(metavar="SHAPE", help="With --peer: random weights, shaped small, 1b or 8b."),
    ] = None,
    workloads: Annotated[
        list[str] | None,
        Option("--workloads", "-w", metavar="NAMES", help="Such as single,crowd,shared."),
    ] = None,
    repetitions: Annotated[
        int, Option("--repetitions", "-n", min=0, help="Runs of each workload.")
    ] = 5,
    scale: Annotated[int, Option(min=1, help="A factor for the concurrent requests.")] = 1,
    time_limit: Annotated[
        str | None, Option(metavar="TIME", help="Stop and report after this long, such as 5m.")
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, help="With --peer: for both servers. The default is all cores.")
    ] = None,
    seed: Annotated[int | None, Option(help="Send an earlier run's prompts again.")] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Write JSON, Markdown and a chart here."),
    ] = None,
    merge: Annotated[
        bool, Option("--merge", help="Keep the other workloads' results in --output.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    api_key: ApiKeyOption = None,
) -> None:
    """Measure OpenAI-compatible servers, and compare them."""
    from app.bench.comparison import SERVERS, Comparison
    from app.bench.race import Race, RunningServers
    from app.bench.results import Results
    from app.bench.session import Session

    if peer and urls:
        raise ConfigError("--peer starts its own servers, so it takes no URL.")
    if threads and not peer:
        raise ConfigError("--threads needs --peer: a running server's threads are its own.")
    if merge and not output:
        raise ConfigError("--merge needs --output, the folder of the earlier results.")
    if random_model and not peer:
        raise ConfigError("--random-model needs --peer: a running server has its own models.")
    if random_model and (model or embedding_model):
        raise ConfigError("--random-model takes the place of --model and --embedding-model.")
    if random_model:
        names = _workloads_for_random(workloads)
    else:
        names = _workloads(workloads, peer=bool(peer), embedder=bool(embedding_model))
    seed = random.randrange(10**9) if seed is None else seed
    race = Race(names, repetitions, seed, scale, _seconds(time_limit))
    if output:
        _create(output)

    if peer:
        binary = _find(peer)
        with tempfile.TemporaryDirectory() as scratch:
            if random_model:
                files: _Files = _write(random_model, Path(scratch)), None
            else:
                files = _fetch(model or _MODEL, embedding_model or _EMBEDDING_MODEL)
            setup = _prepare(binary, files, threads, scale, is_random=bool(random_model))
            described = setup.describe() | {"scale": str(scale)}
            judged = scale == 1 and not random_model
            results = Results(setup=described, servers=list(SERVERS), judged=judged)
            comparison = Comparison(setup, output or Path(scratch))
            Session(results, output, merge=merge).run(race, comparison, as_json=as_json)
    else:
        servers = list(dict.fromkeys(urls or [DEFAULT_URL]))
        described = {"model": model or "the first listed", "scale": str(scale)}
        running = RunningServers(servers, model, embedding_model, api_key)
        results = Results(setup=described, servers=servers)
        Session(results, output, merge=merge).run(race, running, as_json=as_json)


def _workloads(typed: list[str] | None, *, peer: bool, embedder: bool) -> list[str]:
    from app.bench.comparison import EVERYTHING, FOOTPRINT
    from app.bench.workloads import GENERAL, WORKLOADS, choose

    usual = EVERYTHING if peer else [name for name in GENERAL if embedder or name != "embed"]
    names = choose(typed or usual, [*WORKLOADS, FOOTPRINT] if peer else list(WORKLOADS))
    if not (peer or embedder) and {"embed", "revive"} & set(names):
        raise ConfigError("`embed` and `revive` need --embedding-model.")
    return names


def _workloads_for_random(typed: list[str] | None) -> list[str]:
    from app.bench.workloads import GENERAL, NEED_TRAINING

    usual = [name for name in GENERAL if name not in NEED_TRAINING]
    names = _workloads(typed or usual, peer=True, embedder=False)
    if unfit := [name for name in names if name in NEED_TRAINING]:
        raise ConfigError(f"`{unfit[0]}` needs a trained model. Leave it out, or use --model.")
    return names


def _find(peer: str) -> Path:
    if not (binary := shutil.which(Path(peer).expanduser())):
        raise ConfigError(f"--peer {peer} is not a program. `make bench` builds llama-server.")
    return Path(binary)


def _fetch(model: str, embedder: str) -> _Files:
    from rich.console import Console

    from app.config.load import load_settings
    from app.hub.store import Hub

    hub = Hub(load_settings().hub)
    with Console(stderr=True).status("Fetching the models"):
        return hub.fetch(model).model, hub.fetch(embedder).model


def _write(shape: str, folder: Path) -> str:
    from rich.console import Console

    from app.bench.random_model import SHAPES, write_random_model

    if shape not in SHAPES:
        raise ConfigError(f"--random-model {shape} is unknown. Choose from {', '.join(SHAPES)}.")
    with Console(stderr=True).status("Writing the model"):
        return str(write_random_model(folder / f"random-{shape}.gguf", SHAPES[shape]))


def _prepare(
    peer: Path, files: _Files, threads: int | None, scale: int, *, is_random: bool
) -> "Setup":
    from app.bench.comparison import Setup
    from app.config.settings import PoolSettings
    from app.pool.hardware.devices import Devices
    from app.pool.hardware.host import usable_cores

    devices = Devices(PoolSettings())
    asyncio.run(devices.discover())
    gpus = tuple(device.description for device in devices.list() if device.is_gpu)
    # Each server sizes itself to a GPU's free memory, and a random model may be large.
    one_at_a_time = bool(gpus) or is_random
    return Setup(peer, *files, threads or usable_cores(), scale == 1, gpus, one_at_a_time)


def _seconds(duration: str | None) -> float | None:
    from pydantic import TypeAdapter, ValidationError

    from app.config.types import PositiveSeconds

    try:
        return TypeAdapter[float | None](PositiveSeconds | None).validate_python(duration)
    except ValidationError:
        raise ConfigError(f"--time-limit {duration} is not a duration such as 90s or 5m.") from None


def _create(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--output {folder} cannot be created: {error.strerror}.") from None
