"""Tools that only their vendor can run, such as web search.

Agents send them unasked and break if they are refused, so they are skipped, with a warning.
"""

from collections.abc import Iterable

from pydantic import BaseModel

from app.api.bodies import TypeName
from app.core.caveats import Caveat, Caveats


class HostedTool(BaseModel):
    """A tool that only its vendor can run. It is skipped, and named in `x-skipped-tools`."""

    type: TypeName


def warn_of_skipped(tools: Iterable[object], caveats: Caveats) -> None:
    caveats.add(Caveat.SKIPPED_TOOLS, (tool.type for tool in tools if isinstance(tool, HostedTool)))
