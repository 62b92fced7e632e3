"""Values as people type them, and the base of every section."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ByteSize, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


Size = ByteSize
Seconds = Annotated[float, Field(ge=0)]
UserPath = Path
