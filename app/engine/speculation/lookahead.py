"""Lets drafters try their guesses against a sequence's grammar."""

from llguidance import LLMatcher

# Past this size, finding a grammar's forced text costs more than it saves.
_LONGEST_LITERAL = 1024


class GrammarLookahead:
    """A second matcher that follows a reply's tokens.

    It is compiled apart from the reply's own. Copies of a matcher share a lexer, so a mere guess
    could use up the reply's limits. This way, a costly guess ends only the lookahead.
    """

    def __init__(self, matcher: LLMatcher, tokens: list[int]) -> None:
        self._matcher = matcher
        # The sequence's own list, which grows.
        self._tokens = tokens
        self._seen = len(tokens)
        self._gave_up = False

    def catch_up(self) -> bool:
        """Take in the tokens that were written since the last call. False once it has given up."""
        unseen, self._seen = self._tokens[self._seen :], len(self._tokens)
        if unseen and not self._gave_up:
            self._matcher.consume_tokens(unseen)
        return not (self._gave_up or self._matcher.is_error())

    def follow(self, tokens: list[int]) -> None:
        """Go on from the end of another list, which holds the same reply after a context shift."""
        self.catch_up()
        self._tokens, self._seen = tokens, len(tokens)

    def allowed_part(self, guess: list[int]) -> list[int]:
        """The guess up to the first token that the grammar is known to forbid."""
        if not (guess and self.catch_up()):
            return guess
        return guess[: self._matcher.validate_tokens(guess)]

    def forced_after(self, guess: list[int]) -> bytes:
        """The text that must follow an allowed guess, whether or not it is whole tokens."""
        matcher = self._matcher
        if guess:
            matcher = matcher.deep_copy()
            matcher.consume_tokens(guess)
        forced = matcher.compute_ff_bytes()
        self._gave_up = len(forced) > _LONGEST_LITERAL
        return b"" if self._gave_up else forced
