"""Finished responses, kept in memory for retrieval and `previous_response_id`."""

import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from app.core.errors import NotFoundError


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """A response and its input, as JSON, so that the size is exact and nothing can change it."""

    response: bytes
    # Every input item that led to it, so that it outlives the responses that it continues.
    input: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.input)


class ResponseStore:
    """A least-recently-used store. Each owner sees only its own, and all share `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        # Conversations are put together in threads.
        self._lock = threading.RLock()
        # Least recently used first.
        self._entries: defaultdict[str, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)
        self._used: Counter[str] = Counter()
        self._owners: Collection[str] | None = None

    def keep_only(self, owners: Collection[str]) -> None:
        """Forgets every other owner's responses, and those that are still being written."""
        with self._lock:
            self._owners = owners
            for revoked in self._entries.keys() - owners:
                del self._entries[revoked], self._used[revoked]

    def put(
        self, owner: str, response_id: str, stored: StoredResponse, *, goes_first: bool = False
    ) -> bool:
        """Returns False if there is no room. One that `goes_first` displaces none of its key's."""
        if stored.size > self.max_bytes:
            return False
        with self._lock:
            if self._owners is not None and owner not in self._owners:
                return False
            self._entries[owner][response_id] = stored
            self._entries[owner].move_to_end(response_id, last=not goes_first)
            self._used[owner] += stored.size
            while self._used.total() > self.max_bytes:
                # The heaviest owner pays, so that one busy key cannot flush out the others.
                ((heaviest, _),) = self._used.most_common(1)
                self.delete(heaviest, next(iter(self._entries[heaviest])))
            return response_id in self._entries[owner]

    def get(self, owner: str, response_id: str) -> StoredResponse:
        with self._lock:
            entries = self._entries[owner]
            if response_id not in entries:
                raise NotFoundError(
                    f"No stored response has the id {response_id[:80]!r}. Responses are private to "
                    "their API key, and are kept in memory until the store fills or the server "
                    "restarts. Send the whole conversation as input instead.",
                    code="response_not_found",
                )
            entries.move_to_end(response_id)
            return entries[response_id]

    def delete(self, owner: str, response_id: str) -> None:
        with self._lock:
            size = self.get(owner, response_id).size
            del self._entries[owner][response_id]
            self._used[owner] -= size
