"""`corral pull`, `corral list` and `corral rm`, which manage the model cache or a server's."""

import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import KEY_VARIABLES, ConfigOption, open_server
from app.cli.tables import print_table
from app.core.errors import ConfigError, SourceError, UnloadableError

if TYPE_CHECKING:
    from app.cli.remote import ServerClient
    from app.config.settings import Settings
    from app.core.loading import ModelFiles
    from app.hub.store import Hub

# CORRAL_URL is not read, so that having it set for `corral chat` never deletes on a server.
UrlOption = Annotated[
    str | None, typer.Option("--url", help="Act on this running server, not on the local cache.")
]
AdminKeyOption = Annotated[
    str | None,
    typer.Option("--api-key", envvar=KEY_VARIABLES, help="With --url, the server's admin key."),
]


def pull(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE ...]", help="Sources, or ids of configured models."),
    ] = None,
    config: ConfigOption = None,
    url: UrlOption = None,
    api_key: AdminKeyOption = None,
) -> None:
    """Download, convert or update models, and print their files. By default, all configured."""
    from app.hub.sources import expand

    if url:
        if not sources:
            raise ConfigError("--url needs a SOURCE, such as owner/repo:Q4_K_M.")
        with _connect(url, api_key, config) as server:
            for source in sources:
                typer.echo(_pull_on(server, source))
        return
    settings, hub = _open(config)
    for name in sources or settings.models:
        model = settings.models.get(name)
        for source in model.sources() if model else expand(name, settings.models).values():
            files = _update(hub, source)
            for path in filter(None, (files.model, files.projector, files.head)):
                typer.echo(path)


def list_models(
    config: ConfigOption = None,
    paths: Annotated[bool, typer.Option("--paths", help="Show each model's file.")] = False,
) -> None:
    """Show the models in the cache."""
    from rich.filesize import decimal

    from app.hub.vetting import fault

    _, hub = _open(config)
    rows = []
    for repo in hub.cache.repos():
        for entry in repo.entries():
            state = "outdated" if entry.is_outdated else "ready"
            state = state if repo.is_intact(entry) and not fault(repo.files(entry)) else "damaged"
            size = decimal(sum(entry.files.values()))
            rows.append((entry.source, size, state, entry.commit[:7], repo.files(entry).model))
        if unfinished := repo.unfinished_bytes():
            rows.append((repo.origin, decimal(unfinished), "unfinished", "-", str(repo.folder)))
    if not rows:
        typer.echo(f"No models in {hub.cache.folder}. Get one with `corral pull SOURCE`.", err=True)
        return
    headings = ("SOURCE", "SIZE", "STATE", "COMMIT", "FILE")
    shown = slice(None if paths else -1)
    print_table(headings[shown], (row[shown] for row in rows))


def remove(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE ...",
            help="As `corral list` shows it. A bare owner/repo removes every copy of it.",
        ),
    ],
    config: ConfigOption = None,
    url: UrlOption = None,
    api_key: AdminKeyOption = None,
) -> None:
    """Delete models from the cache. Your own files are never touched."""
    if url:
        with _connect(url, api_key, config) as server:
            for name in sources:
                deleted = server.post("/admin/models/delete", {"model": name})["deleted"]
                kept = "" if deleted else ", but kept its files, which another model or server uses"
                typer.echo(f"Removed {name}{kept}")
        return
    settings, hub = _open(config)
    for name in sources:
        source = settings.models[name].source if name in settings.models else name
        for removed in hub.remove(source):
            typer.echo(f"Removed {removed}")


def _connect(url: str, api_key: str | None, config: Path | None) -> "closing[ServerClient]":
    if config:
        raise ConfigError("Pass --url or --config, not both. A server has its own configuration.")
    return open_server(url, api_key)


def _pull_on(server: "ServerClient", source: str) -> str:
    """Have the server pull a model, and return the model's id. Ctrl-C cancels the pull."""
    from app.cli.progress import ProgressBars, progress_lines

    say = partial(typer.echo, err=True)
    display = ProgressBars() if sys.stderr.isatty() else partial(progress_lines, say)
    events = server.stream("/admin/models/pull", {"model": source, "stream": True})
    with display(source) as show, closing(events):
        for event in events:
            source = event["model"]
            if event["status"] == "converting":
                say(f"Converting {source} to GGUF")
            elif event["status"] == "waiting":
                say(f"The Hub asks for a wait of {event['wait_seconds']:.0f} s")
            elif event["total"]:
                show(event["completed"], event["total"])
    return source


def _open(config: Path | None) -> "tuple[Settings, Hub]":
    from app.cli.progress import command_hub
    from app.config.load import load_settings

    settings = load_settings(config)
    return settings, command_hub(settings.hub)


def _update(hub: "Hub", source: str) -> "ModelFiles":
    from app.hub.vetting import fault

    try:
        return hub.fetch(source, refresh=True)
    except SourceError as error:
        if isinstance(error, UnloadableError) or not hub.is_local(source):
            raise
        if damage := fault(files := hub.fetch(source)):
            raise SourceError(f"{damage} {error.message}") from None
        typer.echo(f"warning: kept the cached copy. {error.message}", err=True)
        return files
