"""Whether any string meets several conditions at once.

If none does, a grammar that allowed one would leave a model with no next token.
"""

from collections.abc import Sequence
from functools import lru_cache

from app.chat.grammar import characters
from app.chat.grammar.lark import UNLIMITED
from app.chat.grammar.patterns import Pattern


def some_string_fits(patterns: Sequence[Pattern], least: int, most: int) -> bool:
    conditions = [each.expression(lambda c: f"/{characters.as_text(c)}/") for each in patterns]
    if (least, most) != (0, UNLIMITED):
        conditions.append(f"/(?s:.){{{least},{most if most < UNLIMITED else ''}}}/")
    return len(conditions) < 2 or _can_start(" & ".join(conditions))


@lru_cache(maxsize=256)
def _can_start(terminal: str) -> bool:
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), f'start: T\nT: "<" ({terminal}) ">"', log_level=0)
    matcher.compute_bitmask()
    # Any other error means that the question was too hard, not that the answer is no.
    return "NoExtension" not in matcher.get_error() and matcher.stop_reason() != "NoExtension"
