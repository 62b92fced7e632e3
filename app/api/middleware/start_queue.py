"""Starts requests a few at a time, so that a burst from one key cannot hold the event loop."""

import asyncio
from time import thread_time
from typing import NamedTuple

from app.core.fair_queue import FairQueue

# The cost that one iteration of the loop takes on. A unit is a millisecond or two of work: a
# request, or this much of its body.
_BUDGET = 4
_BYTES_PER_UNIT = 4096
# A larger body arrives over several iterations, and is checked in a thread.
_MOST_UNITS = 8
# Each iteration also takes this share of the queue, which therefore cannot grow without bound.
_QUEUE_SHARE = 1 / 256
# A body's size can hide its cost, as with 2,048 short prompts. After starts that took longer than
# this, the queue rests for as long again, and the requests that are under way get the loop.
_SLOW_SECONDS = 0.015
_LONGEST_REST_SECONDS = 0.1


class _Waiter(NamedTuple):
    lane: str
    cost: int
    turn: asyncio.Future[None]


class Pacer:
    """Lets requests through until this iteration's budget is spent. The rest queue by lane.

    The loop runs everything that is ready before it polls again, and a reply needs a dozen
    iterations. So a thousand requests started together would delay every other one for seconds.
    """

    def __init__(self) -> None:
        self._queue: FairQueue[_Waiter] = FairQueue(lambda waiter: waiter.lane)
        self._waiting = 0
        self._spent = 0

    async def wait(self, lane: str, body_bytes: int) -> None:
        loop = asyncio.get_running_loop()
        cost = min(1 + body_bytes // _BYTES_PER_UNIT, _MOST_UNITS)
        if self._spent >= _BUDGET:
            waiter = _Waiter(lane, cost, loop.create_future())
            self._queue.append(waiter)
            self._waiting += 1
            await waiter.turn
            return
        if not self._spent:
            loop.call_soon(self._end_iteration, thread_time())
        self._spent += cost

    def _end_iteration(self, started: float) -> None:
        seconds = thread_time() - started
        if self._queue and seconds > _SLOW_SECONDS:
            rest = min(seconds, _LONGEST_REST_SECONDS)
            asyncio.get_running_loop().call_later(rest, self._next_iteration)
        else:
            self._next_iteration()

    def _next_iteration(self) -> None:
        self._spent = 0
        budget = _BUDGET + self._waiting * _QUEUE_SHARE
        while self._queue and self._spent < budget:
            waiter = self._queue.pop()
            self._waiting -= 1
            if not waiter.turn.cancelled():
                waiter.turn.set_result(None)
                self._spent += waiter.cost
        if self._spent:
            asyncio.get_running_loop().call_soon(self._end_iteration, thread_time())
