"""Workers that compute nothing, and charge a card's costs to a clock of their own.

The costs are invented, at the sizes that llama.cpp's users report. Each pass has its own noise,
each load its own luck, and the machine's speed drifts.
"""

import math
import random
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from app.core.errors import OutOfMemoryError, WorkerError
from app.core.loading import LoadOptions
from app.pool.hardware.host import Cores
from app.tuning.workers import Reply

CORES = Cores(fast=8, physical=24, logical=32)
DEPTH = 8192
_ROW = {str(token): -0.5 * token for token in range(16)}
_WRONG_ROW = {str(token): -0.5 * (15 - token) for token in range(16)}


@dataclass(frozen=True)
class Costs:
    defaults: LoadOptions
    load: float
    # The seconds for a micro-batch of so many tokens, and for a step of so many, at a depth.
    prefill: Callable
    step: Callable
    expert_layouts: tuple = ()

    def turn(self, options):
        """What docs/tuning.md calls a typical turn, with no noise."""
        size = options.micro_batch_size
        reading = 2048 / size * self.prefill(options, size, 1.5 * DEPTH)
        steps = {1: 192, 4: 16, 16: 16}
        return reading + sum(n * self.step(options, width, 2 * DEPTH) for width, n in steps.items())


def _on_gpu(**changes):
    sizes = {"context": 32768, "cache_tokens": 32768, "batch_size": 2048}
    return LoadOptions(devices=("CUDA0",), threads=8, batch_threads=8, **sizes | changes)


def _attention(options, depth, *, without_rows):
    """Its cost as a multiple of the default's at `DEPTH`."""
    path = 2.5 if options.flash_attention is False else 1
    return depth / DEPTH * path * (without_rows if options.kv_rows is False else 1)


def _sampling(options, width):
    return 0 if width < 8 else width * (0.0001 if options.device_sampling is not False else 0.0006)


def _dense(without_rows):
    def prefill(options, tokens, depth):
        return 0.008 + tokens * (0.00025 + 0.00005 * _attention(options, depth, without_rows=1.5))

    def step(options, width, depth):
        attention = 0.008 * _attention(options, depth, without_rows=without_rows)
        return 0.009 + 0.0003 * width + attention + _sampling(options, width)

    return Costs(_on_gpu(), 3, prefill, step)


def _experts(cached):
    """`cached` is the experts' part of a step with a cache, by its CPU share. Without, it is 1."""

    def prefill(options, tokens, depth):
        upload = (2.2 if options.mmap else 1) * (1.2 if options.moe_cache_size else 1)
        return upload + tokens * (0.0003 + 0.0001 * _attention(options, depth, without_rows=1.5))

    def step(options, width, depth):
        threads = options.threads if width == 1 else options.batch_threads
        host = 0.03 * width**0.6 * {4: 1.3, 8: 1, 24: 1.25, 32: 1.6}[threads]
        if options.moe_cache_size:
            host *= cached[options.moe_cache_cpu_share]
        return 0.006 + host + 0.002 * _attention(options, depth, without_rows=1.8)

    cache = ({"moe_cache_size": "max", "moe_cache_cpu_share": share} for share in cached)
    defaults = _on_gpu(cpu_moe_layers=20, micro_batch_size=2048)
    return Costs(defaults, 7, prefill, step, ({"pin_experts": True}, *cache))


def _trap():
    """Every change is a little slower, so that only luck could favour one."""
    defaults = _on_gpu()

    def step(options, width, depth):
        return 0.012 * (1 if options == defaults else 1.01)

    return Costs(defaults, 3, lambda options, tokens, depth: 0.0003 * tokens, step)


CARDS = {
    "dense": _dense(without_rows=1.8),
    "quantised cache": _dense(without_rows=0.4),
    "cache pays": _experts({0.0: 0.7, 0.5: 0.45, 0.95: 0.6}),
    "cache loses": _experts({0.0: 1.5, 0.5: 1.2, 0.95: 1.1}),
    "trap": _trap(),
}


class Card:
    """`start` is a `Workers.start`. `fault` may give "memory", "crash" or "logits" for options."""

    def __init__(self, costs, seed=0, noise=0.2, fault=lambda options: None):
        self.costs, self.noise, self.fault = costs, noise, fault
        self.random = random.Random(seed)
        self.now, self.loads, self.saved = 0.0, [], {}
        self._phase = self.random.uniform(0, math.tau)

    @asynccontextmanager
    async def start(self, options):
        self.loads.append(options)
        self.now += self.costs.load
        if self.fault(options) == "memory":
            raise OutOfMemoryError("cudaMalloc failed: out of memory.")
        yield _Session(self, options)

    def spend(self, seconds, passes, luck):
        """The sum of so many passes' noise is drawn at once."""
        drift = 1 + self.noise / 4 * math.sin(self._phase + self.now / 60)
        spent = seconds * passes * luck * drift
        spent *= self.random.lognormvariate(0, self.noise / math.sqrt(passes))
        self.now += spent
        return spent


class _Session:
    def __init__(self, card, options):
        self._card, self._options = card, options
        self._luck = card.random.lognormvariate(0, card.noise / 20)
        # The length of each conversation, by its first token.
        self._cached = dict(card.saved.get(options.flash_attention, {}))

    async def tokenize(self, text):
        return [1] * 18_000 + [2] * 18_000

    async def generate(self, prompt, tokens=1, streams=1):
        card, options, costs = self._card, self._options, self._card.costs
        if card.fault(options) == "crash":
            raise WorkerError("The worker was ended by SIGSEGV.")
        depth = self._cached.get(prompt[0], 0)
        new = len(prompt) - depth
        assert new > 0 and len(prompt) + tokens <= options.context
        self._cached[prompt[0]] = len(prompt) + tokens - 1
        size = min(new, options.micro_batch_size)
        cost = costs.step if new <= 16 else costs.prefill
        first = card.spend(cost(options, size, depth + new / 2), math.ceil(new / size), self._luck)
        steps = max(1, tokens - 1)
        later = tokens > 1 and card.spend(costs.step(options, streams, depth), steps, self._luck)
        row = _WRONG_ROW if card.fault(options) == "logits" and new == 1 else _ROW
        return Reply([3] * tokens, first, later / steps, row if tokens == 1 else {})

    async def save(self):
        self._card.saved[self._options.flash_attention] = self._cached
