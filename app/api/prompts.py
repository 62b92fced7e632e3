"""The forms in which llama-server takes a raw prompt, or a text to embed."""

from typing import Annotated, Literal

from pydantic import Field

from app.api.bodies import Body, TokenId, Unsupported
from app.core.prompt import Prompt, Text, Tokens


class PromptObject(Body):
    """A text as an object."""

    unsupported = {"multimodal_data": Unsupported("Send images in a chat.", harmless=([],))}

    prompt_string: str

    @property
    def text(self) -> str:
        return self.prompt_string


class PlainPart(Body):
    """A piece of text."""

    type: Literal["text"]
    text: str


class PromptContent(Body):
    """A text as a message's content."""

    content: list[PlainPart] = Field(fail_fast=True)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)


_Mixed = Annotated[list[TokenId | str], Field(fail_fast=True, min_length=1)]
_One = str | _Mixed | PromptObject | PromptContent
RawPrompts = _One | Annotated[list[_One], Field(fail_fast=True)]


def to_prompts(given: RawPrompts, param: str) -> list[str | Prompt]:
    """A list with a token id in it is one prompt, and any other list holds several."""
    if isinstance(given, list) and int not in map(type, given):
        return [_to_prompt(each, param) for each in given if not isinstance(each, int)]
    return [_to_prompt(given, param)]  # type: ignore[arg-type]


def _to_prompt(given: _One, param: str) -> str | Prompt:
    if not isinstance(given, list):
        return given if isinstance(given, str) else given.text
    segments: list[Text | Tokens] = []
    for item in given:
        if isinstance(item, str):
            segments.append(Text(item))
        elif segments and isinstance(segments[-1], Tokens):
            segments[-1].ids.append(item)
        else:
            segments.append(Tokens([item]))
    # A prompt that starts with ids has brought its own special tokens.
    starts_with_text = bool(given) and isinstance(given[0], str)
    return Prompt([*segments], add_special=starts_with_text, param=param)
