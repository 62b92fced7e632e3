"""Decides whether a request reaches its route. Its body is read only after that."""

import asyncio
import ipaddress
import re
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from time import thread_time
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.errors import drop_tracebacks, error_response_to, record_error, shutdown_error
from app.api.middleware.json_body import read_json_body
from app.api.middleware.keys import PROBES, Keyring
from app.api.middleware.paths import UPLOAD, is_marked, route_path
from app.api.refused import refuse_unserved
from app.config.origins import origins_pattern
from app.config.settings import Limits, ServerSettings, Settings
from app.core.errors import CorralError, ForbiddenError, OverloadedError, UnavailableError
from app.core.fairness import FairQueue, current_tenant
from app.metrics.registry import Metrics

# The cost that one iteration of the loop takes on. A unit is a millisecond or two of work: a
# request, or this much of its body.
_BUDGET = 4
_BYTES_PER_UNIT = 4096
# A larger body arrives over several iterations, and is checked in a thread.
_MOST_UNITS = 8
# Each iteration also takes this share of the queue, which therefore cannot grow without bound.
_QUEUE_SHARE = 1 / 256
# A body's size can hide its cost, as with 2,048 short prompts. After starts that took longer than
# this, the queue rests for as long again, and the requests that are under way get the loop.
_SLOW_SECONDS = 0.015
_LONGEST_REST_SECONDS = 0.1

# Nobody can register a name under these, nor one without a dot.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa", ".svc")
_FORM_TYPES = ("text/plain", "application/x-www-form-urlencoded", "multipart/form-data")


class RequestLimiter:
    """Counts the open requests of each key, and the bytes of their bodies."""

    def __init__(self, limits: Limits) -> None:
        self.draining = False
        self.limits = limits
        self._open: Counter[str] = Counter()
        self._body_bytes: Counter[str] = Counter()
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def open_requests(self) -> int:
        return self._open.total()

    @contextmanager
    def admit(self, caller: str) -> Iterator[Callable[[int], None]]:
        """Yields a function that charges the key for each part of the body as it arrives."""
        self._check_room(caller)
        charged = 0

        def charge(size: int) -> None:
            nonlocal charged
            charged += size
            self._body_bytes[caller] += size
            # A key's only request is limited by `body_size` alone, since retrying cannot help it.
            if self._body_bytes[caller] > max(self.limits.body_size_per_key, charged):
                raise OverloadedError(
                    f"This key's open requests hold more than {self.limits.body_size_per_key:,} "
                    "bytes (limits.body_size_per_key). Send the request again when one has ended."
                )

        self._open[caller] += 1
        self._idle.clear()
        try:
            yield charge
        finally:
            self._body_bytes[caller] -= charged
            self._open[caller] -= 1
            if not self.open_requests:
                self._idle.set()

    def _check_room(self, caller: str) -> None:
        if self.draining:
            raise UnavailableError("The server is shutting down. Send the request again.")
        if self._open[caller] >= (limit := self.limits.requests_per_key):
            raise OverloadedError(
                f"This key already has {limit} requests open (limits.requests_per_key). "
                "Send the request again when one has ended."
            )

    async def drain(self) -> None:
        """Refuses new work, and returns when the last open request has ended."""
        self.draining = True
        await self._idle.wait()


class _Waiter(NamedTuple):
    lane: str
    cost: int
    turn: asyncio.Future[None]


