"""Drafting with a smaller model of the same vocabulary."""

import time
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary, WeakSet

from app.engine.kv.cache import KVCache
from app.engine.kv.prefix_tree import common_length
from app.engine.runner import BatchEntry, Logits, NoRoomError, Runner, StepError, is_poisoned
from app.engine.sampling.candidates import InvalidLogitsError
from app.engine.sequence import Sequence
from app.engine.speculation.drafter import Drafter, DraftResources, Proposal

_LONGEST_DRAFT = 7
# A long prompt is prefilled over several steps, so that streams keep flowing.
_CATCH_UP_TOKENS = 128
_FIRST_ACCEPTANCE = 0.7
_LEARNING_RATE = 0.05
# While nothing is drafted nothing is learnt, so the estimates drift back until it is tried again.
_RECOVERY_RATE = 0.002


class ModelDrafter(Drafter):
    """Proposes the draft model's greedy tokens.

    It holds no slot between steps: its own prefix cache finds where each sequence left off.
    """

    name = "draft_model"

    def __init__(self, runner: Runner, vocabulary_size: int) -> None:
        self._runner = runner
        self._cache = KVCache(runner)
        self._vocabulary_size = vocabulary_size
        self._acceptance = _FIRST_ACCEPTANCE
        self._unchecked: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()
        self._token_seconds = 0.0
        # The draft model computes a NaN from their tokens, and would again at every step.
        self._given_up: WeakSet[Sequence] = WeakSet()

    @classmethod
    def create(cls, resources: DraftResources) -> "ModelDrafter | None":
        runner = resources.draft_runner
        return cls(runner, resources.shared_tokens) if runner else None

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        if sequence.media or sequence in self._given_up:
            return None
        chances = list(accumulate([self._learn(sequence)] * min(limit, _LONGEST_DRAFT), mul))
        return Proposal(chances, lambda count: self.draft(sequence, count), self._token_seconds)

    def _learn(self, sequence: Sequence) -> float:
        """The chance that a drafted token is right, having learnt from the last draft."""
        if sequence in self._unchecked:
            start, draft = self._unchecked.pop(sequence)
            right = common_length(draft, sequence.tokens, start)
            for index in range(min(right + 1, len(draft))):
                self._acceptance += _LEARNING_RATE * ((index < right) - self._acceptance)
        else:
            self._acceptance += _RECOVERY_RATE * (_FIRST_ACCEPTANCE - self._acceptance)
            self._token_seconds *= 1 - _RECOVERY_RATE
        return self._acceptance

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        slot, computed = self._cache.acquire(sequence.namespace, sequence.tokens[:-1])
        try:
            draft = self._continue(slot, sequence.tokens, computed, count)
        except (NoRoomError, StepError, InvalidLogitsError) as error:
            self._cache.discard(slot)
            if isinstance(error, InvalidLogitsError):
                self._cache.wipe()
                self._given_up.add(sequence)
            return []
        self._cache.release(slot)
        self._unchecked[sequence] = (len(sequence.tokens), draft)
        return draft

    def _continue(self, slot: int, tokens: list[int], computed: int, count: int) -> list[int]:
        chunk = min(_CATCH_UP_TOKENS, self._cache.capacity.batch_tokens)
        pending = tokens[computed : computed + chunk]
        if computed + len(pending) < len(tokens):
            self._forward(slot, computed, pending)
            return []
        draft: list[int] = []
        while len(draft) < count:
            started = time.perf_counter()
            row = self._forward(slot, computed, pending)
            if len(pending) == 1:
                seconds = time.perf_counter() - started
                self._token_seconds += (seconds - self._token_seconds) / 4
            computed += len(pending)
            pending = [int(row[: self._vocabulary_size].argmax())]
            draft += pending
        return draft

    def _forward(self, slot: int, position: int, tokens: list[int]) -> Logits:
        if not self._cache.make_room(len(tokens)):
            raise NoRoomError
        self._runner.launch([BatchEntry(slot, position, tokens, 1)])
        if is_poisoned(logits := self._runner.collect()):
            raise InvalidLogitsError
        row: Logits = logits[0]
        self._cache.extend(slot, tokens)
        return row
