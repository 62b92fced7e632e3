"""Drops a conversation's oldest turns, for a caller who asked that it be made to fit."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from app.chat.chat_model import PreparedChat
from app.core.caller import Caveat
from app.core.errors import ContextOverflowError
from app.core.events import Tokenized
from app.core.jobs import MOST_TOKENIZED_CHARACTERS, Tokenize
from app.core.prompt import Text
from app.core.requests import ChatRequest, Message, count_instructions, newest_user_index
from app.service.leased_model import LeasedModel

Render = Callable[[ChatRequest], Awaitable[PreparedChat]]

# Roughly what a template writes round a message.
_FRAMING_CHARACTERS = 32


async def render_to_fit(leased: LeasedModel, request: ChatRequest, render: Render) -> PreparedChat:
    """Renders the whole conversation if it fits, or else the longest ending with room for a reply.

    If none has room, it returns the shortest prompt, which the worker then accepts or refuses.
    """
    context, messages = leased.info.context, request.messages
    if request.expected_context > context:
        return await render(request)
    reply = request.stopping.max_tokens or leased.target.settings.defaults.max_tokens
    reply = reply or leased.info.defaults.max_tokens
    budget = context - min(reply or context // 8, context // 4)

    async def fitted(cut: int, budget: int) -> PreparedChat | None:
        try:
            chat = await render(replace(request, messages=from_cut(messages, cut)))
            if len(chat.text) > MOST_TOKENIZED_CHARACTERS:
                return None
            if _surely_fits(chat, budget):
                return chat
            tokenized = await leased.ask(Tokenize(chat.prompt), Tokenized)
        except ContextOverflowError:
            return None
        return chat if len(tokenized.ids) <= budget else None

    # The worker takes any prompt that leaves room for one token.
    if chat := await fitted(0, context - 1):
        return chat
    cuts = find_cuts(messages, spacing=context // 2)
    if cuts:
        leased.caller.caveats.add(Caveat.TRUNCATED, ["messages"])
    low, high = 0, len(cuts)
    while low < high:
        middle = (low + high) // 2
        if shorter := await fitted(cuts[middle], budget):
            chat, high = shorter, middle
        else:
            low = middle + 1
    return chat or await render(replace(request, messages=from_cut(messages, max(cuts, default=0))))


def find_cuts(messages: Sequence[Message], spacing: int) -> list[int]:
    """The indexes that a conversation may resume from, up to the last one possible.

    They are `spacing` characters apart, counted from the start. A growing conversation therefore
    keeps the same cut for several turns, and with it the cached prefix.
    """
    start, newest = count_instructions(messages), newest_user_index(messages)
    cuts, last, passed = [], 0, 0
    for index in range(start + 1, len(messages)):
        previous, message = messages[index - 1], messages[index]
        passed += _size(previous, spacing)
        if index <= newest:
            is_boundary = message.role == "user"
        else:
            # An agent's one turn can outgrow the context. A call goes together with its results.
            is_boundary = message.role == "assistant" and previous.role != "assistant"
        if is_boundary:
            last = index
            if passed >= spacing:
                cuts.append(index)
                passed = 0
    return cuts if not last or last in cuts else [*cuts, last]


def from_cut(messages: tuple[Message, ...], cut: int) -> tuple[Message, ...]:
    """The messages from `cut` on, with the opening instructions and the newest user message."""
    start, newest = count_instructions(messages), newest_user_index(messages)
    question = messages[newest : newest + 1] if start <= newest < cut else ()
    return (*messages[:start], *question, *messages[max(cut, start) :])


def _surely_fits(chat: PreparedChat, tokens: int) -> bool:
    """A token is at least one byte, so a short text need not be counted by the worker."""
    is_text = all(isinstance(segment, Text) for segment in chat.prompt.segments)
    return is_text and len(chat.text.encode()) <= tokens


def _size(message: Message, image_size: int) -> int:
    content = sum(len(part) if isinstance(part, str) else image_size for part in message.content)
    calls = sum(len(call.name) + len(call.arguments) for call in message.tool_calls)
    return content + calls + len(message.reasoning or "") + _FRAMING_CHARACTERS
