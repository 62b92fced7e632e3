"""Turns pydantic's list of complaints into one error that names the field."""

from collections.abc import Mapping, Sequence
from typing import Any

from app.core.errors import InvalidRequestError

_Path = tuple[str | int, ...]


def explain(errors: Sequence[Mapping[str, Any]], body: Any) -> InvalidRequestError:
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
