"""What a worker sends to the front: one `Frame` per step, and one whenever it has news."""

from typing import Literal

from msgspec import Struct

from app.core.errors import (
    ContextOverflowError,
    CorralError,
    InvalidRequestError,
    UnavailableError,
    WorkerError,
)
from app.core.loading import ModelInfo
from app.core.prompt import PromptRecord

StopReason = Literal[
    "end_token", "stop_token", "stop_string", "token_limit", "context", "time_limit",
    "no_tokens_requested", "indent",
]  # fmt: skip
MissCause = Literal["new", "changed", "evicted", "unloaded", "no_checkpoint"]


class Piece(Struct, frozen=True, array_like=True):
    """Whole characters of a reply."""

    text: str
    # The text is exactly one control or marker token, and did not merely spell one out.
    special: bool = False


class Candidate(Struct, frozen=True, array_like=True):
    """A token and its log-probability."""

    id: int
    piece: bytes
    # From the raw logits, unless the job says `post_sampling`. Always finite.
    logprob: float


class TokenLogprob(Struct, frozen=True, array_like=True):
    """The token at one position, and the likeliest tokens there."""

    chosen: Candidate
    top: list[Candidate]


class Usage(Struct, frozen=True, kw_only=True):
    """A job's token counts."""

    # The prompt counts once, whatever `n` is.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    # End and stop tokens count.
    generated_tokens: int = 0
    # Of the generated tokens: those written by a grammar, and those taken from drafts.
    forced_tokens: int = 0
    accepted_draft_tokens: int = 0
    drafted_tokens: int = 0
    # The prediction's tokens that the choices hold, and those that they lack.
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class Resources(Struct, frozen=True, kw_only=True):
    """The whole worker's use while a job ran, whatever else it was serving."""

    cpu_seconds: float
    memory_before: int
    memory_after: int
    memory_peak: int


class CacheMiss(Struct, frozen=True):
    """Why a prompt was prefilled, when it was more than a cached conversation that had grown."""

    cause: MissCause
    # The first token that differs if the cause is `changed`, and else the first that was prefilled.
    position: int
    # For `changed`, the index in the client's list. None is the tools, or text outside that list.
    message: int | None = None
    # The prompt's tokens that did not come from the cache.
    tokens: int = 0


class PromptSource(Struct, frozen=True):
    """Where a prompt's tokens came from."""

    cached: int = 0
    # The cached tokens that were prefilled ahead, and that no earlier job has used.
    ahead: int = 0
    # Why the others were prefilled.
    miss: CacheMiss | None = None


class Timings(Struct, frozen=True, kw_only=True):
    """Wall-clock seconds in the worker. A shared step counts in full for every job in it."""

    tokenize: float = 0.0
    # Accepted until first scheduled; from then until the first token; from then until the last.
    queue: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0
    # This job's own part of the above.
    sampling: float = 0.0
    detokenize: float = 0.0
    # Between consecutive tokens of a choice; tokens that came from one step share its time.
    inter_token_mean: float = 0.0
    inter_token_p50: float = 0.0
    inter_token_p95: float = 0.0


class Accepted(Struct, frozen=True, tag=True):
    """The job passed every check, so the front can send its headers."""

    job: int
    prompt_tokens: int
    # Only with `Generate.echo`.
    ids: list[int] | None = None
    pieces: list[bytes] | None = None
    # The request's fields that were cut to fit, here and in `Vectors` and `Ranks`.
    truncated: list[str] = []


class Scheduled(Struct, frozen=True, tag=True):
    """The job has left the queue: its first step has run."""

    job: int
    # When that step began, by `perf_counter`.
    at: float
    # The part of the wait before it that went on tokenising and on encoding images.
    tokenize_seconds: float
    source: PromptSource = PromptSource()


class Prefilled(Struct, frozen=True, tag=True):
    """A pass has computed this many more of the prompt's tokens, and others remain."""

    job: int
    tokens: int


class PromptLogprobs(Struct, frozen=True, tag=True):
    """Scores from token `max(score_from, 1)` on: nothing predicts the first token."""

    job: int
    logprobs: list[TokenLogprob]


class Delta(Struct, frozen=True, tag=True, omit_defaults=True):
    """What one step added to one choice of a job."""

    job: int
    choice: int
    # Text that can no longer become part of a stop string. It may lag `tokens`, or be empty.
    pieces: list[Piece]
    tokens: int
    # One for each of `tokens`. An end token counts, but a complete grammar ends without one.
    logprobs: list[TokenLogprob] | None = None
    # Set on a choice's last delta.
    stop: StopReason | None = None
    stop_string: str | None = None
    # Only with `Generate.with_ids`.
    ids: list[int] | None = None


