"""Plans the whole pool for `corral plan`, as if its models were loaded one after another."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from app.config.model import ModelSettings
from app.core.errors import ModelLoadError
from app.pool.placement.fit import DoesNotFitError
from app.pool.planning.placer import Placement, Placer, UnloadedModel
from app.pool.sources import Sources


@dataclass(frozen=True)
class PlannedModel:
    """One model's part in the plan. It has no placement if it cannot be loaded."""

    placement: Placement | None
    # Whether it stays loaded beside the other residents, and why.
    resident: bool
    reason: str


async def plan_pool(
    placer: Placer,
    models: Mapping[str, ModelSettings],
    sources: Mapping[str, Sources],
    max_models: int | None,
) -> dict[str, PlannedModel]:
    """Pinned models come first, then preloaded ones, then the rest as they are configured."""
    residents: dict[str, Placement] = {}
    order = sorted(sources, key=lambda name: (not models[name].pinned, not models[name].preload))

    def unloaded(name: str) -> UnloadedModel:
        async def locate() -> Sources:
            return sources[name]

        return UnloadedModel(models[name], locate)

    async def place(name: str, beside: Mapping[str, Placement]) -> Placement:
        return await placer.plan(
            sources[name].files,
            models[name],
            held={},
            draft=sources[name].draft,
            planned=[placement.footprint() for placement in beside.values()],
            others={other: unloaded(other) for other in order if other not in (name, *beside)},
            places=max_models and max_models - len(beside) - 1,
        )

    async def plan_one(name: str) -> PlannedModel:
        pinned = {other: each for other, each in residents.items() if models[other].pinned}
        if len(pinned) == max_models:
            return PlannedModel(None, False, "Pinned models take every place in pool.max_models.")
        if len(residents) == max_models:
            reason = f"pool.max_models is {max_models}, so it takes turns with the others."
            return PlannedModel(await place(name, pinned), False, reason)
        if pinned == residents:
            return _resident(await place(name, pinned), residents)
        with suppress(DoesNotFitError):
            if not (placement := await place(name, residents)).wants_room:
                return _resident(placement, residents)
        evictable = ", ".join(other for other in residents if other not in pinned)
        reason = f"It does not fit well beside {evictable}, so they take turns."
        return PlannedModel(await place(name, pinned), False, reason)

    plans = {}
    for name in order:
        try:
            plans[name] = found = await plan_one(name)
        except ModelLoadError as error:
            plans[name] = found = PlannedModel(None, False, error.message)
        if found.placement and found.resident:
            residents[name] = found.placement
    return plans


def _resident(placement: Placement, earlier: Mapping[str, Placement]) -> PlannedModel:
    if not earlier:
        return PlannedModel(placement, True, "It is placed first.")
    if placement.degraded and placement.light:
        return PlannedModel(
            placement, True, "It is small, so it uses the CPU rather than evict a model."
        )
    return PlannedModel(placement, True, f"It fits beside {', '.join(earlier)}.")
