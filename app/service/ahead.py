"""Follows a chat's reply, so that the next turn's prompt can be prefilled while the user reads."""

from app.chat.chat_model import ChatModel, PreparedChat
from app.core.fairness import in_thread
from app.core.jobs import Generate
from app.core.replies import ReasoningDelta, ReplyEvent, TextDelta, ToolCallStart
from app.core.requests import newest_user_index
from app.core.sampling import Sampling, Stopping
from app.pool.pool import Pool
from app.service.leased_model import LeasedModel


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
            prompt = await in_thread(lambda: model.next_prompt(chat, text, reasoning))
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
