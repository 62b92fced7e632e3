"""`corral plan`: prints where the pool would place models, as text or JSON."""

from __future__ import annotations

import asyncio
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from app.cli.options import ConfigOption
from app.cli.tables import print_table
from app.core.devices import bytes_by_device, format_size

if TYPE_CHECKING:
    from app.hub.messages import Variant
    from app.pool.planning.placer import Placement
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
    """Show where models would go, the memory that they would take and why, without loading them.

    For a Hub repository, it reads only the headers, and lists each quantisation.
    """
    from app.cli.previews import Previews, conversion_advice
    from app.config.load import load_settings
    from app.hub.sources import expand
    from app.pool.hardware.devices import Devices
    from app.pool.planning.tuned import TunedPlacer
    from app.state.database import state_folder
    from app.state.tunings import Tunings

    settings = load_settings(config)
    source = source and settings.unaliased(source)
    configured = {name: model.source for name, model in settings.models.items()}
    is_configured = source in configured
    if source is not None:
        configured = {source: configured[source]} if is_configured else expand(source, configured)
    chosen = {} if context is None else {"context": context}
    tables = {name: {"source": found, **chosen} for name, found in configured.items()}
    settings = load_settings(config, {"models": tables})
    tunings = Tunings(state_folder(settings.server))
    placer = TunedPlacer(Devices(settings.pool), settings.pool, tunings)
    with TemporaryDirectory(prefix="corral-") as folder:
        previews = Previews(settings.hub, placer, Path(folder))
        variants = previews.variants(source) if source and not is_configured else []
        if variants and variants[0].checkpoint:
            record = {"id": variants[0].source, "size": variants[0].size}
            document = json.dumps({"models": [], "safetensors": record}, indent=2)
            typer.echo(document if as_json else conversion_advice(variants[0]))
            return
        choices: dict[Variant, PlannedModel] = {}
        if source and variants:
            choices = asyncio.run(previews.compare(settings.models[source], variants))
            default = next((each for each in variants if each.is_default), None)
            entries = {source: choices[default]} if default else {}
        elif source:
            entries = asyncio.run(previews.plan_each({n: settings.models[n] for n in tables}))
        else:
            entries = asyncio.run(previews.plan_together(settings))
    room = placer.room({})
    if as_json:
        models = [_record(name, entry) for name, entry in entries.items()]
        others = [
            _record(each.source, entry) | {"size": each.size, "default": each.is_default}
            for each, entry in choices.items()
        ]
        listed = {"quantizations": others} if others else {}
        typer.echo(json.dumps({"models": models, **listed, "available": room}, indent=2))
    else:
        if choices:
            _print_choices(choices)
        for name, entry in entries.items():
            _print(name, entry, room, in_pool=not source)
        if not source:
            _summarise(entries, room)
    if not all(entry.placement for entry in entries.values()):
        raise typer.Exit(1)


def _print_choices(choices: dict[Variant, PlannedModel]) -> None:
    from rich.filesize import decimal

    rows: list[tuple[object, ...]] = []
    for variant, entry in choices.items():
        row = (variant.source, decimal(variant.size) if variant.size else None)
        mark = "default" if variant.is_default else ""
        if placement := entry.placement:
            memory = format_size(placement.footprint().total())
            rows.append((*row, placement.options.context, memory, _where(placement), mark))
        else:
            rows.append((*row, None, None, "cannot be loaded", mark))
    print_table(("SOURCE", "SIZE", "CONTEXT", "MEMORY", "PLACEMENT", ""), rows)
    typer.echo()
    for variant, entry in choices.items():
        if not entry.placement and not variant.is_default:
            typer.echo(f"warning: {variant.source}: {entry.reason}", err=True)


def _where(placement: Placement) -> str:
    options, layers = placement.options, placement.traits.layers
    if not placement.gpu_layers:
        return "CPU"
    where = " + ".join(options.devices)
    if placement.gpu_layers < layers:
        where = f"{placement.gpu_layers} of {layers} layers on {where}"
    if moved := options.cpu_moe_layers:
        where += f", experts of {'all' if moved < 0 else moved} layers on the CPU"
    return where


def _record(name: str, entry: PlannedModel) -> dict[str, Any]:
    if (placement := entry.placement) is None:
        return {"id": name, "resident": False, "error": entry.reason}
    traits = ("architecture", "parameters", "quantization", "layers", "trained_context")
    sizes = (
        "context", "cache_tokens", "max_sequences", "batch_size", "micro_batch_size", "threads",
        "batch_threads", "devices", "tensor_split", "cpu_moe_layers", "moe_cache_size",
        "moe_cache_cpu_share", "mmap",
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
