"""Finds the tokens that end a reply but that llama.cpp, which goes by a list of names, misses."""

import re
from collections.abc import Iterator

from app.chat.templates.reasoning_support import FIELDS, SWITCHES
from app.chat.templates.sandbox import RenderError, RenderTimeoutError
from app.chat.templates.template import ChatTemplate
from app.chat.templates.trial import TurnDict
from app.core.loading import ModelInfo
from app.core.text import any_of

_THOUGHT, _ANSWER, _NEXT = "sample-thought", "sample-answer", "sample-next"


def end_ids(template: ChatTemplate, info: ModelInfo, *, has_tools: bool) -> frozenset[int]:
    """The publisher's end tokens and those that close the template's turns, less the known ones.

    A token that the reply needs in mid-turn is never one of them.
    """
    vocabulary = info.vocabulary
    ids = vocabulary.marker_tokens | vocabulary.control_tokens
    needed = "\0".join(_mid_turn(template, has_tools))
    control = re.compile(any_of(filter(str.strip, vocabulary.control_tokens)))
    found = set(info.defaults.end_ids)
    for ending in _endings(template, has_tools):
        # GLM closes no turn, and its models stop by opening the next one.
        found.update([ids[token] for token in control.findall(ending) if token not in needed][:1])
    return frozenset(found - {ids[t] for t in ids if t in needed or t in vocabulary.end_tokens})


def _mid_turn(template: ChatTemplate, has_tools: bool) -> Iterator[str]:
    yield from template.format.literals() if has_tools else ()
    yield from template.reasoning.literals() if template.reasoning else ()
    # This also covers a format of several messages that Corral does not know.
    reasoned = template.turn("assistant", _ANSWER, **dict.fromkeys(FIELDS, _THOUGHT))
    yield _between(template, [template.turn("user", "?"), reasoned], _THOUGHT, _ANSWER)


def _endings(template: ChatTemplate, has_tools: bool) -> Iterator[str]:
    """What follows an answer in the last turn and in an earlier one, and what follows a call."""
    answered = [template.turn("user", "?"), template.turn("assistant", _ANSWER)]
    yield _between(template, answered, _ANSWER)
    yield _between(template, [*answered, template.turn("user", _NEXT)], _ANSWER, _NEXT)
    if has_tools and template.tools.writes_calls:
        tools = template.tools
        yield _between(
            template, tools.loop(), "second_value", "sample-result", **tools.sample_variables
        )


def _between(
    template: ChatTemplate, turns: list[TurnDict], start: str, end: str = "$", **variables: object
) -> str:
    variables |= {"add_generation_prompt": False, **dict.fromkeys(SWITCHES, True)}
    try:
        rendered = template.render(turns, variables)
    except (RenderError, RenderTimeoutError):
        return ""
    found = re.search(f"{start}(.*?){end}", rendered, re.DOTALL)
    return found[1] if found else ""
