"""The `Drafter` protocol. To add a drafter, write one and list it in `speculator.DRAFTERS`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import mul
from typing import Protocol
from weakref import WeakKeyDictionary

from app.engine.runner import DraftHead, Runner, Vocabulary
from app.engine.sequence import Sequence
from app.engine.speculation.lookahead import GrammarLookahead

_LEARNING_RATE = 0.02
# The shared rate weighs as much as this many of a sequence's own guesses.
_PRIOR_WEIGHT = 6


@dataclass(frozen=True, slots=True)
class DraftResources:
    """What a worker has for its drafters to use."""

    vocabulary: Vocabulary
    # A smaller model, if one is configured, and the number of token ids that the two share.
    draft_runner: Runner | None = None
    shared_tokens: int = 0
    # The model's multi-token-prediction head, if one is loaded.
    head: DraftHead | None = None
    # For each sequence that has a grammar. A drafter can ask it which guesses would be allowed.
    lookaheads: WeakKeyDictionary[Sequence, GrammarLookahead] = field(
        default_factory=WeakKeyDictionary
    )


@dataclass(slots=True)
class Proposal:
    """The tokens that a drafter could add to one sequence, with their estimated acceptance."""

    # For each token, the chance that it and all before it are accepted.
    acceptance: list[float]
    # Makes the first so many tokens. It is called only if the proposal is taken up.
    draft: Callable[[int], list[int]]
    seconds_per_token: float = 0.0
    # The steps that each accepted token saves. None means one step each, and that the drafter
    # can propose whatever is left over again in the next step.
    savings: list[float] | None = None
    # Its drafter's name, which the speculator fills in.
    drafter: str = ""

    def steps_saved(self, length: int) -> float:
        """The number of steps that a draft of this length is expected to save."""
        chances = self.acceptance[:length]
        return sum(chances if self.savings is None else map(mul, chances, self.savings))


class Drafter(Protocol):
    """Guesses the next tokens of sequences. One instance serves all of a model's sequences.

    Keep state for a sequence in a `WeakKeyDictionary`, so that it goes when the sequence does.
    """

    # Its label in the metrics.
    name: str
    # It is asked only about sequences that have a grammar.
    needs_grammar: bool = False

    def prepare(self, sequences: list[Sequence]) -> None:
        """Do any slow set-up for a new request's sequences. This may run on another thread."""
        return

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        """Propose up to `limit` tokens. A first token under `min_acceptance` would not pay."""

    def finish(self, sequence: Sequence) -> None:
        """Learn from a sequence whose reply is complete."""
        return


class AcceptanceRates:
    """How often one sequence's guesses of each class are right.

    It serves drafters whose guesses fall into a few classes.
    `shared` holds the same rates over all sequences. It is the prior, and is updated in place.
    """

    def __init__(self, shared: list[float]) -> None:
        self._shared = shared
        self.tries = [0] * len(shared)
        self.hits = [0] * len(shared)

    def record(self, kind: int, hit: bool) -> None:
        self.tries[kind] += 1
        self.hits[kind] += hit
        self._shared[kind] += _LEARNING_RATE * (hit - self._shared[kind])

    def cumulative(self, kinds: Iterable[int]) -> Iterator[float]:
        """For each guess in a row, the chance that it and all before it are right.

        A guess matters only if the earlier ones were right, so they count as evidence for it.
        """
        supposed = [0] * len(self._shared)
        chance = 1.0
        for kind in kinds:
            hits = self.hits[kind] + supposed[kind] + _PRIOR_WEIGHT * self._shared[kind]
            chance *= hits / (self.tries[kind] + supposed[kind] + _PRIOR_WEIGHT)
            supposed[kind] += 1
            yield chance
