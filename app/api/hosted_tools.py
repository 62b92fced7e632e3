"""Tools that only their vendor can run, such as web search.

Agents send them unasked and break if they are refused, so they are skipped, with a warning.
"""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, Field

from app.core.caveats import Caveat, Caveats


class HostedTool(BaseModel):
    # It goes into a header and the log.
    type: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


def warn_of_skipped(tools: Iterable[object], caveats: Caveats) -> None:
    caveats.add(Caveat.SKIPPED_TOOLS, (tool.type for tool in tools if isinstance(tool, HostedTool)))
