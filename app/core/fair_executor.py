"""A pool of threads that one tenant cannot fill."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from app.core.fair_queue import FairQueue

T = TypeVar("T")

# In the front: the name of the API key whose request the current task serves.
current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")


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
