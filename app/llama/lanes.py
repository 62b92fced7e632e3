"""Small extra contexts, so that an encoder on the CPU can run two passes at once.

An encoder's operations are short, so its threads spend much of a pass waiting for each other, and
all of them wait whenever one is interrupted. Two teams on separate passes wait far less.
"""

from collections.abc import Sequence

import llama_cpp
from msgspec.structs import replace

from app.core.loading import LoadOptions

LANES = 2
# A longer input gets the model's main context, and all its threads.
_LANE_TOKENS = 512


def lane_options(
    context: llama_cpp.llama_context_p, options: LoadOptions, adapters: Sequence[object]
) -> list[LoadOptions]:
    """The options of each lane of the model that has this context; most models have none."""
    # A lane would need its own copy of a cache or of an adapter.
    needs_copies = llama_cpp.llama_get_memory(context) or adapters
    if needs_copies or options.devices or options.batch_threads < LANES:
        return []
    tokens = min(options.batch_size, _LANE_TOKENS)
    lane = replace(
        options,
        context=min(options.context, tokens),
        cache_tokens=tokens,
        batch_size=tokens,
        micro_batch_size=min(options.micro_batch_size, tokens),
        max_sequences=min(options.max_sequences, tokens),
        max_outputs=min(options.max_outputs, tokens),
    )
    return [replace(lane, threads=n, batch_threads=n) for n in shares(options.batch_threads)]


def shares(threads: int) -> list[int]:
    return [(threads + lane) // LANES for lane in range(LANES)]
