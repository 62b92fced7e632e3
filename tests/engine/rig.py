"""The real engine, stepped by hand, on the fake runner unless it is given another."""

import itertools
from collections import defaultdict
from time import perf_counter

from app.core.events import Delta, Failed, Finished, PromptLogprobs
from app.core.jobs import Generate
from app.core.prompt import Prompt
from app.core.sampling import Sampling, Stopping
from app.engine import progress
from app.engine.generator import Generator
from app.engine.kv.cache import KVCache
from app.engine.pacing import Pacing
from app.engine.request import RequestBuilder
from app.engine.sampling.batch import BatchSampler
from app.engine.scheduling.scheduler import Scheduler
from app.engine.scheduling.shares import AdapterRotation, ChunkSizer
from app.engine.speculation.drafter import DraftResources
from app.engine.speculation.speculator import Speculator
from tests.fakes.runner import FakeRunner, FakeVocabulary

VOCABULARY = FakeVocabulary()
GREEDY = Sampling(temperature=0)


def job(max_tokens=8, *, sampling=GREEDY, stopping=None, **fields):
    stopping = stopping or Stopping(max_tokens=max_tokens, ignore_eos=True)
    return Generate(prompt=Prompt([]), sampling=sampling, stopping=stopping, **fields)


class EagerSpeculator(Speculator):
    """Drafts whenever it can. The real choice depends on timings, which a test cannot repeat."""

    def _best_proposal(self, sequence, min_acceptance):
        return super()._best_proposal(sequence, 0)

    def _best_width(self, options, entries, curve, room):
        return min(6, room // len(entries if self._stable_shapes else options) + 1)


class FixedSizer(ChunkSizer):
    def chunk_tokens(self, depth, longest=None):
        return 16


class FixedPacing(Pacing):
    """Overlaps always or never, and holds deltas for a fixed number of steps."""

    def __init__(self, overlap, hold):
        self._overlap, self._holds = overlap, itertools.cycle([True] * hold + [False])

    def should_overlap(self, waited):
        return self._overlap

    def should_hold(self, now, step_seconds, streams):
        return next(self._holds)


class SteadyScheduler(Scheduler):
    """Charges each pass the same, or a busy machine would decide whose turn it is."""

    def _charge(self, batch, seconds):
        super()._charge(batch, 0.01)


class Rig:
    scheduler_type = SteadyScheduler

    def __init__(
        self,
        runner=None,
        vocabulary=VOCABULARY,
        *,
        context=None,
        drafts=False,
        draft_runner=None,
        overlap=False,
        hold=0,
        head=None,
        stable_shapes=False,
        shortlister=None,
        **cache,
    ):
        self.runner = runner = runner or FakeRunner()
        self.cache = KVCache(runner, **cache)
        rewinds = runner.capacity.memory != "recurrent"
        resources = DraftResources(vocabulary, draft_runner, vocabulary.size, head)
        speculator = None
        if drafts:
            speculator = EagerSpeculator(resources, rewinds=rewinds, stable_shapes=stable_shapes)
        turns = AdapterRotation(3, itertools.count().__next__)
        self.scheduler = self.scheduler_type(self.cache, FixedSizer(0), turns, speculator)
        sampler = BatchSampler(shortlister=shortlister)
        self.engine = Generator(runner, self.scheduler, sampler, FixedPacing(overlap, hold))
        self.builder = RequestBuilder(
            vocabulary, None, context or runner.capacity.cells, {"x", "y"}, speculator
        )
        self.events = defaultdict(list)
        self.reports = []
        self._ids = itertools.count()

    def submit(self, tokens, spec=None, media=None, boundaries=()):
        job_id = next(self._ids)
        request = self.builder.build(
            job_id, spec or job(), tokens, media or {}, perf_counter(), boundaries
        )
        if request.job.progress:
            progress.restore(request, request.job.progress, self.builder.speculator)
        self.engine.submit(request)
        self._collect()
        return job_id

    def cancel(self, job_id):
        self.engine.cancel(job_id)
        self._collect()

    def step(self, count=1):
        for _ in range(count):
            self.reports.append(self.engine.step())
            self._collect()
            if isinstance(self.runner, FakeRunner) and self.runner.launched is None:
                assert self.cache.used_cells == self.runner.used_cells
                for slot in range(self.runner.capacity.slots):
                    states = self.cache.checkpoints.of(slot).values()
                    assert all(self.runner.is_checkpoint_of(slot, state) for state in states)

    def drain(self):
        for _ in range(5000):
            if not self.engine.is_busy:
                return
            self.step()
        raise AssertionError("the engine is making no progress")

    def run(self, tokens, spec=None, media=None, boundaries=()):
        job_id = self.submit(tokens, spec, media, boundaries)
        self.drain()
        return job_id

    def deltas(self, job_id, choice=0):
        return [e for e in self.events[job_id] if isinstance(e, Delta) and e.choice == choice]

    def text(self, job_id, choice=0):
        return "".join(piece.text for d in self.deltas(job_id, choice) for piece in d.pieces)

    def logprobs(self, job_id):
        scored = [e for e in self.events[job_id] if isinstance(e, PromptLogprobs)]
        return [each for e in scored + self.deltas(job_id) for each in e.logprobs or []]

    def end(self, job_id):
        """The job's one last event, or None while it runs."""
        ends = [e for e in self.events[job_id] if isinstance(e, Finished | Failed)]
        assert ends in ([], self.events[job_id][-1:])
        return ends[0] if ends else None

    def _collect(self):
        for event in self.engine.events:
            self.events[event.job].append(event)
        self.engine.events.clear()
