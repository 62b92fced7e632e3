"""Drafting from the text that a caller expects the reply to hold: OpenAI's `prediction`."""

from weakref import WeakKeyDictionary

from app.engine.sequence import Sequence
from app.engine.speculation.acceptance import AcceptanceRates
from app.engine.speculation.drafter import Drafter, DraftResources, Proposal
from app.engine.speculation.ngrams import END_OF_TEXT, Match, NgramIndex

# A file repeats short runs often, so a long one is tried first to find the place again.
_NGRAM_SIZES = (8, 3, 2)
# Above `ngrams.FIRST_RATES`, since this text is meant to be copied, and in order.
_FIRST_RATES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.96, 0.99, 0.95, 0.15)


class PredictionDrafter(Drafter):
    """Proposes what follows in the prediction, and finds its place again after each change."""

    name = "prediction"

    def __init__(self, resources: DraftResources) -> None:
        self._lookaheads = resources.lookaheads
        self._shared_rates = list(_FIRST_RATES)
        self._matches: WeakKeyDictionary[Sequence, Match] = WeakKeyDictionary()

    def prepare(self, sequences: list[Sequence]) -> None:
        if not (predicted := sequences[0].prediction):
            return
        index = NgramIndex([*predicted, END_OF_TEXT], _NGRAM_SIZES)
        index.catch_up()
        for each in sequences:
            match = self._matches[each] = Match(index, AcceptanceRates(self._shared_rates))
            match.expect_start(len(each.tokens))

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        match = self._matches.get(sequence)
        lookahead = self._lookaheads.get(sequence)
        return match.propose(sequence, limit, min_acceptance, lookahead) if match else None
