"""`corral connect`: prints or writes the settings that point a coding agent at a server."""

import shlex
from functools import partial
from typing import Annotated, Literal
from urllib.parse import quote

import typer

from app.cli.agents import files
from app.cli.agents.settings import AGENTS, KEY_VARIABLE, Agent, Endpoint
from app.cli.options import DEFAULT_URL, ServerUrlOption, UserKeyOption, open_server

# Only the settings go to standard output, so that they can be redirected into a file.
_tell = partial(typer.echo, err=True)


def connect(
    name: Annotated[Literal["codex", "claude", "opencode"], typer.Argument(help="The agent.")],
    model: Annotated[
        str | None, typer.Option(help="The model to use, in place of the server's default.")
    ] = None,
    url: ServerUrlOption = DEFAULT_URL,
    api_key: UserKeyOption = None,
    write: Annotated[
        bool, typer.Option("--write", help="Save the settings, and keep those already there.")
    ] = False,
) -> None:
    """Print the settings that point a coding agent at a running server. This loads the model."""
    agent = AGENTS[name]
    endpoint, model_id = _inspect(url, api_key, model)
    settings, path = agent.settings(endpoint), agent.path()
    if write:
        backup = files.update(path, settings)
        _tell(f"The settings are in {path}.")
        if backup:
            _tell(f"The earlier file is now {backup.name}.")
    else:
        typer.echo(files.render(settings, path), nl=False)
        _tell(f"\nSave this as {path}, or add --write.")
    key = f", with the key in {KEY_VARIABLE}" if endpoint.needs_key else ""
    _tell(f"Start {agent.title} like this{key}:")
    _tell("  " + agent.command.format(path=shlex.quote(str(path))))
    _warn_if_short(agent, endpoint.context, model_id)


def _inspect(url: str, api_key: str | None, name: str | None) -> tuple[Endpoint, str]:
    """The endpoint, and the id under which its model is configured."""
    # A context is only known for sure once the model has loaded. One token also shows that it
    # can chat, and which model is the default.
    body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with open_server(url, api_key) as server:
        *_, last = server.stream("/v1/chat/completions", {**body, "stream": True})
        name = name or last["model"]
        model = server.get(f"/v1/models/{quote(name)}")
    endpoint = Endpoint(
        url=server.url,
        needs_key=bool(api_key),
        model=name,
        context=model["max_model_len"],
        vision=bool(model["vision"]),
    )
    return endpoint, model["parent"] or name


def _warn_if_short(agent: Agent, context: int, model_id: str) -> None:
    if context < agent.least_context:
        _tell(
            f"warning: {model_id} has a context of {context:,} tokens, and {agent.title} needs "
            f"{agent.least_context:,} to work well. Set `context = {agent.least_context}` for the "
            "model in the server's configuration, or pass --context to `corral serve`. "
            f"`corral plan --context {agent.least_context}` shows whether that fits."
        )
