"""Catches what a route raises, FastAPI's and pydantic's errors included, and answers with ours."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app.api.errors import (
    CLIENT_CLOSED,
    drop_tracebacks,
    error_response_to,
    internal_error,
    record_route_error,
)
from app.core.errors import CorralError, InvalidRequestError, NotFoundError

_Path = tuple[str | int, ...]


def install(app: FastAPI) -> None:
    for expected in (CorralError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(expected, _on_expected)
    app.add_exception_handler(Exception, _on_bug)


def _respond(request: Request, error: CorralError, status: int | None = None) -> Response:
    record_route_error(request.scope, error)
    return error_response_to(request.scope, error, status)


async def _on_expected(request: Request, error: Exception) -> Response:
    drop_tracebacks(error)
    match error:
        # FastAPI wraps whatever is raised while it reads a body.
        case (CorralError() as ours) | HTTPException(__cause__=CorralError() as ours):
            return _respond(request, ours)
        case RequestValidationError():
            # FastAPI starts each location with "body" or "query".
            errors = [{**each, "loc": each["loc"][1:]} for each in error.errors()]
            is_query = error.errors()[0]["loc"][0] == "query"
            given = dict(request.query_params) if is_query else error.body
            return _respond(request, explain(errors, given))
        case HTTPException():
            return _on_wrong_route(request, error)
    return Response(status_code=CLIENT_CLOSED)


def _on_wrong_route(request: Request, refusal: HTTPException) -> Response:
    route = request.scope.get("route")
    # A route that ends in a parameter matches any name, so it does not show that this path exists.
    if refusal.status_code == 405 and route and route.path.endswith("}"):
        refusal = HTTPException(404)
    message = f"{refusal.detail}: {request.method} {request.scope['path']}. See /docs for routes."
    kind = NotFoundError if refusal.status_code == 404 else InvalidRequestError
    response = _respond(request, kind(message), refusal.status_code)
    response.headers.update(refusal.headers or {})
    return response


async def _on_bug(request: Request, _error: Exception) -> Response:
    # Starlette raises the error again afterwards, which logs its traceback.
    return error_response_to(request.scope, internal_error())


def explain(errors: Sequence[Mapping[str, Any]], body: Any) -> InvalidRequestError:
    """Turns pydantic's list of validation errors into one error that names the field."""
    complaints = [(_locate(error, body), error["msg"]) for error in errors]
    # Each branch of a union complains; the one that got furthest is the one that was meant.
    path = max((path for path, _ in complaints), key=len)
    reasons = dict.fromkeys(
        reason.removeprefix("Value error, ").rstrip(".") for at, reason in complaints if at == path
    )
    if not path and not isinstance(body, dict):
        return InvalidRequestError("The request body must be a JSON object.")
    param = _spell(path)
    subject = f"'{param}'" if param else "request"
    return InvalidRequestError(f"Invalid {subject}: {'; or '.join(reasons)}.", param=param or None)


def _locate(error: Mapping[str, Any], body: Any) -> _Path:
    """The error's place in the body, without the names that pydantic gives to union branches."""
    steps = list(error["loc"])
    path = []
    for step in steps:
        if _holds(body, step):
            body = body[step]
            path.append(step)
    if error["type"] == "missing" and steps and path[-1:] != steps[-1:]:
        path.append(steps[-1])
    return tuple(path)


def _holds(value: Any, step: str | int) -> bool:
    if isinstance(value, list):
        return isinstance(step, int) and step < len(value)
    return isinstance(value, dict) and step in value


def _spell(path: Sequence[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")
