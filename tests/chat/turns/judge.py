"""The grammar allows the turn that a template writes, lets it end, and the parser reads it."""

import json
import random
from dataclasses import dataclass, replace

from app.chat.chat_model import ChatModel
from app.config.model import ModelSettings
from app.config.settings import Limits
from app.core.loading import ModelInfo
from app.core.requests import ChatRequest, NamedTool, Tool, ToolCall
from app.core.sampling import Stopping
from app.service.jobs import with_end_ids
from tests.chat.support import say, schema
from tests.chat.turns import vocabularies
from tests.chat.turns.author import Author, Turn
from tests.chat.turns.speaker import speak
from tests.llama_source import TEMPLATES


def _record(required, **properties):
    described = {name: {**each, "description": "A value."} for name, each in properties.items()}
    return {"type": "object", "properties": described, "required": required.split()}


_STRING = {"type": "string"}
_TOOLS = (
    Tool("stock", "Counts an item.", _record("item", item=_STRING)),
    Tool(
        "stock_order",
        "Orders an item.",
        _record(
            "note",
            count={"type": "integer"},
            express={"type": "boolean"},
            note={"type": "string", "minLength": 1},
            size={"type": "string", "enum": ["1", "large"]},
            tags={"type": "array", "items": _STRING},
            place=_record("", city=_STRING, floor={"type": "number"}),
            **{"a&b": _STRING},
        ),
    ),
    Tool("ping", "Pings.", _record("")),
)
_SCHEMA = _record("name left", name=_STRING, left={"type": "integer"})

_THOUGHTS = (
    "Easy one.",
    "Okay, the user wants a count.\n\nSo:\n- look it up\n- answer, if x < y && z[0]",
    'Okay. Nothing here needs a <tool_call> or a <spare_1>, nor {"name": "other"}.',
    "Grüße, 東京 🦩. Okay then.",
)
_TEXTS = (
    "Hello.",
    "Paris is the capital.\n\n```cpp\n#include <functional>\n```\nDone: a < b",
    '{"name": "Ada", "left": 7}',
    "[1] See <b>this</b> and <spare_2>.",
    "Grüße aus 東京 🦩!",
    "<html> comes first",
)
_REMARKS = ("Let me look.", "One moment:\n\n1. I will look [it] up.")
_VALUES = (
    "bolt", "7", "two words", "Grüße 🦩", "x < y && y > z", "line one\n  line two", "a, b: {c}",
    "a </parameter> b", "<parameter>x</parameter><parameter>y</parameter>", "<spare_1>",
)  # fmt: skip
# Words of the reasoning and of its markup. The first of them that the answer holds must end it.
_STOPS = ("Okay", "think", "assistant", "final", "\n", "capital", "<")
BUDGET = 3


@dataclass(frozen=True)
class Case:
    turn: Turn
    after_results: bool = False
    thinking: str = "default"
    # None sends no tools.
    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    has_schema: bool = False
    stops: tuple = ()
    temperature: float = 0


def draw(seed):
    """A request, and a turn that answers it rightly."""
    chance = random.Random(seed)
    pick = chance.choice
    choice = pick(["auto", "auto", "auto", "required", "named", "none", None])
    has_schema, is_parallel = chance.random() < 0.3, chance.random() < 0.8
    thinking = pick(["default", "on", "on", "off", "budget"])
    thought = pick(_THOUGHTS) if thinking != "off" and chance.random() < 0.8 else ""
    calls, text, stops = (), "", ()
    if choice in ("required", "named") or (choice == "auto" and chance.random() < 0.5):
        count = pick([1, 2, 3]) if is_parallel and choice != "named" else 1
        calls = tuple(_draw_call(chance) for _ in range(count))
        if choice == "auto" and not has_schema:
            text = pick(["", *_REMARKS])
    elif has_schema:
        text = json.dumps({"name": pick([*_VALUES, "stock"]), "left": 7}, ensure_ascii=False)
    else:
        text = pick(_TEXTS)
    if chance.random() < 0.35:
        # A stop string may cut a call, so beside one only the reasoning holds it.
        stops = ("Okay",) if calls else tuple(chance.sample(_STOPS, 2))
    choice = NamedTool(calls[0][0]) if choice == "named" else choice
    return Case(
        Turn(thought, text, calls),
        after_results=chance.random() < 0.4,
        thinking=thinking,
        tool_choice=choice,
        parallel_tool_calls=is_parallel,
        has_schema=has_schema,
        stops=stops,
        temperature=pick([0, 1]),
    )


