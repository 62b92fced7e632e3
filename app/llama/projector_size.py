"""What a projector takes to encode the largest image that it accepts, found without a GPU.

mtmd's dry run really allocates, so it is made on the host, where untouched memory costs nothing.
It also stops at a much smaller image than it accepts, so its last figures are extrapolated.
"""

import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from math import isqrt
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import numpy as np

from app.core.devices import HOST, merge_memory
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, MemoryUse
from app.llama import log, private
from app.llama.params import projector_params
from app.llama.tensors import read_tensors

# The side of a square image, in tokens. Every projector that resizes reserves for a larger one.
_SMALLEST_SIDE = 4
# A key of the header, and GGUF's code for a boolean.
_HAS_AUDIO = b"clip.has_audio_encoder\x07\x00\x00\x00"


class _Usage(NamedTuple):
    """The outcome of mtmd's dry run. It has no bytes if mtmd refused the file."""

    # Weights and compute buffers together.
    bytes: int
    # The most in an image, or -1 if the projector's sizes are fixed.
    image_tokens: int
    is_non_causal: bool


def image_limits(path: str) -> tuple[int, int]:
    """The most tokens in an image: if they must share a micro-batch, and if that can be changed."""
    own = _dry_run(path, LoadOptions())
    if not own.bytes:
        raise ModelLoadError(f"{path} is not a usable projector: {log.last_errors()}")
    tokens = max(own.image_tokens, 0)
    is_adjustable = _dry_run(path, LoadOptions(image_max_tokens=tokens + 1)).image_tokens > tokens
    return tokens * own.is_non_causal, tokens * is_adjustable


def projector_memory(path: str, options: LoadOptions) -> tuple[MemoryUse, ...]:
    stamp, limit = Path(path).stat().st_mtime_ns, options.image_max_tokens
    weights, compute, _ = _measure(path, stamp, limit, options.flash_attention)
    # With flash attention, only a mask grows with the square of the tokens. mtmd fills it on the
    # host in 32 bits and converts it to 16, and a GPU gets it through one more buffer there.
    _, _, mask = _measure(path, stamp, limit, None)
    device = options.projector_device
    return merge_memory(
        [
            MemoryUse(device or HOST, "weights", weights),
            MemoryUse(device or HOST, "compute", compute),
            MemoryUse(HOST, "compute", mask * (4 if device else 3)),
        ]
    )


@lru_cache
def _measure(path: str, _stamp: int, limit: int | None, flash: bool | None) -> tuple[int, int, int]:
    """The weights, the compute buffer, and the part of that buffer that grows quadratically."""
    options = LoadOptions(image_max_tokens=limit, flash_attention=flash)
    bare = _dry_run(path, options)
    if limit and bare.image_tokens != limit:
        reason = "it sets its own size for images" if bare.bytes else log.last_errors().strip()
        raise ModelLoadError(f"`image_max_tokens` cannot be {limit} for {path}: {reason}.")
    reserved = _compute_bytes(path, options, bare.bytes)
    sides = range(_SMALLEST_SIDE, isqrt(max(bare.image_tokens, 0)) + 1)
    if not sides:
        return bare.bytes, reserved, 0
    with _without_audio(path) as vision:
        weights = _dry_run(vision, options).bytes

        @cache
        def compute(side: int) -> int:
            return _compute_bytes(vision, options, weights, side**2)

        last = sides[bisect_left(sides, compute(sides[-1]), key=compute)]
        if last == _SMALLEST_SIDE:
            # It cuts an image into tiles of one size.
            return bare.bytes, reserved, 0
        known = np.array([last - 2, last - 1, last])
        curve = np.polyfit(known**2, [compute(int(side)) for side in known], 2)
    largest = int(np.polyval(curve, bare.image_tokens).round())
    return bare.bytes, max(reserved, largest), max(round(curve[0] * bare.image_tokens**2), 0)


def _compute_bytes(path: str, options: LoadOptions, weights: int, tokens: int = 0) -> int:
    # mtmd reports a buffer that it failed to allocate as empty.
    if (size := _dry_run(path, options, reserves=True, tokens=tokens).bytes - weights) <= 0:
        raise ModelLoadError(
            f"The projector {path} cannot be measured ({log.last_errors()}). Free some host "
            "memory, or lower `image_max_tokens`."
        )
    return size


def _dry_run(path: str, options: LoadOptions, *, reserves: bool = False, tokens: int = 0) -> _Usage:
    params = projector_params(options)
    params.warmup = reserves
    if tokens:
        params.image_min_tokens, params.image_max_tokens = 1, tokens
    try:
        sizes, limits = private.projector_usage(path, params)
    except private.UnavailableError as error:
        raise ModelLoadError(
            f'A projector cannot be sized. {error} Until then, `projector = ""` serves only text.'
        ) from None
    return _Usage(sum(sizes.values()), limits.image_max_tokens, limits.use_non_causal)


@contextmanager
def _without_audio(path: str) -> Iterator[str]:
    """A copy with no weights. An audio encoder shares the buffer, and would hide how it grows."""
    start = min(tensor.start for tensor in read_tensors(path) or ())
    with Path(path).open("rb") as file, NamedTemporaryFile() as copy:
        copy.write(file.read(start).replace(_HAS_AUDIO + b"\x01", _HAS_AUDIO + b"\x00"))
        copy.truncate(file.seek(0, os.SEEK_END))
        yield copy.name
