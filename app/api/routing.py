"""How every route reads and writes JSON."""

import re
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar, cast

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError

from app.api.bodies import Body
from app.api.error_handlers import explain
from app.api.errors import ErrorEnvelope
from app.core.errors import InvalidRequestError
from app.service.limits import check_count
from app.service.threads import in_thread, in_thread_if

T = TypeVar("T")

# Validating more than this could hold up streams for milliseconds.
_INLINE_BODY_BYTES = 32 * 1024
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
# It starts with a literal, which `re` scans for quickly.
_LONE_SURROGATE = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))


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


class _JsonRequest(Request):
    """Decodes its body with msgspec, and validates a large one in a thread."""

    def __init__(self, request: Request, body_type: type[Body]) -> None:
        super().__init__(request.scope, request.receive)
        self._body_type = body_type

    async def json(self) -> Any:
        data = await self.body()
        value = _decode(data)
        if len(data) <= _INLINE_BODY_BYTES or not isinstance(value, dict):
            return value
        # Too many messages or tools are refused before the cost of validating them.
        for field in ("messages", "tools"):
            if isinstance(items := value.get(field), list):
                check_count(field, len(items), self.app.state.settings.limits)
        # FastAPI would validate it on the event loop. It takes a finished model as it is.
        return await in_thread(lambda: _validate(self._body_type, value))


class _JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle
        body_type = cast(type[Body], self.body_field.field_info.annotation)

        async def handle_json(request: Request) -> Response:
            return await handle(_JsonRequest(request, body_type))

        return handle_json


def _decode(data: bytes) -> Any:
    """Unlike `json`, msgspec refuses NaN and lone surrogates, which nothing later can encode."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError as error:
        # JavaScript can cut a surrogate pair in half, and an agent resends that with every turn.
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(_without_lone_surrogates(data))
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
