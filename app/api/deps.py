"""FastAPI dependencies. Each getter is async, because FastAPI runs a plain one in a thread."""

from typing import Annotated, cast

from fastapi import Depends, Request

from app.core.caller import Caller
from app.pool.pool import Pool
from app.service.service import Service


async def _service(request: Request) -> Service:
    return cast(Service, request.app.state.service)


async def _pool(request: Request) -> Pool:
    return cast(Pool, request.app.state.pool)


async def _caller(request: Request) -> Caller:
    return cast(Caller, request.state.caller)


ServiceDep = Annotated[Service, Depends(_service)]
PoolDep = Annotated[Pool, Depends(_pool)]
CallerDep = Annotated[Caller, Depends(_caller)]
