"""What the dialects share in reading the parts of a message's content."""

from typing import Annotated, TypeVar

from pydantic import BeforeValidator, FailFast

from app.api.bodies import Body, OrText, TypeName
from app.core.requests import File, Unreadable

T = TypeVar("T")


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


# A list of content parts. A plain string stands for one text part.
Parts = Annotated[list[T], FailFast(), BeforeValidator(_as_parts), OrText()]


class OtherPart(Body):
    """A part that no model here can read, such as audio or video."""

    type: TypeName

    def to_part(self, param: str) -> Unreadable:
        problem = f"has the type '{self.type}', which this server cannot read. Send text or images"
        return Unreadable(self.type, param, problem)


def file_part(data: str | None, name: str, param: str) -> File | Unreadable:
    return not_inline("file", param) if data is None else File(data, name, param)


def not_inline(kind: str, param: str) -> Unreadable:
    problem = "does not hold its content, and only batches read uploads. Send the data itself"
    return Unreadable(kind, param, problem)
