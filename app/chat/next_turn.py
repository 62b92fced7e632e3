"""Predicts the conversation that a client will send with its user's next message."""

from collections.abc import Sequence
from dataclasses import replace

from app.core.requests import Message, newest_user_index

# The `source` of the two messages that are added. No client's list is this long.
REPLY, QUESTION = 2**31, 2**31 + 1


def next_messages(
    messages: Sequence[Message], text: str, reasoning: str, *, continues: bool
) -> tuple[Message, ...]:
    """The messages, the reply as it was delivered, and a stand-in for the user's next message.

    With `continues`, the reply is the rest of the last message. It also fills an empty one.
    """
    if continues or (messages and _is_blank_reply(messages[-1])):
        *messages, opening = messages
        text = "\n".join(part for part in opening.content if isinstance(part, str)) + text
        reasoning = (opening.reasoning or "") + reasoning
    reply = Message("assistant", (text,), reasoning=reasoning or None, source=REPLY)
    start = newest_user_index(messages) + 1
    earlier, task = _replies(messages[:start]), _replies(messages[start:])

    def as_sent_back(message: Message) -> Message:
        """Clients send back all reasoning, none, or only that of calls or of the current task."""
        alike = [each for each in earlier if bool(each.tool_calls) == bool(message.tool_calls)]
        # Calls keep their reasoning unless earlier ones lost it, as a wrong guess would cost a
        # task that is cached.
        examples = alike if message.tool_calls else alike or earlier or task
        is_kept = not examples or any(each.reasoning for each in examples)
        return message if is_kept else replace(message, reasoning=None)

    question = Message("user", ("Why?",), source=QUESTION)
    return (*messages[:start], *map(as_sent_back, (*messages[start:], reply)), question)


def _is_blank_reply(message: Message) -> bool:
    return message.role == "assistant" and not (any(message.content) or message.tool_calls)


def _replies(messages: Sequence[Message]) -> list[Message]:
    """A model's example turns have no source, and say nothing about the client."""
    return [each for each in messages if each.role == "assistant" and each.source is not None]
