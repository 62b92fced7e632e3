"""`corral ps`: prints a running server's /admin/models as a table."""

from collections import Counter
from contextlib import closing
from typing import Any

import typer

from app.cli.options import DEFAULT_URL, ApiKeyOption, ServerUrlOption
from app.cli.tables import print_table
from app.core.devices import format_size

_HEADINGS = (
    "MODEL", "STATE", "ARCH", "PARAMS", "QUANT", "CONTEXT", "GPU LAYERS", "MEMORY", "RUNNING",
    "WAITING",
)  # fmt: skip


def ps(url: ServerUrlOption = DEFAULT_URL, api_key: ApiKeyOption = None) -> None:
    """Show a running server's models."""
    from app.cli.remote import ServerClient

    with closing(ServerClient(url, api_key)) as server:
        models = server.get("/admin/models")["data"]
    print_table(_HEADINGS, map(_row, models))
    for model in models:
        if model["error"]:
            typer.echo(model["error"])
        for warning in model["warnings"]:
            typer.echo(f"{model['id']}: {warning}")


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    state = model["state"]
    if model["progress"] is not None:
        state += f" {model['progress']:.0%}"
    memory: Counter[str] = Counter()
    for use in model["memory"]:
        memory[use["device"]] += use["bytes"]
    return (
        model["id"],
        state,
        model["architecture"],
        model["parameters"] and _count(model["parameters"]),
        model["quantization"],
        model["context"],
        model["backend"] and f"{model['gpu_layers']}/{model['layers']}",
        ", ".join(f"{device} {format_size(size)}" for device, size in memory.items()) or None,
        model["running"],
        model["waiting"],
    )


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
