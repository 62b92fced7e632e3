"""`corral selftest`: runs the checks in `app.selftest`, and prints their report."""

import asyncio
import signal
from typing import Annotated

import msgspec
import typer

from app.cli.options import ConfigOption


def selftest(
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="From `corral devices`. The first GPU, or else the CPU."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    config: ConfigOption = None,
) -> None:
    """Check that a device computes correctly, with no download. Exits with 1 if it does not."""
    from app.config.load import load_settings
    from app.selftest.run import run_selftest

    # Treat SIGTERM as Ctrl-C, so that the server is stopped and its folder is removed. A shell's
    # background job starts with SIGINT ignored, and could then be stopped by neither.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    report = asyncio.run(run_selftest(load_settings(config).pool, device, _announce))
    typer.echo(msgspec.json.format(msgspec.json.encode(report)) if as_json else report.text())
    if not report.passed:
        raise typer.Exit(1)


def _announce(check: str) -> None:
    typer.echo(f"Checking {check}.", err=True)
