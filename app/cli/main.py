"""The `corral` command. Each subcommand imports slow modules only when it runs, to start fast."""

import sys
from typing import Annotated

import typer

from app import __version__
from app.cli.bench import bench
from app.cli.chat import chat
from app.cli.connect import connect
from app.cli.control import load, ps, reload, unload
from app.cli.devices import devices
from app.cli.keys import keys, usage
from app.cli.models import list_models, pull, remove
from app.cli.plan import plan
from app.cli.selftest import selftest
from app.cli.serve import serve
from app.cli.service import service
from app.cli.switching.command import import_setup
from app.cli.switching.hints import HintingCommand
from app.cli.tune import tune
from app.core.errors import CorralError

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=HintingCommand)(serve)
app.command()(pull)
app.command("list")(list_models)
app.command("rm")(remove)
app.command()(ps)
app.add_typer(keys, name="keys")
app.command()(usage)
app.command()(load)
app.command()(unload)
app.command()(reload)
app.command(cls=HintingCommand)(service)
# The old command's flags are not this one's, even if -- is forgotten.
_AS_WORDS = {"allow_interspersed_args": False, "ignore_unknown_options": True}
app.command("import", context_settings=_AS_WORDS)(import_setup)
app.command()(chat)
app.command()(connect)
app.command()(devices)
app.command(cls=HintingCommand)(plan)
app.command()(tune)
app.command()(selftest)
app.command()(bench)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"corral {__version__}")
        raise typer.Exit


@app.callback()
def _corral(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """A pool of GGUF models behind one OpenAI-compatible endpoint."""


def main() -> None:
    try:
        app(prog_name="corral")
    except CorralError as error:
        typer.echo(f"error: {error.message}", err=True)
        sys.exit(1)
