"""Keeps slow computation off the event loop, which carries every open stream."""

from collections.abc import Callable
from typing import TypeVar

from app.core.fairness import FairExecutor

T = TypeVar("T")

# Most of this work holds the GIL, so more threads would only take time from the event loop.
_threads = FairExecutor("front", shared=2, most=8)


async def in_thread(work: Callable[[], T]) -> T:
    return await _threads.run(work)


async def in_thread_if(is_slow: bool, work: Callable[[], T]) -> T:
    return await in_thread(work) if is_slow else work()
