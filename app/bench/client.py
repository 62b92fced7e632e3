"""Timed requests to an OpenAI-compatible server."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import msgspec
from msgspec import Struct

from app.bench.http import BenchError, Http
from app.bench.messages import Message

# The name of the second model, on a server that has room for only one.
OTHER_MODEL = "other"


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(Struct):
    index: int = 0
    function: _Function = msgspec.field(default_factory=_Function)


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _OllamaLine(Struct):
    message: _Delta | None = None
    done: bool = False
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: str | None = None


class _Embeddings(Struct):
    # The vectors are not parsed, to save the client's CPU time.
    data: list[msgspec.Raw]
    usage: _Usage | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_decode_ollama_line = msgspec.json.Decoder(_OllamaLine).decode
_decode_embeddings = msgspec.json.Decoder(_Embeddings).decode


@dataclass
class Reply:
    """One request, with its reply so far and the time at which each part of it arrived."""

    messages: list[Message] = field(default_factory=list)
    sent: float = field(default_factory=perf_counter)
    # When each chunk that carried text or a part of a call arrived.
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    finished: bool = False
    error: str | None = None
    # Set when the first text arrives, or at the end if none does.
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    _partial_line: bytes = b""
    # The name and the arguments so far, by the call's index.
    _calls: dict[int, tuple[str, str]] = field(default_factory=dict)

    def feed(self, data: bytes) -> None:
        """Parse the next bytes of a stream of server-sent events, which may be cut anywhere."""
        now = perf_counter()
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                self._take(_decode_chunk(line[5:]), now)

    def feed_ollama(self, data: bytes) -> None:
        """The same for Ollama's lines of JSON."""
        now = perf_counter()
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in map(_decode_ollama_line, lines):
            usage = _Usage(line.prompt_eval_count, line.eval_count) if line.done else None
            choice = _Choice(line.message, "stop" if line.done else None)
            self._take(_Chunk([choice], usage, line.error), now)

    def tool_calls(self) -> list[tuple[str, str]]:
        """Return each call's name and arguments, leaving out one that was cut short."""
        whole = []
        for name, arguments in self._calls.values():
            with suppress(msgspec.DecodeError):
                msgspec.json.decode(arguments)
                whole.append((name, arguments))
        return whole

    def count(self, usage: _Usage | None) -> None:
        if usage:
            self.prompt_tokens, self.generated_tokens = usage.prompt_tokens, usage.completion_tokens
            if details := usage.prompt_tokens_details:
                self.cached_tokens = details.cached_tokens or 0

    def _take(self, chunk: _Chunk, now: float) -> None:
        self.count(chunk.usage)
        if chunk.error:
            self.error = str(chunk.error)
        for choice in chunk.choices:
            self.finished |= choice.finish_reason is not None
            if not (delta := choice.delta):
                continue
            if delta.content or delta.reasoning_content or delta.reasoning or delta.tool_calls:
                self.text += delta.content or ""
                self.arrivals.append(now)
                self.begun.set()
            for call in delta.tool_calls or ():
                name, arguments = self._calls.get(call.index, ("", ""))
                part = call.function
                self._calls[call.index] = (
                    name or part.name or "",
                    arguments + (part.arguments or ""),
                )


@dataclass
class Client:
    """Sends a workload's requests. A failure sets the reply's `error` instead of raising."""

    http: Http
    model: str
    embedding_model: str

    def with_key(self, api_key: str) -> "Client":
        return replace(self, http=Http(self.http.url, api_key))

    async def chat(self, messages: list[Message], max_tokens: int, **fields: object) -> Reply:
        return await self.fill(Reply(messages), max_tokens, **fields)

    async def fill(self, reply: Reply, max_tokens: int, **fields: object) -> Reply:
        """Like `chat`, but fills a reply that the caller can watch as it grows."""
        body = {
            "model": self.model,
            "messages": reply.messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        return await self._stream("/v1/chat/completions", body, reply, reply.feed)

    async def ollama_chat(
        self, messages: list[Message], max_tokens: int, **options: object
    ) -> Reply:
        """Like `chat`, through Ollama's API."""
        reply = Reply(messages)
        options = {"num_predict": max_tokens, **options}
        body = {"model": self.model, "messages": messages, "options": options}
        return await self._stream("/api/chat", body, reply, reply.feed_ollama)

    async def _stream(
        self, path: str, body: dict[str, Any], reply: Reply, feed: Callable[[bytes], None]
    ) -> Reply:
        try:
            await self.http.stream(path, body, feed)
        except BenchError as error:
            reply.error = error.message
        if not reply.finished:
            reply.error = reply.error or "The stream ended with no finish_reason."
        reply.begun.set()
        return reply

    async def tokenize(self, messages: list[Message], **fields: object) -> list[int]:
        """Return a chat's prompt, by routes that Corral and llama-server share, or raise."""
        chat = {"model": self.model, "messages": messages, **fields}
        prompt = (await self.http.json("/apply-template", chat))["prompt"]
        body = {"model": self.model, "content": prompt, "add_special": True}
        tokens: list[int] = (await self.http.json("/tokenize", body))["tokens"]
        return tokens

    async def embed(self, text: str) -> Reply:
        reply = Reply()
        body = {"model": self.embedding_model, "input": text, "encoding_format": "base64"}
        try:
            embeddings = _decode_embeddings(await self.http.fetch("/v1/embeddings", body))
            reply.count(embeddings.usage)
            if len(embeddings.data) != 1:
                reply.error = f"One text gave {len(embeddings.data)} vectors."
        except (BenchError, msgspec.DecodeError) as error:
            reply.error = str(error)
        return reply


async def first_chat_model(http: Http) -> str:
    try:
        models = (await http.json("/v1/models"))["data"]
    except (msgspec.DecodeError, KeyError, TypeError):
        raise BenchError(f"{http.url} does not list models as OpenAI's API does.") from None
    for model in models:
        if model.get("task") in (None, "generate"):
            return str(model["id"])
    raise BenchError(f"{http.url} lists no chat model. Name one with --model.")
