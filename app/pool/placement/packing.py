"""Places a model so that it leaves room for the pool's other models that fit beside it."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from app.core.devices import Memory
from app.core.errors import ModelLoadError
from app.pool.placement.fit import Fit, PlacementOption
from app.pool.placement.growth import growth_demand

# Gives a model's `Fit` in the room that is left once other models have taken this memory.
FitBeside = Callable[[Sequence[Memory]], Fit]

# Examining a model costs a few projections, and a pool may be a folder of a hundred files.
_MOST_EXAMINED = 8


@dataclass(frozen=True)
class OtherModel:
    """Another model of the pool. Its file's size may rule it out before it is examined."""

    file_bytes: int
    examine: Callable[[], Awaitable[FitBeside]]


@dataclass(frozen=True)
class _Placed:
    fit: Fit
    candidate: PlacementOption

    @property
    def memory(self) -> Counter[str]:
        return self.fit.demand(self.candidate)


async def share_with(
    own: FitBeside, alone: PlacementOption, others: Mapping[str, OtherModel], places: int | None
) -> tuple[Fit, PlacementOption, tuple[str, ...]]:
    """Keep room for each of `others` in turn, up to `places`, if no model then loses anything.

    Returns a `Fit` without that room, the model's placement, and the models that room is kept for.
    """
    packed = {own: _Placed(own([]), alone)}
    admitted: list[str] = []
    examined = 0
    for name, other in others.items():
        if len(admitted) == places or examined == _MOST_EXAMINED:
            break
        left = own([each.memory for each in packed.values()]).room
        if other.file_bytes >= sum(left.values()):
            continue
        examined += 1
        # Whatever is wrong with another model is reported when that model is asked for.
        with suppress(ModelLoadError):
            if together := await _pack([*packed, await other.examine()]):
                packed = together
                admitted.append(name)
    ours = packed.pop(own)
    fit = await _share_spare(own, ours, list(packed.values())) if packed else ours.fit
    return fit, ours.candidate, tuple(admitted)


async def _pack(models: Sequence[FitBeside]) -> dict[FitBeside, _Placed] | None:
    """Place the largest first, or a small model could take the only GPU that a large one fits."""
    placed: dict[FitBeside, _Placed] = {}
    for model in sorted(models, key=lambda model: -sum(model([]).sizing.traits.layer_bytes)):
        fit = model([each.memory for each in placed.values()])
        candidate = await fit.at_default_size()
        if candidate is None:
            return None
        placed[model] = _Placed(fit, candidate)
    return placed


async def _share_spare(fit_beside: FitBeside, ours: _Placed, others: Sequence[_Placed]) -> Fit:
    """Each other model is left what its longest context takes, or else an equal share."""
    fit = fit_beside([each.memory for each in others])
    own = await growth_demand(ours.fit, ours.candidate)
    theirs = [await growth_demand(each.fit, each.candidate) for each in others]
    room = dict(fit.room)
    for device in room:
        wants = [want[device] for want in theirs]
        level = _fair_level(max(room[device] - ours.memory[device], 0), [own[device], *wants])
        room[device] -= sum(min(want, level) for want in wants)
    return replace(fit, room=room)


def _fair_level(spare: int, wants: Sequence[int]) -> int:
    """The max-min fair share: the most that one may have if smaller wants are met in full."""
    for index, want in enumerate(sorted(wants)):
        if want > (level := spare // (len(wants) - index)):
            return level
        spare -= want
    return max(wants)
