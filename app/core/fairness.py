"""A queue, a lock and a pool of threads at which tenants take turns, so that none can fill them."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from itertools import chain, count
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# The tenants for whom a task waits. They may change while it does.
Tenants = Callable[[], Iterable[str]]

# In the front: the name of the API key whose request the current task serves.
current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")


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


class FairLock:
    """First come, first served for each tenant. The one served longest ago goes next."""

    def __init__(self) -> None:
        self.is_held = False
        self._waiting: dict[asyncio.Future[None], Tenants] = {}
        self._turns = count()
        self._last_turn: dict[str, int] = {}

    @asynccontextmanager
    async def hold(self, tenants: Tenants) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = tenants
        if not self.is_held:
            self._hand_over()
        try:
            await turn
            yield
        finally:
            # A task that is cancelled just after it was given the lock must pass it on too.
            if self._waiting.pop(turn, None) is None:
                self._hand_over()

    def _hand_over(self) -> None:
        claims = [
            (turn, tenant)
            for turn, tenants in self._waiting.items()
            if not turn.cancelled()
            for tenant in [*tenants()] or [""]
        ]
        self.is_held = bool(claims)
        if not claims:
            self._last_turn.clear()
            return
        turn, tenant = min(claims, key=lambda claim: self._last_turn.get(claim[1], -1))
        self._last_turn[tenant] = next(self._turns)
        del self._waiting[turn]
        turn.set_result(None)


class FairExecutor:
    """Starts each tenant's calls in order, and lets tenants take turns.

    Any tenant may use the first `shared` threads. The others, up to `most`, are only for tenants
    that have nothing running, since a call cannot be interrupted and may take seconds.
    """

    def __init__(self, name: str, *, shared: int, most: int) -> None:
        self._shared = shared
        self._most = most
        self._threads = ThreadPoolExecutor(most, name)
        self._lock = threading.Lock()
        # The tenant and the work of each call that has not started.
        self._calls: dict[Future[Any], tuple[str, Callable[[], Any]]] = {}
        self._waiting: FairQueue[Future[Any]] = FairQueue(self._tenant_of)
        self._running: Counter[str] = Counter()

    def submit(self, tenant: str, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.add_done_callback(self._forget)
        with self._lock:
            self._calls[future] = tenant, work
            self._waiting.append(future)
            self._dispatch()
        return future

    async def run(self, work: Callable[[], T]) -> T:
        """Await `work` for the current tenant. A cancel drops it, unless it has started."""
        return await asyncio.wrap_future(self.submit(current_tenant.get(), work))

    def _tenant_of(self, future: Future[Any]) -> str:
        return self._calls[future][0]

    def _forget(self, future: Future[Any]) -> None:
        """A cancelled call leaves at once, because its work may hold a large request."""
        with self._lock:
            if future in self._calls:
                self._waiting.remove(future)
                del self._calls[future]

    def _dispatch(self) -> None:
        while self._waiting and (running := self._running.total()) < self._most:
            heads = self._waiting.heads()
            future = min(heads, key=lambda head: self._running[self._tenant_of(head)])
            tenant = self._tenant_of(future)
            if self._running[tenant] and running >= self._shared:
                return
            _, work = self._calls.pop(self._waiting.pop(tenant))
            if future.set_running_or_notify_cancel():
                self._running[tenant] += 1
                self._threads.submit(self._run, tenant, work, future)

    def _run(self, tenant: str, work: Callable[[], T], future: Future[T]) -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            # An error's traceback holds this frame, and the future holds the error.
            del future, work
            with self._lock:
                self._running[tenant] -= 1
                self._dispatch()


# The front's threads, which keep slow work off the event loop that carries every open stream.
# Most of this work holds the GIL, so more threads would only take time from the event loop.
_front_threads = FairExecutor("front", shared=2, most=8)


async def in_thread(work: Callable[[], T]) -> T:
    return await _front_threads.run(work)


async def in_thread_if(is_slow: bool, work: Callable[[], T]) -> T:
    return await in_thread(work) if is_slow else work()
