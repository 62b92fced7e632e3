"""Turns jobs into what an engine takes. Slow ones are prepared off the loop's thread."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter

from msgspec import structs

from app.core.errors import CorralError, InvalidRequestError
from app.core.events import Detokenized, Failed, Finished, JobEvent, Paused, Tokenized
from app.core.fairness import FairExecutor
from app.core.jobs import (
    MOST_TOKENIZED_CHARACTERS,
    Detokenize,
    Embed,
    Generate,
    Job,
    Rerank,
    Tokenize,
)
from app.core.loading import Task
from app.core.prompt import Image, Prompt, Tokens
from app.engine import progress
from app.engine.encoder import EncoderRequest
from app.engine.request import Request, RequestBuilder, as_failure
from app.engine.runner import check_ids
from app.worker.inputs import InputTokenizer
from app.worker.prompts import PromptTokenizer, count_characters, token_boundaries

# Costs are in tokens, of about 8 bytes each. A sequence's own objects take as much as this many.
_SEQUENCE_COST = 1024
_CHARACTERS_PER_TOKEN = 4
# Two full batches of short prompts, so that the next is ready before the engine runs dry.
_WINDOW = 2**22
_SMALL = 16 * _SEQUENCE_COST

Prepared = Request | EncoderRequest | Tokenized | Detokenized | Failed | Finished

# Up to here preparing takes about a millisecond, and a thread would only add latency.
_QUICK_CHARACTERS = 2048
_CHARACTERS_PER_JOB = 128
# A tenant's further requests between two steps go to a thread, however quick they are.
_QUICK_REQUESTS = 64
_TASKS: dict[type, Task] = {Generate: "generate", Embed: "embed", Rerank: "rerank"}


@dataclass(slots=True, eq=False)
class Submission:
    """Jobs that are accepted or refused together, by their ids. A cancel removes one."""

    tenant: str
    jobs: dict[int, Job]
    arrived: float = field(default_factory=perf_counter)


def size_of(job: Job) -> int:
    """The characters and token ids in all of the job's sequences."""
    match job:
        case Generate():
            each = _prompt_size(job.prompt) + len(job.prediction)
            return each * job.n + len(job.sampling.logit_bias)
        case Tokenize():
            return _prompt_size(job.prompt)
        case Embed():
            return sum(_prompt_size(x) if isinstance(x, Prompt) else len(x) for x in job.inputs)
        case Rerank():
            return sum(len(job.query) + len(document) for document in job.documents)
        case Detokenize():
            return len(job.ids)


def _prompt_size(prompt: Prompt) -> int:
    ids = sum(len(each.ids) for each in prompt.segments if isinstance(each, Tokens))
    return count_characters(prompt) + ids


class Backlog:
    """Requests for many sequences, which wait here as plain text until their tenant has room.

    So each tenant has only so many sequences in memory.
    Other requests need not wait, since the front's limits on requests and bodies bound their cost.
    """

    def __init__(self) -> None:
        self._waiting: defaultdict[str, deque[Submission]] = defaultdict(deque)
        # The tenant and the cost of each job that has been let through and has not ended.
        self._costs: dict[int, tuple[str, int]] = {}
        self._held: Counter[str] = Counter()

    def holds_back(self, submission: Submission) -> bool:
        """Take the request if it is a large one. `released` gives it back."""
        jobs = submission.jobs.values()
        is_large = sum(map(_sequences, jobs)) > 1 and sum(map(_cost, jobs)) > _SMALL
        if is_large:
            self._waiting[submission.tenant].append(submission)
        return is_large

    def discard(self, submission: Submission) -> None:
        if submission in (line := self._waiting.get(submission.tenant, deque())):
            line.remove(submission)

    def released(self) -> Iterator[Submission]:
        for tenant, line in list(self._waiting.items()):
            while line and self._held[tenant] < _WINDOW:
                submission = line.popleft()
                for job_id, job in submission.jobs.items():
                    self._costs[job_id] = tenant, (cost := _cost(job))
                    self._held[tenant] += cost
                yield submission
            if not line:
                del self._waiting[tenant]

    def note_ended(self, events: list[JobEvent]) -> None:
        for event in events if self._costs else ():
            if isinstance(event, Finished | Failed | Paused) and event.job in self._costs:
                tenant, cost = self._costs.pop(event.job)
                self._held[tenant] -= cost


