"""`corral bench`: checks the options, and hands them to `app.bench`."""

import os
import random
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from app.cli.options import DEFAULT_URL
from app.core.errors import ConfigError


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
    api_key: Annotated[
        str | None, Option(envvar="CORRAL_API_KEY", help="The servers' API key.")
    ] = None,
) -> None:
    """Measure OpenAI-compatible servers, and compare them."""
    from app.bench.benchmark import Benchmark
    from app.bench.results import Results
    from app.bench.runs import RunningServers
    from app.bench.workloads import choose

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
    names = choose(
        workloads or (),
        peer=bool(peer),
        embedder=bool(embedding_model),
        random_model=bool(random_model),
    )
    seed = random.randrange(10**9) if seed is None else seed
    seconds = _seconds(time_limit)
    benchmark = Benchmark(names, repetitions, seed, scale, seconds, output, merge, as_json)
    if output:
        _create(output)

    if peer:
        from app.bench.peer import compare_with_peer

        compare_with_peer(benchmark, peer, model, embedding_model, random_model, threads)
    else:
        # The admin key is for one's own server, and must not go to the others in a comparison.
        api_key = api_key or (None if urls else os.environ.get("CORRAL_ADMIN_KEY"))
        urls = list(dict.fromkeys(urls or [os.environ.get("CORRAL_URL") or DEFAULT_URL]))
        described = {"model": model or "the first listed", "scale": str(scale)}
        servers = RunningServers(urls, model, embedding_model, api_key)
        benchmark.run(servers, Results(setup=described, servers=urls))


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
