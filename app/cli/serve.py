"""`corral serve`: turns the flags into settings, and starts the server."""

import gc
from typing import Annotated, Any

import typer

from app.cli.logs import configure_logging
from app.cli.options import ConfigOption
from app.core.errors import ConfigError

Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SOURCE",
        help="A .gguf file, a folder, or a Hugging Face repository such as owner/repo:Q4_K_M.",
    ),
]


def _option(help_text: str, metavar: str) -> Any:
    return typer.Option(help=help_text, metavar=metavar)


HostOption = Annotated[str | None, _option("Where to listen; 127.0.0.1 by default.", "HOST")]
PortOption = Annotated[int | None, _option("8000 by default; 0 picks a free one.", "PORT")]


def serve(
    sources: Sources = None,
    config: ConfigOption = None,
    host: HostOption = None,
    port: PortOption = None,
    api_key: Annotated[str | None, _option("A key that requests must send.", "KEY")] = None,
    max_models: Annotated[int | None, _option("The most models loaded at once.", "N")] = None,
    context: Annotated[int | None, _option("Tokens per request, for each SOURCE.", "N")] = None,
    log_level: Annotated[str | None, _option("debug, info, warning or error.", "LEVEL")] = None,
    log_format: Annotated[str | None, _option("text or json.", "FORMAT")] = None,
) -> None:
    """Serve models. With none named or configured, a small chat model and an embedder."""
    # Imported objects live for ever. Scanning them slows the start, and later pauses streams.
    gc.disable()
    from app.cli.startup import run
    from app.control.source import SettingsSource

    gc.freeze()
    gc.enable()

    configure_logging()
    for name in sources or ():
        if name.lower().endswith(".toml"):
            raise ConfigError(f"{name} is a config file, and not a model. Put --config before it.")
    if context is not None and not sources:
        raise ConfigError("--context needs a SOURCE. In a file, set context in the model's table.")
    flags = {
        "server": given(
            host=host, port=port, api_key=api_key, log_level=log_level, log_format=log_format
        ),
        "pool": given(max_models=max_models),
    }
    source = SettingsSource(config, flags, sources or [], context)
    settings = source.initial
    configure_logging(settings.server.log_level, settings.server.log_format)
    if not run(settings, source):
        raise typer.Exit(1)


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
