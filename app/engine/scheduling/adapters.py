"""Time slices for LoRA adapters."""

from collections.abc import Callable

from app.engine.sequence import Sequence


class AdapterRotation:
    """An adapter applies to the whole context, so sequences that need different ones alternate."""

    def __init__(self, slice_seconds: float, clock: Callable[[], float]) -> None:
        self._slice_seconds = slice_seconds
        self._clock = clock
        self.current: str | None = None
        self._started: dict[str | None, float] = {None: clock()}

    def eligible(self, running: list[Sequence]) -> list[Sequence]:
        wanted = {sequence.adapter for sequence in running}
        others = wanted - {self.current}
        if not others:
            return running
        now = self._clock()
        if self.current not in wanted or now - self._started[self.current] >= self._slice_seconds:
            self.current = min(others, key=lambda name: self._started.get(name, float("-inf")))
            self._started[self.current] = now
        return [sequence for sequence in running if sequence.adapter == self.current]
