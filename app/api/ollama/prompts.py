"""What `/api/generate` has in place of messages: its `context`, and its Go `template`."""

import json
import re
import struct
from collections.abc import Sequence

import msgspec

from app.core.errors import InvalidRequestError, TooLargeError

# A prompt and its response.
Turn = tuple[str, str]

# Four printable characters make a larger number than this, and no vocabulary does.
_MOST_TOKENS = 2**24
_LONGEST_FILLED = 2**24
_ACTION = re.compile(r"\{\{(-\s)?([^{}]*?)(\s-)?\}\}")
_VARIABLES = (".System", ".Prompt", ".Suffix", ".Response")


class Context(msgspec.Struct, array_like=True):
    """A conversation, which the client holds as numbers.

    They are its text and not its tokens, so that the next turn goes through the chat template like
    any other chat: the system prompt comes once, and old turns can be dropped to fit.
    """

    system: str = ""
    turns: list[Turn] = []

    def pack(self) -> list[int]:
        """Four characters of ASCII to a number, which then fits the int32 of any client."""
        data = json.dumps([self.system, self.turns]).encode()
        data += b" " * (-len(data) % 4)
        return list(struct.unpack(f">{len(data) // 4}i", data))

    @staticmethod
    def unpack(numbers: Sequence[int]) -> "Context":
        try:
            data = struct.pack(f">{len(numbers)}i", *numbers)
            return msgspec.json.decode(data, type=Context) if numbers else Context()
        except (msgspec.DecodeError, RecursionError):
            raise InvalidRequestError(
                "'context' is damaged. Send all of the last reply's, or none.", param="context"
            ) from None


def is_tokens(context: Sequence[int]) -> bool:
    """Whether it is a context that Ollama itself gave."""
    return bool(context) and context[0] < _MOST_TOKENS


def fill(template: str, earlier: Context, prompt: str, suffix: str) -> str:
    """The raw prompt: the template once for each turn, with the system prompt in the first."""
    text = sum(
        len(each) for turn in (*earlier.turns, (earlier.system, prompt, suffix)) for each in turn
    )
    if len(earlier.turns) * len(template) + template.count("{{") * text > _LONGEST_FILLED:
        raise TooLargeError("'template' is too large once filled in. Send less.", param="template")
    turns = [*((old, "", response) for old, response in earlier.turns), (prompt, suffix, None)]
    return "".join(
        _render(template, "" if index else earlier.system, *turn)
        for index, turn in enumerate(turns)
    )


def _render(template: str, system: str, prompt: str, suffix: str, response: str | None) -> str:
    """Fills in a Go template. With no response, it ends where the response would start."""
    values = dict(zip(_VARIABLES, (system, prompt, suffix, response), strict=True))
    written: list[str] = []
    # Whether each open `if` is in the branch that is taken.
    branches: list[bool] = []
    for text, action in _steps(template):
        if all(branches):
            written.append(text)
        match action.split():
            case ["if", name] if name in values:
                branches.append(bool(values[name]))
            case ["else"] if branches:
                branches[-1] = not branches[-1]
            case ["end"] if branches:
                branches.pop()
            case [name] if name in values:
                if name == ".Response" and response is None and all(branches):
                    return "".join(written)
                written.append((values[name] or "") * all(branches))
            case words if words and not words[0].startswith("/*"):
                raise _unsupported()
    if branches:
        raise _unsupported()
    return "".join(written) + ("" if ".Response" in template else response or "")


def _steps(template: str) -> list[tuple[str, str]]:
    """Each action with the text before it. A dash beside a brace trims the space on that side."""
    parts = _ACTION.split(template)
    texts, dashes_before, actions, dashes_after = (parts[start::4] for start in range(4))
    if any("{{" in text for text in texts):
        raise _unsupported()
    for index in range(len(actions)):
        if dashes_before[index]:
            texts[index] = texts[index].rstrip()
        if dashes_after[index]:
            texts[index + 1] = texts[index + 1].lstrip()
    return list(zip(texts, [*actions, ""], strict=True))


def _unsupported() -> InvalidRequestError:
    return InvalidRequestError(
        f"'template' may use only {', '.join(_VARIABLES)}, and 'if', 'else' and 'end' on those. "
        "Fill it in yourself, and send that with 'raw'.",
        param="template",
        code="unsupported_parameter",
    )
