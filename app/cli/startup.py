"""Runs the server, and tells the operator where it is and what to try."""

import asyncio
import ipaddress
import json
import logging
import shlex
import signal
import socket
import sys
from dataclasses import replace

from fastapi import FastAPI

from app.cli.progress import ProgressHub
from app.cli.server import Server, allow_many_connections, listen
from app.config.settings import Settings
from app.control.reload import Reloader
from app.control.source import SettingsSource
from app.core.loading import Task
from app.core.status import ModelStatus
from app.main import create_app
from app.pool.pool import Pool

logger = logging.getLogger(__name__)

_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    "generate": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64},
    ),
    "embed": ("embeddings", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "fruit", "documents": ["pear", "brick"]}),
}


def run(settings: Settings, source: SettingsSource) -> bool:
    """Serve until a signal comes. Return False if it stopped because no model was usable."""
    options = settings.server
    interactive = sys.stderr.isatty() and options.log_format == "text"
    hub = ProgressHub(settings.hub, logger.info, bars=interactive)
    app = create_app(settings, hub=hub, source=source)
    allow_many_connections()
    with listen(options.host, options.port) as listener:
        server = Server(app, options, lambda: _report_startup(app, hub, listener))
        server.run([listener])
    return not server.gave_up


async def _report_startup(app: FastAPI, hub: ProgressHub, listener: socket.socket) -> bool:
    _reload_on_hangup(app.state.reloader)
    settings: Settings = app.state.settings
    requires_key: bool = app.state.keyring.requires_key
    host, port = listener.getsockname()[:2]
    url = announce("https" if settings.server.tls_certificate else "http", host, port, requires_key)
    await app.state.pool.started()
    models: list[ModelStatus] = app.state.pool.statuses()
    usable = [model for model in models if model.state != "failed"]
    # The pool has logged the reason. If a model was found but failed to load, a later load may
    # succeed, so the server stays up.
    if app.state.pool.is_unusable or (not usable and not hub.found_any):
        return False
    if usable and settings.server.log_format == "text":
        command = curl_line(url, await with_tasks(app.state.pool, usable), requires_key)
        print(f"\nReady. Open {url} in a browser, or try:\n\n  {command}\n", flush=True)
    return True


def _reload_on_hangup(reloader: Reloader) -> None:
    """A terminal that closes sends SIGHUP too, and then the server must not linger unseen."""
    had_terminal = sys.stderr.isatty()

    def on_hangup() -> None:
        if had_terminal and not sys.stderr.isatty():
            signal.raise_signal(signal.SIGTERM)
        else:
            reloader.reload_soon()

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, on_hangup)


def announce(scheme: str, host: str, port: int, requires_key: bool) -> str:
    """Log the address, warn if it is open to all, and return its URL from this machine."""
    address = ipaddress.ip_address(host)
    url = f"{scheme}://[{host}]:{port}" if address.version == 6 else f"{scheme}://{host}:{port}"
    logger.info("Listening on %s", url)
    if not address.is_loopback and not requires_key:
        logger.warning(
            "No API key is set, so anyone who can reach port %d can use the models. "
            "Set CORRAL_API_KEY, or listen on 127.0.0.1.",
            port,
        )
    return f"{scheme}://localhost:{port}" if address.is_unspecified else url


async def with_tasks(pool: Pool, models: list[ModelStatus]) -> list[ModelStatus]:
    """Find out what unloaded models do, until one that generates is known."""
    models = list(models)
    for index, model in enumerate(models):
        if any(each.task == "generate" for each in models):
            break
        # A reload may remove a model while another's file is being read.
        if model.task is None and model.id in pool.names():
            models[index] = replace(model, task=await pool.task(model.id))
    return models


def curl_line(url: str, models: list[ModelStatus], requires_key: bool) -> str:
    model = min(models, key=lambda each: (each.task not in ("generate", None), each.task is None))
    path, fields = _EXAMPLES[model.task or "generate"]
    key = ' -H "Authorization: Bearer $CORRAL_API_KEY"' if requires_key else ""
    body = json.dumps({"model": model.id, **fields}, ensure_ascii=False)
    return f"curl {shlex.quote(f'{url}/v1/{path}')}{key} -d {shlex.quote(body)}"
