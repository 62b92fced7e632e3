"""A queue in which tenants take turns."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    """First in, first out for each tenant (an API key). The one served longest ago goes next."""

    def __init__(self, tenant_of: Callable[[T], str]) -> None:
        self._tenant_of = tenant_of
        self._lines: dict[str, deque[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[T]:
        """Tenant by tenant, which is not the order of their turns."""
        return chain.from_iterable(self._lines.values())

    def append(self, item: T) -> None:
        self._lines.setdefault(self._tenant_of(item), deque()).append(item)

    def put_back(self, item: T) -> None:
        """Put an item ahead of its tenant's others."""
        self._lines.setdefault(self._tenant_of(item), deque()).appendleft(item)

    def peek(self) -> T:
        return next(iter(self._lines.values()))[0]

    def heads(self) -> list[T]:
        """Each tenant's first item."""
        return [line[0] for line in self._lines.values()]

    def pop(self, tenant: str | None = None) -> T:
        """Take the next item, or else this tenant's. Either way, that uses the tenant's turn."""
        tenant = next(iter(self._lines)) if tenant is None else tenant
        line = self._lines.pop(tenant)
        item = line.popleft()
        if line:
            self._lines[tenant] = line
        return item

    def remove(self, item: T) -> None:
        tenant = self._tenant_of(item)
        self._lines[tenant].remove(item)
        if not self._lines[tenant]:
            del self._lines[tenant]
