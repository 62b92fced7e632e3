"""Rebuilds a conversation from stored responses, and stores a new one."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
from pydantic import TypeAdapter

from app.api.bodies import ByType
from app.api.openai.responses.items import InputItem, Item, ItemReference
from app.api.openai.responses.store import ResponseStore, StoredResponse
from app.core.errors import InvalidRequestError, NotFoundError

_ITEMS: TypeAdapter[list[Item]] = TypeAdapter(list[Annotated[Item, ByType()]])
_ID_DIGITS = 32


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(_ID_DIGITS // 2)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An item's id. It contains the response's id, so items need no index to be found."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:04x}"


class ConversationHistory:
    """One caller's view of the store. It resolves `previous_response_id` and item references."""

    def __init__(self, store: ResponseStore, owner: str) -> None:
        self._store = store
        self._owner = owner

    def conversation(self, previous_id: str | None, new: Sequence[InputItem]) -> list[Item]:
        return [*(self._up_to(previous_id) if previous_id else ()), *self._resolved(new)]

    def save(self, items: list[Item], response: dict[str, Any], goes_first: bool = False) -> bool:
        stored = StoredResponse(msgspec.json.encode(response), _ITEMS.dump_json(items))
        return self._store.put(self._owner, response["id"], stored, goes_first=goes_first)

    def _up_to(self, response_id: str) -> list[Item]:
        try:
            stored = self._store.get(self._owner, response_id)
        except NotFoundError as error:
            raise InvalidRequestError(
                error.message, param="previous_response_id", code="previous_response_not_found"
            ) from None
        return _ITEMS.validate_json(stored.input) + _ITEMS.validate_python(_output(stored))

    def _resolved(self, items: Sequence[InputItem]) -> Iterator[Item]:
        # An item leaves `unused` when it is named, so that repeating a short reference cannot
        # multiply a long item.
        unused: dict[str, dict[str, Any]] = {}
        for index, item in enumerate(items):
            if not isinstance(item, ItemReference):
                yield item
                continue
            response_id = f"resp_{item.id.partition('_')[2][:_ID_DIGITS]}"
            if response_id not in unused:
                unused[response_id] = self._output_by_id(response_id)
            if (found := unused[response_id].pop(item.id, None)) is None:
                raise InvalidRequestError(
                    f"The item {item.id[:80]!r} is not in a stored response, or is named twice. "
                    "Send the item itself instead of a reference.",
                    param=f"input[{index}].id",
                )
            yield from _ITEMS.validate_python([found])

    def _output_by_id(self, response_id: str) -> dict[str, Any]:
        try:
            stored = self._store.get(self._owner, response_id)
        except NotFoundError:
            return {}
        return {item["id"]: item for item in _output(stored)}


def _output(stored: StoredResponse) -> Any:
    return msgspec.json.decode(stored.response)["output"]
