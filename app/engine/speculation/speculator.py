"""Chooses which drafts to verify, and how long they are, from measured step times.

A draft never decides a token. Each row is sampled as usual, and the draft merely saves the pass
for as long as it agrees, so the output's distribution is the model's own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from app.core.sampling import Grammar
from app.engine.runner import BatchEntry
from app.engine.sampling.constraint import new_matcher
from app.engine.sequence import Sequence
from app.engine.speculation.draft_model import ModelDrafter
from app.engine.speculation.drafter import Drafter, DraftResources, Proposal
from app.engine.speculation.grammar import GrammarDrafter
from app.engine.speculation.lookahead import GrammarLookahead
from app.engine.speculation.mtp import MtpDrafter
from app.engine.speculation.ngrams import HistoryDrafter, PredictionDrafter, PromptLookupDrafter

# Each makes a drafter, or None if the model lacks what that drafter needs.
DRAFTERS: tuple[Callable[[DraftResources], Drafter | None], ...] = (
    PredictionDrafter,
    PromptLookupDrafter,
    HistoryDrafter,
    GrammarDrafter,
    ModelDrafter.create,
    MtpDrafter.create,
)

# A larger batch already fills the device, and looking for drafts would only slow it.
_MAX_STREAMS = 8
# The tokens for each stream that are worth trying, undrafted ones included. Kernels are fastest
# on multiples of four, and attention on whole tiles.
_WIDTHS = (2, 3, 4, 8, 12, 16, 24, 32, 64, 128)
_REQUIRED_GAIN = 1.05
# Proposals compete on their first tokens, or a long, unlikely one would beat a short, sure one.
_COMPARED_TOKENS = 8
# A guess this likely is weighed even if every size tried so far was slow: another may not be.
_ALWAYS_WEIGHED = 0.6
# Past this size, compiling a grammar a second time costs more than its drafts save.
_LARGEST_GRAMMAR = 2**16


@dataclass(slots=True)
class _Timing:
    seconds: float
    expires: int


# A size that has not been timed is assumed cheap, so that it gets tried.
_ASSUMED_SLOPE = 0.25
# That holds up to this multiple of the largest size timed, since a wasted long draft is costly.
_ASSUMED_REACH = 4
# From this size on kernels are near their best: further tokens may cost this share of the trend.
_SETTLED_SIZE, _SETTLED_SHARE = 16, 0.7
# Steps for which a timing is believed. One unlucky timing must not rule a size out for ever.
_FIRST_TRUST = 256
_TRUST = 4096


class DecodeCosts:
    """Seconds for a decode step, by its exact number of tokens.

    The curve is not smooth: kernels work in tiles, and on some quantisations two tokens cost
    more than two steps of one.
    """

    def __init__(self) -> None:
        self._curves: dict[tuple[int, int], dict[int, _Timing]] = {}
        self._steps = 0

    def record(self, entries: list[BatchEntry], seconds: float) -> None:
        self._steps += 1
        curve = self._curves.setdefault(_shape(entries), {})
        tokens = sum(len(entry.tokens) for entry in entries)
        timing = curve.get(tokens)
        if timing is None or timing.expires < self._steps:
            curve[tokens] = _Timing(seconds, self._steps + _FIRST_TRUST)
            return
        # Noise only ever adds time, so a faster step is believed sooner than a slower one.
        weight = 0.5 if seconds < timing.seconds else 0.15
        change = 1 + weight * (min(seconds / timing.seconds, 2) - 1)
        # A machine's speed drifts. Plain steps track that for all sizes, so that those timed in
        # a slow spell do not look costly after it.
        for each in curve.values() if tokens == len(entries) else [timing]:
            each.seconds *= change
        timing.expires = self._steps + _TRUST

    def curve(self, entries: list[BatchEntry]) -> "CostCurve":
        timings = self._curves.get(_shape(entries), {})
        return CostCurve({n: t.seconds for n, t in timings.items() if t.expires >= self._steps})


class CostCurve:
    """Step times by batch size, with optimistic estimates for sizes that have not been timed."""

    def __init__(self, known: dict[int, float]) -> None:
        self.known = known

    def least_cost_per_token(self, tokens: int) -> float:
        """The least that one more token has added to a step of this size, as a share of it."""
        base = self.seconds(tokens)
        larger = ((size, seconds) for size, seconds in self.known.items() if size > tokens)
        slopes = [(seconds / base - 1) / (size - tokens) for size, seconds in larger]
        return min(slopes, default=0.0)

    def seconds(self, tokens: int) -> float:
        if tokens in self.known:
            return self.known[tokens]
        below = max((size for size in self.known if size < tokens), default=None)
        above = min((size for size in self.known if size > tokens), default=None)
        if below is None:
            assert above is not None
            return self.known[above] * (1 + tokens / above) / 2
        if above is None and below >= _SETTLED_SIZE and (first := min(self.known)) < below:
            slope = max(0, self.known[below] - self.known[first]) / (below - first)
            return self.known[below] + _SETTLED_SHARE * slope * (tokens - below)
        if above is None:
            reach = min(tokens, _ASSUMED_REACH * below)
            return (
                self.known[below] * (1 + _ASSUMED_SLOPE * (reach - below) / below) * tokens / reach
            )
        share = (tokens - below) / (above - below)
        return self.known[below] * (1 - share) + self.known[above] * share


def _shape(entries: list[BatchEntry]) -> tuple[int, int]:
    """Steps compare when they have as many streams and about as much context."""
    return len(entries), (sum(entry.position for entry in entries) // 512).bit_length()


class _Option(NamedTuple):
    """The best proposal for a sequence whose entry in the batch already has `pending` tokens."""

    sequence: Sequence
    pending: int
    proposal: Proposal

    def length(self, width: int) -> int:
        return max(0, min(len(self.proposal.acceptance), width - self.pending))


class Speculator:
    """Asks every drafter for a proposal, and drafts only where that should beat plain decoding."""

    def __init__(
        self,
        resources: DraftResources,
        *,
        rewinds: bool,
        stable_shapes: bool = False,
        snapshots: int = 0,
    ) -> None:
        self._resources = resources
        self._drafters = [drafter for create in DRAFTERS if (drafter := create(resources))]
        self._free_text_drafters = [each for each in self._drafters if not each.needs_grammar]
        # Memory that cannot be rewound must compute the accepted part of a wrong draft again.
        self._rewinds = rewinds
        # A GPU reuses a graph only for a batch of the same shape, and attends per sequence only
        # if all entries are equally long. So there every entry is padded to one of `_WIDTHS`.
        self._stable_shapes = stable_shapes and rewinds
        # A draft of up to this many tokens is rolled back at no cost even so.
        self._snapshots = snapshots
        self._costs = DecodeCosts()

    def prepare(self, sequences: list[Sequence], grammar: Grammar | None) -> None:
        """Set up for a new request's sequences. It is safe to call from any thread."""
        if grammar and len(grammar.source) <= _LARGEST_GRAMMAR:
            matcher = new_matcher(grammar, self._resources.vocabulary.grammar_tokenizer())
            for each in sequences:
                lookahead = GrammarLookahead(matcher.deep_copy(), each.tokens)
                self._resources.lookaheads[each] = lookahead
        for drafter in self._drafters_of(sequences[0]):
            drafter.prepare(sequences)

    def replace(self, old: Sequence, new: Sequence) -> None:
        """A context shift has made a new sequence, which keeps its place in the grammar."""
        if lookahead := self._resources.lookaheads.pop(old, None):
            lookahead.follow(new.tokens)
            self._resources.lookaheads[new] = lookahead
        for drafter in self._drafters_of(new):
            drafter.prepare([new])

    def finish(self, sequence: Sequence) -> None:
        for drafter in self._drafters_of(sequence):
            drafter.finish(sequence)

    def record(self, entries: list[BatchEntry], seconds: float) -> None:
        if len(entries) <= _MAX_STREAMS:
            self._costs.record(entries, seconds)

    def draft(
        self, sequences: list[Sequence], entries: list[BatchEntry], room: int
    ) -> dict[Sequence, list[int]]:
        """Drafts of at most `room` tokens in all, for the sequences where they should pay."""
        if len(entries) > _MAX_STREAMS or not (curve := self._costs.curve(entries)).known:
            return {}
        plain_tokens = sum(len(entry.tokens) for entry in entries)
        # A guess less likely than this cannot pay. Most steps end here, at almost no cost.
        least = min(_ALWAYS_WEIGHED, len(entries) * curve.least_cost_per_token(plain_tokens))
        options = [
            _Option(sequence, pending, proposal)
            for sequence, entry in zip(sequences, entries, strict=True)
            if (pending := len(entry.tokens)) == 1 or self._rewinds
            # Beside forced tokens any guess may be free, by filling a kernel's group.
            if (proposal := self._best_proposal(sequence, least if pending == 1 else 0))
        ]
        if not options:
            return {}
        width = self._best_width(options, entries, curve, room)
        drafts = {o.sequence: o.proposal.draft(o.length(width)) for o in options if o.length(width)}
        names = {o.sequence: o.proposal.drafter for o in options if drafts.get(o.sequence)}
        for sequence in sequences:
            sequence.drafter = names.get(sequence, "")
            sequence.drafted = len(drafts.get(sequence, ()))
        if self._stable_shapes and width:
            return _padded(drafts, sequences, entries, width)
        for sequence, draft in drafts.items():
            tokens = plain_tokens + len(draft)
            padding = self._cheapest_size(tokens, entries, curve) - tokens
            length = len(draft) + padding
            if draft and length <= room and len(sequence.tokens) + length < sequence.max_length:
                drafts[sequence] = draft + draft[-1:] * padding
        return drafts

    def _drafters_of(self, sequence: Sequence) -> list[Drafter]:
        has_grammar = sequence in self._resources.lookaheads
        return self._drafters if has_grammar else self._free_text_drafters

    def _best_proposal(self, sequence: Sequence, min_acceptance: float) -> Proposal | None:
        # The step yields one token beyond the draft, and all of them must be wanted.
        limit = min(_WIDTHS[-1], sequence.max_length - len(sequence.tokens)) - 1
        proposals = []
        for drafter in self._drafters_of(sequence):
            if proposal := drafter.propose(sequence, limit, min_acceptance):
                proposal.drafter = drafter.name
                proposals.append(proposal)
        compared = min(limit, _COMPARED_TOKENS)
        return max(proposals, key=lambda p: p.steps_saved(compared), default=None)

    def _cheapest_size(self, tokens: int, entries: list[BatchEntry], curve: CostCurve) -> int:
        """A batch that ends in part of a kernel's tile can take longer than the whole tile."""
        if len(entries) > 1 or not self._rewinds:
            return tokens
        whole = next((width for width in _WIDTHS if width >= tokens), tokens)
        return min(tokens, whole, key=curve.seconds)

    def _best_width(
        self, options: list[_Option], entries: list[BatchEntry], curve: CostCurve, room: int
    ) -> int:
        """The number of tokens for each entry that pays best; 0 if drafting does not pay."""
        streams, plain_tokens = len(entries), sum(len(entry.tokens) for entry in entries)
        # Forced text is computed either way, so passes are compared without it.
        step_seconds = min(curve.seconds(streams), curve.seconds(plain_tokens))
        forced_seconds = curve.seconds(plain_tokens) - step_seconds
        # If the next step can draft what this one leaves, the rate of tokens is what counts.
        # If the chance comes only once, the number of steps saved is.
        repeats = any(each.proposal.savings is None for each in options)
        best, best_gain = 0, _REQUIRED_GAIN
        exact = (
            [] if self._stable_shapes else [o.pending + len(o.proposal.acceptance) for o in options]
        )
        for width in sorted({*_WIDTHS, *exact}):
            lengths = [(o.proposal, length) for o in options if (length := o.length(width))]
            drafted = sum(length for _, length in lengths)
            if drafted and self._stable_shapes:
                drafted = sum(max(0, width - len(entry.tokens)) for entry in entries)
            if not 0 < drafted <= room:
                continue
            size = self._cheapest_size(plain_tokens + drafted, entries, curve)
            seconds = curve.seconds(size) - forced_seconds
            if not self._rewinds and width > self._snapshots + 1:
                seconds *= 2 - min(each.acceptance[length - 1] for each, length in lengths)
            seconds += sum(each.seconds_per_token * length for each, length in lengths)
            # Both are measured in plain steps.
            cost = max(1.0, seconds / step_seconds)
            progress = 1 + sum(each.steps_saved(length) for each, length in lengths) / streams
            gain = progress / cost if repeats else 1 + progress - cost
            if gain > best_gain:
                best, best_gain = width, gain
        return best


def _padded(
    drafts: dict[Sequence, list[int]],
    sequences: list[Sequence],
    entries: list[BatchEntry],
    width: int,
) -> dict[Sequence, list[int]]:
    """Fill each entry up to `width`, as far as its reply may go. Any token serves as padding."""
    for sequence, entry in zip(sequences, entries, strict=True):
        length = min(width - len(entry.tokens), sequence.max_length - len(sequence.tokens) - 1)
        if length > 0:
            drafts[sequence] = (drafts.get(sequence, []) + entry.tokens[-1:] * length)[:length]
    return drafts
