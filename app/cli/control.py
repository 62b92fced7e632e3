"""`corral load`, `corral unload` and `corral reload`, which change a running server."""

from typing import Annotated

import typer

from app.cli.options import DEFAULT_URL, ApiKeyOption, ServerUrlOption, open_server
from app.cli.ps import print_models

Models = Annotated[list[str], typer.Argument(metavar="MODEL ...", help="Ids or aliases.")]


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
        print_models([model for model in server.get("/admin/models")["data"] if model["id"] in ids])
