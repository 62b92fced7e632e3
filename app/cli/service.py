"""`corral service`: prints a systemd unit that runs this installation as this shell would."""

import grp
import math
import os
import pwd
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import ConfigOption
from app.cli.serve import HostOption, PortOption, Sources, given

if TYPE_CHECKING:
    from app.config.settings import Settings

# What a stop may take after the drain: 30 s to save the caches, and a margin.
_STOP_SECONDS = 45
_GPU_GROUPS = ("video", "render")
# The variables that choose the settings, the caches, the GPUs and their libraries, and the
# way to the Hub and to a trace collector.
_CARRIED = re.compile(
    r"(?!CORRAL_(CONFIG|URL)$)(CORRAL|HF|GGML|HSA|OTEL)_\w+|\w+_VISIBLE_DEVICES"
    r"|CUDA_DEVICE_ORDER|XDG_(CACHE|STATE)_HOME|LD_LIBRARY_PATH|PYTHONPATH"
    r"|(?i:(HTTPS?|ALL|NO)_PROXY)|SSL_CERT_(FILE|DIR)"
)
_SECRET = re.compile(r"(API|ADMIN|METRICS)_KEYS?($|__)|(TOKEN|HEADERS)$", re.IGNORECASE)
_HAS_PASSWORD = re.compile(r"(\w+://)?[^/@:]*:[^/@]*@")


def service(
    sources: Sources = None,
    config: ConfigOption = None,
    host: HostOption = None,
    port: PortOption = None,
    user: Annotated[
        bool, typer.Option("--user", help="For `systemctl --user`, which needs no root.")
    ] = False,
) -> None:
    """Print a systemd unit that runs `corral serve` with these arguments. It writes no file."""
    from app.control.source import SettingsSource
    from app.hub.sources import LocalSource, parse

    flags = given(host=host, port=port)
    settings = SettingsSource(config, {"server": flags}, sources or []).initial
    command = [*_program(), "serve"]
    for typed in sources or []:
        if isinstance(local := parse(typed), LocalSource):
            typed = f"{local.path}:{local.selector}".removesuffix(":")
        command.append(typed)
    if path := config or os.environ.get("CORRAL_CONFIG"):
        flags["config"] = Path(path).expanduser().absolute()
    for name, value in flags.items():
        command += [f"--{name}", str(value)]
    typer.echo("\n".join(_unit(command, settings, user)))


def _program() -> list[str]:
    script = Path(sys.argv[0]).absolute()
    return [str(script)] if script.name == "corral" else [sys.executable, "-P", "-m", "app.cli"]


def _unit(command: list[str], settings: "Settings", user: bool) -> Iterator[str]:
    yield "[Unit]"
    yield "Description=Corral"
    if not user:
        yield "Wants=network-online.target"
        yield "After=network-online.target"
    yield "\n[Service]"
    yield "Type=exec"
    # systemd expands variables in the arguments, but not in the program's path.
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    yield f"ExecStart={' '.join(map(_quote, words))}"
    yield "ExecReload=kill -HUP $MAINPID"
    yield "Restart=on-failure"
    yield "RestartSec=5"
    yield "# The server lets open requests finish, and then stops its own workers."
    yield "KillMode=mixed"
    yield f"TimeoutStopSec={math.ceil(settings.server.drain_timeout) + _STOP_SECONDS}"
    yield "# A worker that runs out of memory must not take the other models with it."
    yield "OOMPolicy=continue"
    if not user:
        yield from _privileges(settings)
    yield from _environment("%E/corral.env" if user else "/etc/corral.env")
    yield "\n[Install]"
    yield f"WantedBy={'default' if user else 'multi-user'}.target"


def _privileges(settings: "Settings") -> Iterator[str]:
    """Only the system's own manager can grant these."""
    name = pwd.getpwuid(os.getuid()).pw_name
    yield f"User={os.environ.get('SUDO_USER', name) if name == 'root' else name}"
    # A unit that names a group which does not exist fails to start.
    if groups := [group.gr_name for group in grp.getgrall() if group.gr_name in _GPU_GROUPS]:
        yield "# These groups may open the GPUs."
        yield f"SupplementaryGroups={' '.join(groups)}"
    yield "LimitMEMLOCK=infinity"
    if 0 < settings.server.port < 1024:
        yield "AmbientCapabilities=CAP_NET_BIND_SERVICE"


def _environment(secrets_file: str) -> Iterator[str]:
    names = sorted(name for name, text in os.environ.items() if text and _CARRIED.fullmatch(name))
    secrets = [n for n in names if _SECRET.search(n) or _HAS_PASSWORD.match(os.environ[n])]
    if plain := [name for name in names if name not in secrets]:
        # A relative path in a variable starts here.
        yield f"WorkingDirectory={str(Path.cwd()).replace('%', '%%')}"
        yield from (f"Environment={_quote(f'{name}={os.environ[name]}')}" for name in plain)
    if secrets:
        # Everyone can read a unit. The file is required, so the server never starts without keys.
        advice = f"Put {' and '.join(secrets)} in the EnvironmentFile as NAME=VALUE, with mode 600."
        typer.echo(f"{advice} The service does not start without that file.", err=True)
        yield f"# {advice}"
    yield f"EnvironmentFile={'' if secrets else '-'}{secrets_file}"


def _quote(word: str) -> str:
    if re.fullmatch(r"[\w./:=@,+-]+", word):
        return word
    escaped = re.sub(r'["\\\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02x}", word)
    return f'"{escaped.replace("%", "%%")}"'