def _sequences(job: Job) -> int:
    match job:
        case Generate():
            return job.n
        case Embed():
            return len(job.inputs)
        case Rerank():
            return len(job.documents)
    return 0


def _cost(job: Job) -> int:
    return _sequences(job) * _SEQUENCE_COST + size_of(job) // _CHARACTERS_PER_TOKEN


class Preprocessor:
    """Tokenises jobs, compiles their grammars and encodes their images, before the engine."""

    def __init__(
        self,
        task: Task,
        tokenizer: PromptTokenizer,
        builder: RequestBuilder,
        wake: Callable[[], None],
    ) -> None:
        self._task = task
        self._tokenizer = tokenizer
        self._inputs = InputTokenizer(tokenizer)
        self._builder = builder
        self._wake = wake
        self._text_threads = FairExecutor("preprocessor", shared=2, most=8)
        # Images take seconds, and must not queue ahead of a grammar or a long prompt.
        self._image_thread = FairExecutor("images", shared=1, most=1)
        self._backlog = Backlog()
        # By job id, until `finished` gives the job's outcome or it is cancelled.
        self._pending: dict[int, Submission] = {}
        self._futures: dict[Submission, Future[None]] = {}
        self._done: deque[dict[int, Prepared]] = deque()
        self._quick_requests: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._pending)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._pending

    def submit(self, submission: Submission) -> None:
        """Take a request's jobs. `finished` gives their outcomes, all together."""
        self._pending |= dict.fromkeys(submission.jobs, submission)
        if not self._backlog.holds_back(submission):
            self._start(submission)

    def cancel(self, job_id: int) -> bool:
        """Whether the job was still here."""
        if not (submission := self._pending.pop(job_id, None)):
            return False
        del submission.jobs[job_id]
        if not submission.jobs:
            self._backlog.discard(submission)
            if future := self._futures.pop(submission, None):
                future.cancel()
        return True

    def finished(self) -> Iterator[Prepared]:
        """Call this once between steps."""
        while self._done:
            for job_id, prepared in self._done.popleft().items():
                if submission := self._pending.pop(job_id, None):
                    self._futures.pop(submission, None)
                    yield prepared
        self._quick_requests.clear()

    def release_backlog(self, events: list[JobEvent]) -> None:
        """Start on the requests for which there is room, now that these events have happened."""
        self._backlog.note_ended(events)
        for submission in self._backlog.released():
            self._start_in_thread(submission)

    def _start(self, submission: Submission) -> None:
        self._quick_requests[submission.tenant] += 1
        if self._quick_requests[submission.tenant] <= _QUICK_REQUESTS and _is_quick(submission):
            self._done.append(self._prepare(submission.jobs, submission.arrived))
        else:
            self._start_in_thread(submission)

    def _start_in_thread(self, submission: Submission) -> None:
        jobs = submission.jobs.copy()

        def prepare() -> None:
            self._done.append(self._prepare(jobs, submission.arrived))
            self._wake()

        threads = self._image_thread if any(map(_has_images, jobs.values())) else self._text_threads
        self._futures[submission] = threads.submit(submission.tenant, prepare)

    def _prepare(self, jobs: dict[int, Job], arrived: float) -> dict[int, Prepared]:
        prepared: dict[int, Prepared] = {}
        for job_id, job in jobs.items():
            if job_id not in self._pending:
                continue
            try:
                prepared[job_id] = self._build(job_id, job, arrived)
            except Exception as error:
                # The request fails as a whole, so its other jobs must not run or be charged for.
                failed = Failed.of(job_id, _blamed(as_failure(error), job))
                others = {each: Finished(each, cancelled=True) for each in jobs if each != job_id}
                return {job_id: failed, **others}
        return prepared

    def _build(self, job_id: int, job: Job, arrived: float) -> Prepared:
        # A job counts as accepted once its own work is done, so that every wait counts as queueing.
        waited = perf_counter() - arrived
        task = _TASKS.get(type(job), self._task)
        if task != self._task:
            raise InvalidRequestError(f"This model cannot {task}.", param="model")
        tokenizer, vocabulary = self._tokenizer, self._tokenizer.vocabulary
        match job:
            case Generate():
                request = self._build_request(job_id, job, arrived)
                request.usage.accepted = perf_counter() - waited
                if job.progress:
                    progress.restore(request, job.progress, self._builder.speculator)
                return request
            case Tokenize():
                _check_tokenizable(job.prompt)
                ids, _ = tokenizer.prompt(job.prompt)
                pieces = list(map(vocabulary.piece, ids)) if job.with_pieces else None
                return Tokenized(job_id, ids, pieces)
            case Detokenize():
                check_ids(job.ids, vocabulary.size, "tokens")
                return Detokenized(job_id, vocabulary.decode(job.ids))
            case Embed():
                inputs = self._inputs.inputs(job.inputs, job.truncation)
            case Rerank():
                inputs = self._inputs.pairs(job.query, job.documents, job.truncation)
        if not inputs:
            raise InvalidRequestError("The request has no inputs.")
        is_rerank, accepted = isinstance(job, Rerank), perf_counter() - waited
        return EncoderRequest(
            job_id, inputs, is_rerank, job.tenant, arrived, accepted, job.background
        )

    def _build_request(self, job_id: int, job: Generate, arrived: float) -> Request:
        self._tokenizer.refuse_if_huge(job.prompt)
        truncated: list[str] = []
        tokens, parts = self._tokenizer.prompt(job.prompt, truncated.append)
        boundaries = token_boundaries(job.prompt, tokens, self._tokenizer.vocabulary)
        request = self._builder.build(job_id, job, tokens, dict(parts), arrived, boundaries)
        request.accepted = structs.replace(request.accepted, truncated=truncated)
        for part in parts.values():
            if job_id not in self._pending:
                break
            part.encode()
            # The loop sends a frame, which tells the front that this is progress and no hang.
            self._wake()
        return request


