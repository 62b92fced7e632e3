"""`corral tune`: runs `app.tuning` on one model, and prints what it found."""

from __future__ import annotations

import asyncio
import json
import math
import time
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from app.cli.options import ConfigOption, interrupt_on_sigterm
from app.cli.tables import print_table
from app.core.errors import ConfigError

if TYPE_CHECKING:
    from app.tuning.run import Tuner


def tune(
    model: Annotated[str, typer.Argument(help="A source, or a model's name in the config.")],
    config: ConfigOption = None,
    minutes: Annotated[
        float | None,
        typer.Option(metavar="N", help="The time limit: 5, or 10 if experts are on the host."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    forget: Annotated[
        bool, typer.Option("--forget", help="Remove the model's results, and time nothing.")
    ] = False,
) -> None:
    """Time a model's settings on this machine, and keep the fastest for every later load."""
    from app.cli.progress import command_hub
    from app.config.load import load_settings
    from app.hub.sources import expand
    from app.pool.sources import fetch_sources
    from app.state.database import state_folder
    from app.state.tunings import Tunings
    from app.tuning.run import Tuner

    if minutes is not None and not 0 < minutes < math.inf:
        raise ConfigError("--minutes must be a number above 0.")
    settings = load_settings(config)
    if (name := settings.unaliased(model)) not in settings.models:
        (name, source), *others = expand(model, settings.models).items()
        if others:
            raise ConfigError(
                f"{model} holds {len(others) + 1} models. Name one, such as {source}."
            )
        settings = load_settings(config, {"models": {name: {"source": source}}})
    hub, tunings = command_hub(settings.hub), Tunings(state_folder(settings.server))
    if forget:
        source = settings.models[name].source
        count = tunings.forget(source, hub.fetch(source).model) if hub.is_local(source) else 0
        text = f"{name} is back on its defaults." if count else f"{name} has not been tuned."
        typer.echo(json.dumps({"id": name, "forgotten": count}) if as_json else text)
        return
    began = time.monotonic()

    def say(text: str) -> None:
        minute, second = divmod(int(time.monotonic() - began), 60)
        typer.echo(f"[{minute}:{second:02}] {text}", err=True)

    tuner = Tuner(settings, name, fetch_sources(settings.models[name], hub.fetch), tunings, say)
    interrupt_on_sigterm()
    try:
        asyncio.run(tuner.run(minutes))
    finally:
        _report(tuner, as_json=as_json)


def _report(tuner: Tuner, *, as_json: bool) -> None:
    from app.pool.planning.tuned import summary
    from app.state.tunings import merged, spell

    if not (result := tuner.result):
        return
    file = str(tuner.tunings.file_of(result)) if tuner.is_stored else None
    if as_json:
        record = {"id": tuner.name, "file": file, "settings": merged(result.kept)}
        typer.echo(json.dumps(record | msgspec.to_builtins(result), indent=2))
        return
    rows = [
        (spell(each.changes), each.speedup and f"{each.speedup:.2f}x", each.rounds, each.outcome)
        for each in result.findings
    ]
    print_table(("CANDIDATE", "SPEED", "ROUNDS", "OUTCOME"), rows)
    for each in result.findings:
        if each.reason:
            typer.echo(f"{spell(each.changes)}: {each.reason}")
    typer.echo(f"\n{summary(result, result.kept)}")
    if file:
        typer.echo(f"The model uses this from its next load. It is stored in {file}.")
    else:
        typer.echo("The earlier result stays in use, since this run did not finish.")
