"""`corral selftest`: runs the checks in `app.selftest`, and prints their report."""

import asyncio
from typing import Annotated

import msgspec
import typer

from app.cli.options import ConfigOption, interrupt_on_sigterm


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

    interrupt_on_sigterm()
    report = asyncio.run(run_selftest(load_settings(config).pool, device, _announce))
    typer.echo(msgspec.json.format(msgspec.json.encode(report)) if as_json else report.text())
    if not report.passed:
        raise typer.Exit(1)


def _announce(check: str) -> None:
    typer.echo(f"Checking {check}.", err=True)
