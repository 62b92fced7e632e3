"""Which model a request is for, and which replicas should get it."""

import hashlib
from collections.abc import Collection, Mapping

import msgspec

from app.core.errors import ModelNotFoundError
from app.pool.names import Names


class _Named(msgspec.Struct):
    model: str | None = None


def requested_model(body: bytes, names: Names) -> str:
    """Return the id of the model that a request names, or "" if it is unknown.

    This is only a hint for routing. The replica validates the request.
    """
    try:
        name = msgspec.json.decode(body, type=_Named).model
        return (names.find(name) if name else names.default("generate", {})).id
    except (msgspec.DecodeError, UnicodeError, RecursionError, ModelNotFoundError):
        return ""


def rank(held: Mapping[str, Collection[str]], model: str) -> list[list[str]]:
    """Group the replicas into tiers, best first, given the models that each holds.

    Ray tries the next tier when every replica in one is full.
    """
    if not model:
        return [list(held)]

    def preference(replica: str) -> tuple[int, bytes]:
        # Every router breaks ties alike, so a burst for a new model loads it only once.
        return len(held[replica]), hashlib.sha256(f"{model} {replica}".encode()).digest()

    holders = [replica for replica in held if model in held[replica]]
    others = sorted(held.keys() - holders, key=preference)
    return [holders, *([replica] for replica in others)]
