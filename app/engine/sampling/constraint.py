"""Holds a reply to a grammar."""

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from app.core.errors import InvalidRequestError
from app.core.sampling import Grammar
from app.engine.runner import Logits

# The lexer's fuel is renewed only by a mask, which greedy and forced tokens do without.
# Masks are kept rare, since on an ambiguous pattern one can cost more than all these tokens.
_TOKENS_BETWEEN_MASKS = 256


def new_matcher(grammar: Grammar, tokenizer: LLTokenizer) -> LLMatcher:
    # Verbose errors would quote the reply so far.
    limits = LLParserLimits(verbose_errors=False)
    return LLMatcher(tokenizer, grammar.source, log_level=0, limits=limits)


class Constraint:
    """One completion's place in its grammar, which llguidance tracks token by token."""

    def __init__(self, matcher: LLMatcher, param: str, forced: list[int] | None = None) -> None:
        self._matcher = matcher
        self._param = param
        # Known for the first position, so that a request's completions need not each work it out.
        self._forced = forced
        self._forbidden: NDArray[np.bool_] | None = None
        self._unmasked = 0

    @classmethod
    def compile(cls, grammar: Grammar, tokenizer: LLTokenizer) -> "Constraint":
        constraint = cls(new_matcher(grammar, tokenizer), grammar.param)
        # The first mask builds most of the lexer, and finds grammars that nothing satisfies.
        constraint._matcher.compute_bitmask()
        constraint._forced = constraint.forced_tokens()
        constraint._check()
        return constraint

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._param, self._forced)

    @property
    def is_complete(self) -> bool:
        """Nothing but an end token may follow."""
        return self._matcher.is_stopped()

    def allows(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def prepare_mask(self) -> NDArray[np.bool_]:
        """Which tokens may not come next. It is kept until one is accepted."""
        if self._forbidden is None:
            self._forbidden = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0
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
        return self._matcher.compute_ff_tokens() if self._forced is None else self._forced

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().split("\n")[0]
            raise InvalidRequestError(
                f"'{self._param}' cannot be enforced: {reason}", param=self._param
            )
