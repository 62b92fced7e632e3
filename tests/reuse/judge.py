"""Reuse changes no logit: serves drawn traffic, and compares each row with an uncached pass."""

import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

import llama_cpp
import numpy as np
from msgspec import structs

from app.core.events import Delta, Failed, Finished, Scheduled
from app.engine.request import RequestBuilder
from app.llama.samplers import LlamaSamplers
from app.worker.worker import Worker
from tests.fakes.rpc import RpcServer
from tests.llama.expert_cache import counting_experts
from tests.reuse.probes import seeded_timings, watching
from tests.reuse.reference import Reference
from tests.reuse.traffic import POISON, Traffic

# The most that any logit may differ, by the least precision on its way. Their deviation is 3.
TOLERANCES = {"f32": 0.0002, "f16": 0.02, "gpu": 0.1}
_REQUESTS = 16
_TURNS_AHEAD = 2
_MOST_STEPS = 20_000


@dataclass
class Verdict:
    """What went wrong, how often each thing happened, and the largest error that was allowed."""

    faults: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    rounding: float = 0.0
    precision: str = ""


def judge(scenario, models, device=None):
    with tempfile.TemporaryDirectory() as spill, ExitStack() as stack:
        spec = scenario.spec(models, Path(spill), device)
        if spec.options.moe_cache_size and not device:
            # A cache of experts needs a GPU, and this one is as exact as the CPU.
            remote = {"rpc_servers": (stack.enter_context(RpcServer()).address,), "gpu_layers": -1}
            options = structs.replace(spec.options, devices=("RPC0",), **remote)
            spec = structs.replace(spec, options=options)
        # The CPU looks up Gemma's activation function in a table of half precision.
        precision = "f16" if scenario.model.startswith("window") else spec.options.cache_type_k
        run = _Run(spec, Verdict(precision="gpu" if device else precision))
        with seeded_timings(Random(f"{scenario} timings")), watching(run.counts, run.see_pass):
            random = Random(f"{scenario} traffic")
            run.play(Traffic(random, spec, scenario.is_poisoned), random)
    options, adapter = spec.options, next((each.path for each in spec.adapters), None)
    reference = Reference(spec.files.model, options.context, options.cache_type_k, adapter)
    with closing(reference):
        run.compare(reference, TOLERANCES[run.verdict.precision])
    return run.verdict


def _drawn(row, sampling, written, uniform):
    """The token at this quantile, and any other that float32 could round to."""
    scores = dict(enumerate(row.tolist()))
    for token, bias in sampling.logit_bias.items():
        scores[token] += bias if bias > -100 else -np.inf
    for token in set(written):
        scores[token] -= sampling.presence_penalty
    ranked = sorted(scores, key=lambda token: -scores[token])[: sampling.top_k]
    ends = np.cumsum([np.exp(scores[token] / sampling.temperature) for token in ranked])
    roundings = (1 - 1e-5, 1 + 1e-5)
    totals = [ends[ends >= sampling.top_p * ends[-1] * each][0] for each in roundings]
    points = [min(uniform * each, 1) * total for each in roundings for total in totals]
    return {ranked[np.searchsorted(ends, point)] for point in points}


