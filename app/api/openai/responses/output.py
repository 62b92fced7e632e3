"""The kinds of item in a response's `output`, and the stream events of each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic_core import from_json

from app.api.delivery import Json
from app.api.openai.responses.tools import DeclaredTool


class OutputItem(ABC):
    """An item that is being generated. `opening`, `add` and `closing` return its stream events."""

    id_prefix: ClassVar[str]

    def __init__(self) -> None:
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def fields(self) -> Json:
        """The item as its events so far have built it."""

    def opening(self) -> list[Json]:
        return []

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return []

    @abstractmethod
    def closing(self) -> list[Json]: ...


class _Prose(OutputItem):
    """An item that streams one part of text."""

    part_type: ClassVar[str]
    # The names of the part's events, of its text's events, and of the field that numbers it.
    part_event: ClassVar[str] = "content_part"
    text_event: ClassVar[str]
    index_field: ClassVar[str] = "content_index"

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.text}

    def _content(self) -> list[Json]:
        return [self._part()] if self._pieces else []

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", self.index_field: 0, **fields}

    def opening(self) -> list[Json]:
        return [self._event(f"{self.part_event}.added", part=self._part())]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event(f"{self.text_event}.delta", delta=text)]

    def closing(self) -> list[Json]:
        return [
            self._event(f"{self.text_event}.done", text=self.text),
            self._event(f"{self.part_event}.done", part=self._part()),
        ]


class Reasoning(_Prose):
    """The model's reasoning."""

    id_prefix = "rs"
    part_type = text_event = "reasoning_text"

    def fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class SummarizedReasoning(_Prose):
    """Reasoning that is its own summary. Only that is streamed, or a client could show both."""

    id_prefix = "rs"
    part_type = "summary_text"
    part_event = "reasoning_summary_part"
    text_event = "reasoning_summary_text"
    index_field = "summary_index"

    def fields(self) -> Json:
        summary = self._content()
        content = [part | {"type": "reasoning_text"} for part in summary]
        return {"type": "reasoning", "summary": summary, "content": content}


class Answer(_Prose):
    """The assistant's message, with its log-probabilities."""

    id_prefix = "msg"
    part_type = text_event = "output_text"

    def __init__(self) -> None:
        super().__init__()
        self._logprobs: list[object] = []

    def fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}

    def _part(self) -> Json:
        return {**super()._part(), "annotations": [], "logprobs": list(self._logprobs)}

    def add(self, text: str, logprobs: Sequence[object] = ()) -> list[Json]:
        self._logprobs += logprobs
        (delta,) = super().add(text)
        return [{**delta, "logprobs": logprobs}]

    def closing(self) -> list[Json]:
        text_done, part_done = super().closing()
        return [{**text_done, "logprobs": self._logprobs}, part_done]


class _Call(OutputItem):
    def __init__(self, call_id: str, tool: DeclaredTool) -> None:
        super().__init__()
        self._identity = {"call_id": call_id, "name": tool.name}
        if tool.namespace:
            self._identity["namespace"] = tool.namespace


class FunctionCall(_Call):
    """A call whose JSON arguments are streamed as they arrive."""

    id_prefix = "fc"

    def fields(self) -> Json:
        return {"type": "function_call", **self._identity, "arguments": self.text}

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [{"type": "response.function_call_arguments.delta", "delta": text}]

    def closing(self) -> list[Json]:
        done = {"name": self._identity["name"], "arguments": self.text}
        return [{"type": "response.function_call_arguments.done", **done}]


class CustomCall(_Call):
    """A call to a free-text tool.

    The model writes {"input": TEXT}. TEXT is sent in one delta, once all of it can be unescaped.
    """

    id_prefix = "ctc"
    _sent = ""

    def fields(self) -> Json:
        return {"type": "custom_tool_call", **self._identity, "input": self._sent}

    def closing(self) -> list[Json]:
        self._sent = self._input()
        return [
            {"type": "response.custom_tool_call_input.delta", "delta": self._sent},
            {"type": "response.custom_tool_call_input.done", "input": self._sent},
        ]

    def _input(self) -> str:
        try:
            text = from_json(self.text, allow_partial="trailing-strings")["input"]
        except (ValueError, KeyError, TypeError):
            return self.text
        return text if isinstance(text, str) else self.text
