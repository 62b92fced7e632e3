"""What a soak client sends, and how it knows that the answer is its own."""

import asyncio
import json
import math
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import httpx2

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
CONTEXT = 1024
KEYS = {name: f"sk-soak-{name}-key" for name in ("clients", "endless", "batches")}
ADMIN_KEY = "sk-soak-admin-key"
# Longer than any queue or load here, so that reaching it means a hang.
PATIENCE = 180
# Batch shape moves log-probabilities and vectors a little. Foreign context moves them a lot.
LOGPROB_TOLERANCE = 0.1
VECTOR_TOLERANCE = 0.02
# Unused on loopback, but each client would otherwise load the certificates again.
_TLS = httpx2.create_ssl_context()
_WORDS = ("oak", "river", "Seven", "lamp", "quietly", "north", "42", "bread", "glass,", "why?")


class BrokenPromiseError(Exception):
    pass


class ClearError(Exception):
    """An error in the envelope, with a message."""

    def __init__(self, body, status=None):
        error = body["error"]
        require(error["message"] and error["code"] != "internal", f"an unclear error: {error}")
        super().__init__(error["message"])
        self.code = error["code"]
        self.status = status


def require(condition, what):
    if not condition:
        raise BrokenPromiseError(what)


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)
    served: Counter = field(default_factory=Counter)
    # By the name of the counter that should agree.
    usage: Counter = field(default_factory=Counter)
    violations: Counter = field(default_factory=Counter)


