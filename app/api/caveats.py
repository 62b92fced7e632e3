"""Tells the client and the log about parts of a request that are passed over, not refused."""

import functools
import logging
from collections.abc import Iterable
from urllib.parse import quote

_log = logging.getLogger(__name__)
# Proxies refuse replies with long headers.
_MOST_NAMED = 16
_LONGEST_NAME = 64


def warn(header: str, problem: str, names: Iterable[str]) -> dict[str, str]:
    """Logs the problem if it has any names, and gives the headers that list them."""
    listed = ", ".join(quote(name)[:_LONGEST_NAME] for name in sorted(set(names))[:_MOST_NAMED])
    if not listed:
        return {}
    _log_once(problem, listed)
    return {header: listed}


@functools.lru_cache(maxsize=64)
def _log_once(problem: str, names: str) -> None:
    _log.warning("%s: %s", problem, names)