class _Run:
    """A real worker's engine in this process, stepped by hand."""

    def __init__(self, spec, verdict):
        self._spec = spec
        self.verdict = verdict
        self.counts = self.verdict.counts
        # By job: what was asked, the prompt's tokens and images, and each choice's sequence.
        self._jobs = []
        self._ends = {}
        # By sequence: each row's index, the pass's tokens up to there, and the row.
        self._rows = defaultdict(list)

    def play(self, traffic, random):
        # How many steps may pass between two arrivals.
        pace = random.choice([[0, 1, 3, 10, 40, _MOST_STEPS], [0, 0, 0, 1, 3, 10], [_MOST_STEPS]])
        self._start()
        try:
            for _ in range(_REQUESTS):
                self._submit(traffic.draw())
                self._step(random.choice(pace))
                if random.random() < 0.15:
                    self._worker.engine.cancel(max(0, len(self._jobs) - random.randint(1, 2)))
                if random.random() < 0.08:
                    self._stop()
                    self._start()
                    self.counts["restarts"] += 1
            self._step(_MOST_STEPS)
            for _ in range(_TURNS_AHEAD):
                self._work_ahead(traffic, random)
        finally:
            self._stop()

    def _work_ahead(self, traffic, random):
        """A reply, work ahead that may be stopped or overtaken, and then the next turn."""
        self._submit(asked := traffic.draw())
        self._step(_MOST_STEPS)
        if POISON in asked.items:
            return
        after = self._ends[len(self._jobs) - 1].prompt_record.end
        ahead, following = traffic.predict(asked, after, random)
        for _ in range(random.choice([1, 2])):
            self._submit(ahead)
            self._step(random.choice([1, 3, _MOST_STEPS]))
            if random.random() < 0.8:
                self._worker.engine.cancel(len(self._jobs) - 1)
            ahead = replace(ahead, replies={})
        self._submit(following)
        self._step(_MOST_STEPS)

    def see_pass(self, batch, logits):
        rows = iter(logits.copy())
        for sequence, entry in zip(batch.sequences, batch.entries, strict=True):
            for end in range(len(entry.tokens) - entry.outputs + 1, len(entry.tokens) + 1):
                self._rows[sequence].append((sequence.computed, entry.tokens[:end], next(rows)))
        self.counts["ragged_passes"] += len({len(entry.tokens) for entry in batch.entries}) > 1
        self.counts["rollbacks"] += batch.rolls_back and bool(batch.drafts)
        self.counts["backups"] += len(batch.backups)

    def compare(self, reference, tolerance):
        for job_id, (asked, prompt, images, sequences) in enumerate(self._jobs):
            self._check_end(job_id, POISON in prompt)
            for choice, sequence in enumerate(sequences):
                tokens = prompt + asked.replies.get(choice, [])
                # A row that follows a rejected draft is never used.
                rows = [
                    (start + len(fed) - 1, row)
                    for start, fed, row in self._rows[sequence]
                    if tokens[start : start + len(fed)] == fed
                ]
                if not rows:
                    continue
                wanted = {index for index, _ in rows}
                expected = reference.rows(
                    tokens[: max(wanted) + 1],
                    wanted,
                    {at: each for at, each in images.items() if at < max(wanted)},
                    adapted=bool(asked.job.adapter),
                )
                self._compare_rows(f"Request {job_id}, choice {choice}", rows, expected, tolerance)
                self._check_reply(job_id, asked.job, tokens, len(prompt), expected, tolerance)
                if asked.job.sampling.top_k and not asked.job.grammar:
                    self._check_draws(job_id, choice, asked.job.sampling, len(prompt), tokens, rows)

    def _check_end(self, job_id, is_poisoned):
        end = self._ends.get(job_id)
        if is_poisoned and isinstance(end, Failed) and "not numbers" in end.message:
            self.counts["poisoned_requests"] += 1
        # A NaN can leave a model's window. Where it has not, the rows of a finished reply differ.
        elif not isinstance(end, Finished):
            self.verdict.faults.append(f"Request {job_id} ended with {end}.")

    def _compare_rows(self, name, rows, expected, tolerance):
        errors = np.array([np.abs(row - expected[index]).max() for index, row in rows])
        wrong = ~(errors <= tolerance)
        self.counts.update(rows=len(rows), wrong_rows=int(wrong.sum()), replies=1)
        if wrong.any():
            self.counts["wrong_replies"] += 1
            self.verdict.faults.append(
                f"{name}: {wrong.sum()} of {len(rows)} rows differ by up to {errors.max():.3g}, "
                f"from token {rows[wrong.argmax()][0]} on."
            )
        else:
            self.verdict.rounding = max(self.verdict.rounding, float(errors.max()))

    def _check_reply(self, job_id, job, tokens, start, expected, tolerance):
        """Right rows are not enough: each token must have come from its own."""
        if job.sampling.temperature or job.grammar:
            return
        bias = np.zeros(len(next(iter(expected.values()))))
        bias[list(job.sampling.logit_bias)] = list(job.sampling.logit_bias.values())
        for index in range(start, len(tokens)):
            row = expected[index - 1] + bias
            if row[tokens[index]] < row.max() - 2 * tolerance:
                self.verdict.faults.append(f"Request {job_id}: token {index} is not the best.")
                return

    def _check_draws(self, job_id, choice, sampling, start, tokens, rows):
        """A seed's numbers choose from the whole row, as top-k and top-p are defined."""
        random = np.random.default_rng([sampling.seed, choice])
        for index in range(start, len(tokens)):
            uniform, written = random.random(), tokens[start:index]
            # A token that was computed again has several rows, which differ by rounding.
            allowed = [
                _drawn(row, sampling, written, uniform) for at, row in rows if at == index - 1
            ]
            self.counts["seeded_draws"] += 1
            if tokens[index] not in set().union(*allowed):
                self.verdict.faults.append(f"Request {job_id}: token {index} is not the seed's.")
                return

    def _start(self):
        self._worker = worker = Worker(self._spec, lambda _: None, lambda: None)
        vocabulary, context = worker._model.vocabulary, worker._model.max_tokens
        samplers = LlamaSamplers(vocabulary, context)
        self._builder = RequestBuilder(vocabulary, samplers, context, {"x"}, worker._speculator)

    def _stop(self):
        worker = self._worker
        worker.shut_down()
        self._take_events()
        if self._spec.files.head:
            worker._head.close()
        elif worker._head:
            llama_cpp.llama_free(worker._head.context)
        if projector := worker._tokenizer._projector:
            llama_cpp.mtmd_cpp.mtmd_free(projector.handle)
        with counting_experts(self.counts):
            for model in worker._models:
                model.close()

    def _submit(self, asked):
        tokens, parts = self._worker._tokenizer.prompt(asked.job.prompt)
        for part in parts.values():
            part.encode()
        request = self._builder.build(
            len(self._jobs), asked.job, tokens, parts, 0.0, asked.boundaries
        )
        images = {at: part.embeddings for at, part in parts.items()}
        self._jobs.append((asked, tokens, images, [each.sequence for each in request.completions]))
        self._worker.engine.submit(request)

    def _step(self, most):
        for _ in range(most):
            if not self._worker.engine.is_busy:
                return
            self._worker.engine.step()
            self._take_events()
        assert most < _MOST_STEPS, "The engine makes no progress."

    def _take_events(self):
        events = self._worker.engine.events
        for event in events:
            if isinstance(event, Delta):
                text = "".join(piece.text for piece in event.pieces)
                replies = self._jobs[event.job][0].replies
                replies.setdefault(event.choice, []).extend(text.encode())
            elif isinstance(event, Finished | Failed):
                self._ends[event.job] = event
            elif isinstance(event, Scheduled):
                self.counts["ahead_tokens_used"] += event.source.ahead
            if isinstance(event, Finished):
                self._count(event)
        events.clear()

    def _count(self, end):
        usage = end.usage
        self.counts.update(
            cancels=int(end.cancelled),
            cached_tokens=usage.cached_tokens,
            forced_tokens=usage.forced_tokens,
            accepted_drafts=usage.accepted_draft_tokens,
            rejected_drafts=usage.drafted_tokens - usage.accepted_draft_tokens,
            long_prompts=int(
                usage.prompt_tokens - usage.cached_tokens > 2 * self._spec.options.micro_batch_size
            ),
        )
        self.counts.update(f"drafts_of_{name}" for name in end.drafts)
