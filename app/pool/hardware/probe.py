"""Asks llama.cpp about devices and models in a child process, so the front never imports it."""

import asyncio
import os
from asyncio.subprocess import PIPE, Process
from typing import Self, TypeVar

from app.core.children import CHILD_ENVIRONMENT, kill, module_command
from app.core.devices import card_of, is_later_card
from app.core.errors import ModelLoadError
from app.core.framing import FrameDecoder, encode
from app.core.probing import Answer, ListDevices, Project, Question, ReadGpus, Refusal

T = TypeVar("T")

# A GPU runtime may compile kernels on first use.
_PATIENCE = 300.0
_LOG_BYTES = 4096
_LOG_LINES = 3


class ProbeCrashedError(ModelLoadError):
    """The child ended instead of answering."""


class Probe:
    """Puts the questions in `core/probing.py` to a child process, one at a time.

    The child starts at the first question, and again if it has died or sees the wrong cards.
    Leaving the context ends it.
    """

    def __init__(self) -> None:
        self._child: _Child | None = None
        # The only cards that the child sees, or none if it sees all.
        self._shown: list[str] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def ask(self, question: Question, expected: type[T], patience: float = _PATIENCE) -> T:
        if cards := _cards_of(question):
            # Only the first card is ever opened unasked, so its users need none hidden.
            shown = cards if all(map(is_later_card, cards)) else []
            if shown != self._shown:
                await self.stop()
                self._shown = shown
        try:
            child = self._child or await self._start()
            child.send(question)
            answer = await asyncio.wait_for(child.receive(), patience)
        except TimeoutError:
            await self.stop()
            raise ModelLoadError(
                "llama.cpp did not answer in time. A GPU driver may be stuck, or an RPC server "
                "unreachable or busy with another client."
            ) from None
        except EOFError as error:
            await self.stop()
            raise ProbeCrashedError(f"llama.cpp crashed: {error}") from None
        if isinstance(answer, Refusal):
            raise ModelLoadError(answer.reason)
        assert isinstance(answer, expected)
        return answer

    async def _start(self) -> "_Child":
        process = await asyncio.create_subprocess_exec(
            *module_command("app.llama.probe", *self._shown),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=CHILD_ENVIRONMENT | os.environ,
            # Ctrl-C in a terminal is the front's to handle.
            start_new_session=True,
        )
        child = self._child = _Child(process)
        await asyncio.wait_for(child.receive(), _PATIENCE)
        return child

    async def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            await child.stop()


class _Child:
    """One probe process and its pipes."""

    def __init__(self, process: Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._questions, self._answers = process.stdin, process.stdout
        self._decoder: FrameDecoder[Answer] = FrameDecoder(Answer)
        self._log_tail = asyncio.create_task(_tail(process.stderr))

    def send(self, question: Question) -> None:
        # If the child has died, `receive` says why.
        if not self._questions.is_closing():
            self._questions.write(encode(question))

    async def receive(self) -> Answer:
        while data := await self._answers.read(65536):
            if answers := self._decoder.feed(data):
                return answers[0]
        log_tail = await asyncio.shield(self._log_tail)
        raise EOFError(log_tail or f"exit status {await self._process.wait()}")

    async def stop(self) -> None:
        """Waits for the exit, which frees the child's GPU contexts and RPC connections."""
        self._questions.close()
        kill(self._process)
        await asyncio.gather(self._process.wait(), self._answers.read(), self._log_tail)


def _cards_of(question: Question) -> list[str]:
    """The CUDA or ROCm cards that the answer opens."""
    devices: tuple[str, ...] = ()
    match question:
        case Project():
            devices = question.options.devices
        case ReadGpus():
            devices = question.names
        case ListDevices(card=str(card)):
            devices = (card,)
    return sorted(filter(card_of, devices))


async def _tail(log: asyncio.StreamReader) -> str:
    tail = b""
    while data := await log.read(65536):
        tail = (tail + data)[-_LOG_BYTES:]
    return "; ".join(tail.decode(errors="replace").strip().splitlines()[-_LOG_LINES:])
