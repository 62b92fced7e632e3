"""The `Drafter` protocol. To add a drafter, write one and list it in `speculator.DRAFTERS`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import mul
from typing import Protocol
from weakref import WeakKeyDictionary

from app.engine.runner import DraftHead, Runner, Vocabulary
from app.engine.sequence import Sequence
from app.engine.speculation.lookahead import GrammarLookahead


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

    def prepare(self, sequences: list[Sequence]) -> None:
        """Do any slow set-up for a new request's sequences. This may run on another thread."""
        return

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        """Propose up to `limit` tokens. A first token under `min_acceptance` would not pay."""

    def finish(self, sequence: Sequence) -> None:
        """Learn from a sequence whose reply is complete."""
        return
