"""`corral ps`, `load`, `unload` and `reload`, which show and change a running server's models."""

from collections import Counter
from datetime import datetime
from typing import Annotated, Any

import typer

from app.cli.options import DEFAULT_URL, ApiKeyOption, ServerUrlOption, open_server
from app.cli.tables import print_table
from app.core.devices import format_size

_HEADINGS = ("MODEL", "STATE", "ARCH", "PARAMS", "QUANT", "CONTEXT")
_ADMIN_HEADINGS = (*_HEADINGS, "GPU LAYERS", "MEMORY", "RUNNING", "WAITING", "TASK")
_PHASES = ("prepare", "load", "queue", "prefill", "decode", "total")
_REQUEST_HEADINGS = (
    "ARRIVED", "KEY", "MODEL", "OUTCOME", "PROMPT", "CACHED", "REPLY", "DRAFTS",
    *map(str.upper, _PHASES), "MISS",
)  # fmt: skip

Models = Annotated[list[str], typer.Argument(metavar="MODEL ...", help="Ids or aliases.")]


def ps(
    url: ServerUrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    requests: Annotated[
        bool, typer.Option("--requests", help="Show running and recent requests, newest first.")
    ] = False,
) -> None:
    """Show a running server's models, or where its requests spent their time."""
    with open_server(url, api_key) as server:
        listing = "requests" if requests else "models"
        # Trying the admin's route instead would leave a refusal in the server's log.
        status = server.get("/page/status?complete=true")
        is_admin = status["may_administer"]
        entries = None if is_admin else status[listing]
        if entries is None:
            entries = server.get(f"/admin/{listing}")["data"]
        else:
            typer.echo("This is what a user may see. The admin key shows more.", err=True)
    if requests:
        print_table(_REQUEST_HEADINGS, map(_request_row, entries))
    elif is_admin:
        _print_models(entries)
    else:
        print_table((*_HEADINGS, "TASK"), ((*_model_row(each), each["task"]) for each in entries))


def load(models: Models, url: ServerUrlOption = DEFAULT_URL, api_key: ApiKeyOption = None) -> None:
    """Load models on a running server, and wait until they are ready."""
    _change("load", models, url, api_key)


def unload(
    models: Models, url: ServerUrlOption = DEFAULT_URL, api_key: ApiKeyOption = None
) -> None:
    """Free the memory of models on a running server, once their requests have finished."""
    _change("unload", models, url, api_key)


def reload(url: ServerUrlOption = DEFAULT_URL, api_key: ApiKeyOption = None) -> None:
    """Have a running server read its configuration again. A mistake in it changes nothing."""
    with open_server(url, api_key) as server:
        reloaded = server.post("/admin/reload", {})
    typer.echo("Reloaded.")
    for change, models in reloaded["models"].items():
        if models:
            typer.echo(f"{change.capitalize()}: {', '.join(models)}")
    for change, keys in reloaded["keys"].items():
        if keys:
            typer.echo(f"Keys {change}: {', '.join(keys)}")
    if settings := reloaded["settings"]:
        typer.echo(f"Settings changed: {', '.join(settings)}")
    if waiting := reloaded["needs_restart"]:
        typer.echo(f"Restart the server to apply: {', '.join(waiting)}")


def _change(action: str, names: list[str], url: str, api_key: str | None) -> None:
    with open_server(url, api_key) as server:
        ids = {server.post(f"/admin/models/{action}", {"model": name})["id"] for name in names}
        # Their states are asked for again, since a later load may have evicted an earlier one.
        _print_models(
            [model for model in server.get("/admin/models")["data"] if model["id"] in ids]
        )


def _print_models(models: list[dict[str, Any]]) -> None:
    """Print entries of `/admin/models`, and below them their errors and warnings."""
    print_table(_ADMIN_HEADINGS, map(_admin_row, models))
    for model in models:
        if model["error"]:
            typer.echo(model["error"])
        for warning in model["warnings"]:
            typer.echo(f"{model['id']}: {warning}")


def _model_row(model: dict[str, Any]) -> tuple[object, ...]:
    state = model["state"]
    if model["progress"] is not None:
        state += f" {model['progress']:.0%}"
    return (
        model["id"],
        state,
        model["architecture"],
        model["parameters"] and _count(model["parameters"]),
        model["quantization"],
        model["context"],
    )


def _admin_row(model: dict[str, Any]) -> tuple[object, ...]:
    memory: Counter[str] = Counter()
    for use in model["memory"]:
        memory[use["device"]] += use["bytes"]
    return (
        *_model_row(model),
        model["backend"] and f"{model['gpu_layers']}/{model['layers']}",
        ", ".join(f"{device} {format_size(size)}" for device, size in memory.items()) or None,
        model["running"],
        model["waiting"] + model["deferred"],
        model["task"],
    )


def _request_row(request: dict[str, Any]) -> tuple[object, ...]:
    drafted, detail = request["drafted_tokens"], request["phase"] or request["error"]
    return (
        f"{datetime.fromtimestamp(request['created']):%H:%M:%S}",
        request["key"],
        request["model"],
        f"{request['outcome']} ({detail})" if detail else request["outcome"],
        request["prompt_tokens"],
        request["cached_tokens"],
        request["generated_tokens"],
        f"{request['accepted_draft_tokens'] / drafted:.0%}" if drafted else None,
        *(f"{request[f'{phase}_ms'] / 1000:.2f}s" for phase in _PHASES),
        request["cache_miss"] and _describe_miss(**request["cache_miss"]),
    )


def _describe_miss(cause: str, position: int, message: int | None) -> str:
    if cause != "changed":
        return cause
    return f"changed at {position}" + ("" if message is None else f" in message {message}")


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
