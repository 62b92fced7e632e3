"""`corral ps`."""

from collections import Counter
from typing import Any

from app.cli.options import DEFAULT_URL, ApiKeyOption, ServerUrlOption
from app.core.devices import format_size

_HEADINGS = (
    "MODEL", "STATE", "ARCH", "PARAMS", "QUANT", "CONTEXT", "GPU LAYERS", "MEMORY", "RUNNING",
    "WAITING",
)  # fmt: skip


def ps(url: ServerUrlOption = DEFAULT_URL, api_key: ApiKeyOption = None) -> None:
    """Show a running server's models."""
    from rich.console import Console
    from rich.table import Table

    from app.cli.remote import Remote

    with Remote(url, api_key) as server:
        models = server.get("/admin/models")["data"]
    table = Table(*_HEADINGS, box=None, pad_edge=False)
    for model in models:
        table.add_row(*_row(model))
    # As wide as it needs, since a name that is cut short cannot be copied.
    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    console.print(table)
    for model in models:
        if model["error"]:
            console.print(model["error"])
        for warning in model["warnings"]:
            console.print(f"{model['id']}: {warning}")


def _row(model: dict[str, Any]) -> list[str]:
    state = model["state"]
    if model["progress"] is not None:
        state += f" {model['progress']:.0%}"
    memory: Counter[str] = Counter()
    for use in model["memory"]:
        memory[use["device"]] += use["bytes"]
    cells = (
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
    return ["-" if cell is None else str(cell) for cell in cells]


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
