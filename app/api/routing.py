"""What routes are built from: their router and dependencies, and how they read and write JSON."""

import re
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar, cast

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema, core_schema

from app.api.bodies import Body
from app.api.error_handlers import explain
from app.api.errors import ErrorEnvelope
from app.core.caller import Caller
from app.core.errors import InvalidRequestError
from app.core.fairness import in_thread, in_thread_if
from app.pool.pool import Pool
from app.service.limits import check_count
from app.service.service import Service

T = TypeVar("T")

# Validating more than this could hold up streams for milliseconds.
_INLINE_BODY_BYTES = 32 * 1024
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
# It starts with a literal, which `re` scans for quickly.
_LONE_SURROGATE = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))


# Each getter is async, because FastAPI runs a plain one in a thread.
async def _service(request: Request) -> Service:
    return cast(Service, request.app.state.service)


async def _pool(request: Request) -> Pool:
    return cast(Pool, request.app.state.pool)


async def _caller(request: Request) -> Caller:
    return cast(Caller, request.state.caller)


ServiceDep = Annotated[Service, Depends(_service)]
PoolDep = Annotated[Pool, Depends(_pool)]
CallerDep = Annotated[Caller, Depends(_caller)]


def json_response(content: Any) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


async def json_list(
    render: Callable[[T], Any], items: Iterable[T], *, is_large: bool
) -> list[msgspec.Raw]:
    """Encodes one item at a time, since the encoder holds the GIL for as long as it runs."""
    return await in_thread_if(
        is_large, lambda: [msgspec.Raw(msgspec.json.encode(render(item))) for item in items]
    )


async def convert(request: Request, work: Callable[[], T]) -> T:
    """Turns a body into the service's request, in a thread if the body is large."""
    return await in_thread_if(len(await request.body()) > _INLINE_BODY_BYTES, work)


def json_router(**options: Any) -> APIRouter:
    """A router whose routes read JSON in this way, and document the error envelope."""
    errors = {
        "4XX": {"model": ErrorEnvelope, "description": "The request was refused."},
        "5XX": {"model": ErrorEnvelope, "description": "The model or the server failed."},
    }
    return APIRouter(route_class=_JsonRoute, **{"responses": errors, **options})


@dataclass(frozen=True, slots=True)
class BodyChooser:
    """Annotates a union of bodies with the function that picks one for a request's JSON."""

    choose: Callable[[Request, dict[str, Any]], type[Body]]

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        # FastAPI validates the chosen body again, and would try to read it as each of the others.
        return core_schema.no_info_wrap_validator_function(
            lambda value, check: value if isinstance(value, Body) else check(value), handler(union)
        )


class _JsonRequest(Request):
    """Decodes its body with msgspec, and validates a large one in a thread."""

    def __init__(self, request: Request, body_type: type[Body] | BodyChooser) -> None:
        super().__init__(request.scope, request.receive)
        self._body_type = body_type

    async def json(self) -> Any:
        data = await self.body()
        value = decode_json(data)
        if not isinstance(value, dict):
            return value
        self.state.caller.record.note_user(value)
        self._choose_tier(value)
        if len(data) <= _INLINE_BODY_BYTES:
            return self._validated(value) if isinstance(self._body_type, BodyChooser) else value
        # Too many messages or tools are refused before the cost of validating them.
        for field in ("messages", "tools"):
            if isinstance(items := value.get(field), list):
                check_count(field, len(items), self.app.state.settings.limits)
        # FastAPI would validate it on the event loop. It takes a finished model as it is.
        return await in_thread(lambda: self._validated(value))

    def _choose_tier(self, body: dict[str, Any]) -> None:
        """Any route may ask for background work. OpenAI's other tiers all get the default one."""
        if body.get("priority"):
            raise InvalidRequestError(
                "'priority' is not supported. Leave it out, and give the requests that can wait "
                "'service_tier': \"flex\".",
                param="priority",
                code="unsupported_parameter",
            )
        if body.get("service_tier") == "flex":
            self.state.caller = replace(self.state.caller, background=True)

    def _validated(self, value: dict[str, Any]) -> Body:
        kind = self._body_type
        return _validate(kind.choose(self, value) if isinstance(kind, BodyChooser) else kind, value)


class _JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle
        field = self.body_field.field_info
        choosers = (each for each in field.metadata if isinstance(each, BodyChooser))
        body_type = next(choosers, None) or cast(type[Body], field.annotation)

        async def handle_json(request: Request) -> Response:
            return await handle(_JsonRequest(request, body_type))

        return handle_json


def decode_json(data: bytes, kind: Any = Any) -> Any:
    """Unlike `json`, msgspec refuses NaN and lone surrogates, which nothing later can encode."""
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        # JavaScript can cut a surrogate pair in half, and an agent resends that with every turn.
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(_without_lone_surrogates(data), type=kind)
        raise InvalidRequestError(
            f"The request body is not valid JSON ({error}).", code="invalid_json"
        ) from None


def _without_lone_surrogates(data: bytes) -> bytes:
    # Once backslashes are respelt, each one that is left begins an escape.
    return _LONE_SURROGATE.sub(rb"\\ufffd", data.replace(rb"\\", rb"\u005c"))


def _validate(body_type: type[Body], value: dict[str, Any]) -> Body:
    try:
        return body_type.model_validate(value)
    except ValidationError as invalid:
        raise explain(invalid.errors(), value) from None
