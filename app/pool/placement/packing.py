"""Plans a model as one of a pool, leaving room for the others that fit beside it. Pure."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from app.core.devices import Memory
from app.core.errors import ModelLoadError
from app.pool.placement.fit import Candidate, Fit
from app.pool.placement.growth import appetite

# A model's search for a place, beside models that are planned to take this memory.
FitBeside = Callable[[Sequence[Memory]], Fit]

# Each costs a few projections, and a pool may be a folder of a hundred files.
_MOST_EXAMINED = 8


@dataclass(frozen=True)
class Member:
    """A model of the pool. Its file's size may rule it out before the file is examined."""

    file_bytes: int
    examine: Callable[[], Awaitable[FitBeside]]


@dataclass(frozen=True)
class Share:
    """A model's place, and a search whose room leaves out what the models `beside` it will want."""

    fit: Fit
    candidate: Candidate
    beside: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Placed:
    fit_beside: FitBeside
    fit: Fit
    candidate: Candidate

    @property
    def memory(self) -> Counter[str]:
        return self.fit.demand(self.candidate)


async def share_with(
    own: FitBeside, alone: Candidate, others: Mapping[str, Member], places: int | None
) -> Share:
    """Admits each of `others` in turn, up to `places` of them, if no model then loses anything."""
    packed = {own: _Placed(own, own([]), alone)}
    admitted: list[str] = []
    examined = 0
    for name, member in others.items():
        if len(admitted) == places or examined == _MOST_EXAMINED:
            break
        left = own([each.memory for each in packed.values()]).room
        if member.file_bytes >= sum(left.values()):
            continue
        examined += 1
        # Whatever is wrong with another model is reported when that model is asked for.
        with suppress(ModelLoadError):
            if together := await _pack([*packed, await member.examine()]):
                packed = together
                admitted.append(name)
    ours = packed.pop(own)
    if not packed:
        return Share(ours.fit, ours.candidate)
    return Share(await _share_spare(ours, list(packed.values())), ours.candidate, tuple(admitted))


async def _pack(models: Sequence[FitBeside]) -> dict[FitBeside, _Placed] | None:
    """The largest first, or a small model could take the only GPU that a large one fits."""
    placed: dict[FitBeside, _Placed] = {}
    for model in sorted(models, key=lambda model: -sum(model([]).sizing.traits.layer_bytes)):
        fit = model([each.memory for each in placed.values()])
        candidate = await fit.uncompromised()
        if candidate is None:
            return None
        placed[model] = _Placed(model, fit, candidate)
    return placed


async def _share_spare(ours: _Placed, others: Sequence[_Placed]) -> Fit:
    """Each other model is left what its longest context takes, or else an equal share."""
    fit = ours.fit_beside([each.memory for each in others])
    own = await appetite(ours.fit, ours.candidate)
    theirs = [await appetite(each.fit, each.candidate) for each in others]
    room = dict(fit.room)
    for device in room:
        wants = [want[device] for want in theirs]
        level = _fair_level(max(room[device] - ours.memory[device], 0), [own[device], *wants])
        room[device] -= sum(min(want, level) for want in wants)
    return replace(fit, room=room)


def _fair_level(spare: int, wants: Sequence[int]) -> int:
    """The most that any one may have, if those who want less get all that they want."""
    for index, want in enumerate(sorted(wants)):
        if want > (level := spare // (len(wants) - index)):
            return level
        spare -= want
    return max(wants)