def _blamed(error: CorralError, job: Job) -> CorralError:
    """Say which of a request's several prompts is at fault."""
    if (
        isinstance(job, Generate)
        and job.prompt_index is not None
        and error.param == job.prompt.param
    ):
        error.message += f" The prompt at fault is '{error.param}[{job.prompt_index}]'."
    return error


def _check_tokenizable(prompt: Prompt) -> None:
    if count_characters(prompt) > MOST_TOKENIZED_CHARACTERS:
        raise InvalidRequestError(
            f"'{prompt.param}' has more than {MOST_TOKENIZED_CHARACTERS:,} characters; "
            "tokenise it in parts.",
            param=prompt.param,
        )


def _has_images(job: Job) -> bool:
    return isinstance(job, Generate | Tokenize) and any(
        isinstance(segment, Image) for segment in job.prompt.segments
    )


def _needs_compiling(job: Job) -> bool:
    return isinstance(job, Generate) and bool(
        job.grammar or job.thinking or job.sampling.dry_multiplier or job.progress
    )


def _is_quick(submission: Submission) -> bool:
    jobs = submission.jobs.values()
    size = sum(map(size_of, jobs)) + _CHARACTERS_PER_JOB * (len(jobs) - 1)
    return size <= _QUICK_CHARACTERS and not any(
        _needs_compiling(job) or _has_images(job) for job in jobs
    )
