"""`corral keys` and `corral usage`: a running server's API keys, and what they have used."""

import json
from typing import Annotated, Any
from urllib.parse import urlencode

import typer

from app.cli.options import DEFAULT_URL, ApiKeyOption, ServerUrlOption, open_server
from app.cli.tables import print_table

keys = typer.Typer(no_args_is_help=True, help="Add, list and revoke a running server's API keys.")

_KEY_HEADINGS = ("NAME", "SOURCE", "MODELS", "RANK", "TOKENS TODAY", "BUDGET", "EXPIRES (UTC)")
_COLUMNS = ("day", "key", "model", "user")
_JsonOption = Annotated[bool, typer.Option("--json", help="Print the server's reply as JSON.")]


@keys.command()
def add(
    name: Annotated[str, typer.Argument(help="What the log and usage call the key.")],
    models: Annotated[
        list[str] | None,
        typer.Option("--models", "--model", help="Allow only these models, parted by commas."),
    ] = None,
    background: Annotated[
        bool, typer.Option("--background", help="Give it only the time that others leave.")
    ] = False,
    daily_tokens: Annotated[
        int | None, typer.Option(help="Its prompt and completion tokens for each day, in UTC.")
    ] = None,
    expires: Annotated[
        str | None, typer.Option(help="A date such as 2030-06-01, or a time from now such as 90d.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Go on even if that shuts out clients with no key.")
    ] = False,
    url: ServerUrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
) -> None:
    """Make a key, and print its secret. The server keeps only a hash of it."""
    body = {
        "name": name,
        "models": ",".join(models) if models else None,
        "background": background,
        "daily_tokens": daily_tokens,
        "expires": expires,
        "force": force,
    }
    added = _ask(url, api_key, "/admin/keys", body)
    # The secret alone is on standard output, for `KEY=$(corral keys add ci)`.
    typer.echo(added["key"])
    typer.echo(f"This is the key of {name}. Copy it now: it cannot be shown again.", err=True)
    if added["notice"]:
        typer.echo(added["notice"], err=True)


@keys.command("list")
def list_keys(
    as_json: _JsonOption = False, url: ServerUrlOption = DEFAULT_URL, api_key: ApiKeyOption = None
) -> None:
    """Show every key's limits, and its tokens today."""
    listed = _ask(url, api_key, "/admin/keys")
    if as_json:
        typer.echo(json.dumps(listed, indent=2))
    else:
        print_table(_KEY_HEADINGS, map(_key_row, listed["data"]))
    if listed["warning"]:
        typer.echo(listed["warning"], err=True)


@keys.command()
def revoke(name: str, url: ServerUrlOption = DEFAULT_URL, api_key: ApiKeyOption = None) -> None:
    """Refuse a key from now on. Its usage is kept."""
    _ask(url, api_key, "/admin/keys/revoke", {"name": name})
    typer.echo(f"Revoked {name}.")


def usage(
    since: Annotated[
        str, typer.Option(help="A date, or a time ago. Whole days are counted, in UTC.")
    ] = "7d",
    by: Annotated[str, typer.Option(help="The columns to group by.")] = ",".join(_COLUMNS),
    as_json: _JsonOption = False,
    url: ServerUrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
) -> None:
    """Show the tokens that were used. The admin sees every key's, and any other key its own."""
    asked = [column.strip().lower() for column in by.split(",")]
    query = urlencode({"since": since, "by": asked}, doseq=True)
    report = _ask(url, api_key, f"/admin/usage?{query}")
    if as_json:
        typer.echo(json.dumps(report, indent=2))
        return
    columns, counts = [each for each in _COLUMNS if each in asked], list(report["totals"])
    total = {**dict.fromkeys(columns, " "), columns[0]: "total", **report["totals"]}
    print_table(
        [name.removesuffix("_tokens").upper() for name in (*columns, *counts)],
        (
            [*(_printable(row[name]) for name in columns), *(f"{row[name]:,}" for name in counts)]
            for row in (*report["data"], total)
        ),
    )


def _ask(url: str, api_key: str | None, path: str, body: object = None) -> Any:
    with open_server(url, api_key) as server:
        return server.get(path) if body is None else server.post(path, body)


def _key_row(key: dict[str, Any]) -> tuple[object, ...]:
    return (
        key["name"],
        key["source"],
        ",".join(key["models"] or ["all"]),
        "background" if key["background"] else "normal",
        f"{key['tokens_today']:,}",
        key["daily_tokens"] and f"{key['daily_tokens']:,}",
        key["expires"] and key["expires"][:16].replace("T", " "),
    )


def _printable(text: str) -> str | None:
    """Clients choose `user`, and must not send commands to the admin's terminal with it."""
    return (text if text.isprintable() else ascii(text)) or None