class Pacer:
    """Starts requests a few at a time, so that a burst from one key cannot hold the event loop.

    It lets them through until this iteration's budget is spent, and the rest queue by lane.
    The loop runs everything that is ready before it polls again, and a reply needs a dozen
    iterations. So a thousand requests started together would delay every other one for seconds.
    """

    def __init__(self) -> None:
        self._queue: FairQueue[_Waiter] = FairQueue(lambda waiter: waiter.lane)
        self._waiting = 0
        self._spent = 0

    async def wait(self, lane: str, body_bytes: int) -> None:
        loop = asyncio.get_running_loop()
        cost = min(1 + body_bytes // _BYTES_PER_UNIT, _MOST_UNITS)
        if self._spent >= _BUDGET:
            waiter = _Waiter(lane, cost, loop.create_future())
            self._queue.append(waiter)
            self._waiting += 1
            await waiter.turn
            return
        if not self._spent:
            loop.call_soon(self._end_iteration, thread_time())
        self._spent += cost

    def _end_iteration(self, started: float) -> None:
        seconds = thread_time() - started
        if self._queue and seconds > _SLOW_SECONDS:
            rest = min(seconds, _LONGEST_REST_SECONDS)
            asyncio.get_running_loop().call_later(rest, self._next_iteration)
        else:
            self._next_iteration()

    def _next_iteration(self) -> None:
        self._spent = 0
        budget = _BUDGET + self._waiting * _QUEUE_SHARE
        while self._queue and self._spent < budget:
            waiter = self._queue.pop()
            self._waiting -= 1
            if not waiter.turn.cancelled():
                waiter.turn.set_result(None)
                self._spent += waiter.cost
        if self._spent:
            asyncio.get_running_loop().call_soon(self._end_iteration, thread_time())


class AdmissionMiddleware:
    """Checks a request's origin, its key and the key's limits, then reads its body."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        keyring: Keyring,
        limiter: RequestLimiter,
        metrics: Metrics,
    ) -> None:
        self._app = app
        self._keyring = keyring
        self._limiter = limiter
        self._metrics = metrics
        self._pacer = Pacer()
        self._origins = OriginPolicy(settings.server)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            await self._pass(scope, receive, send)
        except asyncio.CancelledError:
            # Shutdown cancels what stopping the workers did not end: uploads and stalled readers.
            if not self._limiter.draining:
                raise
            cut = shutdown_error()
            if scope["state"]["caller"].record.status is None:
                await self._refuse(cut, scope, receive, send)
            else:
                record_error(scope, cut)

    async def _pass(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as admission:
            try:
                caller = await self._identify_in_turn(scope)
                admission.callback(current_tenant.reset, current_tenant.set(caller))
                if not scope["state"]["route"]:
                    refuse_unserved(scope["method"], route_path(scope))
                if _brings_work(scope):
                    charge = admission.enter_context(self._limiter.admit(caller))
                    if not is_marked(scope, UPLOAD):
                        receive = await read_json_body(scope, receive, self._limiter.limits, charge)
            except ClientDisconnect:
                return
            except CorralError as error:
                await self._refuse(error, scope, receive, send)
            else:
                await self._app(scope, receive, send)

    async def _refuse(self, error: CorralError, scope: Scope, receive: Receive, send: Send) -> None:
        drop_tracebacks(error)
        record_error(scope, error)
        self._metrics.rejected(None, error.code or "invalid")
        await error_response_to(scope, error)(scope, receive, send)

    async def _identify_in_turn(self, scope: Scope) -> str:
        """Refusals wait their turn as well, or clients that retry at once would fill the loop."""
        try:
            name = await self._identify(scope)
        except CorralError:
            await self._pacer.wait("refused", 0)
            raise
        if scope["method"] == "POST":
            await self._pacer.wait(
                f"POST {name}", int(Headers(scope=scope).get("content-length", 0))
            )
        elif route_path(scope) not in PROBES:
            await self._pacer.wait(f"GET {name}", 0)
        return name

    async def _identify(self, scope: Scope) -> str:
        path, headers = route_path(scope), Headers(scope=scope)
        # Public paths are public only for reading, or anyone could make the server hold a body.
        only_reads = scope["method"] in ("GET", "HEAD")
        is_probe = only_reads and path in PROBES
        caller = await self._keyring.identify(
            scope["state"]["caller"], headers, may_wait=not is_probe
        )
        if not self._keyring.requires_key and not is_probe:
            self._origins.check(headers)
        self._keyring.authorize(caller, path, headers, only_reads=only_reads)
        scope["state"]["caller"] = caller
        return caller.name


def _brings_work(scope: Scope) -> bool:
    """Only these have their bodies read and limited, so scrapes outlast floods and drains."""
    return scope["method"] == "POST" or route_path(scope) == "/api/delete"


class OriginPolicy:
    """Refuses a request whose Host is not ours, or that another site's page sent.

    That keeps a web page from driving a keyless server through its visitor's browser. CORS only
    hides the reply: a page can still send a form, or point its own domain name at this machine
    (DNS rebinding). The checks use headers that a browser sets and a page cannot.
    """

    def __init__(self, server: ServerSettings) -> None:
        self._origins = re.compile(origins_pattern(server.cors_origins))
        self._hosts = (*server.allowed_hosts, server.host.lower(), socket.gethostname().lower())

    def check(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if not self._is_our_name(_without_port(host)):
            raise ForbiddenError(
                "This server has no API key, so it does not answer to the name in the Host header. "
                "Add that name to server.allowed_hosts, or set a key."
            )
        if not self._is_trusted_sender(headers, host):
            raise ForbiddenError(
                "This server has no API key, so it refuses requests from other sites' pages. "
                "Add the page's origin to server.cors_origins, or set a key."
            )

    def _is_our_name(self, name: str) -> bool:
        if "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _is_address(name):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._hosts)

    def _is_trusted_sender(self, headers: Headers, host: str) -> bool:
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        # This also covers our own page behind a proxy that rewrites Host.
        if site == "same-origin":
            return True
        if origin is not None:
            is_own = origin.lower().partition("://")[2] == host
            return is_own or bool(self._origins.fullmatch(origin))
        # An old browser sends a form with no Origin. `curl -d` has the same type, but no page.
        if headers.get("content-type", "").lower().startswith(_FORM_TYPES):
            return site is None and not _is_browser(headers)
        return site in (None, "none") or headers.get("sec-fetch-mode") == "navigate"


def _is_browser(headers: Headers) -> bool:
    return "referer" in headers or "text/html" in headers.get("accept", "")


def _without_port(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
