"""Carries a paused request from one worker to the next.

The next worker builds the request from its job as usual, which makes all that is native or shared.
The rest is plain Python, and is pickled whole, so that state which is added later cannot be
forgotten. The bytes pass only from a worker, through the front's memory, to another worker.
"""

import io
import pickle
from array import array
from dataclasses import replace
from time import perf_counter

from msgspec import structs

from app.core.errors import WorkerError
from app.engine.completion import Completion
from app.engine.request import Request
from app.engine.speculation.speculator import Speculator


def save(request: Request) -> bytes:
    """Call it between passes, while the request's sequences still have their slots."""
    places = [
        (array("q", each.sequence.tokens), each.sequence.unscored, each.sequence.computed)
        for each in request.completions
    ]
    samplers = [each.sampler.save() for each in request.completions]
    # What was worked ahead is this worker's to report.
    source, record = structs.replace(request.digest.source, ahead=0), request.digest.record
    whole = request.usage, request.completions, request.unfinished, request.prompt_logprobs
    numbers = {
        id(each): number for number, each in enumerate(_rebuilt(request)) if each is not None
    }

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return numbers.get(id(value))

    file = io.BytesIO()
    Pickler(file).dump((perf_counter(), places, samplers, source, record, whole))
    return file.getvalue()


def restore(request: Request, progress: bytes, speculator: Speculator | None) -> None:
    """Bring a request that has just been built to where `save` found it."""
    rebuilt, context = _rebuilt(request), request.completions[0].context

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return rebuilt[number]

    paused, places, samplers, source, record, whole = Unpickler(io.BytesIO(progress)).load()
    arrived = request.usage.arrived
    request.usage, request.completions, request.unfinished, request.prompt_logprobs = whole
    request.digest.source, request.digest.record = source, record
    for each, (tokens, unscored, computed), sampler in zip(
        request.completions, places, samplers, strict=True
    ):
        each.sequence.unscored = unscored
        if each in request.unfinished:
            each.sampler.restore(sampler)
            _move_to(each, list(tokens), context, speculator)
            request.computed_before = max(request.computed_before, computed)
        each.output.skip_time(arrived - paused)
    request.usage.skip_time(arrived - paused)
    request.rebuild_seconds = perf_counter() - arrived


def _rebuilt(request: Request) -> list[object]:
    """What the completions refer to, but must not take along."""
    rebuilt: list[object] = [request.job, request.job.stopping]
    for each in request.completions:
        rebuilt += each.vocabulary, each.sequence, each.sampler, each.sampler.constraint
    return rebuilt


def _move_to(
    completion: Completion, tokens: list[int], context: int, speculator: Speculator | None
) -> None:
    if context < completion.context and len(tokens) >= context:
        raise WorkerError(
            f"The reply was paused for another model, and has {len(tokens):,} tokens with its "
            f"prompt, but its own model came back with a context of {context:,}. Raise its "
            "`context` or free some memory, and ask again."
        )
    # A larger context would be shifted at other places.
    completion.context = min(context, completion.context)
    old = completion.sequence
    # A drafter finds its place in the grammar from the whole reply, which a shift may have cut.
    old.tokens += completion.sampler.written
    if old.tokens != tokens:
        completion.sequence = replace(old, tokens=tokens)
        if speculator:
            speculator.replace(old, completion.sequence)
