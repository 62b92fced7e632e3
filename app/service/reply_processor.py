"""Runs generation jobs and turns the worker's events into reply events.

The last of those carries the reply's `timings` and `profile`, the same JSON in every dialect.
"""

import time
from collections import defaultdict
from collections.abc import Sequence

from typing_extensions import TypedDict

from app.core.caller import Caveat
from app.core.events import (
    Accepted,
    CacheMiss,
    Delta,
    Finished,
    JobEvent,
    MissCause,
    Prefilled,
    PromptLogprobs,
    Resources,
    Scheduled,
    StopReason,
    Timings,
    TokenLogprob,
    Usage,
)
from app.core.jobs import Generate
from app.core.prompt import Prompt, Text
from app.core.replies import (
    ChoiceEnd,
    Echo,
    FinishReason,
    ReasoningDelta,
    ReplyEnd,
    ReplyEvent,
    ReplyEvents,
    Started,
    TextDelta,
    ToolCallArguments,
)
from app.core.requests import GenerationRequest
from app.service.choices import ChoiceProcessor, ChunkBuffer
from app.service.leased_model import LeasedModel, total_usage
from app.service.limits import check_held_logprobs

_NATURAL_ENDS: frozenset[StopReason] = frozenset({"end_token", "stop_token", "stop_string"})
# These timings add up across a request's jobs. The others overlap, so the longest counts.
_ADDITIVE_TIMINGS = frozenset({"tokenize", "sampling", "detokenize"})


class ReplyCacheMiss(TypedDict):
    """Why the prompt was prefilled, from which token on, and in which of the request's messages."""

    cause: MissCause
    position: int
    message: int | None


