"""A chat template, and what it can do, which is learnt by rendering small conversations."""

from collections.abc import Mapping
from typing import Any

from app.chat.detection import SAMPLE_CALLS, detect
from app.chat.escaping import Escaper
from app.chat.formats import FORMATS, HERMES, Call, dump
from app.chat.reasoning import format_in_template, format_in_vocabulary
from app.chat.sandbox import RenderError, Template
from app.chat.specials import Specials
from app.core.loading import VocabularyInfo

Turn = dict[str, Any]
GENERIC = "generic"

# A placeholder can repeat a token hundreds of times, and its start is enough to know it by.
_PLACEHOLDER_START = 32
_LONG_ID = "call_0123456789abcdef"
_SHORT_ID = "abcdefgh"
_SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "sample-description",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A key."}},
                "required": ["key"],
            },
        },
    }
    for name, _ in SAMPLE_CALLS
]


class ChatTemplate:
    def __init__(
        self, source: str, vocabulary: VocabularyInfo, time_limit: float, tool_format: str | None
    ) -> None:
        self._template = Template(source, time_limit)
        self._tokens = {
            "bos_token": vocabulary.bos or "",
            "eos_token": vocabulary.eos or "",
            "pad_token": vocabulary.pad or "",
        }
        self.variables = self._template.variables

        self._needs_parts = False
        self._assistant_defaults: Turn = {}
        if not self._shows("user"):
            self._needs_parts = True
        if not self._shows("user", "assistant", "user"):
            self._assistant_defaults = {"reasoning_content": ""}
        self.has_system = self._shows("system", "user")
        self.has_developer = "developer" in source and self._shows("developer", "user")
        self.has_late_system = self._shows("system", "user", "system", "user") and self._shows(
            "system", "system", "user", "assistant", "system", "user"
        )
        self.repeats_roles = self._shows("user", "user", "assistant", "assistant", "user")
        self.image_placeholder = self._find_image_placeholder()

        prompt = self._try([self.turn("user", "sample")], add_generation_prompt=True)
        expected = format_in_template(source + prompt)
        self.expects_reasoning = expected is not None
        self.reasoning = expected or format_in_vocabulary(vocabulary)

        self.needs_short_ids = not self._sample(SAMPLE_CALLS[:1], _LONG_ID)
        self.needs_json_arguments = False
        self.format_name, self.format, self.writes_tools = tool_format or GENERIC, HERMES, False
        if tool_format != GENERIC:
            self._choose_tool_format(tool_format)

        literals = self.format.literals()
        if reasoning := self.reasoning:
            literals += [reasoning.open, reasoning.close, reasoning.answer, reasoning.remark]
        self.specials = Specials(vocabulary, literals)
        # llama.cpp classes some tokens that frame messages, such as <|start|>, as markers.
        framing = (token for token in vocabulary.marker_tokens if token.startswith("<|"))
        placeholder = self.image_placeholder[:_PLACEHOLDER_START]
        self.escaper = Escaper([*vocabulary.control_tokens, *framing, placeholder], source)

    def render(self, turns: list[Turn], variables: Mapping[str, Any]) -> str:
        return self._template.render({**self._tokens, **variables, "messages": turns})

    def turn(self, role: str, text: str, **fields: Any) -> Turn:
        content = [{"type": "text", "text": text}] if self._needs_parts else text
        defaults = self._assistant_defaults if role == "assistant" else {}
        return {"role": role, "content": content, **defaults, **fields}

    def _try(self, turns: list[Turn], **variables: Any) -> str:
        try:
            return self.render(turns, {"add_generation_prompt": False, **variables})
        except RenderError:
            return ""

    def _shows(self, *roles: str) -> bool:
        texts = [f"sample-{index}" for index in range(len(roles))]
        turns = [self.turn(role, text) for role, text in zip(roles, texts, strict=True)]
        rendered = self._try(turns, add_generation_prompt=True)
        return all(text in rendered for text in texts)

    def _find_image_placeholder(self) -> str:
        def rendered(*parts: Turn) -> str:
            return self._try([{"role": "user", "content": list(parts)}])

        image, text = {"type": "image"}, {"type": "text", "text": "sample-text"}
        after_text = rendered(text, image, text).partition("sample-text")[2]
        between = after_text.partition("sample-text")[0].strip()
        # A template that takes only strings prints the list, with its quotes.
        if "'" in between or '"' in between:
            return ""
        # Some wrap each text, and then what lies between two is more than the image.
        stands_alone = between in rendered(image, text) and between in rendered(text, image)
        return between if stands_alone else ""

    def _sample(self, calls: tuple[Call, ...], id_stem: str, *, as_json: bool = False) -> str:
        written = [
            {
                "id": f"{id_stem}{index}",
                "type": "function",
                "function": {"name": name, "arguments": dump(values) if as_json else values},
            }
            for index, (name, values) in enumerate(calls)
        ]
        turns = [self.turn("user", "sample"), self.turn("assistant", "", tool_calls=written)]
        return self._try(turns, tools=_SAMPLE_TOOLS)

    def _choose_tool_format(self, chosen: str | None) -> None:
        question = [self.turn("user", "sample")]
        lists_tools = "sample-description" in self._try(question, tools=_SAMPLE_TOOLS)
        for as_json in (False, True):
            for calls in (SAMPLE_CALLS, SAMPLE_CALLS[:1]):
                rendered = self._sample(calls, _SHORT_ID, as_json=as_json)
                if found := detect(rendered, [chosen] if chosen else FORMATS):
                    self.format_name, self.format = found
                    self.needs_json_arguments = as_json
                    self.writes_tools = lists_tools
                    return
        if chosen:
            self.format, self.writes_tools = FORMATS[chosen], lists_tools
