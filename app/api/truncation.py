"""The fields that let an input to an embedder or a reranker be cut."""

from typing import Literal

from pydantic import AliasChoices, Field

from app.api.bodies import Body
from app.core.jobs import Truncation


class TruncationFields(Body):
    """The truncation options that different clients send, which all become one `Truncation`."""

    truncate: bool | Literal["NONE", "START", "END"] | None = Field(
        None,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="Cut input that is too long. Cohere names the side. Also `truncation`.",
    )
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, lt=2**31, description="Cut input to this many tokens; -1 is the context."
    )
    truncation_side: Literal["left", "right", "Left", "Right"] = Field(
        "right",
        validation_alias=AliasChoices("truncation_side", "truncation_direction"),
        description="The side that is cut off. Also `truncation_direction`.",
    )

    def to_truncation(self) -> Truncation:
        tokens = self.truncate_prompt_tokens or 0
        asked = None if self.truncate is None else self.truncate not in (False, "NONE")
        return Truncation(
            to_fit=True if tokens else asked,
            tokens=tokens if tokens > 0 else None,
            keeps_end=self.truncate == "START" or self.truncation_side.lower() == "left",
        )