@dataclass
class Answer:
    text: str = ""
    tokens: list = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, choice):
        self.text += (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        self.tokens += (choice.get("logprobs") or {}).get("content") or []
        self.finish_reason = choice.get("finish_reason") or self.finish_reason

    def agrees_with(self, other):
        """After a near tie goes the other way, the two have nothing more in common."""
        for mine, theirs in zip(self.tokens, other.tokens, strict=False):
            if abs(mine["logprob"] - theirs["logprob"]) > LOGPROB_TOLERANCE:
                return False
            if mine["bytes"] != theirs["bytes"]:
                return True
        return len(self.tokens) == len(other.tokens) > 0


def vectors_agree(first, second):
    return math.dist(first, second) < VECTOR_TOLERANCE


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def words(random, count):
    return " ".join(random.choices(_WORDS, k=count))


def probe_texts():
    """Texts that share prefixes of several lengths, so that they share cache cells."""
    random = Random(0)
    prefixes = [words(random, count) for count in (0, 15, 60)]
    return [f"{prefix} {words(random, 8)}" for prefix in prefixes for _ in range(6)]


class Client:
    def __init__(self, url, model, seed, tally, key="clients"):
        self.model = model
        self.random = Random(seed)
        self.tally = tally
        # What each probe text gave when it had the server to itself.
        self.alone = {}
        self._url = url
        self._headers = bearer(KEYS[key])
        self.reconnect()

    def reconnect(self):
        # A small receive buffer makes a stalled reader felt sooner.
        options = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)]
        transport = httpx2.AsyncHTTPTransport(
            socket_options=options, verify=_TLS, limits=httpx2.Limits(keepalive_expiry=1)
        )
        self.http = httpx2.AsyncClient(
            base_url=self._url, headers=self._headers, transport=transport, timeout=None
        )

    async def probe(self):
        text, expected = self.random.choice(list(self.alone.items()))
        require((await self.greedy(text)).agrees_with(expected), "a reply unlike the one alone")

    async def embed(self):
        texts = self.random.sample(list(self.alone), self.random.randint(1, 4))
        for text, vector in zip(texts, await self.vectors(texts), strict=True):
            require(vectors_agree(vector, self.alone[text]), "a vector unlike the one alone")

    async def marked(self):
        """The schema makes every choice carry this request's own number."""
        mark = self.random.getrandbits(48)
        properties = {"mark": {"const": mark}, "word": {"type": "string", "pattern": "^[a-z]{6}$"}}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        strict = {
            "name": "mark",
            "strict": True,
            "schema": schema | {"additionalProperties": False},
        }
        form = {"type": "json_schema", "json_schema": strict}
        n = self.random.randint(1, 3)
        answers = await self.chat(words(self.random, 10), 96, n=n, response_format=form)
        marks = [json.loads(answer.text)["mark"] for answer in answers]
        require(marks == [mark] * n, "a reply with another request's mark")

    async def conversation(self):
        history = []
        for _ in range(3):
            text = words(self.random, self.random.randint(3, 30))
            (answer,) = await self.chat(text, 24, history=history, temperature=1)
            history += [_user(text), {"role": "assistant", "content": answer.text}]

    async def outgrow(self):
        """Short when it is admitted, and larger than the whole cache by its end."""
        answers = await self.chat(words(self.random, 3), 560, n=4, temperature=1, ignore_eos=True)
        require({answer.finish_reason for answer in answers} == {"length"}, "a reply cut short")

    async def disconnect(self):
        """Hangs up while queued, in prefill or in decode, as the timing falls."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.random.uniform(0.001, 1)):
                if self.model == "embed":
                    await self.vectors(list(self.alone))
                else:
                    await self.chat(words(self.random, 60), 500, ignore_eos=True)

    async def stall(self):
        bulky = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True, "stream": True}
        await self.chat(words(self.random, 5), 200, pause=self.random.uniform(1, 4), **bulky)

    async def bad_request(self):
        good = {"model": self.model, "messages": [_user("Hello")], "max_tokens": 4}
        path, body = self.random.choice(
            [
                (CHAT, json.dumps(good)[:-9]),
                (CHAT, "[" * 5000 + "]" * 5000),
                (CHAT, json.dumps(good | {"model": "missing"})),
                (CHAT, json.dumps(good | {"messages": []})),
                (CHAT, json.dumps(good | {"temperature": -1})),
                (CHAT, json.dumps(good | {"logit_bias": {"99999999": 1}})),
                (CHAT, json.dumps(good | {"messages": [_user("far " * CONTEXT)], "stream": True})),
                (CHAT, json.dumps(good | {"grammar": "root ::= ("})),
                (EMBEDDINGS, json.dumps({"model": self.model, "input": "far " * 9 * CONTEXT})),
            ]
        )
        response = await self.http.post(path, content=body)
        # A stream that waits long for its model has sent its headers, so its refusal is an event.
        if not response.is_error and '"code":"context_length_exceeded"' in response.text:
            return
        require(response.is_error, f"a bad request was accepted: {body[:80]}")
        error = ClearError(response.json(), response.status_code)
        if not response.is_client_error:
            raise error

    async def greedy(self, text):
        (answer,) = await self.chat(text, 12, temperature=0, logprobs=True)
        return answer

    async def vectors(self, texts):
        body = await self._post(EMBEDDINGS, {"model": self.model, "input": texts})
        self._count(body["usage"])
        return [item["embedding"] for item in body["data"]]

    async def chat(self, text, max_tokens, *, history=(), pause=0, **fields):
        messages = [*history, _user(text)]
        body = {"model": self.model, "messages": messages, "max_tokens": max_tokens}
        body |= {"stream": self.random.random() < 0.7, **fields}
        parts = (
            await self._stream(body, pause) if body["stream"] else [await self._post(CHAT, body)]
        )
        answers = [Answer() for _ in range(fields.get("n", 1))]
        for part in parts:
            for choice in part["choices"]:
                answers[choice["index"]].add(choice)
        require(len({part["id"] for part in parts}) == 1, "a stream with several ids")
        require(all(answer.finish_reason for answer in answers), "a reply with no finish_reason")
        self._count(parts[-1]["usage"])
        return answers

    async def _post(self, path, body):
        response = await self.http.post(path, json=body)
        if response.is_error:
            raise ClearError(response.json(), response.status_code)
        return response.json()

    async def _stream(self, body, pause):
        body = body | {"stream_options": {"include_usage": True}}
        async with self.http.stream("POST", CHAT, json=body) as response:
            await asyncio.sleep(pause)
            content = await response.aread()
        if response.is_error:
            raise ClearError(response.json(), response.status_code)
        events = [line[5:].strip() for line in content.splitlines() if line.startswith(b"data:")]
        chunks = [json.loads(event) for event in events if event != b"[DONE]"]
        if "error" in chunks[-1]:
            raise ClearError(chunks[-1])
        require(events[-1] == b"[DONE]", "a stream that just stopped")
        return chunks

    def _count(self, usage):
        self.tally.served[self.model] += 1
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        self.tally.usage.update(
            corral_prompt_tokens_total=usage["prompt_tokens"],
            corral_cached_prompt_tokens_total=cached,
            corral_generated_tokens_total=usage.get("completion_tokens", 0),
        )


def _user(text):
    return {"role": "user", "content": text}
