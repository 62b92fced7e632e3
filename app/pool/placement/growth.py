"""Spends a placed model's spare room on a longer context, more sequences and a larger cache."""

from collections import Counter
from dataclasses import replace

from app.core.devices import HOST
from app.pool.placement.fit import Fit, PlacementOption
from app.pool.placement.search import fits, largest


def can_grow(fit: Fit, candidate: PlacementOption) -> bool:
    options, sizing = candidate.options, fit.sizing
    has_more = options.max_sequences < sizing.most_sequences or bool(sizing.enlarged(options))
    return options.context < sizing.longest_context or (has_more and candidate.is_offloaded)


async def grow(fit: Fit, candidate: PlacementOption) -> PlacementOption:
    """The context may fill the GPUs. Other growth leaves half of the spare room for other uses."""
    fit = _with_half_of_the_spare(fit, candidate, HOST)
    candidate = await _longest(fit, candidate)
    if candidate.is_offloaded and candidate.options.context >= fit.sizing.longest_context:
        fit = _with_half_of_the_spare(fit, candidate, *fit.gpus)
        candidate = await _more_sequences(fit, candidate, fit.sizing.most_sequences)
        candidate = await _enlarged(fit, candidate)
    return candidate


async def grow_modestly(fit: Fit, candidate: PlacementOption) -> PlacementOption:
    """Leave the room to other models, and add only as many sequences as the CPU would get."""
    if not candidate.is_offloaded:
        return candidate
    most = fit.sizing.default(gpu=False).max_sequences
    fit = _with_half_of_the_spare(fit, candidate, HOST, *fit.gpus)
    return await _more_sequences(fit, candidate, most)


async def growth_demand(fit: Fit, candidate: PlacementOption) -> Counter[str]:
    """The further memory that its longest context would take. An encoder asks for none."""
    options = candidate.options
    if options.task != "generate" or options.context >= fit.sizing.longest_context:
        return Counter()
    size = fit.sizing.with_context(options, fit.sizing.longest_context)
    return fit.demand(await fit.resized(candidate, size)) - fit.demand(candidate)


async def _longest(fit: Fit, candidate: PlacementOption) -> PlacementOption:
    """Further GPUs join in only for a context that fewer cannot hold."""
    longest, start = fit.sizing.longest_context, candidate.group
    best = await fit.lengthened(candidate, longest)
    for group in fit.groups:
        if start and group.extends(start) and best.options.context < longest:
            wider = await fit.lengthened(replace(best, group=group), longest)
            best = wider if wider.options.context > best.options.context else best
    return best


async def _more_sequences(fit: Fit, candidate: PlacementOption, most: int) -> PlacementOption:
    async def attempt(sequences: int) -> PlacementOption:
        return await fit.resized(candidate, fit.sizing.with_sequences(candidate.options, sequences))

    counts = range(candidate.options.max_sequences + 1, most + 1)
    return await largest(counts, attempt, fit.slack) or candidate


async def _enlarged(fit: Fit, candidate: PlacementOption) -> PlacementOption:
    for size in fit.sizing.enlarged(candidate.options):
        if fits(fit.slack(larger := await fit.resized(candidate, size))):
            return larger
    return candidate


def _with_half_of_the_spare(fit: Fit, candidate: PlacementOption, *devices: str) -> Fit:
    used = fit.demand(candidate)
    halved = {device: (fit.room[device] + used[device]) // 2 for device in devices}
    if HOST in halved:
        # Weights may be paged so that a model fits, but not so that it can grow.
        halved[HOST] -= fit.pageable(candidate)
    return replace(fit, room={**fit.room, **halved})
