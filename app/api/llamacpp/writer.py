"""Writes completions in llama-server's own shape."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import aclosing

from msgspec import structs

from app.api.delivery import Json, frame
from app.api.errors import llama_server_envelope, status_of
from app.api.logprobs import spell
from app.api.routing import json_list
from app.core.caller import Caller, Caveat
from app.core.errors import CorralError
from app.core.events import Candidate, StopReason, TokenLogprob
from app.core.replies import ChoiceEnd, Echo, ReplyEnd, ReplyEvent, ReplyEvents, Started, TextDelta
from app.core.requests import CompletionRequest
from app.core.sampling import Sampling
from app.service.collect import collect

_STOP_TYPES: dict[StopReason, str] = {
    "end_token": "eos",
    "stop_token": "eos",
    "stop_string": "word",
}
# Rendering more tokens' probabilities than this would hold up other streams for milliseconds.
_INLINE_LOGPROBS = 256


def describe_settings(sampling: Sampling, max_tokens: int | None, stop: Iterable[str]) -> Json:
    """llama-server's `generation_settings`, in which -1 stands for none."""
    limit = -1 if max_tokens is None else max_tokens
    return structs.asdict(sampling) | {
        "seed": -1 if sampling.seed is None else sampling.seed,
        "logit_bias": [{"token": token, "bias": b} for token, b in sampling.logit_bias.items()],
        "n_predict": limit,
        "max_tokens": limit,
        "stop": list(stop),
    }


class ResultWriter:
    """The `ReplyWriter` of `/completion` and `/infill`."""

    def __init__(
        self, asked: CompletionRequest, fields: list[str], caller: Caller, *, returns_tokens: bool
    ) -> None:
        self._asked = asked
        self._fields = fields
        self._caveats = caller.caveats
        self._returns_tokens = returns_tokens
        self._started = Started("", 0)
        self._prompts: dict[int, str] = {}
        self._has_new_line: defaultdict[int, bool] = defaultdict(bool)

    async def whole(self, events: ReplyEvents) -> Json:
        return (await self.results(events))[0]

    async def results(self, events: ReplyEvents) -> list[Json]:
        reply = await collect(self._noted(events))
        is_large = sum(len(choice.logprobs) for choice in reply.choices) > _INLINE_LOGPROBS
        results = []
        for choice in reply.choices:
            own: Json = {"content": choice.text}
            if self._returns_tokens:
                own["tokens"] = choice.ids
            if choice.logprobs:
                scores = await json_list(self._scored, choice.logprobs, is_large=is_large)
                own["completion_probabilities"] = scores
            results.append(self._result(choice.end, reply.end, own))
        return results

    def render(self, event: ReplyEvent) -> bytes:
        self._note(event)
        match event:
            case TextDelta():
                return b"".join(map(self._partial, _by_token(event)))
            case ReplyEnd():
                return b"".join(frame(self._result(end, event, {})) for end in event.choices)
        return b""

    def heartbeat(self) -> bytes:
        return self._partial(TextDelta(0, ""))

    def error(self, error: CorralError) -> bytes:
        return frame(llama_server_envelope(error, status_of(error)))

    async def _noted(self, events: ReplyEvents) -> ReplyEvents:
        async with aclosing(events):
            async for event in events:
                self._note(event)
                yield event

    def _note(self, event: ReplyEvent) -> None:
        match event:
            case Started():
                self._started = event
            case Echo():
                self._prompts[event.choice] = b"".join(event.pieces).decode(errors="replace")
            case TextDelta():
                self._has_new_line[event.choice] |= "\n" in event.text

    def _partial(self, delta: TextDelta) -> bytes:
        chunk = {
            "index": delta.choice,
            "content": delta.text,
            "tokens": delta.ids or [],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": delta.generated_tokens,
            "tokens_evaluated": self._started.prompt_tokens,
        }
        if delta.logprobs:
            chunk["completion_probabilities"] = list(map(self._scored, delta.logprobs))
        return frame(chunk)

    def _result(self, choice: ChoiceEnd, end: ReplyEnd, own: Json) -> Json:
        started, stop = self._started, self._asked.stopping.strings
        settings = describe_settings(started.sampling or Sampling(), started.max_tokens, stop)
        result = {
            "index": choice.choice,
            "content": "",
            "tokens": [],
            "id_slot": -1,
            "stop": True,
            "model": started.model,
            "tokens_predicted": choice.generated_tokens,
            "tokens_evaluated": choice.prompt_tokens,
            # As in llama-server, this is what the cache holds afterwards, and not what was reused.
            "tokens_cached": choice.prompt_tokens + max(choice.generated_tokens - 1, 0),
            "generation_settings": settings,
            "has_new_line": self._has_new_line[choice.choice],
            "truncated": choice.stop_reason == "context" or Caveat.TRUNCATED in self._caveats,
            "stop_type": _STOP_TYPES.get(choice.stop_reason, "limit"),
            "stopping_word": choice.stop_string or "",
            **end.measurements,
            **own,
        }
        if choice.choice in self._prompts:
            result["prompt"] = self._prompts[choice.choice]
        return _select(result, self._fields) if self._fields else result

    def _scored(self, entry: TokenLogprob) -> Json:
        if not self._asked.post_sampling:
            top = [_token(each) | {"logprob": each.logprob} for each in entry.top]
            return _token(entry.chosen) | {"logprob": entry.chosen.logprob, "top_logprobs": top}
        top = [_token(each) | {"prob": p} for each in entry.top if (p := math.exp(each.logprob))]
        return _token(entry.chosen) | {"prob": math.exp(entry.chosen.logprob), "top_probs": top}


def _token(candidate: Candidate) -> Json:
    return {"id": candidate.id, "token": spell(candidate.piece), "bytes": list(candidate.piece)}


def _by_token(delta: TextDelta) -> list[TextDelta]:
    """Clients read only a chunk's first probabilities, but a draft yields several tokens."""
    entries = delta.logprobs or []
    if len(entries) < 2:
        return [delta]
    texts = [spell(entry.chosen.piece) for entry in entries]
    if "".join(texts) != delta.text:
        texts = [*[""] * (len(entries) - 1), delta.text]
    counts = range(delta.generated_tokens - len(entries) + 1, delta.generated_tokens + 1)
    return [
        TextDelta(delta.choice, text, [entry], count, [entry.chosen.id])
        for text, entry, count in zip(texts, entries, counts, strict=True)
    ]


def _select(result: Json, paths: list[str]) -> Json:
    """Each value under its whole path. A path that leads nowhere is left out."""
    flat = dict(result)
    for name, value in result.items():
        if isinstance(value, dict):
            flat |= {f"{name}/{key}": inner for key, inner in value.items()}
    return {path: flat[path] for path in paths if path in flat}