def _draw_call(chance):
    value = chance.choice(_VALUES)
    optional = {
        "count": 12,
        "express": True,
        "size": "1",
        "tags": ["a", "b c"],
        "place": {"city": "Oslo", "floor": 1.5},
        "a&b": "c",
    }
    order = [("note", chance.choice(_VALUES[:7])), *chance.sample(list(optional.items()), 2)]
    chance.shuffle(order)
    return chance.choice([("stock", {"item": value}), ("stock_order", dict(order)), ("ping", {})])


def subjects():
    """Each template with each vocabulary that it is judged in."""
    for name, source in TEMPLATES.items():
        yield name, vocabularies.real_name(name) or "stand-in"
        if vocabularies.special_tokens(name, source)[1] and "gemma-4" not in name:
            yield name, "plain tags"
    yield from ((repository, "its own") for repository in vocabularies.HUB_MODELS)


class Judge:
    def __init__(self, name, kind):
        source = TEMPLATES.get(name)
        if kind == "its own":
            self._vocabulary, source = vocabularies.from_hub(name)
        elif kind in ("stand-in", "plain tags"):
            self._vocabulary = vocabularies.stand_in(name, source, has_tags=kind == "stand-in")
        else:
            control, tags = vocabularies.special_tokens(name, source)
            self._vocabulary = vocabularies.real(kind, (*sorted(control), *tags))
        words = self._vocabulary.info()
        facts = {"task": "generate", "architecture": "test", "parameters": 0, "quantization": "F32"}
        sizes = {"context": 4096, "cache_tokens": 4096, "embedding_size": 8}
        info = ModelInfo(**facts, **sizes, vocabulary=words, chat_template=source)
        self._chat = ChatModel(info, ModelSettings(source="test"), Limits())
        self._author = Author(name, source, words.bos, words.eos, words.end_tokens)
        self.reasons = self._author.tags is not None

    def check(self, case):
        """Returns the turn that was judged: as much of the case's as the template could write."""
        request = _request(case)
        prepared = self._chat.prepare(request, {})
        end_ids = self._chat.tool_end_ids if prepared.spec.tools else self._chat.end_ids
        request = with_end_ids(request, end_ids)
        text, turn = self._author.write(
            case.turn,
            prepared.text,
            after_results=case.after_results,
            thinks=case.thinking != "off",
        )
        try:
            spoken = speak(
                self._vocabulary,
                prepared,
                request,
                text,
                thought=turn.thought,
                temperature=case.temperature,
            )
            _compare(case, turn, spoken)
        except Exception as error:
            error.add_note(f"{case}\nThe prompt ends {prepared.text[-60:]!r}\nThe turn is {text!r}")
            raise
        return turn


def _request(case):
    messages = [say("user", "The-question")]
    if case.after_results:
        call = ToolCall("call_1", "stock", '{"item": "nut"}')
        messages += [
            say("assistant", tool_calls=(call,), reasoning="Earlier."),
            say("tool", "The-result", tool_call_id="call_1"),
        ]
    request = ChatRequest(
        messages=tuple(messages),
        enable_thinking={"on": True, "off": False}.get(case.thinking),
        thinking_budget=BUDGET if case.thinking == "budget" else None,
        output_format=schema(_SCHEMA) if case.has_schema else None,
        parallel_tool_calls=case.parallel_tool_calls,
        stopping=Stopping(strings=case.stops, max_tokens=2000),
    )
    if case.tool_choice is None:
        return request
    return replace(request, tools=_TOOLS, tool_choice=case.tool_choice)


def _compare(case, turn, spoken):
    reply = spoken.reply
    cut = min((turn.text.index(stop) for stop in case.stops if stop in turn.text), default=None)
    # A template may put a line break before its end token.
    assert reply.content.rstrip() == turn.text[:cut].rstrip(), f"The content is {reply.content!r}"
    if cut is not None:
        assert spoken.stop == "stop_string"
    calls = tuple((name, json.loads(arguments)) for name, arguments in reply.calls)
    assert calls == turn.calls, f"The calls are {calls}"
    if case.thinking == "budget":
        assert turn.thought.startswith(reply.reasoning), f"The reasoning is {reply.reasoning!r}"
        assert len(reply.reasoning.split()) <= BUDGET + 1, f"Too long: {reply.reasoning!r}"
    else:
        assert reply.reasoning == turn.thought, f"The reasoning is {reply.reasoning!r}"
