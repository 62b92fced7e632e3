"""The grammar allows the turn that a template writes, lets it end, and the parser reads it.

What is then prefilled ahead is the start of the client's next prompt, up to the user's message.
"""

import asyncio
import json
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import Mock

from app.chat.chat_model import ChatModel
from app.config.model import ModelSettings
from app.config.settings import Limits
from app.core.caller import Caller
from app.core.jobs import Generate
from app.core.loading import ModelInfo
from app.core.requests import ChatRequest, NamedTool, Tool, ToolCall
from app.core.sampling import Stopping
from app.service.ahead import NextTurn
from app.service.choices import ChatProcessor
from app.service.jobs import with_end_ids
from tests.chat.support import collect, say, schema
from tests.chat.turns import client, vocabularies
from tests.chat.turns.author import CALL_ID, Author, Turn, common_start
from tests.chat.turns.speaker import speak
from tests.llama_source import TEMPLATES


def _record(required, **properties):
    described = {name: {**each, "description": "A value."} for name, each in properties.items()}
    return {"type": "object", "properties": described, "required": required.split()}


_STRING = {"type": "string"}
# In a union, it can take the start of another type's JSON.
_SHORT_STRING = {"type": "string", "minLength": 3, "maxLength": 8}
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
            bins={
                "anyOf": [_SHORT_STRING, {"type": "integer"}, {"type": "array", "items": _STRING}]
            },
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
_FOLLOW_UPS = ("Order more.", "12 more?", "<b>Danke</b> 🦩", "And:\n\n- the rest")
_DELIVERIES = {
    "apart": {},
    "hidden": {"include_reasoning": False},
    "inline": {"reasoning_place": "content"},
}
# The start of a reply that the client wrote itself.
_OPENING = "Well:"
_OPENINGS = {"text": Turn(text=_OPENING), "thought": Turn(_OPENING), "empty": Turn()}
# The most between a reply and the user's words, where a stand-in vocabulary spells out the markup.
_MARKUP_TOKENS = 32
# With the Hub's two, these have every kind of tokenizer.
_ALWAYS_REAL = ("Qwen3.5-4B", "gemma-4", "Phi-3")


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
    # What was said before the question, and whose reasoning comes back: see `client`.
    earlier: tuple = ()
    habit: str = "all"
    delivery: str = "apart"
    # The client has begun the reply's "text" or its "thought", or sends an "empty" one to fill.
    continues: str = ""
    follow_up: str = _FOLLOW_UPS[0]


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
    is_free = not (calls or has_schema or thinking == "budget")
    return Case(
        Turn(thought, text, calls),
        after_results=chance.random() < 0.4,
        thinking=thinking,
        tool_choice=choice,
        parallel_tool_calls=is_parallel,
        has_schema=has_schema,
        stops=stops,
        temperature=pick([0, 1]),
        earlier=tuple(part for part in ("system", "task", "chat") if chance.random() < 0.4),
        habit=pick(client.HABITS),
        delivery=pick(["apart", "apart", *_DELIVERIES]),
        continues=pick(["text", "thought", "empty"]) if is_free and chance.random() < 0.3 else "",
        follow_up=pick(_FOLLOW_UPS),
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
        "bins": chance.choice(["north", 9, ["north", "south"]]),
    }
    if chance.random() < 0.3:
        # Models write the optional arguments that they do not want as null.
        optional |= dict.fromkeys(["count", "size", "tags"])
    order = [("note", chance.choice(_VALUES[:7])), *chance.sample(list(optional.items()), 2)]
    chance.shuffle(order)
    return chance.choice([("stock", {"item": value}), ("stock_order", dict(order)), ("ping", {})])


