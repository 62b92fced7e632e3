"""Turns jobs into what an engine takes. Slow ones are prepared off the loop's thread."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

from app.core.errors import InvalidRequestError
from app.core.events import Detokenized, Failed, Tokenized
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
from app.engine.encoder import EncoderRequest
from app.engine.request import Request, RequestBuilder, as_failure
from app.engine.vocabulary import check_ids
from app.worker.boundaries import token_boundaries
from app.worker.inputs import InputTokenizer
from app.worker.prompts import PromptTokenizer, count_characters

Prepared = Request | EncoderRequest | Tokenized | Detokenized | Failed

# Up to here preparing takes about a millisecond, and a thread would only add latency.
_QUICK_CHARACTERS = 2048
_THREADS = 2
_TASKS: dict[type, Task] = {Generate: "generate", Embed: "embed", Rerank: "rerank"}


class Preprocessor:
    """Tokenises jobs, compiles their grammars and encodes their images, before the engine."""

    def __init__(
        self,
        task: Task,
        tokenizer: PromptTokenizer,
        builder: RequestBuilder,
        decode: Callable[[list[int]], str],
        wake: Callable[[], None],
    ) -> None:
        self._task = task
        self._tokenizer = tokenizer
        self._inputs = InputTokenizer(tokenizer)
        self._builder = builder
        self._decode = decode
        self._wake = wake
        self._text_threads = ThreadPoolExecutor(_THREADS, "preprocessor")
        # Images take seconds, and must not queue ahead of a grammar or a long prompt.
        self._image_thread = ThreadPoolExecutor(1, "images")
        self._preparing: dict[int, Future[Prepared]] = {}

    def __len__(self) -> int:
        return len(self._preparing)

    def submit(self, job_id: int, job: Job) -> Prepared | None:
        """The outcome, if it is quick to get; otherwise `finished` gives it later."""
        arrived = perf_counter()
        if _is_quick(job):
            return self._prepare(job_id, job, arrived)
        threads = self._image_thread if _has_images(job) else self._text_threads
        future: Future[Prepared] = Future()
        self._preparing[job_id] = future
        threads.submit(self._prepare_later, future, job_id, job, arrived)
        return None

    def cancel(self, job_id: int) -> bool:
        return self._preparing.pop(job_id, None) is not None

    def finished(self) -> Iterator[Prepared]:
        for job_id in [each for each, future in self._preparing.items() if future.done()]:
            yield self._preparing.pop(job_id).result()

    def _prepare_later(
        self, future: Future[Prepared], job_id: int, job: Job, arrived: float
    ) -> None:
        if job_id in self._preparing:
            future.set_result(self._prepare(job_id, job, arrived))
            self._wake()

    def _prepare(self, job_id: int, job: Job, arrived: float) -> Prepared:
        try:
            return self._build(job_id, job, arrived)
        except Exception as error:
            return Failed.of(job_id, as_failure(error))

    def _build(self, job_id: int, job: Job, arrived: float) -> Prepared:
        task = _TASKS.get(type(job), self._task)
        if task != self._task:
            raise InvalidRequestError(f"This model cannot {task}.", param="model")
        tokenizer, vocabulary = self._tokenizer, self._builder.vocabulary
        match job:
            case Generate():
                return self._build_request(job_id, job, arrived)
            case Tokenize():
                _check_tokenizable(job.prompt)
                ids, _ = tokenizer.prompt(job.prompt)
                pieces = list(map(vocabulary.piece, ids)) if job.with_pieces else None
                return Tokenized(job_id, ids, pieces)
            case Detokenize():
                check_ids(job.ids, vocabulary.size, "tokens")
                return Detokenized(job_id, self._decode(job.ids))
            case Embed():
                inputs = self._inputs.inputs(job.inputs, job.truncation)
            case Rerank():
                inputs = self._inputs.pairs(job.query, job.documents, job.truncation)
        if not inputs:
            raise InvalidRequestError("The request has no inputs.")
        is_rerank = isinstance(job, Rerank)
        return EncoderRequest(job_id, inputs, is_rerank, job.tenant, arrived, perf_counter())

    def _build_request(self, job_id: int, job: Generate, arrived: float) -> Request:
        self._tokenizer.refuse_if_huge(job.prompt)
        tokens, parts = self._tokenizer.prompt(job.prompt)
        boundaries = token_boundaries(job.prompt, tokens, self._tokenizer.vocabulary)
        request = self._builder.build(job_id, job, tokens, dict(parts), arrived, boundaries)
        for part in parts.values():
            if job_id not in self._preparing:
                break
            part.encode()
            # The loop sends a frame, which tells the front that this is progress and no hang.
            self._wake()
        request.usage.accepted = perf_counter()
        return request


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


def _is_quick(job: Job) -> bool:
    match job:
        case Generate() | Tokenize():
            size = count_characters(job.prompt)
            size += sum(len(each.ids) for each in job.prompt.segments if isinstance(each, Tokens))
            if isinstance(job, Generate):
                if job.grammar or job.thinking or job.sampling.dry_multiplier:
                    return False
                size = size * job.n + len(job.sampling.logit_bias)
        case Embed():
            size = sum(map(len, job.inputs))
        case Rerank():
            size = sum(len(job.query) + len(document) for document in job.documents)
        case Detokenize():
            size = len(job.ids)
    return size <= _QUICK_CHARACTERS and not _has_images(job)
