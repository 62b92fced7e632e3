"""`corral plan`."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import ConfigOption
from app.cli.tables import print_table

if TYPE_CHECKING:
    from app.config.settings import Settings
    from app.pool.placement import Placement


def plan(
    source: Annotated[str, typer.Argument(help="A source, or a model's name in the config.")],
    config: ConfigOption = None,
    context: Annotated[int | None, typer.Option(metavar="N", help="Tokens per request.")] = None,
) -> None:
    """Show where a model would go and the memory that it would take, without loading it."""
    from app.config.load import load_settings
    from app.hub.sources import expand

    chosen = {} if context is None else {"context": context}
    if configured := load_settings(config).models.get(source):
        tables = {source: {"source": configured.source, **chosen}}
    else:
        tables = {name: {"source": found, **chosen} for name, found in expand(source).items()}
    asyncio.run(_plan_each(list(tables), load_settings(config, {"models": tables})))


async def _plan_each(names: list[str], settings: Settings) -> None:
    from app.cli.progress import command_hub
    from app.pool.devices import Devices
    from app.pool.placement import Placer
    from app.pool.sources import fetch_sources

    hub = command_hub(settings.hub)
    placer = Placer(Devices(settings.pool), settings.pool)
    for name in names:
        model = settings.models[name]
        sources = fetch_sources(model, hub.fetch)
        placement = await placer.plan(sources.files, model, held={}, draft=sources.draft)
        _describe(name, placement)
        _tabulate(placement, placer.room({}))
        for warning in placement.warnings:
            typer.echo(f"warning: {warning}", err=True)


def _describe(name: str, placement: Placement) -> None:
    facts, options = placement.facts, placement.options
    where = f" ({', '.join(options.devices)})" if options.devices else ""
    lines = {
        "model": f"{facts.architecture}, {facts.parameters:,} parameters, {facts.quantization}",
        "task": facts.task,
        "context": f"{options.context} tokens (trained on {facts.trained_context})",
        "cache": f"{options.cache_tokens} tokens, {options.max_sequences} sequences",
        "batch": f"{options.batch_size} tokens, {options.micro_batch_size} at a time",
        "threads": f"{options.threads}, {options.batch_threads} for batches",
        "on GPUs": f"{placement.gpu_layers} of {facts.layers} layers{where}",
    }
    typer.echo(name)
    for label, text in lines.items():
        typer.echo(f"  {label:<9}{text}")


def _tabulate(placement: Placement, room: dict[str, int]) -> None:
    from app.core.devices import bytes_by_device, format_size

    sizes = {(use.device, use.kind): use.bytes for use in placement.memory}
    rows = []
    for device, total in bytes_by_device(placement.memory).items():
        parts = (sizes.get((device, kind), 0) for kind in ("weights", "kv_cache", "compute"))
        rows.append((device, *map(format_size, (*parts, total, room[device]))))
    typer.echo()
    print_table(("DEVICE", "WEIGHTS", "KV CACHE", "COMPUTE", "TOTAL", "AVAILABLE"), rows)
    typer.echo()
