"""Has a chat template write a turn or a prompt, with plain Jinja and none of Corral's code."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from itertools import product, takewhile
from operator import eq

import jinja2

# The tags round reasoning. A template has the first pair whose sign it holds.
_REASONING = {
    "<|channel|>analysis": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    "to=self": (" to=self<|message|>", "<|eom|><|start|>assistant"),
    "assistant<|think|>": ("<|think|>", "<|end|><|begin|>assistant"),
    "<|content_thinking|>": ("<|content_thinking|>", "<|end_message|><|message_model|>"),
    "<|sep|>": ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    "<|channel>": ("<|channel>thought", "<channel|>"),
    "[THINK]": ("[THINK]", "[/THINK]"),
    "<seed:think>": ("<seed:think>", "</seed:think>"),
    "<ifm|think>": ("<ifm|think>", "</ifm|think>"),
    ":opensource": ("<think:opensource>", "</think:opensource>"),
    "<mm:think>": ("<mm:think>", "</mm:think>"),
    "<|inner_prefix|>": ("<|inner_prefix|>", "<|inner_suffix|>"),
    "<|START_THINKING|>": ("<|START_THINKING|>", "<|END_THINKING|>"),
    "FINAL RESPONSE": ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    "think>": ("<think>", "</think>"),
}
QUESTION, _RESULT, CALL_ID = "The-question", "The-result", "abcdefgh0"
# By a part of their names, the templates that have no place for these. Corral writes its own text.
_TAKES_NO_TOOLS = ("SmolLM3", "R1-Distill", "DeepSeek-V3.1", "gemma-2", "rwkv", "Phi-3.5")
# Command R+'s fails on a parameter that is an object.
_LISTS_NO_TOOLS = (*_TAKES_NO_TOOLS, "command-r-plus")
_WRITES_NO_CALLS = (*_TAKES_NO_TOOLS, "LFM2-8B", "LFM2.5-Instruct", "granite-3.3")
_TAKES_NO_SYSTEM = ("gemma-2",)
# These take only ids of nine characters, so they are given a hash of the client's.
_HASHED_IDS = ("Mistral-Small", "Mistral-Nemo")
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "F.", "parameters": _PARAMETERS},
}


@dataclass(frozen=True)
class Turn:
    thought: str = ""
    text: str = ""
    # Pairs of a name and arguments.
    calls: tuple = ()
    role: str = "assistant"


class Author:
    def __init__(self, name, source, bos, eos, end_tokens):
        self._name, self._ends = name, end_tokens
        self._tokens = {"bos_token": bos or "", "eos_token": eos}
        self._template = _compile(source)
        self.tags = next((tags for sign, tags in _REASONING.items() if sign in source), None)

    def write(self, turn, prompt, *, after_results, thinks):
        """What a model writes after `prompt`, and what that holds of `turn`.

        A template may have no way to write text beside a call, or a second call.
        """
        self._thinks = thinks
        # R1's templates lose their place after a result.
        body, turn = self._body(turn, after_results and "r1" not in self._name.lower())
        if self.tags is None:
            return _without(_trailing_space(prompt), body), replace(turn, thought="")
        opening, closing = self.tags
        reasoning, answer = self._split(body, turn.thought)
        # Where that tag starts every message, it closes reasoning only after the opening one.
        closed = re.escape(opening * self._starts_messages + closing)
        if match := re.search(rf"(?:{closed}(\s*)|(<\|open\|>response<\|sep\|>))\Z", prompt):
            return _without(match[1] or "", answer.removeprefix(match[2] or "")), replace(
                turn, thought=""
            )
        is_open = prompt.rstrip().endswith(opening)
        if turn.thought not in reasoning or (is_open and not reasoning):
            # The template drops reasoning from the history, so these are the usual line breaks.
            gap = "" if self._starts_messages else "\n"
            reasoning = opening + gap + turn.thought + gap + closing
            answer = gap + (answer.lstrip() if gap else answer)
        if is_open:
            reasoning = reasoning.rpartition(opening)[2]
        return _without(_trailing_space(prompt), reasoning + answer if reasoning else body), turn

    def prompts(self, history, tools, thinks):
        """The prompt for a whole conversation, with arguments as objects and as JSON text.

        There is none if the template has no place for a part of it.
        """
        lacks = (
            *(_LISTS_NO_TOOLS if tools else ()),
            *(_WRITES_NO_CALLS if any(turn.calls for turn in history) else ()),
            *(_TAKES_NO_SYSTEM if history[0].role == "system" else ()),
        )
        if self._is_among(lacks) or any(self._is_read_otherwise(turn.text) for turn in history):
            return []
        variables = {"add_generation_prompt": True, **self._tokens}
        if tools:
            variables["tools"] = tools
        if thinks is not None:
            variables |= {"enable_thinking": thinks, "thinking": thinks}
        if thinks and "Hy3" in self._name:
            variables["reasoning_effort"] = "high"
        if thinks is False and "Inkling" in self._name:
            variables["reasoning_effort"] = "none"
        prompts, refusal = [], None
        for as_json in (False, True):
            messages = [self._sent(turn, as_json) for turn in history]
            try:
                prompts.append(self._template.render(messages=messages, **variables))
            except (jinja2.TemplateError, TypeError) as error:
                refusal = error
        # A stop string can leave a reply empty, and Ministral's template has no place for that.
        has_empty = any(t.role == "assistant" and not (t.text or t.calls) for t in history)
        assert prompts or has_empty, f"The template refuses the conversation: {refusal}"
        return prompts

    def _is_read_otherwise(self, text):
        """Corral keeps a client's markup as text, unless it is reasoning that opens a reply."""
        if not self.tags or self.tags[1] not in text:
            return False
        # Apriel's template also trims the answer that it takes out.
        is_trimmed = "Apriel" in self._name and text != text.rstrip()
        return self._starts_messages or is_trimmed or not text.startswith(self.tags[0])

    def _sent(self, turn, as_json):
        call_id = CALL_ID
        if self._is_among(_HASHED_IDS):
            call_id = hashlib.sha256(call_id.encode()).hexdigest()[:9]
        if turn.role != "assistant":
            result = {"tool_call_id": call_id, "name": "stock"} if turn.role == "tool" else {}
            return {"role": turn.role, "content": turn.text, **result}
        message = _message(turn, as_json)
        for call in message.get("tool_calls", ()):
            call["id"] = call_id
        # K2's template insists on the field.
        if not turn.thought and "K2-Horizon" not in self._name:
            del message["reasoning_content"]
        return message

    def _is_among(self, names):
        return any(part in self._name for part in names)

    def _split(self, body, thought):
        """The reasoning with its tags, if the template wrote any, and what follows it."""
        opening, closing = self.tags
        head, found, answer = body.partition(closing)
        if found and head.replace(opening, "").strip() in ("", thought):
            return head + closing, answer
        return "", body.lstrip("\n")

    @property
    def _starts_messages(self):
        return self.tags[1].endswith(("assistant", "<|message_model|>"))

    def _body(self, turn, after_results):
        """The turn from its role's header to its end token, and what it holds of `turn`."""
        if not turn.calls:
            return self._rendered(turn, after_results, as_json=False), turn
        counts = dict.fromkeys([len(turn.calls), 1])
        for count, text, as_json in product(counts, (turn.text, "", None), (False, True)):
            tried = replace(turn, text=text, calls=turn.calls[:count])
            with suppress(jinja2.TemplateError, TypeError):
                body = self._rendered(tried, after_results, as_json=as_json)
                answer = body.rpartition(self.tags[1])[2] if self.tags else body
                if self.tags and self._starts_messages:
                    answer = re.sub(f"(?s){'.*?'.join(map(re.escape, self.tags))}", "", body)
                has_calls = len(re.findall("|".join(dict(tried.calls)), answer)) >= count
                is_quoted = '"{' in body and '\\"' in body and as_json
                if has_calls and (text or "") in answer and not is_quoted:
                    return body, replace(tried, text=text or "")
        return turn.text + "\n" * bool(turn.text) + self._as_asked(turn.calls), turn

    def _as_asked(self, calls):
        """For a template that writes no calls: the form that its model's prompt asks for."""
        objects = [_dump({"name": name, "arguments": values}) for name, values in calls]
        if "granite-3.3" in self._name:
            return f"<|tool_call|>[{', '.join(objects)}]"
        if "LFM2" in self._name:
            listed = (", ".join(f"{k}={v!r}" for k, v in values.items()) for _, values in calls)
            written = (f"{name}({each})" for (name, _), each in zip(calls, listed, strict=True))
            return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"
        return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)

    def _rendered(self, turn, after_results, *, as_json):
        history = [{"role": "user", "content": QUESTION}]
        if after_results:
            for json_before in (False, True):
                loop = [
                    _message(Turn(calls=(("earlier", {"key": "value"}),)), json_before),
                    {"role": "tool", "tool_call_id": CALL_ID, "content": _RESULT},
                ]
                with suppress(jinja2.TemplateError, TypeError):
                    if _RESULT in self._render(history + loop, prompt=True):
                        history += loop
                        break
        last = history[-1]["content"]
        header = self._render(history, prompt=True).rpartition(last)[2]
        whole = self._render([*history, _message(turn, as_json)]).partition(last)[2]
        if self.tags:
            header = header.partition(self.tags[0])[0]
            if self._starts_messages and self.tags[1].startswith(header.strip()):
                header = self.tags[1]
        # Some templates put instructions before the header, but only when they ask for a turn.
        header = header.rstrip()
        starts = (match.start() for match in re.finditer(r"\A|<|\Z", header))
        ending = next(header[n:] for n in starts if header[n:] in whole)
        ending = ending or common_start(header, whole).partition("<")[0]
        body = whole[whole.index(ending) + len(ending) :]
        # Command R's template ends no turn that has calls, and just starts the next.
        ends = [body.index(end) for end in (*self._ends, "<|START_OF_TURN_TOKEN|>") if end in body]
        body = body[: min(ends, default=None)]
        # One template opens the reasoning in every last turn, and never closes it.
        is_dangling = self.tags and self.tags[1] not in body
        return body.replace(self.tags[0] + "\n", "") if is_dangling else body

    def _render(self, messages, *, prompt=False):
        switches = {"enable_thinking": self._thinks, "thinking": self._thinks}
        if "Hy3" in self._name:
            switches["reasoning_effort"] = "high"
        return self._template.render(
            messages=messages,
            tools=[_TOOL],
            add_generation_prompt=prompt,
            **self._tokens,
            **switches,
        )


