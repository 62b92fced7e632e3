"""How much of the KV cache background work and work ahead may take, without cost to people."""

from typing import NamedTuple

from app.engine.kv.cache import KVCache

# People's recent prefixes may keep this share of the cells, and of the slots, from background work.
_KEPT_CELLS, _KEPT_SLOTS = 0.75, 0.25
# Fewer tokens share a pass with the user's next message, and add nothing to the wait.
_MIN_AHEAD_TOKENS = 16


class Room(NamedTuple):
    cells: int
    slots: int


def left_for_background(cache: KVCache) -> Room:
    """What is neither held, nor the latest conversations of people who may soon go on."""
    cells, slots = cache.capacity.cells, cache.capacity.slots
    kept: list[int] = []
    for slot in cache.recently_used():
        if len(kept) + 1 > _KEPT_SLOTS * slots:
            break
        if cache.cells_of([*kept, slot]) <= _KEPT_CELLS * cells:
            kept.append(slot)
    taken = [*cache.held, *kept]
    return Room(cells - cache.cells_of(taken), slots - len(taken))


def may_work_ahead(cache: KVCache, after: int, namespace: str, tokens: list[int]) -> bool:
    """Whether to prefill `tokens`, which are predicted to follow the prompt with this hash.

    They may displace what that prompt left, and prefixes that nobody has used lately.
    """
    own = cache.slots_left_by(after)
    source, cached = cache.best_match(namespace, tokens)
    if not own or len(tokens) - cached < _MIN_AHEAD_TOKENS:
        return False
    kept, cells_of = (set(cache.recently_used()) - own) | cache.held, cache.cells_of
    shared = 0
    if source is not None:
        shared = min(cached, cells_of([source]) + cells_of(kept) - cells_of([*kept, source]))
    return cells_of(kept) + len(tokens) - shared <= cache.capacity.cells
