"""The generation engine: requests in, events out, one step at a time."""

from time import perf_counter

import numpy as np

from app.core.errors import CorralError, WorkerError
from app.core.events import Failed, Finished, JobEvent, Occupancy, PromptLogprobs, Step
from app.engine.choice import Choice
from app.engine.request import Request, as_failure
from app.engine.runner import Feed, Logits, NoRoomError, Runner, StepError
from app.engine.sampling.logprobs import describe, log_softmax
from app.engine.scheduling.scheduler import Plan, Scheduler
from app.engine.sequence import Sequence
from app.engine.vocabulary import Vocabulary

_NO_LOGITS: Logits = np.empty((0, 0), np.float32)


class Generator:
    def __init__(self, runner: Runner, scheduler: Scheduler, vocabulary: Vocabulary) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._roster = scheduler.roster
        self._vocabulary = vocabulary
        self._requests: dict[int, Request] = {}
        self._deadlines: dict[Request, float] = {}
        # Exactly the sequences that are on the roster.
        self._owners: dict[Sequence, tuple[Request, Choice]] = {}
        # Emptied by whoever sends them.
        self.events: list[JobEvent] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    def occupancy(self) -> Occupancy:
        running = len({self._owners[sequence][0] for sequence in self._roster.running})
        cache = self._scheduler.cache
        return Occupancy(
            running=running,
            waiting=len(self._requests) - running,
            active_cells=cache.active_cells,
            used_cells=cache.used_cells,
        )

    def submit(self, request: Request) -> None:
        self._requests[request.id] = request
        self.events.append(request.accepted)
        if request.job.stopping.max_seconds is not None:
            self._deadlines[request] = request.ledger.arrived + request.job.stopping.max_seconds
        first = request.choices[0]
        if first.sequence.unscored is not None:
            self._enlist(request, first)
            return
        if request.job.score_from is not None:
            self.events.append(PromptLogprobs(request.id, []))
        self._begin(request, request.choices)

    def cancel(self, job_id: int) -> None:
        if request := self._requests.get(job_id):
            self._end(request, cancelled=True)

    def spill(self) -> None:
        """Give up every request, and save the prefixes most worth having after a restart."""
        for job_id in list(self._requests):
            self.cancel(job_id)
        self._scheduler.cache.spill_recent()

    def step(self) -> Step | None:
        started, preemptions = perf_counter(), self._roster.preemptions
        self._expire(started)
        plan = self._scheduler.plan()
        if plan is None:
            return None
        run_started = perf_counter()
        try:
            logits = self._run(plan)
        except (NoRoomError, StepError) as error:
            self._recover(plan, error)
            return None
        run_seconds = perf_counter() - run_started
        produced = self._absorb(plan, logits, run_started, run_seconds)
        seconds = perf_counter() - started
        return Step(
            prefill_tokens=plan.tokens if plan.is_prefill else 0,
            prefill_seconds=seconds if plan.is_prefill else 0.0,
            decode_tokens=0 if plan.is_prefill else produced,
            decode_seconds=0.0 if plan.is_prefill else seconds,
            sequences=len(plan.feeds),
            preemptions=self._roster.preemptions - preemptions,
            overhead_seconds=seconds - run_seconds,
        )

    def _run(self, plan: Plan) -> Logits:
        self._runner.use_adapter(self._scheduler.turns.current)
        if plan.media is None:
            return self._runner.run(plan.feeds)
        self._runner.run_media(plan.feeds[0].slot, plan.feeds[0].position, plan.media)
        return _NO_LOGITS

    def _absorb(self, plan: Plan, logits: Logits, started: float, seconds: float) -> int:
        """Choose tokens, commit the plan and report. Gives the number of tokens produced."""
        advanced: list[tuple[Request, Choice]] = []
        scored: list[Request] = []
        failures: dict[Request, CorralError] = {}
        row = 0
        for sequence, feed in zip(plan.sequences, plan.feeds, strict=True):
            owner = request, choice = self._owners[sequence]
            if request.ledger.scheduled is None:
                request.ledger.scheduled = started
                request.ledger.cached_tokens = sequence.computed
            try:
                if feed.outputs and sequence.unscored is None:
                    choice.advance(logits, row, plan.drafts.get(sequence))
                    advanced.append(owner)
                elif feed.outputs and self._score(request, feed, logits[row : row + feed.outputs]):
                    scored.append(request)
                    advanced.append(owner)
            except Exception as error:
                failures[request] = as_failure(error)
            row += feed.outputs
        self._scheduler.commit(plan, seconds)
        for request, failure in failures.items():
            self._end(request, error=failure)
        now = perf_counter()
        produced = sum(self._report(*owner, now) for owner in advanced if owner[0] not in failures)
        for request in scored:
            self._begin(request, request.choices[1:])
        return produced

    def _score(self, request: Request, feed: Feed, rows: Logits) -> bool:
        """Score the prompt tokens that these rows predict. True once the prompt is finished."""
        choice = request.choices[0]
        sequence = choice.sequence
        assert sequence.unscored is not None
        top = request.job.logprobs or 0
        targets = sequence.tokens[sequence.unscored : sequence.unscored + feed.outputs]
        for row, token in zip(rows, targets, strict=False):
            request.prompt_logprobs.append(describe(log_softmax(row), token, top, self._vocabulary))
        sequence.unscored += len(targets)
        # The last token's row predicts nothing in the prompt: it starts the reply.
        if len(targets) == feed.outputs:
            return False
        sequence.unscored = None
        self.events.append(PromptLogprobs(request.id, request.prompt_logprobs))
        if request.job.stopping.max_tokens == 0:
            choice.finish("no_tokens_requested")
        else:
            choice.advance(rows, len(rows) - 1, None)
        return True

    def _begin(self, request: Request, choices: list[Choice]) -> None:
        try:
            for choice in choices:
                choice.begin()
                if choice.stop:
                    self._report(request, choice, perf_counter())
                    continue
                if choice.is_full:
                    choice.shift_context()
                self._enlist(request, choice)
        except Exception as error:
            self._end(request, error=as_failure(error))

    def _enlist(self, request: Request, choice: Choice) -> None:
        self._owners[choice.sequence] = (request, choice)
        self._roster.add(choice.sequence)

    def _dismiss(self, choice: Choice, *, keep_prefix: bool = True) -> None:
        if self._owners.pop(choice.sequence, None):
            self._roster.remove(choice.sequence, keep_prefix=keep_prefix)

    def _report(self, request: Request, choice: Choice, now: float) -> int:
        delta = choice.take_delta(request.id, now)
        self.events.append(delta)
        if choice.stop:
            self._dismiss(choice)
            request.unfinished.remove(choice)
            if not request.unfinished:
                self._end(request)
        elif choice.is_full:
            # Moving cells would also move them for the sequences that share them, and not every
            # memory can, so the shortened context is read again. It queues like a new prompt,
            # or replies without end could hold every slot for ever.
            self._dismiss(choice)
            choice.shift_context()
            self._enlist(request, choice)
        return delta.tokens

    def _expire(self, now: float) -> None:
        for request in [each for each, deadline in self._deadlines.items() if deadline <= now]:
            # A prompt's scores are whole or absent, so the limit waits for them.
            if request.choices[0].sequence.unscored is None:
                for choice in sorted(request.unfinished, key=lambda choice: choice.index):
                    choice.finish("time_limit")
                    self._report(request, choice, now)

    def _recover(self, plan: Plan, error: NoRoomError | StepError) -> None:
        self._scheduler.abandon(plan)
        if isinstance(error, NoRoomError) and self._scheduler.relieve():
            return
        owners = [self._owners[sequence] for sequence in plan.sequences]
        for _, choice in owners:
            self._dismiss(choice, keep_prefix=False)
        for request in {request for request, _ in owners}:
            self._end(request, error=WorkerError(f"The model failed a step: {error}"))

    def _end(
        self, request: Request, *, error: CorralError | None = None, cancelled: bool = False
    ) -> None:
        del self._requests[request.id]
        self._deadlines.pop(request, None)
        for choice in request.unfinished:
            self._dismiss(choice)
        if error:
            self.events.append(Failed.of(request.id, error))
            return
        usage, timings = request.ledger.usage(), request.ledger.timings(perf_counter())
        self.events.append(Finished(request.id, usage, timings, cancelled=cancelled))
