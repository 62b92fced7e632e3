"""What all request bodies share: their base class and common field types."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from app.core.errors import InvalidRequestError

Count = Annotated[int, Field(ge=0, lt=2**31)]
TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
# Without fail_fast, each wrong item of a huge list would cost an error object.
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Inputs = str | Strings | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]
# PHP and Lua write an empty object as [].
Parameters = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value == [] else value)]


@dataclass(frozen=True, slots=True)
class Unsupported:
    """A known parameter that is refused, unless its value asks for nothing."""

    hint: str = "Leave it out."
    harmless: tuple[Any, ...] = ()


class Body(BaseModel):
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


def example(**fields: Any) -> ConfigDict:
    """The body that the interactive docs offer, in place of one with every field."""
    return ConfigDict(json_schema_extra={"examples": [fields]})


def as_batch(inputs: Inputs) -> list[str | list[int]]:
    """One text, one token array, or a list of either, as a list."""
    items: Any = inputs
    is_single = isinstance(items, str) or (items and isinstance(items[0], int))
    return [items] if is_single else list(items)
