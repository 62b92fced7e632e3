"""Keeps slow computation off the event loop, which carries every open stream."""

from collections.abc import Callable
from typing import TypeVar

from anyio import to_thread

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    # Not asyncio's executor: a few downloads can hold all of its threads for an hour.
    return await to_thread.run_sync(work, abandon_on_cancel=True)


async def in_thread_if(is_slow: bool, work: Callable[[], T]) -> T:
    return await in_thread(work) if is_slow else work()
