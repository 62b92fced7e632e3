"""Drafting from earlier replies, as in suffix decoding: agents repeat their own calls."""

from weakref import WeakKeyDictionary

from app.engine.sequence import Sequence
from app.engine.speculation.acceptance import AcceptanceRates
from app.engine.speculation.drafter import Drafter, DraftResources, Proposal
from app.engine.speculation.ngrams import END_OF_TEXT, FIRST_RATES, Match, NgramIndex

_NGRAM_SIZE = 3
# An indexed token takes about 170 bytes, so all histories together take about 11 MB.
_TOKENS_PER_HISTORY = 16_384
_TOKENS_IN_ALL = 65_536


class HistoryDrafter(Drafter):
    """Proposes what followed the same tokens in a finished reply.

    Each API key and cache salt has its own history. Otherwise the speed of a reply would show
    what another caller had been told.
    """

    name = "history"

    def __init__(self, resources: DraftResources) -> None:
        self._lookaheads = resources.lookaheads
        self._shared_rates = list(FIRST_RATES)
        # Least recently extended first.
        self._histories: dict[tuple[str, str], NgramIndex] = {}
        self._tokens = 0
        self._prompt_lengths: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._matches: WeakKeyDictionary[Sequence, Match] = WeakKeyDictionary()

    def prepare(self, sequences: list[Sequence]) -> None:
        for each in sequences:
            self._prompt_lengths[each] = len(each.tokens)

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        match = self._matches.get(sequence)
        if match is None:
            history = self._histories.get((sequence.tenant, sequence.namespace))
            if history is None:
                return None
            match = self._matches[sequence] = Match(history, AcceptanceRates(self._shared_rates))
        return match.propose(sequence, limit, min_acceptance, self._lookaheads.get(sequence))

    def finish(self, sequence: Sequence) -> None:
        prompt_length = self._prompt_lengths.get(sequence, len(sequence.tokens))
        if len(sequence.tokens) - prompt_length <= _NGRAM_SIZE:
            return
        # The prompt's last tokens open the model's turn, so they lead to how replies begin.
        reply = sequence.tokens[max(0, prompt_length - _NGRAM_SIZE) :]
        owner = sequence.tenant, sequence.namespace
        history = self._histories.pop(owner, None) or NgramIndex([], (_NGRAM_SIZE,))
        self._tokens -= len(history.tokens)
        history.append([*reply, END_OF_TEXT])
        if len(history.tokens) > _TOKENS_PER_HISTORY:
            history = NgramIndex(history.tokens[-_TOKENS_PER_HISTORY // 2 :], (_NGRAM_SIZE,))
        self._histories[owner] = history
        self._tokens += len(history.tokens)
        while self._tokens > _TOKENS_IN_ALL:
            self._tokens -= len(self._histories.pop(next(iter(self._histories))).tokens)
