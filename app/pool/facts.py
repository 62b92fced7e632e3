"""Finds out what models are before they are loaded: from their files, or else from the Hub."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from app.config.model import ModelSettings
from app.core.errors import SourceError
from app.core.loading import ModelFiles
from app.hub.facts import ModelFacts
from app.hub.store import Hub

logger = logging.getLogger(__name__)

# A listing goes without what takes longer. The work goes on, so a later listing has it.
_PATIENCE_SECONDS = 5.0
_RETRY_SECONDS = 300.0
# Each takes a process.
_PARALLEL_QUESTIONS = 4


class _Question(NamedTuple):
    answer: asyncio.Future[ModelFacts | None]
    # Nobody waits after this, even for a second attempt, so a silent Hub delays listings once.
    deadline: float
    retry_at: float


class FactFinder:
    """Keeps the facts of each source. It looks only when asked, and never on the event loop."""

    def __init__(self, hub: Hub, read: Callable[[ModelFiles], ModelFacts]) -> None:
        self._hub = hub
        self._read = read
        self._on_disk: dict[str, ModelFacts | None] = {}
        self._on_hub: dict[str, _Question] = {}
        # A slow disk or Hub must not take the event loop's few threads, which requests need.
        self._reader = ThreadPoolExecutor(1, "facts")
        self._askers = ThreadPoolExecutor(_PARALLEL_QUESTIONS, "hub-facts")
        self._closing = threading.Event()

    def known(self, model: ModelSettings) -> ModelFacts | None:
        """What has been found so far."""
        facts, question = self._on_disk.get(model.source), self._on_hub.get(model.source)
        if model.source not in self._on_disk and question and question.answer.done():
            facts = question.answer.result()
        if facts and model.projector is not None:
            return replace(facts, has_projector=bool(model.projector))
        return facts

    async def find(self, model: ModelSettings, *, asks_hub: bool = True) -> ModelFacts | None:
        absent = await asyncio.to_thread(self._read_all, [model.source])
        if asks_hub:
            await self._ask_hub(absent)
        return self.known(model)

    async def find_all(self, models: Iterable[ModelSettings]) -> None:
        sources = dict.fromkeys(model.source for model in models)
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                reading = self._reader.submit(self._read_all, sources)
                await self._ask_hub(await asyncio.wrap_future(reading))

    def keep(self, models: Iterable[ModelSettings]) -> None:
        """Forget the sources of all other models."""
        sources = {model.source for model in models}
        for found in (self._on_disk, self._on_hub):
            for source in set(found) - sources:
                found.pop(source, None)

    def close(self) -> None:
        self._closing.set()
        while self._on_hub:
            self._on_hub.popitem()[1].answer.cancel()

    def _read_all(self, sources: Iterable[str]) -> list[str]:
        """Returns those that are only on the Hub. A header that has not changed is not reread."""
        absent = []
        for source in sources:
            if self._closing.is_set():
                break
            try:
                if facts := self._hub.local_facts(source, self._read):
                    self._on_disk[source] = facts
                else:
                    self._on_disk.pop(source, None)
                    absent.append(source)
            except (SourceError, OSError):
                # The model's first request says why.
                self._on_disk[source] = None
        return absent

    async def _ask_hub(self, sources: list[str]) -> None:
        now = time.monotonic()
        for question in [self._question(source, now) for source in sources]:
            if not question.answer.done() and (left := question.deadline - time.monotonic()) > 0:
                await asyncio.wait([question.answer], timeout=left)

    def _question(self, source: str, now: float) -> _Question:
        last = self._on_hub.get(source)
        if last and (now < last.retry_at or not last.answer.done() or last.answer.result()):
            return last
        answer = asyncio.get_running_loop().run_in_executor(self._askers, self._ask, source)
        deadline = last.deadline if last else now + _PATIENCE_SECONDS
        self._on_hub[source] = _Question(answer, deadline, now + _RETRY_SECONDS)
        return self._on_hub[source]

    def _ask(self, source: str) -> ModelFacts | None:
        try:
            return None if self._closing.is_set() else self._hub.remote_facts(source, self._closing)
        except (SourceError, OSError) as error:
            logger.debug("The task of %s is unknown. %s", source, error)
            return None