def subjects(*, is_thorough):
    """Each template with each vocabulary that it is judged in.

    Unless `is_thorough`, few get a real vocabulary, which takes seconds to load, and each set of
    tags is judged as plain text only once.
    """
    seen = set()
    for name, source in TEMPLATES.items():
        real = vocabularies.real_name(name)
        is_real = real and (is_thorough or any(part in name for part in _ALWAYS_REAL))
        yield name, real if is_real else "stand-in"
        tags = tuple(vocabularies.special_tokens(name, source)[1])
        if tags and "gemma-4" not in name and (is_thorough or tags not in seen):
            seen.add(tags)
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
        if case.continues == "thought" and not (self.reasons and case.turn.thought):
            case = replace(case, continues="text")
        history = client.conversation(
            case.earlier, after_results=case.after_results, thinks=case.thinking != "off"
        )
        opening = [_OPENINGS[case.continues]] if case.continues else []
        request = _request(case, client.as_sent(history, case.habit) + opening)
        prepared = self._chat.prepare(request, {})
        end_ids = self._chat.tool_end_ids if prepared.spec.tools else self._chat.end_ids
        request = with_end_ids(request, end_ids)
        text, turn = self._write(case, prepared.text)
        try:
            spoken = speak(
                self._vocabulary,
                prepared,
                request,
                text,
                thought=turn.thought,
                temperature=case.temperature,
            )
            reply = collect(self._events(prepared, request, spoken))
            _compare(case, turn, reply, spoken.stop)
            self._check_work_ahead(case, history, prepared, request, spoken)
        except Exception as error:
            error.add_note(f"{case}\nThe prompt ends {prepared.text[-60:]!r}\nThe turn is {text!r}")
            raise
        return turn

    def _write(self, case, prompt):
        """What the model writes after the prompt, and what that holds of the case's turn."""
        turn = case.turn
        options = {"after_results": case.after_results, "thinks": case.thinking != "off"}
        if case.continues in ("", "empty"):
            return self._author.write(turn, prompt, **options)
        turn = replace(turn, thought="") if case.continues == "text" else turn
        whole = replace(turn, **{case.continues: _OPENING + getattr(turn, case.continues)})
        return self._author.write(whole, "", **options)[0].partition(_OPENING)[2], turn

    def _events(self, prepared, request, spoken):
        processor = ChatProcessor(0, prepared, request, self._vocabulary.info().end_tokens)
        return [event for delta in spoken.deltas for event in processor.process(*delta)]

    def _check_work_ahead(self, case, history, prepared, request, spoken):
        events = self._events(prepared, replace(request, **_DELIVERIES[case.delivery]), spoken)
        given, ready = collect(events), self._worked_ahead(prepared, events)
        if given.calls:
            assert ready is None, "Results come next, and no user's message"
            return
        begun = _OPENINGS.get(case.continues, Turn())
        reply = Turn(begun.thought + given.reasoning, begun.text + given.content)
        following = client.as_sent(
            [*history, reply, Turn(role="user", text=case.follow_up)],
            client.habit_shown(history, case.habit),
        )
        prompts = [each[: each.rindex(case.follow_up)] for each in self._prompts(case, following)]
        known = prepared.text + b"".join(spoken.pieces).decode(errors="replace")
        known = known if ready is None else ready
        same, sent = max((len(common_start(known, each)), each) for each in prompts)
        left = sent[same:]
        assert ready is None or same == len(ready), (
            f"After {ready[:same][-40:]!r}, {ready[same:]!r} is predicted, but {left!r} is sent"
        )
        answer, tokens = given.content.strip(), self._vocabulary.encode(left, parse_control=True)
        # After an empty reply, the prediction may end before that reply's own markup.
        most = _MARKUP_TOKENS * (1 if answer else 4)
        assert len(tokens) <= most and not (len(answer) > 4 and answer in left), (
            f"With {'no' if ready is None else 'the'} prediction, the user waits for {left!r}"
        )

    def _worked_ahead(self, prepared, events):
        """The text that is prefilled after a client was given these events, if any is."""
        pool, leased = Mock(), SimpleNamespace(name="m", target=None, caller=Caller("key"))
        next_turn = NextTurn(pool, leased, prepared, Generate(prompt=prepared.prompt))
        for event in events:
            next_turn.see(event)
        next_turn.work_ahead(self._chat, prompt_hash=1)
        if not pool.work_ahead.called:
            return None
        *_, predict = pool.work_ahead.call_args.args
        if (job := asyncio.run(predict())) is None:
            return None
        text = "".join(segment.text for segment in job.prompt.segments)
        return text[: job.prompt.boundaries[-1].offset]

    def _prompts(self, case, history):
        """The ways in which the template may write the request.

        Where Corral must add text that no template has, this is the prompt that it would serve.
        """
        tools = [] if case.tool_choice in (None, "none") else list(map(_described, _TOOLS))
        thinks = {"default": None, "off": False}.get(case.thinking, True)
        plain = [] if tools and case.has_schema else self._author.prompts(history, tools, thinks)
        return plain or [self._chat.prepare(_request(case, history), {}).text]


def _described(tool):
    """Corral lists the required parameters first."""
    listed = tool.parameters["properties"]
    first = {name: listed[name] for name in tool.parameters["required"]}
    parameters = tool.parameters | {"properties": first | listed}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _message(turn):
    return say(
        turn.role,
        *filter(None, [turn.text]),
        reasoning=turn.thought or None,
        tool_calls=tuple(ToolCall(CALL_ID, name, json.dumps(each)) for name, each in turn.calls),
        tool_call_id=CALL_ID if turn.role == "tool" else None,
    )


def _request(case, history):
    request = ChatRequest(
        messages=tuple(_message(turn).at(index) for index, turn in enumerate(history)),
        enable_thinking={"on": True, "off": False}.get(case.thinking),
        thinking_budget=BUDGET if case.thinking == "budget" else None,
        output_format=schema(_SCHEMA) if case.has_schema else None,
        parallel_tool_calls=case.parallel_tool_calls,
        stopping=Stopping(strings=case.stops, max_tokens=2000),
    )
    if case.tool_choice is None:
        return request
    return replace(request, tools=_TOOLS, tool_choice=case.tool_choice)


def _compare(case, turn, reply, stop):
    cut = min((turn.text.index(each) for each in case.stops if each in turn.text), default=None)
    # A template may put a line break before its end token.
    assert reply.content.rstrip() == turn.text[:cut].rstrip(), f"The content is {reply.content!r}"
    if cut is not None:
        assert stop == "stop_string"
    calls = tuple((name, json.loads(arguments)) for name, arguments in reply.calls)
    meant = tuple(
        (name, {key: value for key, value in arguments.items() if value is not None})
        for name, arguments in turn.calls
    )
    assert calls == meant, f"The calls are {calls}"
    if case.thinking == "budget":
        assert turn.thought.startswith(reply.reasoning), f"The reasoning is {reply.reasoning!r}"
        assert len(reply.reasoning.split()) <= BUDGET + 1, f"Too long: {reply.reasoning!r}"
    else:
        assert reply.reasoning == turn.thought, f"The reasoning is {reply.reasoning!r}"
