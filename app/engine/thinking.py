"""Counts reasoning tokens against a budget."""

from app.core.sampling import ThinkingBudget


class ThinkingMeter:
    def __init__(self, budget: ThinkingBudget, close_tokens: list[int]) -> None:
        self.close_tokens = close_tokens
        self._open = budget.open.strip().encode()
        self._close = budget.close.strip().encode()
        self._is_open = budget.is_open
        self._left = budget.tokens
        # Enough of the reply's end to recognise a marker that spans tokens.
        self._tail = b""

    @property
    def is_spent(self) -> bool:
        return self._is_open and self._left <= 0

    def count(self, piece: bytes) -> None:
        self._left -= self._is_open
        marker = self._close if self._is_open else self._open
        self._tail += piece
        if marker and marker in self._tail:
            self._is_open, self._tail = not self._is_open, b""
        else:
            self._tail = self._tail[-len(marker) - 1 :]
