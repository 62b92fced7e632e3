"""Seeds what the engine would take from the clock, and watches what it does."""

import itertools
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from app.engine.generator import Generator
from app.engine.pacing import Pacing
from app.engine.sampling import batch
from app.engine.scheduling.admission import Admission
from app.engine.scheduling.scheduler import Scheduler
from app.engine.scheduling.shares import ChunkSizer
from app.engine.speculation.speculator import Speculator
from app.llama.runner import LlamaRunner
from app.llama.windows import Windows
from app.worker.warm_up import WarmUp

# The name under which each call is counted.
_COUNTED = {
    "shares": (LlamaRunner, "share"),
    "checkpoints_restored": (LlamaRunner, "restore_partial"),
    "images": (LlamaRunner, "launch_media"),
    "preemptions": (Admission, "preempt_newest"),
    "window_trims": (Windows, "trim"),
}


class _AtOnce:
    """An executor whose work is done before `submit` returns."""

    def __init__(self, *_):
        pass

    def submit(self, work, *arguments):
        future = Future()
        future.set_result(work(*arguments))
        return future

    def shutdown(self):
        pass


def _seconds(ran):
    return 0.001 + ran.tokens / 20_000


@contextmanager
def seeded_timings(random):
    """Any choice that a timing could lead to may be drawn, and a seed repeats it."""
    pads = random.random() < 0.5
    speculator = Speculator.__init__
    best_proposal, charge = Speculator._best_proposal, Scheduler._charge

    def best_width(self, options, entries, curve, room):
        width = random.choice([0, 0, 2, 3, 4, 4, 8, 32])
        return min(width, room // len(entries) + 1)

    patches = [
        patch.object(
            Speculator,
            "__init__",
            lambda *given, **named: speculator(*given, **named | {"stable_shapes": pads}),
        ),
        patch.object(Speculator, "_best_proposal", lambda s, each, _: best_proposal(s, each, 0)),
        patch.object(Speculator, "_best_width", best_width),
        patch.object(Speculator, "record", lambda s, entries, _: s._costs.record(entries, 1.0)),
        # A pass's time decides which tenant leads the next, and so every later draw.
        patch.object(Scheduler, "_charge", lambda s, ran, _: charge(s, ran, _seconds(ran))),
        patch.object(ChunkSizer, "chunk_tokens", lambda *_: random.choice([24, 64, 320, 2048])),
        patch.object(Pacing, "should_overlap", lambda *_: random.random() < 0.5),
        patch.object(Pacing, "should_hold", lambda *_: random.random() < 0.5),
        patch("app.engine.sampling.batch._FEWEST_SHORTLISTED", 1),
        patch("app.worker.worker.monotonic", itertools.count(0, 0.5).__next__),
        patch("app.worker.spill.ThreadPoolExecutor", _AtOnce),
        # A warm-up that met the poisoned token would rightly refuse the model.
        patch.object(WarmUp, "_tokens", lambda _, count: [32] * count),
    ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield


@contextmanager
def watching(counts, on_pass):
    """Counts calls, and gives `on_pass` each batch with its logits before they are sampled."""

    def spy(owner, name, see):
        original = getattr(owner, name)

        def call(*given):
            see(*given)
            return original(*given)

        return patch.object(owner, name, call)

    with ExitStack() as stack:
        for label, (owner, name) in _COUNTED.items():
            stack.enter_context(spy(owner, name, lambda *_, label=label: counts.update([label])))
        stack.enter_context(spy(batch, "_sample_shortlists", _shortlists(counts)))
        stack.enter_context(spy(LlamaRunner, "_restore", _restores(counts)))
        stack.enter_context(
            spy(Generator, "_commit", lambda _, ran, logits, *__: on_pass(ran, logits))
        )
        yield


def _shortlists(counts):
    def see(logits, draws, shortlists):
        takers = sum(sampler.takes_shortlist for _, sampler, _ in draws)
        # The warm-up's draws share one sampler.
        if len({sampler for _, sampler, _ in draws}) == len(draws):
            counts["shortlisted_rows"] += takers
            counts["shortlists_beside_whole_rows"] += 0 < takers < len(logits)

    return see


def _restores(counts):
    def see(runner, slot, state, part=0):
        counts["spills_restored"] += not part

    return see
