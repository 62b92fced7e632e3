"""What several commands share: options, the client for a running server, and signals."""

import signal
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from app.cli.remote import ServerClient

DEFAULT_URL = "http://127.0.0.1:8000"
# The first that is set wins.
KEY_VARIABLES = ["CORRAL_ADMIN_KEY", "CORRAL_API_KEY"]

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", "-c", metavar="FILE", help="A TOML file; CORRAL_CONFIG also names one."
    ),
]
ServerUrlOption = Annotated[
    str, typer.Option("--url", envvar="CORRAL_URL", help="The address of a running server.")
]
ApiKeyOption = Annotated[
    str | None, typer.Option("--api-key", envvar=KEY_VARIABLES, help="The server's API key.")
]
# For the commands that send prompts, which need no more than a user's rights.
UserKeyOption = Annotated[
    str | None, typer.Option("--api-key", envvar=KEY_VARIABLES[::-1], help="The server's API key.")
]


def open_server(url: str, api_key: str | None) -> "closing[ServerClient]":
    from app.cli.remote import ServerClient

    return closing(ServerClient(url, api_key))


def interrupt_on_sigterm() -> None:
    """Treat SIGTERM as Ctrl-C, so that a command stops what it has started and cleans up."""
    # A script's background job starts with SIGINT ignored, and could then be stopped by neither.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