def _message(turn, as_json):
    message = {"role": "assistant", "content": turn.text, "reasoning_content": turn.thought}
    if turn.thought:
        message |= {"reasoning": turn.thought, "thinking": turn.thought}
    if turn.calls:
        message["tool_calls"] = [
            {
                "id": f"abcdefgh{index}",
                "type": "function",
                "function": {"name": name, "arguments": _dump(values) if as_json else values},
            }
            for index, (name, values) in enumerate(turn.calls)
        ]
    return message


def common_start(first, second):
    return first[: sum(takewhile(bool, map(eq, first, second)))]


def _trailing_space(text):
    return text[len(text.rstrip()) :]


def _without(space, text):
    """`text` without as much of its leading whitespace as the prompt already has."""
    return text[len(common_start(space, text)) :]


def _dump(value, ensure_ascii=False, **options):
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


@lru_cache(maxsize=1)
def _compile(source):
    # This tag only marks text for training. A condition in its place trims the same whitespace.
    source = re.sub(r"({%-?\s*)generation\b", r"\1if true", source)
    return _ENVIRONMENT.from_string(re.sub(r"({%-?\s*)endgeneration\b", r"\1endif", source))


def _today(pattern):
    return datetime.now().strftime(pattern)


def _raise(message):
    raise jinja2.TemplateError(message)


_ENVIRONMENT = jinja2.Environment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", "jinja2.ext.do"]
)
_ENVIRONMENT.globals |= {"raise_exception": _raise, "strftime_now": _today}
_ENVIRONMENT.filters |= {"tojson": _dump, "from_json": json.loads}
