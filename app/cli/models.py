"""`corral pull`, `corral list` and `corral rm`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import ConfigOption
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
    for shelf in hub.cache.shelves():
        for entry in shelf.entries():
            state = "ready" if shelf.is_intact(entry) else "damaged"
            size = decimal(sum(entry.files.values()))
            rows.append((entry.source, size, state, entry.commit[:7], shelf.files(entry).model))
        if unfinished := shelf.unfinished_bytes():
            rows.append((shelf.origin, decimal(unfinished), "unfinished", "-", str(shelf.folder)))
    if not rows:
        typer.echo(f"No models in {hub.cache.folder}. Get one with `corral pull SOURCE`.", err=True)
        return
    # Plain columns, never cut to the terminal's width: a source must survive being copied.
    table = [
        row if paths else row[:-1] for row in [("SOURCE", "SIZE", "STATE", "COMMIT", "FILE"), *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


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
    from app.config.load import load_settings
    from app.hub.store import Hub

    settings = load_settings(config)
    return settings, Hub(settings.hub)


def _update(hub: "Hub", source: str) -> "ModelFiles":
    try:
        return _fetch_with_progress(hub, source)
    except SourceError as error:
        if not hub.is_local(source):
            raise
        files = hub.fetch(source)
        typer.echo(f"warning: kept the cached copy. {error.message}", err=True)
        return files


def _fetch_with_progress(hub: "Hub", source: str) -> "ModelFiles":
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    # A log file gets a line for each tenth, in place of a bar that it could not redraw.
    with progress.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(source, total=None, visible=False)
        tenths: set[int] = set()

        def downloaded(done: int, total: int) -> None:
            if not tenths:
                console.print(f"{'Resuming' if 0 < done < total else 'Getting'} {source}")
            tenth = 10 * done // max(total, 1)
            if tenth not in tenths and not console.is_terminal:
                console.print(f"{10 * tenth}% of {total / 1e6:,.0f} MB")
            tenths.add(tenth)
            bar.update(task, completed=done, total=total, visible=True)

        def converting() -> None:
            console.print(f"Converting {source} to GGUF")

        return hub.fetch(source, progress=downloaded, converting=converting, refresh=True)
