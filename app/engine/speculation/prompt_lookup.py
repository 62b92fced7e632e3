"""Prompt lookup (n-gram) drafting: text that began like this before may go on the same way."""

from weakref import WeakKeyDictionary

from app.engine.sequence import Sequence
from app.engine.speculation.acceptance import AcceptanceRates
from app.engine.speculation.drafter import Drafter, DraftResources, Proposal
from app.engine.speculation.ngrams import FIRST_RATES, Match, NgramIndex

NGRAM_SIZES = (3, 2, 1)


class PromptLookupDrafter(Drafter):
    """Proposes what followed the same tokens earlier in the sequence itself."""

    name = "prompt_lookup"

    def __init__(self, resources: DraftResources) -> None:
        self._lookaheads = resources.lookaheads
        self._shared_rates = list(FIRST_RATES)
        self._matches: WeakKeyDictionary[Sequence, Match] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        match = self._matches.get(sequence)
        if match is None:
            index = NgramIndex(sequence.tokens, NGRAM_SIZES)
            match = self._matches[sequence] = Match(index, AcceptanceRates(self._shared_rates))
        return match.propose(sequence, limit, min_acceptance, self._lookaheads.get(sequence))
