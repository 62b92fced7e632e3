"""Holds a reply to a grammar."""

from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from app.core.errors import InvalidRequestError
from app.core.sampling import OVER_LIMIT, Grammar
from app.engine.runner import Logits

# The lexer's fuel is renewed only by a mask, which greedy and forced tokens do without.
# Masks are kept rare, since on an ambiguous pattern one can cost more than all these tokens.
_TOKENS_BETWEEN_MASKS = 256
_TOO_COSTLY = (
    "finding the tokens that it allows takes too much work. "
    "Use fewer alternatives, smaller counts, or parts that can match a text in only one way."
)


def new_matcher(grammar: Grammar, tokenizer: LLTokenizer) -> LLMatcher:
    # The front tries grammars with the default fuel on a small vocabulary, and a real one takes up
    # to five times as much. Verbose errors would quote the reply so far.
    limits = LLParserLimits(
        initial_lexer_fuel=5_000_000, step_lexer_fuel=1_000_000, verbose_errors=False
    )
    return LLMatcher(tokenizer, grammar.source, log_level=0, limits=limits)


class Constraint:
    """One completion's place in its grammar, which llguidance tracks token by token."""

    def __init__(
        self, matcher: LLMatcher, param: str, end_ids: list[int], forced: list[int] | None = None
    ) -> None:
        self._matcher = matcher
        self._param = param
        # End tokens that the matcher does not know. They may come wherever the reply may end.
        self._end_ids = end_ids
        # Known for the first position, so that a request's completions need not each work it out.
        self._forced = forced
        self._forbidden: NDArray[np.bool_] | None = None
        self._unmasked = 0

    @classmethod
    def compile(
        cls, grammar: Grammar, tokenizer: LLTokenizer, end_ids: Iterable[int] = ()
    ) -> "Constraint":
        constraint = cls(new_matcher(grammar, tokenizer), grammar.param, list(end_ids))
        # The first mask builds most of the lexer, and finds grammars that nothing satisfies.
        constraint._matcher.compute_bitmask()
        constraint._forced = constraint.forced_tokens()
        constraint._check()
        return constraint

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._param, self._end_ids, self._forced)

    @property
    def is_complete(self) -> bool:
        """Nothing but an end token may follow."""
        return self._matcher.is_stopped()

    def allows(self, tokens: list[int]) -> bool:
        if any(token in self._end_ids for token in tokens):
            return len(tokens) == 1 and self._matcher.is_accepting()
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def prepare_mask(self) -> NDArray[np.bool_]:
        """Which tokens may not come next. It is kept until one is accepted."""
        if self._forbidden is None:
            self._forbidden = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0
            if self._end_ids:
                self._forbidden[self._end_ids] = not self._matcher.is_accepting()
            self._unmasked = 0
        return self._forbidden

    def mask(self, row: Logits) -> None:
        forbidden = self.prepare_mask()
        self._check()
        np.putmask(row, forbidden[: len(row)], -np.inf)

    def accept(self, token: int) -> None:
        self._forced = self._forbidden = None
        self._matcher.consume_token(token)
        self._unmasked += 1
        if self._unmasked >= _TOKENS_BETWEEN_MASKS and not self.is_complete:
            self._unmasked = 0
            self._matcher.compute_bitmask()
        self._check()

    def forced_tokens(self) -> list[int]:
        forced = self._matcher.compute_ff_tokens() if self._forced is None else self._forced
        if needed := [token for token in self._end_ids if token in forced]:
            raise InvalidRequestError(
                f"'{self._param}' needs the token {needed[0]}, which would end the reply. "
                "Take it out of eos_token_id in the model's generation_config.json.",
                param=self._param,
            )
        return forced

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().split("\n")[0]
            if OVER_LIMIT.search(reason):
                reason = _TOO_COSTLY
            raise InvalidRequestError(
                f"'{self._param}' cannot be enforced: {reason}", param=self._param
            )
