"""Sets up Uvicorn: the listening socket, TLS, and a shutdown that lets open requests finish."""

import asyncio
import errno
import logging
import math
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from fastapi import FastAPI

from app.api.middleware.admission import RequestLimiter
from app.cli.connection import Acceptor, Connection, connection_middleware
from app.config.settings import ServerSettings
from app.core.errors import ConfigError
from app.pool.pool import Pool

logger = logging.getLogger(__name__)

# At shutdown, the last replies get this long to reach their clients.
_FLUSH_SECONDS = 1
# A shutdown that takes longer than this says why.
_QUIET_SECONDS = 1
# The loop gives up the GIL at every read and write, and may then wait this long for a busy thread.
_SWITCH_SECONDS = 0.001
_BIND_FIXES: dict[int | None, str] = {
    errno.EADDRINUSE: "the port is in use. Stop what holds it, or choose another with --port",
    errno.EACCES: "the port needs privileges. Choose one above 1023 with --port",
}


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # IPv4 first: a server on localhost is expected at 127.0.0.1.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        fix = _BIND_FIXES.get(
            getattr(error, "errno", None),
            "that is not an address of this machine. Try --host 127.0.0.1 or --host 0.0.0.0",
        )
        raise ConfigError(f"Cannot listen on {host}:{port}: {fix}.") from None


def allow_many_connections() -> None:
    """Raise the limit on open files. The usual 1,024 would run out before one key's limit did."""
    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports an unlimited ceiling, but refuses to set it.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))


def tls_context(server: ServerSettings) -> ssl.SSLContext | None:
    if not server.tls_certificate:
        return None
    for key in ("tls_certificate", "tls_key"):
        if (path := getattr(server, key)) and not path.is_file():
            raise ConfigError(f"server.{key}: there is no file {path}.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password at all, OpenSSL would wait for one on the terminal.
        context.load_cert_chain(server.tls_certificate, server.tls_key, password="")
    except OSError as error:
        raise ConfigError(
            f"Cannot use {server.tls_certificate} for TLS: {error.strerror}. "
            "tls_certificate and tls_key must be a matching pair of PEM files, with no password."
        ) from None
    return context


class Server(uvicorn.Server):
    """Uvicorn's server, which sleeps while it is idle and drains its requests before it stops.

    It never sets `should_exit`, because sse-starlette watches that flag and would cut every stream.
    """

    def __init__(
        self, app: FastAPI, settings: ServerSettings, on_start: Callable[[], Awaitable[bool]]
    ) -> None:
        """`on_start` runs beside the server, and stops it by returning False."""
        tls = tls_context(settings)
        config = uvicorn.Config(
            connection_middleware(app),
            lifespan="on",
            http=Connection,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=math.ceil(settings.keep_alive_timeout),
            timeout_graceful_shutdown=_FLUSH_SECONDS,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        super().__init__(config)
        self.gave_up = False
        self._traffic: RequestLimiter = app.state.limiter
        self._pool: Pool = app.state.pool
        self._acceptors: list[Acceptor] = []
        self._drain_timeout = settings.drain_timeout
        self._on_start = on_start
        self._stop = asyncio.Event()
        self._hurry = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's version raises the signal again at the end, so the exit status is not 0."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        yield

    def _on_signal(self) -> None:
        if self._stop.is_set():
            self._hurry.set()
        else:
            logger.info("Shutting down")
            self._stop.set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        await super().startup([])
        state = self.lifespan.state
        connect = partial(Connection, self.config, state, server_state=self.server_state)
        self._acceptors = [Acceptor(each, connect, self.config.ssl) for each in sockets or ()]

    async def main_loop(self) -> None:
        """Sleep until it is time to stop. Uvicorn's version wakes ten times a second."""
        await _first_of(self._stop.wait(), self._start())

    async def _start(self) -> None:
        self.gave_up = not await self._on_start()
        if not self.gave_up:
            await self._stop.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # The port stays open meanwhile, so that probes and new requests get a proper answer.
        if count := self._traffic.open_requests:
            logger.info(
                "Waiting up to %g s for open requests (%d). A second signal stops the wait.",
                self._drain_timeout,
                count,
            )
        deadline = asyncio.sleep(self._drain_timeout)
        await _first_of(self._traffic.drain(), deadline, self._hurry.wait())
        if late := self._traffic.open_requests:
            logger.warning("Ending the requests that are still open (%d)", late)
        # Workers stop before connections close, so that a late request ends in an error, not a cut.
        await self._stop_workers()
        for acceptor in self._acceptors:
            acceptor.close()
        await super().shutdown(sockets)

    async def _stop_workers(self) -> None:
        """Workers may take a while to save their prefixes. A further signal kills them."""
        self._hurry.clear()
        stopped = asyncio.ensure_future(self.lifespan.shutdown())
        await _first_of(asyncio.shield(stopped), asyncio.sleep(_QUIET_SECONDS), self._hurry.wait())
        if not stopped.done() and not self._hurry.is_set():
            logger.info("Waiting for the models to save their caches. Another signal stops that.")
            await _first_of(asyncio.shield(stopped), self._hurry.wait())
        if not stopped.done():
            logger.warning("Stopping the models at once")
            self._pool.kill_workers()
        await stopped


async def _first_of(*awaitables: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()
