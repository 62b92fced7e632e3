"""Prompt lookup: text that began like this before is likely to go on the same way."""

_NGRAM_SIZES = (3, 2, 1)
# Longer matches are no more telling.
MAX_MATCH = 24
_GRADE_OF_MATCH = [0, 0, 1, 2, 3, 3, *[4] * 4, *[5] * (MAX_MATCH - 10), 6]
GRADES = _GRADE_OF_MATCH[-1] + 1


def grade(matched: int) -> int:
    """Matches of about the same length predict about as well."""
    return _GRADE_OF_MATCH[min(matched, MAX_MATCH)]


class PromptLookup:
    """Follows one growing token list, at a constant cost for each token."""

    def __init__(self) -> None:
        # The index of the token that last followed each n-gram.
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self._seen = 0
        # `tokens[cursor]` is the guess for the next token, and `matched` tokens lead up to it.
        self._cursor = 0
        self.matched = 0
        # For each grade: this sequence's guesses, and how many were right.
        self.tries = [0] * GRADES
        self.hits = [0] * GRADES

    def update(self, tokens: list[int]) -> list[tuple[int, bool]]:
        """Catch up with `tokens`. Gives the grade and outcome of each guess, drafted or not."""
        outcomes = []
        while self.matched and self._seen < len(tokens):
            level, hit = grade(self.matched), tokens[self._cursor] == tokens[self._seen]
            outcomes.append((level, hit))
            self.tries[level] += 1
            self.hits[level] += hit
            self._cursor += 1
            self._seen += 1
            self.matched = self.matched + 1 if hit else 0
        self._seen = len(tokens)
        if self.matched < _NGRAM_SIZES[0]:
            self._search(tokens)
        return outcomes

    def guess(self, tokens: list[int], count: int) -> list[int]:
        if not self.matched:
            return []
        guess = tokens[self._cursor : self._cursor + count]
        # A match that runs into the present is a loop, and goes round again.
        guess = (guess * count)[:count] if len(guess) < count else guess
        image = next((index for index, token in enumerate(guess) if token < 0), count)
        return guess[:image]

    def _search(self, tokens: list[int]) -> None:
        end = len(tokens)
        for size in _NGRAM_SIZES:
            first = max(self._indexed, size)
            if first == end - 1:
                self._followers[tuple(tokens[first - size : first])] = first
                continue
            columns = (tokens[first - back : end - back] for back in range(size, 0, -1))
            self._followers.update(
                zip(zip(*columns, strict=False), range(first, end), strict=False)
            )
        self._indexed = end
        for size in _NGRAM_SIZES:
            cursor = self._followers.get(tuple(tokens[-size:]))
            if cursor is not None:
                matched, limit = 0, min(cursor, MAX_MATCH)
                while matched < limit and tokens[cursor - matched - 1] == tokens[-matched - 1]:
                    matched += 1
                self._cursor, self.matched = cursor, matched
                return