class Vectors(Struct, frozen=True, tag=True):
    """Little-endian float32, pooled but not normalised, in the order of the inputs."""

    job: int
    vectors: list[bytes]
    truncated: list[str] = []


class Ranks(Struct, frozen=True, tag=True):
    """A relevance logit for each document, in the order of the documents."""

    job: int
    logits: list[float]
    truncated: list[str] = []


class Tokenized(Struct, frozen=True, tag=True):
    """An image's cells appear as negative ids."""

    job: int
    ids: list[int]
    pieces: list[bytes] | None = None


class Detokenized(Struct, frozen=True, tag=True):
    """The answer to `Detokenize`."""

    job: int
    text: str


class Finished(Struct, frozen=True, tag=True):
    """A job's last event, if it succeeded or was cancelled."""

    job: int
    usage: Usage = Usage()
    timings: Timings = Timings()
    resources: Resources | None = None
    # The drafted and the accepted tokens, by the drafter's name.
    drafts: dict[str, tuple[int, int]] = {}
    cancelled: bool = False
    # The front keeps it for the model's next worker.
    prompt_record: PromptRecord | None = None
    # Empty if the job was never scheduled.
    source: PromptSource = PromptSource()


class Paused(Struct, frozen=True, tag=True):
    """A job's last event from this worker. Any worker with the same weights can go on with it."""

    job: int
    # For `Generate.progress`. Only a worker reads it.
    progress: bytes
    # What the job has cost, in case it is cancelled before it resumes.
    so_far: Finished


class Failed(Struct, frozen=True, tag=True):
    """A job's last event, if it was refused or failed."""

    job: int
    kind: Literal["invalid", "overflow", "worker", "shutdown"]
    message: str
    param: str | None = None
    sizes: tuple[int, int] | None = None

    @classmethod
    def of(cls, job: int, error: CorralError) -> "Failed":
        if isinstance(error, ContextOverflowError):
            return cls(job, "overflow", error.message, error.param, error.sizes)
        if isinstance(error, InvalidRequestError):
            return cls(job, "invalid", error.message, error.param)
        return cls(job, "worker", error.message)

    def error(self) -> CorralError:
        if self.kind == "shutdown":
            return UnavailableError(self.message)
        error = _ERRORS[self.kind](self.message, param=self.param)
        if isinstance(error, ContextOverflowError):
            error.sizes = self.sizes
        return error


_ERRORS: dict[str, type[CorralError]] = {
    "invalid": InvalidRequestError,
    "overflow": ContextOverflowError,
    "worker": WorkerError,
}

JobEvent = (
    Accepted
    | Scheduled
    | Prefilled
    | PromptLogprobs
    | Delta
    | Vectors
    | Ranks
    | Tokenized
    | Detokenized
    | Finished
    | Paused
    | Failed
)


class Step(Struct, kw_only=True):
    """One step's work. Its time is counted once, however many requests shared it."""

    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    # Tokens produced for replies, forced and accepted ones included.
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    # Short decode steps are reported several at a time, each with this many sequences.
    passes: int = 1
    sequences: int = 0
    preemptions: int = 0
    # The part of the step spent outside llama.cpp.
    overhead_seconds: float = 0.0
    background: bool = False
    is_ahead: bool = False


class Occupancy(Struct, frozen=True, kw_only=True):
    """The worker's requests and KV cache as they are now, for the gauges."""

    running: int = 0
    # The part of `running` that is background work.
    background: int = 0
    waiting: int = 0
    # KV cells held by running requests, and by those and idle prefixes together.
    active_cells: int = 0
    used_cells: int = 0


class Frame(Struct, frozen=True, tag=True):
    """The events of all jobs since the last frame, sent in one write."""

    events: list[JobEvent]
    occupancy: Occupancy
    step: Step | None = None


class LoadProgress(Struct, frozen=True, tag=True):
    """How far the load has got. It also shows that the worker has not hung."""

    fraction: float
    warming_up: bool = False


class Loaded(Struct, frozen=True, tag=True):
    """The model is ready for jobs."""

    info: ModelInfo


class LoadFailed(Struct, frozen=True, tag=True):
    """The model could not be loaded, and the worker is about to exit."""

    reason: str
    out_of_memory: bool = False


Report = LoadProgress | Loaded | LoadFailed | Frame
