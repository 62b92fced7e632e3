"""Times a typical agent's turn, at a scale that suits the machine and the time allowed.

The agent is deep in a conversation, and another lies idle in the cache, since some attention paths
pay for its cells. Both are prefilled once, and later workers restore them from the disk.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import app
from app.core.errors import ConfigError
from app.core.loading import LoadOptions
from app.engine.scheduling.shares import TILE
from app.selftest.logits import OTHER_KERNELS, TopLogprobs, difference
from app.tuning.workers import Reply, Session

# A turn reads a tool's result, and then decodes: alone, with a draft, and beside other streams.
_PROMPT_TOKENS, _PLAIN_STEPS, _DRAFT_STEPS, _SHARED_STEPS = 2048, 192, 16, 16
_DRAFT_WIDTH, _STREAMS = 4, 16
_DEEPEST, _MOST_PROMPTS, _SHORTEST_CONTEXT = 8192, 4, 512
# The share of the run's time that prefilling one conversation may take.
_OPENING_SHARE = 1 / 20
# The shares for a timing's prompts and for its steps. Time beyond this much buys more rounds.
_PROMPTS_SHARE, _STEPS_SHARE, _AMPLE_SECONDS = 1 / 45, 1 / 150, 300
# A step is timed at least this often, and as many are compared by their logits.
_FEWEST_STEPS, _MOST_STEPS = 4, 256
_WARMING_TOKENS = 384
_CHARACTERS = 2**18


@dataclass(frozen=True)
class Timing:
    """The seconds that a typical turn would take, and the logits from batches and from steps."""

    seconds: float
    batch_rows: Sequence[TopLogprobs]
    step_rows: Sequence[TopLogprobs]

    def agrees_with(self, other: "Timing") -> bool:
        """By the median, since rounding alone can send a token to another expert."""
        kinds = (other.batch_rows, self.batch_rows), (other.step_rows, self.step_rows)
        return all(
            median(difference([a], [b]) for a, b in zip(*rows, strict=True)) <= OTHER_KERNELS
            for rows in kinds
        )


class Sizes(NamedTuple):
    """What is timed. `Timing.seconds` is scaled from this to the typical turn."""

    depth: int
    prompts: int
    prompt_tokens: int
    steps: int
    streams: int


class Turn:
    """`scale` must come first. Every `time` then does the same work, in a worker of its own."""

    def __init__(
        self, start: Callable[[LoadOptions], AbstractAsyncContextManager[Session]]
    ) -> None:
        self._start = start
        self._agent: list[int] = []
        self._idle: list[int] = []
        self._sizes = Sizes(0, 0, 0, 0, 0)
        # A saved conversation serves only workers with the same `flash_attention`.
        self._saved: set[bool | None] = set()

    async def scale(self, options: LoadOptions, seconds: float) -> Sizes:
        """Choose the sizes for a run of this length, by the model's speed on its defaults."""
        room = min(options.context, options.cache_tokens)
        if room < _SHORTEST_CONTEXT:
            raise ConfigError(f"Tuning needs a `context` of at least {_SHORTEST_CONTEXT} tokens.")
        longest = min(_PROMPT_TOKENS, room // 4)
        # A GPU's pass can have a large fixed cost, so a short prompt says little about a long one.
        shortest = longest if options.devices else TILE
        async with self._start(options) as session:
            ids = await session.tokenize(_source_code())
            self._agent, self._idle = ids[: len(ids) // 2], ids[len(ids) // 2 :]
            depth, spent, rate = 0, 0.0, 0.0
            while 2 * depth <= min(_DEEPEST, room // 4) and 2 * spent <= seconds * _OPENING_SHARE:
                chunk = depth or shortest
                depth += chunk
                took = (await session.generate(self._agent[:depth])).prefill_seconds
                spent, rate = spent + took, chunk / took
            ends = range(depth + 1, depth + _FEWEST_STEPS + 1)
            step = min([(await session.generate(self._agent[:n])).prefill_seconds for n in ends])
            await self._save(session, options, ends[-1])
        seconds = min(seconds, _AMPLE_SECONDS)
        tokens = int(min(rate * seconds * _PROMPTS_SHARE, room // 4))
        prompt = max(shortest, min(tokens // 2 // TILE * TILE, longest))
        steps = min(int(seconds * _STEPS_SHARE / step), _MOST_STEPS, room // 8)
        self._sizes = Sizes(
            depth=ends[-1],
            prompts=max(1, min(round(tokens / prompt), _MOST_PROMPTS)),
            prompt_tokens=prompt,
            steps=max(2 * _FEWEST_STEPS, steps),
            streams=max(1, min(_STREAMS, options.max_sequences - 1)),
        )
        return self._sizes

    async def time(self, options: LoadOptions) -> Timing:
        depth, streams = self._sizes.depth, self._sizes.streams
        if options.flash_attention not in self._saved:
            async with self._start(options) as session:
                await session.generate(self._agent[:depth])
                await self._save(session, options, depth)
        async with self._start(options) as session:
            # These restore the conversations, and are not timed.
            idle = await session.generate(self._idle[: depth + 1], _FEWEST_STEPS)
            if options.moe_cache_size:
                # It starts empty, and only small batches fill it.
                tokens = min(_WARMING_TOKENS // streams, options.context // 4)
                await session.generate(self._idle[: depth + 1] + idle.ids, tokens, streams)
            await session.generate(self._agent[: depth + 1])
            return await self._turn(session)

    async def _turn(self, session: Session) -> Timing:
        sizes = self._sizes
        end = sizes.depth + 1

        async def read(tokens: int, times: int) -> list[Reply]:
            nonlocal end
            start, end = end, end + tokens * times
            ends = range(start + tokens, end + 1, tokens)
            return [await session.generate(self._agent[:each]) for each in ends]

        prompts = await read(sizes.prompt_tokens, sizes.prompts)
        few = max(_FEWEST_STEPS, sizes.steps // 16)
        # The engine's own drafts depend on the text and on its timings, so passes as wide stand in.
        drafts, steps = await read(_DRAFT_WIDTH, few), await read(1, _FEWEST_STEPS)
        alone = await session.generate(self._agent[: end + 1], sizes.steps)
        shared = await session.generate(self._agent[: end + 1] + alone.ids, few + 1, sizes.streams)
        seconds = (
            _PROMPT_TOKENS * mean(each.prefill_seconds for each in prompts) / sizes.prompt_tokens
            + _PLAIN_STEPS * alone.step_seconds
            + _DRAFT_STEPS * median(each.prefill_seconds for each in drafts)
            + _SHARED_STEPS * shared.step_seconds
        )
        rows = [each.logprobs for each in (*prompts, *drafts)]
        return Timing(seconds, rows, [each.logprobs for each in steps])

    async def _save(self, session: Session, options: LoadOptions, depth: int) -> None:
        await session.generate(self._idle[:depth])
        await session.save()
        self._saved.add(options.flash_attention)


def _source_code() -> str:
    """Corral's own. It is what agents read, and reaches the experts that their work does."""
    text = ""
    for path in sorted(Path(app.__file__).parent.rglob("*.py")):
        if len(text) < _CHARACTERS:
            text += path.read_text(encoding="utf-8")
    return text
