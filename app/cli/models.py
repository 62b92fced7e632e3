"""`corral pull`, `corral list` and `corral rm`, which manage the model cache."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import ConfigOption
from app.cli.tables import print_table
from app.core.errors import SourceError

if TYPE_CHECKING:
    from app.config.settings import Settings
    from app.core.loading import ModelFiles
    from app.hub.store import Hub


def pull(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE ...]", help="Sources, or ids of configured models."),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Download, convert or update models, and print their files. By default, all configured."""
    from app.hub.sources import expand

    settings, hub = _open(config)
    for name in sources or settings.models:
        model = settings.models.get(name)
        needed = (
            (model.source, model.projector, model.draft_source) if model else expand(name).values()
        )
        for source in filter(None, needed):
            files = _update(hub, source)
            for path in filter(None, (files.model, files.projector)):
                typer.echo(path)


def list_models(
    config: ConfigOption = None,
    paths: Annotated[bool, typer.Option("--paths", help="Show each model's file.")] = False,
) -> None:
    """Show the models in the cache."""
    from rich.filesize import decimal

    _, hub = _open(config)
    rows = []
    for repo in hub.cache.repos():
        for entry in repo.entries():
            state = "outdated" if entry.is_outdated else "ready"
            state = state if repo.is_intact(entry) else "damaged"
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
) -> None:
    """Delete models from the cache. Your own files are never touched."""
    settings, hub = _open(config)
    for name in sources:
        source = settings.models[name].source if name in settings.models else name
        for removed in hub.remove(source):
            typer.echo(f"Removed {removed}")


def _open(config: Path | None) -> "tuple[Settings, Hub]":
    from app.cli.progress import command_hub
    from app.config.load import load_settings

    settings = load_settings(config)
    return settings, command_hub(settings.hub)


def _update(hub: "Hub", source: str) -> "ModelFiles":
    try:
        return hub.fetch(source, refresh=True)
    except SourceError as error:
        if not hub.is_local(source):
            raise
        files = hub.fetch(source)
        typer.echo(f"warning: kept the cached copy. {error.message}", err=True)
        return files
