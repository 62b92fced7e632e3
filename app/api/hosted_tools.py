"""Tools that only their vendor can run, such as web search.

Agents send them unasked and break if they are refused, so they are skipped, with a warning.
"""

import functools
import logging
from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, Field

_log = logging.getLogger(__name__)
# Proxies refuse replies with long headers.
_MOST_NAMED = 16


class HostedTool(BaseModel):
    # It goes into a header and the log.
    type: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


def warn_of_skipped(tools: Iterable[object]) -> dict[str, str]:
    """Logs the hosted ones among `tools`, and gives the headers that tell the client."""
    types = sorted({tool.type for tool in tools if isinstance(tool, HostedTool)})
    if not types:
        return {}
    names = ", ".join(types[:_MOST_NAMED])
    _log_once(names)
    return {"x-skipped-tools": names}


@functools.lru_cache(maxsize=64)
def _log_once(names: str) -> None:
    _log.warning("Skipping tools that only their vendor can run: %s", names)
