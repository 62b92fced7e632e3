"""`corral ps`."""

from collections import Counter
from typing import Any

from app.cli.options import DEFAULT_URL, ApiKeyOption, ServerUrlOption
from app.core.devices import format_size
from app.core.errors import CorralError

_HEADINGS = (
    "MODEL", "STATE", "ARCH", "PARAMS", "QUANT", "CONTEXT", "GPU LAYERS", "MEMORY", "RUNNING",
    "WAITING",
)  # fmt: skip
_TIMEOUT_SECONDS = 10.0


def ps(url: ServerUrlOption = DEFAULT_URL, api_key: ApiKeyOption = None) -> None:
    """Show a running server's models."""
    from rich.console import Console
    from rich.table import Table

    models = _fetch(url, api_key)
    table = Table(*_HEADINGS, box=None, pad_edge=False)
    for model in models:
        table.add_row(*_row(model))
    # As wide as it needs, since a name that is cut short cannot be copied.
    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    console.print(table)
    for model in models:
        for note in filter(None, (model["error"], *model["warnings"])):
            console.print(f"{model['id']}: {note}")


def _fetch(url: str, api_key: str | None) -> list[dict[str, Any]]:
    import httpx

    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        response = httpx.get(f"{base}/admin/models", headers=headers, timeout=_TIMEOUT_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise CorralError(
            f"Cannot reach {url}: {error}. Start a server with `corral serve`, or pass --url."
        ) from error
    if response.status_code in (401, 403):
        raise CorralError(f"{url} refused. Pass its admin key with --api-key or CORRAL_API_KEY.")
    try:
        return list(response.json()["data"])
    except (ValueError, KeyError, TypeError) as error:
        raise CorralError(
            f"{url} answered {response.status_code} with no list of models. Check --url."
        ) from error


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
