"""`corral plan`: prints where the pool would place models, as text or JSON."""

from __future__ import annotations

import asyncio
import json
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from app.cli.options import ConfigOption
from app.cli.tables import print_table
from app.core.devices import bytes_by_device, format_size
from app.core.errors import ModelLoadError

if TYPE_CHECKING:
    from app.config.settings import Settings
    from app.pool.planning.placer import Placement, Placer
    from app.pool.planning.pool_plan import PlannedModel


def plan(
    source: Annotated[
        str | None,
        typer.Argument(help="A source, or a model's name in the config. Without it, the pool."),
    ] = None,
    config: ConfigOption = None,
    context: Annotated[int | None, typer.Option(metavar="N", help="Tokens per request.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Show where models would go, the memory that they would take and why, without loading them."""
    from app.config.load import load_settings
    from app.hub.sources import expand
    from app.pool.hardware.devices import Devices
    from app.pool.planning.placer import Placer

    configured = {name: model.source for name, model in load_settings(config).models.items()}
    if source is not None:
        configured = {source: configured[source]} if source in configured else expand(source)
    chosen = {} if context is None else {"context": context}
    tables = {name: {"source": found, **chosen} for name, found in configured.items()}
    settings = load_settings(config, {"models": tables})
    placer = Placer(Devices(settings.pool), settings.pool)
    entries = asyncio.run(_plan(placer, settings, list(tables) if source else None))
    room = placer.room({})
    if as_json:
        models = [_record(name, entry) for name, entry in entries.items()]
        typer.echo(json.dumps({"models": models, "available": room}, indent=2))
    else:
        for name, entry in entries.items():
            _print(name, entry, room, in_pool=not source)
        if not source:
            _summarise(entries, room)
    if not all(entry.placement for entry in entries.values()):
        raise typer.Exit(1)


async def _plan(
    placer: Placer, settings: Settings, alone: list[str] | None
) -> dict[str, PlannedModel]:
    """Plan each of the models in `alone` on an empty machine, or else the whole pool together."""
    from app.cli.progress import command_hub
    from app.pool.planning.pool_plan import PlannedModel, plan_pool
    from app.pool.sources import fetch_sources

    hub, sources, entries = command_hub(settings.hub), {}, {}
    if alone is not None:
        for name in alone:
            model = settings.models[name]
            found = fetch_sources(model, hub.fetch)
            placement = await placer.plan(found.files, model, held={}, draft=found.draft)
            entries[name] = PlannedModel(placement, True, "It is planned alone.")
        return entries
    for name, model in settings.models.items():
        try:
            sources[name] = fetch_sources(model, hub.fetch)
        except ModelLoadError as error:
            entries[name] = PlannedModel(None, False, error.message)
    return await plan_pool(placer, settings.models, sources, settings.pool.max_models) | entries


def _record(name: str, entry: PlannedModel) -> dict[str, Any]:
    if (placement := entry.placement) is None:
        return {"id": name, "resident": False, "error": entry.reason}
    traits = ("architecture", "parameters", "quantization", "layers", "trained_context")
    sizes = (
        "context", "cache_tokens", "max_sequences", "batch_size", "micro_batch_size", "threads",
        "batch_threads", "devices", "tensor_split", "cpu_moe_layers",
    )  # fmt: skip
    return {
        "id": name,
        "resident": entry.resident,
        "task": placement.options.task,
        **{trait: getattr(placement.traits, trait) for trait in traits},
        **{size: getattr(placement.options, size) for size in sizes},
        "gpu_layers": placement.gpu_layers,
        "memory": msgspec.to_builtins(placement.memory),
        "degraded": placement.degraded,
        "reasons": {"resident": entry.reason, **placement.reasons},
        "warnings": placement.warnings,
    }


def _print(name: str, entry: PlannedModel, room: dict[str, int], *, in_pool: bool) -> None:
    if (placement := entry.placement) is None:
        typer.echo(f"error: {name}: {entry.reason}", err=True)
        return
    typer.echo(name)
    for label, text in _description(placement).items():
        typer.echo(f"  {label:<9}{text}")
    typer.echo("  why")
    reasons = {"resident": entry.reason, **placement.reasons} if in_pool else placement.reasons
    for choice, reason in reasons.items():
        typer.echo(f"    {choice:<11}{reason}")
    _tabulate(placement, room)
    for warning in placement.warnings:
        typer.echo(f"warning: {warning}", err=True)


def _description(placement: Placement) -> dict[str, str]:
    facts, options = placement.traits, placement.options
    where = f" ({', '.join(options.devices)})" if options.devices else ""
    lines = {
        "model": f"{facts.architecture}, {facts.parameters:,} parameters, {facts.quantization}",
        "task": options.task,
        "context": f"{options.context} tokens (trained on {facts.trained_context})",
        "cache": f"{options.cache_tokens} tokens, {options.max_sequences} sequences",
        "batch": f"{options.batch_size} tokens, {options.micro_batch_size} at a time",
        "threads": f"{options.threads}, {options.batch_threads} for batches",
        "on GPUs": f"{placement.gpu_layers} of {facts.layers} layers{where}",
    }
    if moved := options.cpu_moe_layers:
        lines["experts"] = f"on the CPU for {'all' if moved < 0 else f'the first {moved}'} layers"
    return lines


def _tabulate(placement: Placement, room: dict[str, int]) -> None:
    sizes = {(use.device, use.kind): use.bytes for use in placement.memory}
    rows = []
    for device, total in bytes_by_device(placement.memory).items():
        parts = (sizes.get((device, kind), 0) for kind in ("weights", "kv_cache", "compute"))
        rows.append((device, *map(format_size, (*parts, total, room[device]))))
    typer.echo()
    print_table(("DEVICE", "WEIGHTS", "KV CACHE", "COMPUTE", "TOTAL", "AVAILABLE"), rows)
    typer.echo()


def _summarise(entries: dict[str, PlannedModel], room: dict[str, int]) -> None:
    residents = {
        name: entry.placement.footprint()
        for name, entry in entries.items()
        if entry.placement and entry.resident
    }
    rows = []
    for device, available in room.items():
        here = {name: used[device] for name, used in residents.items() if used[device]}
        sizes = map(format_size, (sum(here.values()), available))
        rows.append((device, *sizes, ", ".join(here) or None))
    print_table(("DEVICE", "PLANNED", "AVAILABLE", "RESIDENT TOGETHER"), rows)
