"""A small model that guesses what the served one will write."""

import time
from weakref import WeakKeyDictionary

from app.engine.kv.cache import KVCache
from app.engine.kv.prefix_tree import common_length
from app.engine.runner import Feed, Logits, NoRoomError, Runner, StepError
from app.engine.sequence import Sequence

# A long prompt is caught up with over several steps, so that streams keep flowing.
_CATCH_UP_TOKENS = 128
_FIRST_ACCEPTANCE = 0.7
_LEARNING_RATE = 0.05
# While nothing is drafted nothing is learnt, so the estimates drift back until it is tried again.
_RECOVERY_RATE = 0.002


class DraftModel:
    """Holds no slot between steps: its own prefix cache finds where each sequence left off."""

    def __init__(self, runner: Runner, vocabulary_size: int) -> None:
        self._runner = runner
        self._cache = KVCache(runner)
        self._vocabulary_size = vocabulary_size
        self._acceptance = _FIRST_ACCEPTANCE
        self._unchecked: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()
        self.token_seconds = 0.0

    def acceptance(self, sequence: Sequence) -> float:
        """The chance that a drafted token is right, having learnt from the last draft."""
        if sequence in self._unchecked:
            start, draft = self._unchecked.pop(sequence)
            right = common_length(draft, sequence.tokens, start)
            for index in range(min(right + 1, len(draft))):
                self._acceptance += _LEARNING_RATE * ((index < right) - self._acceptance)
        else:
            self._acceptance += _RECOVERY_RATE * (_FIRST_ACCEPTANCE - self._acceptance)
            self.token_seconds *= 1 - _RECOVERY_RATE
        return self._acceptance

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        slot, computed = self._cache.acquire(sequence.namespace, sequence.tokens[:-1])
        try:
            draft = self._continue(slot, sequence.tokens, computed, count)
        except (NoRoomError, StepError):
            self._cache.discard(slot)
            return []
        self._cache.release(slot)
        self._unchecked[sequence] = (len(sequence.tokens), draft)
        return draft

    def _continue(self, slot: int, tokens: list[int], computed: int, count: int) -> list[int]:
        chunk = min(_CATCH_UP_TOKENS, self._cache.capacity.batch_tokens)
        pending = tokens[computed : computed + chunk]
        if computed + len(pending) < len(tokens):
            self._feed(slot, computed, pending)
            return []
        draft: list[int] = []
        while len(draft) < count:
            started = time.perf_counter()
            row = self._feed(slot, computed, pending)
            if len(pending) == 1:
                seconds = time.perf_counter() - started
                self.token_seconds += (seconds - self.token_seconds) / 4
            computed += len(pending)
            pending = [int(row[: self._vocabulary_size].argmax())]
            draft += pending
        return draft

    def _feed(self, slot: int, position: int, tokens: list[int]) -> Logits:
        if not self._cache.make_room(len(tokens)):
            raise NoRoomError
        row: Logits = self._runner.run([Feed(slot, position, tokens, 1)])[0]
        self._cache.extend(slot, tokens)
        return row
