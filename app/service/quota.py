"""Limits the sequences that each key has open, since one small request can ask for thousands."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from app.config.settings import Limits
from app.core.errors import OverloadedError


class QuotaError(OverloadedError):
    """A key has too many sequences open."""


class SequenceQuota:
    """Counts the choices, inputs and documents of each key's open requests."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()

    @asynccontextmanager
    async def hold(self, key: str, sequences: int, limits: Limits) -> AsyncIterator[None]:
        held, limit = self._open[key], limits.sequences_per_key
        # A key's only request is limited by `batch_inputs` alone, since retrying cannot help it.
        if held and sequences and held + sequences > limit:
            raise QuotaError(
                f"This key's open requests have {held:,} choices or inputs, and {sequences:,} more "
                f"would exceed {limit:,} (limits.sequences_per_key). "
                "Send the request again when one has ended."
            )
        self._open[key] += sequences
        try:
            yield
        finally:
            self._open[key] -= sequences
