"""Builds the server's parts and owns their lifetime."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.errors import ServerErrorMiddleware

from app import __version__
from app.api import error_handlers
from app.api.batches.runner import BatchRunner
from app.api.middleware.access_log import AccessLog
from app.api.middleware.admission import AdmissionMiddleware, RequestLimiter
from app.api.middleware.keys import Keyring
from app.api.middleware.paths import PathPrefix, RouteFinder
from app.api.openai.responses.store import ResponseStore
from app.api.request_list import RequestList
from app.api.routes import ROUTERS
from app.api.tracing import start_tracing
from app.chat.formats.choice import check_formats
from app.config.origins import origins_pattern
from app.config.settings import Limits, Settings
from app.control.catalog import Catalog, Changes
from app.control.folders import ServedFolders
from app.control.pulls import Pulls
from app.control.reload import Reloader
from app.control.source import SettingsSource
from app.hub.store import Hub
from app.metrics.registry import Metrics
from app.pool.hardware.devices import Devices
from app.pool.pool import Pool
from app.service.service import Service
from app.state.database import Database, state_folder
from app.state.keys import StoredKeys
from app.state.tunings import Tunings
from app.state.usage import Ledger

logger = logging.getLogger(__name__)


def create_app(
    settings: Settings,
    *,
    hub: Hub | None = None,
    make_pool: Callable[..., Pool] = Pool,
    source: SettingsSource | None = None,
) -> FastAPI:
    """Builds the server. Nothing starts until the app's lifespan does.

    `make_pool` takes `Pool`'s arguments, so that tests can supply scripted workers. A reload
    reads `source` again. Without one, it reads only the key file.
    """
    check_formats(settings.models)
    hub = hub or Hub(settings.hub)
    database = Database(state_folder(settings.server))
    keyring = Keyring(settings.server, StoredKeys(database))
    ledger = Ledger(database)
    tracing = start_tracing()
    limiter = RequestLimiter(settings.limits)
    _warn_if_unfair(settings.limits, keyring)
    metrics = Metrics(list(settings.models), keyring.names)
    devices = Devices(settings.pool)
    pool = make_pool(
        settings.pool,
        settings.models,
        hub,
        devices,
        metrics,
        queue_depth=settings.limits.queue_depth,
        reader_buffer=settings.limits.reader_buffer,
        tunings=Tunings(database.folder),
    )
    pool.spill_owners.set_keys(keyring.chosen_names)
    catalog = Catalog(pool, hub, settings, source.folders if source else ServedFolders({}, None))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with catalog.serving():
            async with database, ledger:
                # The pool deletes the spilled prefixes of every key that it has not been told of.
                await keyring.refresh(force=True)
                async with pool, app.state.batches:
                    yield
        if tracing:
            # This waits until the last spans are sent.
            await asyncio.to_thread(tracing.shutdown)

    # FastAPI's own /docs runs a CDN's script, which could read the key that the page has stored.
    app = FastAPIOffline(
        title="Corral",
        version=__version__,
        summary="A pool of GGUF models behind one OpenAI-compatible endpoint",
        redoc_url=None,
        lifespan=lifespan,
    )
    app.state.settings = settings
    app.state.database = database
    app.state.keyring = keyring
    keyring.on_change = partial(_follow_keys, app)
    app.state.ledger = ledger
    app.state.tracing = tracing
    app.state.limiter = limiter
    app.state.metrics = metrics
    app.state.devices = devices
    app.state.pool = pool
    app.state.responses = ResponseStore(settings.limits.stored_responses)
    app.state.requests = RequestList()
    app.state.service = Service(pool, settings, ledger)
    app.state.catalog = catalog
    app.state.pulls = Pulls(catalog, pool, hub)
    read = source.reread if source else lambda running: running
    app.state.reloader = Reloader(read, partial(_adopt, app), catalog, pool, hub, metrics.reloads)
    error_handlers.install(app)
    app.state.batches = BatchRunner(app)
    app.user_middleware = [
        *_outer_middleware(settings),
        # FastAPI's own is outermost, where a 500 would get no request id and no log line.
        Middleware(ServerErrorMiddleware, app.exception_handlers[Exception]),
        Middleware(AdmissionMiddleware, settings, keyring, limiter, metrics),
    ]
    for router in ROUTERS:
        app.include_router(router)
    return app


def _adopt(app: FastAPI, settings: Settings) -> Changes:
    """Hands reloaded settings to all but the pool's models. Only its first step can fail."""
    state = app.state
    before = {key.name: key for key in state.keyring.keys.values()}
    state.keyring.update(settings.server)
    _follow_keys(app)
    _warn_if_unfair(settings.limits, state.keyring)
    state.settings = settings
    state.limiter.limits = settings.limits
    state.responses.max_bytes = settings.limits.stored_responses
    state.service.configure(settings)
    return Changes.between(before, {key.name: key for key in state.keyring.keys.values()})


def _follow_keys(app: FastAPI) -> None:
    """Makes room for new keys, and drops the data of those that are gone."""
    state = app.state
    state.metrics.set_keys(state.keyring.names)
    state.responses.keep_only(state.keyring.names)
    state.requests.keep_only(state.keyring.names)
    state.pool.spill_owners.set_keys(state.keyring.chosen_names)


def _warn_if_unfair(limits: Limits, keyring: Keyring) -> None:
    if len(keyring.names) > 1 and limits.requests_per_key >= limits.queue_depth:
        logger.warning(
            "One key can fill a model's queue and shut the others out. "
            "Set limits.requests_per_key (%d) well below limits.queue_depth (%d).",
            limits.requests_per_key,
            limits.queue_depth,
        )


def _outer_middleware(settings: Settings) -> list[Middleware]:
    """These wrap admission, so that its refusals are logged and a web page can read them."""
    server = settings.server
    stack = [Middleware(PathPrefix, server.root_path)] if server.root_path else []
    stack += [Middleware(RouteFinder, ROUTERS), Middleware(AccessLog)]
    if server.cors_origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=server.cors_origins,
            allow_origin_regex=origins_pattern(server.cors_origins),
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )
        stack.append(cors)
    return stack
