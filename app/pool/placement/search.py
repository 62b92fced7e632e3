"""Finds the largest size that fits, in few projections.

A projection takes most of a second, and memory is close to linear in a context or a count of
layers. So the search interpolates, which takes three or four tries where bisection takes ten.
"""

from collections.abc import Awaitable, Callable, Mapping
from itertools import count
from typing import TypeVar

T = TypeVar("T")
# The room that would be left on each device, which is negative where something does not fit.
Slack = Mapping[str, int]

# After this many tries the sizes are plainly not linear, and bisection is surer.
_INTERPOLATIONS = 4


def fits(slack: Slack) -> bool:
    return all(left >= 0 for left in slack.values())


async def largest(
    sizes: range, attempt: Callable[[int], Awaitable[T]], slack: Callable[[T], Slack]
) -> T | None:
    """The attempt at the last of `sizes` that fits. Each must take more than the one before."""
    if not sizes:
        return None
    low, high = 0, len(sizes) - 1
    if fits(slack(failing := await attempt(sizes[high]))):
        return failing
    if low == high or not fits(slack(fitting := await attempt(sizes[low]))):
        return None
    tries = count()
    while high - low > 1:
        share = _crossing(slack(fitting), slack(failing)) if next(tries) < _INTERPOLATIONS else 0.5
        middle = min(max(low + int(share * (high - low)), low + 1), high - 1)
        if fits(slack(trial := await attempt(sizes[middle]))):
            low, fitting = middle, trial
        else:
            high, failing = middle, trial
    return fitting


def _crossing(fitting: Slack, failing: Slack) -> float:
    """The fraction of the way from `fitting` to `failing` at which the first device fills up."""
    full = [device for device in fitting if failing.get(device, 0) < 0]
    return min((fitting[d] / (fitting[d] - failing[d]) for d in full), default=0.5)
