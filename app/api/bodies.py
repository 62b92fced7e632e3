"""What all request bodies share: their base class, common field types and content parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    FailFast,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    Tag,
    model_validator,
)
from pydantic_core import CoreSchema

from app.core.errors import InvalidRequestError
from app.core.requests import File, Part, Unreadable

T = TypeVar("T")

Count = Annotated[int, Field(ge=0, lt=2**31)]
TokenLimit = Annotated[int, Field(ge=-1)]
TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
# Without fail_fast, each wrong item of a huge list would cost an error object.
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Inputs = str | Strings | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]
# A type's name is restricted, because it may go into a header, the log or a prompt.
TypeName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
# PHP and Lua write an empty object as [].
Parameters = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value == [] else value)]


@dataclass(frozen=True, slots=True)
class Unsupported:
    """A known parameter that is refused, unless its value asks for nothing."""

    hint: str = "Leave it out."
    harmless: tuple[Any, ...] = ()


class Body(BaseModel):
    """The base of all request bodies. It treats null as unset, and refuses `unsupported` fields."""

    # Clients send fields meant for other servers, and null for whatever they leave unset.
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    unsupported: ClassVar[Mapping[str, Unsupported]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name, rule in cls.unsupported.items():
            if name in given and given[name] not in rule.harmless:
                raise InvalidRequestError(
                    f"'{name}' is not supported. {rule.hint}",
                    param=name,
                    code="unsupported_parameter",
                )
        return given


class ByType:
    """Annotates a union of bodies, to choose among them by their `type`.

    The one member whose `type` is no literal takes every value that the others do not name.
    """

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        types = {kind: get_args(kind.model_fields["type"].annotation) for kind in get_args(union)}
        tags = {name: kind.__name__ for kind, names in types.items() for name in names}
        (other,) = (kind.__name__ for kind, names in types.items() if not names)

        def choose(value: Any) -> Any:
            name = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
            return tags.get(name, other) if isinstance(name, str) else other

        tagged = reduce(or_, (Annotated[kind, Tag(kind.__name__)] for kind in types))
        return handler.generate_schema(Annotated[tagged, Discriminator(choose)])


def token_limit(tokens: int | None) -> int | None:
    """Clients say "no limit" with -1, or with a number that is too large for the worker."""
    return None if tokens is None or tokens < 0 else min(tokens, 2**31 - 1)


class OrText:
    """Says in the OpenAPI document that a field's validator takes a plain string too."""

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return {"anyOf": [{"type": "string"}, handler(schema)]}


def example(**fields: Any) -> ConfigDict:
    """The body that the interactive docs offer, in place of one with every field."""
    return ConfigDict(json_schema_extra={"examples": [fields]})


def as_batch(inputs: Inputs) -> list[str | list[int]]:
    """Returns a list of inputs, given one text, one token array, or a list of either."""
    items: Any = inputs
    is_single = isinstance(items, str) or (items and isinstance(items[0], int))
    return [items] if is_single else list(items)


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


# A list of content parts. A plain string stands for one text part.
Parts = Annotated[list[T], FailFast(), BeforeValidator(_as_parts), OrText()]


class TextPart(Body):
    """Plain text."""

    type: Literal["text", "input_text", "output_text"]
    text: str

    def to_part(self, param: str) -> Part:
        return self.text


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
