"""Follows a chat's reply, so that the next turn's prompt can be prefilled while the user reads."""

from collections.abc import Sequence
from dataclasses import replace

from app.chat.chat_model import ChatModel, PreparedChat
from app.core.fairness import in_thread
from app.core.jobs import Generate
from app.core.prompt import Prompt
from app.core.replies import ReasoningDelta, ReplyEvent, TextDelta, ToolCallStart
from app.core.requests import Message, newest_user_index
from app.core.sampling import Sampling, Stopping
from app.pool.pool import Pool
from app.service.leased_model import LeasedModel

# The `source` of the two messages that are added. No client's list is this long.
_REPLY, _QUESTION = 2**31, 2**31 + 1


class NextTurn:
    """Collects what the client is given, since that is all that it can send back."""

    def __init__(self, pool: Pool, leased: LeasedModel, chat: PreparedChat, job: Generate) -> None:
        self._pool = pool
        self._leased = leased
        self._chat = chat
        self._job = job
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._awaits_user = chat.request.add_generation_prompt or chat.spec.continues
        messages = chat.request.messages
        asked = (m for m in messages[: newest_user_index(messages) + 1] if m.role != "assistant")
        texts = (part for message in asked for part in message.content if isinstance(part, str))
        self._subject = (leased.name, job.cache_salt, *texts)
        pool.note_chat(self._subject)

    def see(self, event: ReplyEvent) -> None:
        """Of several choices, the first is taken to be the one that is continued."""
        if type(event) is TextDelta and not event.choice:
            self._text.append(event.text)
        elif type(event) is ReasoningDelta and not event.choice:
            self._reasoning.append(event.text)
        elif type(event) is ToolCallStart:
            # Results come next, and templates keep a task's reasoning until it is over.
            self._awaits_user = False

    def work_ahead(self, model: ChatModel, prompt_hash: int | None) -> None:
        """Call this once the reply is whole. `prompt_hash` is the worker's name for its prompt."""
        if not self._awaits_user or prompt_hash is None:
            return
        chat, job, tenant = self._chat, self._job, self._leased.caller.tenant
        text, reasoning = "".join(self._text), "".join(self._reasoning)

        async def predict() -> Generate | None:
            prompt = await in_thread(lambda: predict_prompt(model, chat, text, reasoning))
            if prompt is None:
                return None
            return Generate(
                prompt=prompt,
                ahead_of=prompt_hash,
                # One token is the least that has a whole prompt prefilled. Nobody reads it.
                stopping=Stopping(max_tokens=1),
                sampling=Sampling(temperature=0),
                adapter=job.adapter,
                cache_salt=job.cache_salt,
                cache_owner=job.cache_owner,
                tenant=tenant,
                background=True,
            )

        self._pool.work_ahead(self._leased.target, self._subject, predict)


def predict_prompt(
    model: ChatModel, chat: PreparedChat, text: str, reasoning: str
) -> Prompt | None:
    messages = _next_messages(chat.request.messages, text, reasoning, continues=chat.spec.continues)
    return model.next_prompt(chat, text, messages)


def _next_messages(
    messages: Sequence[Message], text: str, reasoning: str, *, continues: bool
) -> tuple[Message, ...]:
    """The messages, the reply as it was delivered, and a stand-in for the user's next message.

    With `continues`, the reply is the rest of the last message. It also fills an empty one.
    """
    if continues or (messages and _is_blank_reply(messages[-1])):
        *messages, opening = messages
        text = "\n".join(part for part in opening.content if isinstance(part, str)) + text
        reasoning = (opening.reasoning or "") + reasoning
    reply = Message("assistant", (text,), reasoning=reasoning or None, source=_REPLY)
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

    question = Message("user", ("Why?",), source=_QUESTION)
    return (*messages[:start], *map(as_sent_back, (*messages[start:], reply)), question)


def _is_blank_reply(message: Message) -> bool:
    return message.role == "assistant" and not (any(message.content) or message.tool_calls)


def _replies(messages: Sequence[Message]) -> list[Message]:
    """A model's example turns have no source, and say nothing about the client."""
    return [each for each in messages if each.role == "assistant" and each.source is not None]