class ReplyTimings(TypedDict):
    """Speeds, under llama-server's names. `prompt_n` leaves out the `cache_n` cached tokens."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    draft_n: int
    draft_n_accepted: int
    cache_miss: ReplyCacheMiss | None


class ReplyProfile(TypedDict):
    """Where a request's time went. CPU time and memory are the whole worker's."""

    queue_ms: float
    load_ms: float
    tokenize_ms: float
    prefill_ms: float
    first_token_ms: float
    decode_ms: float
    sampling_ms: float
    detokenize_ms: float
    delivery_ms: float
    total_ms: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    inter_token_mean_ms: float
    inter_token_p50_ms: float
    inter_token_p95_ms: float
    prompt_characters: int
    output_characters: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    forced_tokens: int
    drafted_tokens: int
    accepted_draft_tokens: int
    stop_reasons: list[StopReason]
    devices: list[str]
    backend: str
    architecture: str
    worker_cpu_ms: float | None
    memory_before_bytes: int | None
    memory_after_bytes: int | None
    memory_peak_bytes: int | None


def reply_timings(
    usage: Usage, seconds: Timings, miss: CacheMiss | None, choices: int
) -> ReplyTimings:
    prefilled = usage.prompt_tokens - usage.cached_tokens
    # Each choice's first token comes out of the prefill, before the decode clock starts.
    decoded = max(usage.generated_tokens - choices, 0)
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": prefilled,
        "prompt_ms": _ms(seconds.prefill),
        "prompt_per_token_ms": _ratio(1000 * seconds.prefill, prefilled),
        "prompt_per_second": _ratio(prefilled, seconds.prefill),
        "predicted_n": usage.generated_tokens,
        "predicted_ms": _ms(seconds.decode),
        "predicted_per_token_ms": _ratio(1000 * seconds.decode, decoded),
        "predicted_per_second": _ratio(decoded, seconds.decode),
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_draft_tokens,
        "cache_miss": reply_cache_miss(miss),
    }


def reply_cache_miss(miss: CacheMiss | None) -> ReplyCacheMiss | None:
    if miss is None:
        return None
    return {"cause": miss.cause, "position": miss.position, "message": miss.message}


def reply_profile(
    leased: LeasedModel,
    ends: Sequence[ChoiceEnd],
    resources: Resources | None,
    *,
    delivery: float,
    prompt_characters: int,
    output_characters: int,
) -> ReplyProfile:
    """The profile of a request that has ended, and whose record is therefore complete."""
    usage, record, info = leased.usage, leased.caller.record, leased.info
    worker = record.timings or Timings()
    rates = reply_timings(usage, worker, record.cache_miss, len(ends))
    return {
        "queue_ms": _ms(record.timeline.seconds()["queue"]),
        "load_ms": _ms(leased.lease.load_seconds),
        "tokenize_ms": _ms(worker.tokenize),
        "prefill_ms": _ms(worker.prefill),
        "first_token_ms": _ms(record.first_token or 0.0),
        "decode_ms": _ms(worker.decode),
        "sampling_ms": _ms(worker.sampling),
        "detokenize_ms": _ms(worker.detokenize),
        "delivery_ms": _ms(delivery),
        "total_ms": _ms(time.perf_counter() - leased.arrived),
        "prefill_tokens_per_second": rates["prompt_per_second"],
        "decode_tokens_per_second": rates["predicted_per_second"],
        "inter_token_mean_ms": _ms(worker.inter_token_mean),
        "inter_token_p50_ms": _ms(worker.inter_token_p50),
        "inter_token_p95_ms": _ms(worker.inter_token_p95),
        "prompt_characters": prompt_characters,
        "output_characters": output_characters,
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "generated_tokens": usage.generated_tokens,
        "forced_tokens": usage.forced_tokens,
        "drafted_tokens": usage.drafted_tokens,
        "accepted_draft_tokens": usage.accepted_draft_tokens,
        "stop_reasons": [each.stop_reason for each in ends],
        "devices": list(info.devices),
        "backend": info.backend,
        "architecture": info.architecture,
        "worker_cpu_ms": _ms(resources.cpu_seconds) if resources else None,
        "memory_before_bytes": resources.memory_before if resources else None,
        "memory_after_bytes": resources.memory_after if resources else None,
        "memory_peak_bytes": resources.memory_peak if resources else None,
    }


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)


def _ratio(amount: float, per: float) -> float:
    return round(amount / per, 3) if per else 0.0


class ReplyProcessor:
    """Produces one request's reply events, for chats and completions alike.

    There is one job for each prompt. `choices` has a processor for each choice of each, in order.
    """

    def __init__(
        self,
        leased: LeasedModel,
        request: GenerationRequest,
        jobs: Sequence[Generate],
        choices: Sequence[ChoiceProcessor],
    ) -> None:
        self._leased = leased
        self._record = leased.caller.record
        self._jobs = jobs
        self._n = request.n
        self._choices = choices
        self._buffers = [ChunkBuffer(request.min_chunk_tokens) for _ in choices]
        self._accepted: dict[int, Accepted] = {}
        self._prompt_logprobs: defaultdict[int, list[TokenLogprob]] = defaultdict(list)
        self._finished: list[Finished] = []
        self._ends: list[ChoiceEnd] = []
        self._awaiting_echo = set(range(len(choices))) if jobs[0].echo else set()
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._tokens = 0
        self._choice_tokens = [0] * len(choices)
        self._characters = 0

    @property
    def prompt_hash(self) -> int | None:
        """What the worker knows the prompt by, once its job has finished."""
        record = self._finished[0].prompt_record
        return record.end if record else None

    async def run(self) -> ReplyEvents:
        async with self._leased.run(self._jobs) as events:
            # `Started` waits until every prompt is accepted, because a later one may still be
            # refused.
            early: list[ReplyEvent] = []
            async for index, event in events:
                early += self._translate(index, event)
                if len(self._accepted) == len(self._jobs):
                    break
            if (job := self._jobs[0]).score_from is not None:
                check_held_logprobs(self._prompt_tokens * job.n * (1 + (job.logprobs or 0)))
            name, limit = self._leased.name, job.stopping.max_tokens
            for reply in (Started(name, self._prompt_tokens, job.sampling, limit), *early):
                yield reply
            async for index, event in events:
                for reply in self._translate(index, event):
                    yield reply
            end = self._end(events.delivery_seconds)
        yield end

    def _translate(self, index: int, event: JobEvent) -> list[ReplyEvent]:
        match event:
            case Delta():
                return self._on_delta(index, event)
            case Accepted():
                self._accepted[index] = event
                self._leased.caller.caveats.add(Caveat.TRUNCATED, event.truncated)
                self._prompt_tokens += event.prompt_tokens
                self._record_usage()
            case Scheduled():
                self._record.note_scheduled(event)
                self._cached_tokens += event.source.cached
                self._record_usage()
            case Prefilled():
                self._record.prefilled_tokens += event.tokens
            case PromptLogprobs():
                self._prompt_logprobs[index] += event.logprobs
            case Finished():
                self._finished.append(event)
        return []

    def _record_usage(self) -> None:
        """Keeps the counts current, for a request that is listed as it runs or is cut short."""
        self._record.usage = Usage(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._tokens,
        )

    def _on_delta(self, index: int, delta: Delta) -> list[ReplyEvent]:
        if self._record.first_token is None:
            self._record.first_token = time.perf_counter() - self._leased.arrived
            self._record.timeline.enter("decode")
        self._tokens += delta.tokens
        self._record_usage()
        choice = index * self._n + delta.choice
        self._choice_tokens[choice] += delta.tokens
        processor = self._choices[choice]
        replies = self._buffers[choice].add(processor.process(delta, self._tokens), delta)
        for reply in replies:
            if isinstance(reply, (TextDelta, ReasoningDelta, ToolCallArguments)):
                self._characters += len(reply.text)
        if choice in self._awaiting_echo:
            self._awaiting_echo.remove(choice)
            replies.insert(0, self._echo(index, choice))
        if delta.stop:
            counts = self._accepted[index].prompt_tokens, self._choice_tokens[choice]
            may_shift = self._jobs[index].stopping.shift_keep is not None
            if may_shift and sum(counts) > self._leased.info.context:
                self._leased.caller.caveats.add(Caveat.TRUNCATED, ["context"])
            reason = _finish_reason(delta.stop, processor.made_whole_calls)
            self._record.finish_reason = reason
            self._ends.append(ChoiceEnd(choice, reason, delta.stop, delta.stop_string, *counts))
            replies.append(self._ends[-1])
        return replies

    def _echo(self, index: int, choice: int) -> Echo:
        job = self._jobs[index]
        pieces = self._accepted[index].pieces or []
        is_text = isinstance(job.prompt.segments[0], Text)
        text = _text_of(job.prompt) if is_text else b"".join(pieces).decode(errors="replace")
        logprobs = None if job.score_from is None else self._prompt_logprobs[index]
        return Echo(choice, text, pieces, logprobs)

    def _end(self, delivery: float) -> ReplyEnd:
        record = self._record
        record.usage = usage = total_usage(finished.usage for finished in self._finished)
        record.timings = _combine([finished.timings for finished in self._finished])
        misses = (each.source.miss for each in self._finished if each.source.miss)
        record.cache_miss = max(misses, key=lambda miss: miss.tokens, default=None)
        ends = sorted(self._ends, key=lambda end: end.choice)
        timings = reply_timings(usage, record.timings, record.cache_miss, len(ends))
        measured: dict[str, object] = {"timings": timings}
        if self._jobs[0].profile:
            measured["profile"] = reply_profile(
                self._leased,
                ends,
                self._finished[-1].resources,
                delivery=delivery,
                prompt_characters=sum(len(_text_of(job.prompt)) for job in self._jobs),
                output_characters=self._characters,
            )
        reasoning_tokens = sum(processor.reasoning_tokens for processor in self._choices)
        return ReplyEnd(usage, ends, reasoning_tokens, measured)


def _finish_reason(stop: StopReason, made_whole_calls: bool) -> FinishReason:
    if stop not in _NATURAL_ENDS:
        return "length"
    return "tool_calls" if made_whole_calls else "stop"


def _text_of(prompt: Prompt) -> str:
    return "".join(segment.text for segment in prompt.segments if isinstance(segment, Text))


def _combine(timings: list[Timings]) -> Timings:
    combined = {}
    for name in Timings.__struct_fields__:
        values = [getattr(each, name) for each in timings]
        combined[name] = sum(values) if name in _ADDITIVE_TIMINGS else max(values)
    return Timings(**combined)
