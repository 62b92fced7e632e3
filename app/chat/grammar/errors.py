"""The ways in which building a grammar fails."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from app.core.errors import InvalidRequestError

TOO_COMPLEX = "it is too complex. Use fewer properties, patterns or nested references."
TOO_COSTLY = "finding the tokens that it allows would take too much work"
CPU_SECONDS = 5


class GrammarError(Exception):
    """A constraint cannot be enforced. The message says which part, and why."""


class Deadline:
    """Bounds a thread's work on one grammar, since a short schema can expand without limit."""

    def __init__(self) -> None:
        self._end = time.thread_time() + CPU_SECONDS

    def check(self) -> None:
        if time.thread_time() > self._end:
            raise GrammarError(TOO_COMPLEX)


@contextmanager
def bounded_nesting() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise GrammarError(TOO_COMPLEX) from None


def cannot_enforce(subject: str, error: GrammarError, param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{subject} cannot be enforced: {error}", param=param)
