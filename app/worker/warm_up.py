"""The passes that end a load, so that no request pays for loading kernels or growing pools."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from app.core.errors import ModelLoadError, WarmUpError, WorkerError
from app.engine.encoder import EncoderInput, EncoderRunner
from app.engine.runner import BatchEntry, Logits, NoRoomError, Runner, StepError
from app.engine.sampling.batch import BatchSampler
from app.engine.sampling.sampler import Sampler
from app.engine.scheduling.shares import TILE
from app.llama.loaded_model import LoadedModel
from app.llama.vision import Projector

# Enough to reach the kernels for a batch. On the CPU a whole micro-batch would take many seconds.
_CPU_TOKENS = 4
# Each size is timed twice, since its first pass may compile kernels.
_TIMED_SIZES = (TILE, 3 * TILE) * 2
_SAMPLED_STREAMS = 16
# The first step builds a graph, and CUDA captures it in the second.
_SAMPLED_STEPS = 4


@dataclass(frozen=True)
class WarmUp:
    """Runs a new model's first passes and checks their output. It calls `announce` before each."""

    on_gpu: bool
    vocabulary_size: int
    # A model with learned positions aborts on any beyond its last.
    max_tokens: int
    announce: Callable[[], None]

    def decoder(self, runner: Runner, micro_batch: int) -> None:
        """Runs a prompt chunk and a decode step, and leaves the memory empty."""
        longest = min(runner.capacity.batch_tokens, runner.capacity.cells, micro_batch)
        tokens = self._size(longest)
        # From 64 rows of logits, some cards first dequantise the whole output matrix.
        self._prefill(runner, tokens, min(tokens, runner.capacity.outputs) if self.on_gpu else 1)
        self._prefill(runner, 1)

    def encoder(self, encoder: EncoderRunner, longest: int) -> None:
        inputs = [EncoderInput(self._tokens(self._size(longest)))]
        self._check(lambda: encoder.encode(inputs)[0])

    def projector(self, path: str, model: LoadedModel) -> Projector:
        """Loads it, and on a GPU encodes the largest image. On the CPU that would take minutes."""
        # mtmd aborts if its weights do not fit, and the front must then retry with less.
        self.announce()
        projector = Projector(path, model)
        if model.options.projector_device:
            self._check(projector.encode_largest)
        return projector

    def fixed_cost(self, runner: Runner) -> float:
        """The seconds that a prefill pass takes however few its tokens. On the CPU it is slight."""
        small, large = min(_TIMED_SIZES), max(_TIMED_SIZES)
        if not self.on_gpu or min(runner.capacity.batch_tokens, self.max_tokens) < large:
            return 0.0
        seconds = dict.fromkeys(_TIMED_SIZES, math.inf)
        for tokens in _TIMED_SIZES:
            seconds[tokens] = min(seconds[tokens], self._prefill(runner, tokens))
        per_token = (seconds[large] - seconds[small]) / (large - small)
        return max(0.0, min(seconds[small] - small * per_token, seconds[large]))

    def sampled_step(self, runner: Runner, sampler: BatchSampler, each: Sampler) -> float:
        """The seconds that a step of many streams takes, if `each` draws all their tokens."""
        tokens = self._tokens(min(_SAMPLED_STREAMS, runner.capacity.slots))
        entries = [BatchEntry(slot, 0, [token], 1) for slot, token in enumerate(tokens)]
        seconds = []

        def run() -> Logits:
            started = perf_counter()
            runner.launch(entries)
            logits = runner.collect()
            sampler.sample(logits, [(row, each, 0) for row in range(len(entries))])
            seconds.append(perf_counter() - started)
            return logits

        # A pass of another shape, or the graph of an earlier timing would be used again.
        self._prefill(runner, 1)
        sampler.expect([each] * len(entries))
        for _ in range(_SAMPLED_STEPS):
            self._check(run)
            for entry in entries:
                runner.rewind(entry.slot, 0)
        sampler.expect([])
        return min(seconds)

    def _size(self, longest: int) -> int:
        """A GPU's pools grow with the batch, so it gets the largest."""
        return min(longest, self.max_tokens, longest if self.on_gpu else _CPU_TOKENS)

    def _tokens(self, count: int) -> list[int]:
        """Varied, so that they reach as many experts as text does."""
        return list(np.random.default_rng(0).integers(self.vocabulary_size, size=count).tolist())

    def _prefill(self, runner: Runner, tokens: int, rows: int = 1) -> float:
        entries = [BatchEntry(0, 0, self._tokens(tokens), rows)]

        def run() -> Logits:
            runner.launch(entries)
            return runner.collect()

        started = perf_counter()
        self._check(run)
        seconds = perf_counter() - started
        runner.rewind(0, 0)
        return seconds

    def _check(self, run: Callable[[], Logits]) -> None:
        self.announce()
        try:
            output = run()
        except (NoRoomError, StepError, WorkerError) as error:
            raise WarmUpError.of(f"{str(error).rstrip('.')}.") from None
        if np.isnan(output).any():
            causes = "The file may be damaged, so fetch it again."
            if self.on_gpu:
                causes += " If it is whole, set `flash_attention = false` or `devices = []`."
            raise ModelLoadError(f"The warm-up gave values that are not numbers. {causes}")
