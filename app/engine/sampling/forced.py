"""Jump-forward decoding: tokens that are appended without being sampled."""

from app.engine.output.thinking import ThinkingTracker
from app.engine.sampling.constraint import Constraint


class ForcedTokens:
    """The text that a grammar leaves no choice about, and the end of a spent thinking budget."""

    def __init__(self, constraint: Constraint | None, thinking: ThinkingTracker | None) -> None:
        self._constraint = constraint
        self._thinking = thinking
        # The next token is the last of this list.
        self.pending: list[int] = []
        self._just_closed_reasoning = False

    def refill(self, *, is_mid_character: bool) -> None:
        self.pending = self.pending or self._next(is_mid_character)[::-1]

    def _next(self, is_mid_character: bool) -> list[int]:
        thinking, constraint = self._thinking, self._constraint
        if self._just_closed_reasoning:
            # Usage counts a whole delta as reasoning or not, so the answer waits for the next.
            self._just_closed_reasoning = False
            return []
        if thinking and thinking.is_spent and not is_mid_character:
            close = thinking.close_tokens
            if constraint is None or constraint.allows(close):
                self._just_closed_reasoning = True
                return close
        return constraint.forced_tokens() if constraint else []
