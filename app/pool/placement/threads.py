"""Divides the CPU's cores among the models that are busy at the same time.

llama.cpp's threads spin while they wait for each other, so more threads than cores is very slow.
"""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


def share_cores(cores: int, wanted: Mapping[T, int]) -> dict[T, int | None]:
    """A thread cap for each busy model, or None where it can have all that it wants."""
    caps: dict[T, int | None] = {}
    for position, model in enumerate(sorted(wanted, key=wanted.__getitem__)):
        share = max(cores // (len(wanted) - position), 1)
        caps[model] = share if share < wanted[model] and len(wanted) > 1 else None
        cores -= min(share, wanted[model])
    return caps
