"""Chooses where a prompt's prefill stops for a checkpoint."""

from app.engine.kv.cache import KVCache
from app.engine.sequence import Sequence

# Templates often write a past turn's opening differently from the current one's, so the next
# turn parts from a raw prompt a few tokens before its end.
_END_MARGIN = 8
_MIN_SAVING = 8


def plan_checkpoints(sequence: Sequence, cache: KVCache, branch: int) -> set[int]:
    """The lengths at which to save. `branch` is where the prompt parts from those in the cache."""
    length, checkpoints = len(sequence.tokens), cache.checkpoints
    boundaries = [each for each in sequence.boundaries if each.offset < length]
    has_end = boundaries and len(boundaries) == len(sequence.boundaries)
    end = sequence.boundary(boundaries[-1].offset if has_end else length - _END_MARGIN)
    # Where one prompt parted from another, as after a system prompt, more are likely to.
    planned = {at for at in (branch, end) if at >= sequence.computed + _MIN_SAVING}
    if not cache.checkpoints_on_host(length):
        # Each would take a slot, and a model may have as few as four.
        return planned
    anchors = {sequence.boundary(each.offset) for each in boundaries if each.is_anchor}
    checkpoints.anchor(sequence.slot, {*anchors, *planned, end})
    # Copying more than the budget holds would only push the first ones out again.
    spacing = max(checkpoints.spacing, (length - sequence.computed) // checkpoints.most)
    previous = checkpoints.before(sequence.slot, sequence.computed)
    for at in (sequence.boundary(each.offset) for each in boundaries):
        least = _MIN_SAVING if at in anchors or at == end else spacing
        if at > sequence.computed and at >= max(previous + least, checkpoints.spacing):
            planned.add(at)
            previous = at
    return planned
