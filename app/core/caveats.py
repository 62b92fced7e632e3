"""Tells the client and the log about parts of a request that are passed over, not refused."""

import functools
import logging
from collections.abc import Iterable
from enum import Enum
from urllib.parse import quote

_log = logging.getLogger(__name__)
# Proxies refuse replies with long headers.
_MOST_NAMED = 16
_LONGEST_NAME = 64
_LONGEST_REASON = 400


class Caveat(Enum):
    """A kind of warning: its response header, and the log message that precedes the same names."""

    SKIPPED_TOOLS = "x-skipped-tools", "Skipping tools that only their vendor can run"
    RELAXED_KEYWORDS = "x-relaxed-keywords", "These schema keywords are not enforced"
    UNENFORCED_GRAMMARS = "x-unenforced-grammars", "This tool's Lark grammar is shown, not enforced"
    REPLACED_PARTS = "x-replaced-parts", "The model sees notes in place of parts of these kinds"
    SKIPPED_HISTORY = "x-skipped-history", "Skipping history that only another server can read"
    SKIPPED_OPTIONS = "x-skipped-options", "Skipping options that only the operator can set"
    TRUNCATED = "x-truncated", "These parts of a request were truncated to fit"

    def __init__(self, header: str, problem: str) -> None:
        self.header = header
        self.problem = problem


class Caveats:
    """One request's warnings. Any layer may add one, and they go out as response headers."""

    def __init__(self) -> None:
        self._names: dict[Caveat, set[str]] = {}

    def add(self, caveat: Caveat, names: Iterable[str], reason: str = "") -> None:
        """The reason goes only to the log."""
        if added := set(names):
            self._names.setdefault(caveat, set()).update(added)
            # Quoted, since it can repeat the client's text.
            why = f" ({reason[:_LONGEST_REASON]!r})" if reason else ""
            _log_once(caveat.problem, _listed(added) + why)

    def __contains__(self, caveat: Caveat) -> bool:
        return caveat in self._names

    def headers(self) -> dict[str, str]:
        return {caveat.header: _listed(names) for caveat, names in self._names.items()}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(quote(name, "/$[]")[:_LONGEST_NAME] for name in sorted(names)[:_MOST_NAMED])


@functools.lru_cache(maxsize=64)
def _log_once(problem: str, names: str) -> None:
    _log.warning("%s: %s", problem, names)
