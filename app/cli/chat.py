"""`corral chat`: a terminal client for a running server."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from app.cli.options import DEFAULT_URL, ServerUrlOption, UserKeyOption, open_server
from app.core.errors import CorralError
from app.core.text import decode_text


def chat(
    model: Annotated[
        str | None, typer.Argument(help="An id or alias; the server's default if left out.")
    ] = None,
    system: Annotated[str, typer.Option(metavar="TEXT", help="A system prompt.")] = "",
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An image for the first message.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A request field, such as top_k=40."),
    ] = None,
    reasoning: Annotated[bool, typer.Option("--reasoning", help="Show the reasoning.")] = False,
    url: ServerUrlOption = DEFAULT_URL,
    api_key: UserKeyOption = None,
) -> None:
    """Chat with a model on a running server. Piped input is sent as one message."""
    from app.cli.conversation import Conversation
    from app.cli.terminal import Terminal

    with open_server(url, api_key) as server:
        conversation = Conversation(server, model, system)
        for path in image or []:
            conversation.attach(path)
        for setting in settings or []:
            conversation.set(setting)
        terminal = Terminal(conversation, show_reasoning=reasoning)
        if sys.stdin.isatty():
            terminal.run()
        else:
            terminal.ask(_piped_text())


def _piped_text() -> str:
    try:
        text = decode_text(sys.stdin.buffer.read()).strip()
    except UnicodeDecodeError:
        raise CorralError("The input is not text in UTF-8. For a picture, use --image.") from None
    if not text:
        raise CorralError("The input is empty. Pipe a message in, or run this in a terminal.")
    return text
