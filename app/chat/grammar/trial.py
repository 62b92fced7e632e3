"""Tries a grammar out on a stand-in vocabulary, to learn what its masks would cost.

llguidance builds its lexer lazily. So a grammar that compiles can still run out of fuel in the
middle of a reply, most often where it must search an intersection for a string that fits.
"""

import random
import re
import string
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Literal

from app.chat.grammar.errors import TOO_COMPLEX
from app.core.sampling import OVER_LIMIT

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Outcome = Literal["fine", "empty", "costly"]

# With these and llguidance's default fuel, what passes also passes on a real vocabulary with the
# engine's fuel. Most of the cost is in the first masks.
_WORDS, _STEPS = 1000, 12
# One step of the lexer takes time and memory in the square of this, and no fuel bounds that.
_MOST_OPTIONAL_PARTS = 4096
_LONGEST_FORCED_TEXT = 2**17
_PART = re.compile(
    r"""(?P<name>\b[A-Z]+_\d+)
    | (?P<optional>[?*] | \{\s*[0,] | "" | (?:\| | \((?:\?\w*:)?)(?=\s*[|)]))
    | \\. | \(\?""",
    re.VERBOSE,
)
_TOKEN_RANGES = re.compile(r"<\[[\d,-]+\]>")
_ALLOWED = 200


def has_unwieldy_terminal(definitions: Iterable[str]) -> bool:
    """Whether one has too many optional parts, with those of the earlier terminals that it uses."""
    counts: Counter[str] = Counter()
    for name, _, body in (line.partition(":") for line in definitions):
        if name.isupper():
            counts[name] = sum(bool(mark) or counts[used] for used, mark in _PART.findall(body))
            if counts[name] > _MOST_OPTIONAL_PARTS:
                return True
    return False


def first_fault(source: str) -> str:
    """Why a grammar's matcher cannot be built or give its first mask, if it cannot."""
    matcher = _matcher(_TOKEN_RANGES.sub("<[1]>", source))
    matcher.compute_bitmask()
    forced, fault = matcher.compute_ff_bytes(), matcher.get_error()
    if "NoExtension" in fault:
        return "no text can match it"
    return TOO_COMPLEX if len(forced) > _LONGEST_FORCED_TEXT or OVER_LIMIT.search(fault) else fault


@lru_cache(maxsize=256)
def try_out(source: str) -> Outcome:
    """Follows a short random path through the grammar of one value."""
    if has_unwieldy_terminal(source.split("\n")):
        return "costly"
    matcher, chance = _matcher(source), random.Random(0)
    for step in range(_STEPS):
        mask = matcher.compute_logit_bias()
        if not step and "NoExtension" in matcher.get_error() + matcher.stop_reason():
            return "empty"
        if matcher.is_stopped():
            break
        token = mask.find(_ALLOWED, chance.randrange(1, _WORDS), _WORDS)
        matcher.consume_token(token if token > 0 else max(0, mask.find(_ALLOWED, 1)))
    return "costly" if matcher.is_error() else "fine"


def _matcher(source: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(_tokenizer(), source, log_level=0, limits=LLParserLimits(verbose_errors=False))


@cache
def _tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_Vocabulary()), slices=[])


class _Vocabulary:
    """Two special tokens, random words and numbers, and last the bytes that a path should shun."""

    eos_token_id, bos_token_id, special_token_ids = 0, None, (0, 1)

    def __init__(self) -> None:
        chance = random.Random(0)
        plain = re.sub(rb'["\\]', b"", string.printable[:95].encode())
        letters = string.ascii_lowercase.encode() * 4 + plain
        words = [bytes(chance.choices(letters, k=chance.randint(2, 16))) for _ in range(_WORDS)]
        words += [b"%03d" % number for number in range(0, 1000, 13)]
        words += [bytes([each]) for each in plain]
        chance.shuffle(words)
        others = (bytes([each]) for each in reversed(range(256)))
        self.tokens = list(dict.fromkeys([b"<end>", b"<marker>", *words, *others]))
        self._ids = {token[0]: n for n, token in enumerate(self.tokens) if len(token) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._ids[each] for each in text]
