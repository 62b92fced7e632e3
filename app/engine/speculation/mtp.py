"""Drafting with the multi-token-prediction (MTP) head that ships with a model."""

from collections import deque
from statistics import median_low
from time import perf_counter
from weakref import WeakKeyDictionary

from app.engine.kv.prefix_tree import common_length
from app.engine.runner import BatchEntry, DraftHead
from app.engine.sequence import Sequence
from app.engine.speculation.drafter import AcceptanceRates, Drafter, DraftResources, Proposal

# The acceptance rate of each token of a draft, before anything has been seen. A head is trained to
# look one token ahead, so a longer draft rarely pays.
FIRST_RATES = (0.8, 0.7, 0.6)
# The median of this many timings is used, since a pass now and then builds or compiles a graph.
_TIMINGS = 7
# While nothing is drafted nothing is learnt. So after this many proposals that were not taken up,
# the timings are forgotten and the rates move this far back, until the head is tried again.
_PATIENCE, _RECOVERY = 256, 0.15


class MtpDrafter(Drafter):
    """Proposes the head's greedy tokens, and drafts for all of a step's sequences in one batch."""

    name = "mtp"

    def __init__(self, head: DraftHead) -> None:
        self._head = head
        self._shared_rates = list(FIRST_RATES)
        self._rates: WeakKeyDictionary[Sequence, AcceptanceRates] = WeakKeyDictionary()
        # Each sequence's last draft, and the length that the sequence had then.
        self._drafts: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()
        # The length of each sequence when it last got a proposal.
        self._proposed: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._token_seconds = deque([0.0], _TIMINGS)
        self._unused = 0

    @classmethod
    def create(cls, resources: DraftResources) -> "MtpDrafter | None":
        return cls(resources.head) if resources.head else None

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        rates = self._learn(sequence)
        if not _awaits_one_token(sequence):
            return None
        self._unused += 1
        if self._unused % _PATIENCE == 0:
            self._recover()
        chances = list(rates.cumulative(range(min(limit, len(FIRST_RATES)))))
        if not chances or chances[0] <= min_acceptance:
            return None
        self._proposed[sequence] = len(sequence.tokens)
        seconds = median_low(self._token_seconds)
        return Proposal(chances, lambda count: self._draft(sequence, count), seconds)

    def _learn(self, sequence: Sequence) -> AcceptanceRates:
        """The sequence's rates, having compared its last draft with what it then wrote."""
        rates = self._rates.get(sequence)
        if rates is None:
            rates = self._rates[sequence] = AcceptanceRates(self._shared_rates)
        start, draft = self._drafts.pop(sequence, (0, []))
        right = common_length(draft, sequence.tokens, start)
        for depth in range(min(right + 1, len(draft), len(sequence.tokens) - start)):
            rates.record(depth, depth < right)
        return rates

    def _recover(self) -> None:
        self._token_seconds = deque([0.0], _TIMINGS)
        for depth, first in enumerate(FIRST_RATES):
            self._shared_rates[depth] += _RECOVERY * (first - self._shared_rates[depth])

    def _draft(self, sequence: Sequence, count: int) -> list[int]:
        if sequence not in self._drafts:
            self._draft_for_all(count)
        return self._drafts[sequence][1][:count]

    def _draft_for_all(self, count: int) -> None:
        """A pass of the head costs about as much for several sequences as for one."""
        sequences = [
            sequence
            for sequence, length in self._proposed.items()
            if length == len(sequence.tokens) and _awaits_one_token(sequence)
        ]
        self._proposed.clear()
        entries = [BatchEntry(each.slot, each.position, each.tokens[-1:], 1) for each in sequences]
        started = perf_counter()
        drafts = self._head.draft(entries, count)
        self._token_seconds.append((perf_counter() - started) / (count * len(entries)))
        self._unused = 0
        for sequence, draft in zip(sequences, drafts, strict=True):
            self._drafts[sequence] = (len(sequence.tokens), draft)


def _awaits_one_token(sequence: Sequence) -> bool:
    """The head starts from the model's hidden state for the token before the last."""
    return 0 < sequence.computed == len(sequence.tokens) - 1
