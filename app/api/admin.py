"""The `/admin` routes, which show and control the pool."""

from typing import Any

import msgspec
from fastapi import Request
from pydantic import BaseModel, Field

from app.api.bodies import Body, Unsupported
from app.api.middleware.paths import CONTROL, POLLED
from app.api.routing import PoolDep, json_router
from app.config.model import ModelSettings
from app.control.reload import Reloaded, Reloader, ReloadStatus
from app.core.status import ModelStatus
from app.pool.hardware.devices import Devices

router = json_router(prefix="/admin", tags=["Admin"], dependencies=[CONTROL])


class ModelChoice(Body):
    """The model to load or unload."""

    unsupported = dict.fromkeys(
        ModelSettings.model_fields, Unsupported("Set it in the model's configuration.")
    )

    model: str = Field(description="A configured model's id or alias.")


class PoolState(BaseModel):
    """The state of every configured model."""

    data: list[ModelStatus]


@router.get("/models", dependencies=[POLLED])
async def list_model_states(pool: PoolDep) -> PoolState:
    """Lists every configured model, loaded or not. This never loads a model.

    It waits up to five seconds for headers from files or the Hub, and leaves null what it has not
    learnt. `error` says why the last load or worker failed, and `warnings` what the model gave up
    to fit or could not use. `memory` is what llama.cpp allocated, and `projected_memory` the plan.
    """
    await pool.refresh(None)
    return PoolState(data=pool.statuses())


@router.post("/models/load")
async def load_model(body: ModelChoice, pool: PoolDep) -> ModelStatus:
    """Answers once the model is ready. A failed model is tried again at once."""
    await pool.load(body.model)
    return pool.status(body.model)


@router.post("/models/unload")
async def unload_model(body: ModelChoice, pool: PoolDep) -> ModelStatus:
    """Answers once the model's running requests have finished and its worker has exited.

    If new requests arrive, the running ones are paused instead. A download or load is abandoned.
    """
    await pool.unload(body.model)
    return pool.status(body.model)


@router.post("/reload")
async def reload(request: Request) -> Reloaded:
    """Rereads the config and the key file. If either is wrong, nothing changes."""
    reloader: Reloader = request.app.state.reloader
    return await reloader.reload()


@router.get("/reload", dependencies=[POLLED])
async def reload_status(request: Request) -> ReloadStatus:
    """Says what the last reload left undone, whether this API or SIGHUP asked for it."""
    reloader: Reloader = request.app.state.reloader
    return reloader.status


@router.get("/devices", dependencies=[POLLED])
async def list_devices(request: Request) -> dict[str, Any]:
    """Lists the devices that llama.cpp can use, with their current free memory."""
    devices: Devices = request.app.state.devices
    await devices.discover()
    await devices.sample()
    return {
        "data": msgspec.to_builtins(devices.list()),
        "build": msgspec.to_builtins(devices.build),
        "warnings": devices.warnings,
    }
