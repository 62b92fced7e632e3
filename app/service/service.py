"""The one entry point through which routes use models."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from msgspec import structs

from app.chat.chat_model import PreparedChat
from app.chat.grammar.constraints import output_grammar
from app.config.settings import Settings
from app.core.caller import Caller, Caveat
from app.core.errors import InvalidRequestError, ModelNotFoundError
from app.core.events import Detokenized, Tokenized
from app.core.fairness import in_thread
from app.core.jobs import Detokenize, Embed, Rerank, Tokenize
from app.core.loading import ModelInfo, Task
from app.core.prompt import Prompt, Text
from app.core.replies import ReplyEnd, ReplyEvents
from app.core.requests import ChatRequest, CompletionRequest, Message
from app.pool.names import Target
from app.pool.pool import Pool
from app.pool.workers.spill_owners import CacheOwner
from app.service import limits, vectors
from app.service.ahead import NextTurn
from app.service.choices import ChatProcessor, CompletionProcessor
from app.service.classify import Classification, ClassifyRequest, classify
from app.service.jobs import (
    PromptChoice,
    completion_jobs,
    make_job,
    with_end_ids,
    with_prefix,
    with_text_bias,
    with_truncation,
)
from app.service.leased_model import BatchResult, LeasedModel
from app.service.preprocessor import ChatPreprocessor
from app.service.quota import Quotas
from app.service.reply_processor import ReplyProcessor
from app.service.vectors import Rank
from app.state.usage import Ledger

_ABILITIES: dict[Task, str] = {
    "generate": "generating text",
    "embed": "embeddings",
    "rerank": "reranking",
}


class Service:
    """Has a method for each operation. Each checks limits, leases a model and runs jobs on it.

    A model name that is None or empty asks for the default model.
    """

    def __init__(self, pool: Pool, settings: Settings, ledger: Ledger) -> None:
        self._pool = pool
        self._quotas = Quotas(ledger)
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Adopts new settings. Chat templates are read and compiled again when next used."""
        self._limits = settings.limits
        self._accepts_any_name = settings.pool.accept_any_name
        self._share_cache = settings.server.share_cache_between_keys
        self._preprocessor = ChatPreprocessor(settings)

    async def chat(self, request: ChatRequest, caller: Caller) -> ReplyEvents:
        async with self._lease_for_chat(request, caller) as (leased, chat):
            model = await self._preprocessor.model(leased)
            request = with_end_ids(
                request, model.tool_end_ids if chat.spec.tools else model.end_ids
            )
            request = await with_text_bias(request, leased)
            job = make_job(leased, request, chat.prompt, chat.grammar, chat.thinking)
            end_tokens = leased.info.vocabulary.end_tokens
            choices = [ChatProcessor(i, chat, request, end_tokens) for i in range(request.n)]
            reply = ReplyProcessor(leased, request, [job], choices)
            # Nobody waits for background work's next turn.
            works_ahead = leased.target.settings.work_ahead and not caller.background
            next_turn = NextTurn(self._pool, leased, chat, job) if works_ahead else None
            async with aclosing(reply.run()) as events:
                async for event in events:
                    if isinstance(event, ReplyEnd):
                        if request.verbose:
                            event.measurements["__verbose"] = {"prompt": chat.text}
                        if next_turn:
                            next_turn.work_ahead(model, reply.prompt_hash)
                    elif next_turn:
                        next_turn.see(event)
                    yield event

    async def complete(self, request: CompletionRequest, caller: Caller) -> ReplyEvents:
        limits.check_completion(request, self._limits)
        sequences = len(request.prompts) * request.n
        async with self._lease(request.model, caller, "generate", sequences) as leased:
            grammar = None
            if output_format := request.output_format:
                grammar = await in_thread(lambda: output_grammar(output_format, self._limits))
                caller.caveats.add(Caveat.RELAXED_KEYWORDS, grammar.relaxed)
            request = with_end_ids(request, await self._preprocessor.completion_end_ids(leased))
            request = await with_text_bias(request, leased)
            jobs = completion_jobs(leased, request, grammar, self._limits)
            control_tokens = leased.info.vocabulary.control_tokens
            choices = [CompletionProcessor(i, control_tokens) for i in range(sequences)]
            async with aclosing(ReplyProcessor(leased, request, jobs, choices).run()) as events:
                async for event in events:
                    yield event

    async def embed(
        self,
        model: str | None,
        job: Embed,
        dimensions: int | None,
        caller: Caller,
        prompt: PromptChoice | None = None,
    ) -> BatchResult[bytes]:
        limits.check_batch(len(job.inputs), self._limits, param="input")
        async with self._lease(model, caller, "embed", len(job.inputs)) as leased:
            if prompt:
                configured = leased.target.settings.prompts
                prompts = leased.info.defaults.prompts if configured is None else configured
                job = with_prefix(job, prompts, prompt)
            return await vectors.embed(leased, with_truncation(job, leased), dimensions)

    async def rerank(self, model: str | None, job: Rerank, caller: Caller) -> BatchResult[Rank]:
        limits.check_rerank(job, self._limits)
        async with self._lease(model, caller, "rerank", len(job.documents)) as leased:
            return await vectors.rerank(leased, with_truncation(job, leased))

    async def classify(
        self, request: ClassifyRequest, caller: Caller
    ) -> BatchResult[Classification]:
        limits.check_classify(request, self._limits)
        sequences = len(request.prompts) * max(len(request.labels), 1)
        async with self._lease(request.model, caller, "generate", sequences) as leased:
            prompts = [
                await self._classified_prompt(leased, text, request.apply_template)
                for text in request.prompts
            ]
            return await classify(leased, request, prompts)

    async def apply_template(self, request: ChatRequest, caller: Caller) -> str:
        async with self._lease_for_chat(request, caller) as (_, chat):
            return chat.text

    async def count_tokens(self, request: ChatRequest, caller: Caller) -> int:
        tokenized, _ = await self.tokenize_chat(request, caller)
        return len(tokenized.ids)

    async def tokenize_chat(
        self, request: ChatRequest, caller: Caller, *, with_pieces: bool = False
    ) -> tuple[Tokenized, ModelInfo]:
        async with self._lease_for_chat(request, caller) as (leased, chat):
            return await leased.ask(Tokenize(chat.prompt, with_pieces), Tokenized), leased.info

    async def tokenize(
        self, model: str | None, job: Tokenize, caller: Caller
    ) -> tuple[Tokenized, ModelInfo]:
        async with self._lease(model, caller) as leased:
            return await leased.ask(job, Tokenized), leased.info

    async def detokenize(
        self, model: str | None, ids: list[int], caller: Caller, *, with_control: bool = True
    ) -> str:
        async with self._lease(model, caller) as leased:
            if not with_control:
                control = set(leased.info.vocabulary.control_tokens.values())
                ids = await in_thread(lambda: [each for each in ids if each not in control])
            return (await leased.ask(Detokenize(ids), Detokenized)).text

    async def describe(self, model: str | None, caller: Caller) -> ModelInfo:
        """The loaded model's facts, with the chat template that is really in use."""
        async with self._lease(model, caller) as leased:
            if leased.info.task != "generate":
                return leased.info
            chat = await self._preprocessor.model(leased)
            return structs.replace(leased.info, chat_template=chat.template_source)

    async def choose(self, name: str | None, caller: Caller, task: Task | None = None) -> Target:
        """The model that a request would get. It is not loaded."""
        try:
            target = await self._pool.choose(name, task or "generate", caller.models)
        except ModelNotFoundError:
            if name and not self._accepts_any_name:
                raise
            target = await self._default_model(caller, task)
        caller.record.model = target.id
        return target

    @asynccontextmanager
    async def _lease(
        self, name: str | None, caller: Caller, task: Task | None = None, sequences: int = 0
    ) -> AsyncIterator[LeasedModel]:
        """Loads the model if need be, and keeps it loaded. With no task, any model will do."""
        arrived, timeline = time.perf_counter(), caller.record.timeline
        timeline.enter("load")
        target = await self.choose(name, caller, task)
        timeline.enter("queue")
        async with self._quotas.tab(caller, target.id, sequences, self._limits) as tab:
            timeline.enter("load")
            async with self._pool.lease(target, background=caller.background) as lease:
                timeline.enter("prepare")
                if task and task != lease.info.task:
                    raise InvalidRequestError(
                        f"The model '{target.id}' is for {_ABILITIES[lease.info.task]}, "
                        f"not {_ABILITIES[task]}. Name another model.",
                        param="model",
                    )
                yield LeasedModel(target, lease, caller, arrived, self._cache_owner(caller), tab)

    async def _default_model(self, caller: Caller, task: Task | None) -> Target:
        """With no task, a server that only embeds or reranks has a default too."""
        for each in () if task else _ABILITIES:
            with suppress(ModelNotFoundError):
                return await self._pool.choose(None, each, caller.models)
        return await self._pool.choose(None, task or "generate", caller.models)

    def _cache_owner(self, caller: Caller) -> CacheOwner:
        if self._share_cache:
            return CacheOwner()
        digest = caller.key_digest
        return self._pool.spill_owners.owner(digest) if digest else CacheOwner(caller.tenant)

    @asynccontextmanager
    async def _lease_for_chat(
        self, request: ChatRequest, caller: Caller
    ) -> AsyncIterator[tuple[LeasedModel, PreparedChat]]:
        request = await self._preprocessor.validate(request, caller)
        async with self._lease(request.model, caller, "generate", request.n) as leased:
            yield leased, await self._preprocessor.prepare(leased, request)

    async def _classified_prompt(
        self, leased: LeasedModel, text: str, apply_template: bool
    ) -> Prompt:
        if not apply_template:
            return Prompt([Text(text)], param="input")
        # Thinking is turned off, because a label must come straight after the prompt.
        request = ChatRequest(messages=(Message("user", (text,)),), enable_thinking=False)
        return structs.replace(
            (await self._preprocessor.prepare(leased, request)).prompt, param="input"
        )
