"""Counts reasoning tokens against a budget."""

from app.core.sampling import ThinkingBudget


class ThinkingTracker:
    """Follows a reply into and out of its reasoning, and says when the budget is spent.

    Markers are matched without whitespace, which a model writes in more than one way.
    """

    def __init__(self, budget: ThinkingBudget, close_tokens: list[int]) -> None:
        self.close_tokens = close_tokens
        self._opens = _markers(budget.open)
        self._ends = _markers(budget.close, *budget.ends)
        self._longest = max(map(len, self._opens + self._ends), default=0)
        self._is_open = budget.is_open
        self._left = budget.tokens
        # Enough of the reply's end to recognise a marker that spans tokens.
        self._tail = b""

    @property
    def is_spent(self) -> bool:
        return self._is_open and self._left <= 0

    def count(self, piece: bytes) -> None:
        self._left -= self._is_open
        tail = self._tail + b"".join(piece.split())
        if any(marker in tail for marker in (self._ends if self._is_open else self._opens)):
            self._is_open, self._tail = not self._is_open, b""
        else:
            self._tail = tail[-self._longest - 1 :]


def _markers(*texts: str) -> list[bytes]:
    return [marker for text in texts if (marker := b"".join(text.encode().split()))]
