"""Every use case, free of any dialect."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from msgspec import msgpack, structs

from app.chat.grammar.constraints import output_grammar
from app.config.settings import Settings
from app.core.caveats import Caveat
from app.core.errors import InvalidRequestError, TooLargeError
from app.core.events import Detokenized, Tokenized
from app.core.jobs import Detokenize, Generate, Tokenize
from app.core.loading import ModelInfo, Task
from app.core.prompt import Prompt, Text, Tokens
from app.core.replies import ReplyEvent
from app.core.requests import Caller, ChatRequest, CompletionRequest, Message
from app.pool.pool import Pool
from app.service import limits, vectors
from app.service.chats import Chats
from app.service.choices import ChatReader, PlainReader
from app.service.classify import Classifications, ClassifyRequest, classify
from app.service.generation import Generation, make_job
from app.service.threads import in_thread
from app.service.vectors import EmbeddingRequest, Embeddings, Ranking, RerankRequest
from app.service.visit import Visit

# OpenAI's default, for a completion with no limit from the caller or the operator.
_COMPLETION_TOKENS = 16
_ABILITIES: dict[Task, str] = {
    "generate": "generating text",
    "embed": "embeddings",
    "rerank": "reranking",
}


@dataclass(frozen=True, slots=True)
class Tokenization:
    ids: list[int]
    pieces: list[bytes] | None
    context: int


class Service:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool = pool
        self._limits = settings.limits
        self._share_cache = settings.server.share_cache_between_keys
        self._chats = Chats(settings)

    async def chat(self, request: ChatRequest, caller: Caller) -> AsyncGenerator[ReplyEvent, None]:
        request = await self._chats.admit(request, caller)
        async with self._visit(request.model, caller, "generate") as visit:
            chat = await self._chats.prepare(visit, request)
            job = make_job(visit, request, chat.prompt, chat.grammar)
            jobs = [structs.replace(job, thinking=chat.thinking)]
            end_tokens = visit.info.vocabulary.end_tokens
            place = request.reasoning_place if request.include_reasoning else None
            readers = [
                ChatReader(choice, chat, end_tokens, reasoning_place=place)
                for choice in range(request.n)
            ]
            async with aclosing(Generation(visit, request, jobs, readers).events()) as events:
                async for event in events:
                    yield event

    async def complete(
        self, request: CompletionRequest, caller: Caller
    ) -> AsyncGenerator[ReplyEvent, None]:
        limits.check_completion(request, self._limits)
        async with self._visit(request.model, caller, "generate") as visit:
            jobs = await self._completion_jobs(visit, request)
            control_tokens = visit.info.vocabulary.control_tokens
            readers = [PlainReader(index, control_tokens) for index in range(len(jobs) * request.n)]
            async with aclosing(Generation(visit, request, jobs, readers).events()) as events:
                async for event in events:
                    yield event

    async def embed(self, request: EmbeddingRequest, caller: Caller) -> Embeddings:
        limits.check_batch(len(request.inputs), self._limits, param="input")
        async with self._visit(request.model, caller, "embed") as visit:
            return await vectors.embed(visit, request)

    async def rerank(self, request: RerankRequest, caller: Caller) -> Ranking:
        limits.check_rerank(request, self._limits)
        async with self._visit(request.model, caller, "rerank") as visit:
            return await vectors.rerank(visit, request)

    async def classify(self, request: ClassifyRequest, caller: Caller) -> Classifications:
        limits.check_classify(request, self._limits)
        async with self._visit(request.model, caller, "generate") as visit:
            prompts = [
                await self._classified_prompt(visit, text, request.apply_template)
                for text in request.prompts
            ]
            return await classify(visit, request, prompts)

    async def apply_template(self, request: ChatRequest, caller: Caller) -> str:
        request = await self._chats.admit(request, caller)
        async with self._visit(request.model, caller, "generate") as visit:
            return (await self._chats.prepare(visit, request)).text

    async def count_tokens(self, request: ChatRequest, caller: Caller) -> int:
        return len((await self.tokenize_chat(request, caller)).ids)

    async def tokenize_chat(
        self, request: ChatRequest, caller: Caller, *, with_pieces: bool = False
    ) -> Tokenization:
        request = await self._chats.admit(request, caller)
        async with self._visit(request.model, caller, "generate") as visit:
            chat = await self._chats.prepare(visit, request)
            return await _tokenize(visit, Tokenize(chat.prompt, with_pieces))

    async def tokenize(
        self, model: str | None, prompt: Prompt, caller: Caller, *, with_pieces: bool = False
    ) -> Tokenization:
        async with self._visit(model, caller) as visit:
            return await _tokenize(visit, Tokenize(prompt, with_pieces))

    async def detokenize(self, model: str | None, ids: list[int], caller: Caller) -> str:
        async with self._visit(model, caller) as visit:
            return (await visit.ask(Detokenize(ids), Detokenized)).text

    async def describe(self, model: str | None, caller: Caller) -> ModelInfo:
        """The loaded model's facts, with the chat template that is really in use."""
        async with self._visit(model, caller) as visit:
            if visit.info.task != "generate":
                return visit.info
            chat = await self._chats.model(visit)
            return structs.replace(visit.info, chat_template=chat.template_source)

    @asynccontextmanager
    async def _visit(
        self, name: str | None, caller: Caller, task: Task | None = None
    ) -> AsyncIterator[Visit]:
        """Loads the model if need be, and pins it. With no task, any model will do."""
        arrived = time.perf_counter()
        target = await self._pool.choose(name, task or "generate")
        caller.record.model = target.id
        async with self._pool.lease(target) as lease:
            caller.record.load = lease.load_seconds
            if task and task != lease.info.task:
                raise InvalidRequestError(
                    f"The model '{target.id}' is for {_ABILITIES[lease.info.task]}, "
                    f"not {_ABILITIES[task]}. Name another model.",
                    param="model",
                )
            key_salt = "" if self._share_cache else caller.name
            yield Visit(
                target=target, lease=lease, caller=caller, arrived=arrived, key_salt=key_salt
            )

    async def _completion_jobs(self, visit: Visit, request: CompletionRequest) -> list[Generate]:
        grammar = None
        if output_format := request.output_format:
            grammar = await in_thread(lambda: output_grammar(output_format, self._limits))
            visit.caller.caveats.add(Caveat.RELAXED_KEYWORDS, grammar.relaxed)
        blank = Prompt([], suffix=request.suffix)
        shared = structs.replace(
            make_job(visit, request, blank, grammar, fallback_max_tokens=_COMPLETION_TOKENS),
            echo=request.echo,
            score_from=0 if request.echo and request.logprobs is not None else None,
        )
        if len(msgpack.encode(shared)) * (len(request.prompts) - 1) > self._limits.body_size:
            raise TooLargeError(
                "The suffix, constraint, stop strings and biases are too large to repeat for "
                "every prompt. Send fewer prompts at once.",
                param="prompt",
            )
        return [
            structs.replace(shared, prompt=_raw_prompt(prompt, request.suffix))
            for prompt in request.prompts
        ]

    async def _classified_prompt(self, visit: Visit, text: str, apply_template: bool) -> Prompt:
        if not apply_template:
            return Prompt([Text(text)], param="input")
        # A label cannot follow the prompt if the model would begin by reasoning.
        request = ChatRequest(messages=(Message("user", (text,)),), enable_thinking=False)
        return structs.replace((await self._chats.prepare(visit, request)).prompt, param="input")


def _raw_prompt(prompt: str | tuple[int, ...], suffix: str | None) -> Prompt:
    if isinstance(prompt, str):
        return Prompt([Text(prompt)], suffix=suffix)
    # Evaluation harnesses index the scores by their own ids, so nothing is added to those.
    return Prompt([Tokens(list(prompt))], add_special=False, suffix=suffix)


async def _tokenize(visit: Visit, job: Tokenize) -> Tokenization:
    tokenized = await visit.ask(job, Tokenized)
    return Tokenization(tokenized.ids, tokenized.pieces, visit.info.context)
