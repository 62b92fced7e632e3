"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8000"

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
    str | None, typer.Option("--api-key", envvar="CORRAL_API_KEY", help="The server's API key.")
]
