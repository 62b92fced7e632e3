"""Adds a model's multi-token-prediction head to its placement, in room that is spare."""

from dataclasses import dataclass

from msgspec.structs import replace

from app.core.devices import format_size
from app.core.errors import ModelLoadError
from app.pool.placement.fit import Fit, PlacementOption
from app.pool.placement.search import largest
from app.pool.sources import Sources

# One for each token of the head's longest draft.
_MOST_SNAPSHOTS = 3
# Every sequence gets them, so for many sequences they would take more memory than they are worth.
_SNAPSHOT_ALLOWANCE = 2**31


@dataclass(frozen=True)
class HeadChoice:
    """A placement with or without the head, and why. A model that has no head has no reason."""

    candidate: PlacementOption
    reason: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def reasons(self) -> dict[str, str]:
        return {"drafts": self.reason} if self.reason else {}


async def add_head(fit: Fit, plain: PlacementOption, sources: Sources) -> HeadChoice:
    """`plain` was placed without the head, and gives up no layer, context or sequence for it."""
    traits, options, files = fit.sizing.traits, plain.options, sources.files
    can_draft = options.task == "generate" and options.attention != "non_causal"
    if not (can_draft and (traits.has_head or files.head)):
        return HeadChoice(plain)
    if not fit.sizing.model.speculation:
        return HeadChoice(plain, "`speculation` is off, so the MTP head is not loaded.")
    is_named = files.head and fit.sizing.model.draft_source and not sources.draft
    uses_own = traits.has_head and not is_named
    size = replace(options, head="model_file" if uses_own else "side_file")
    path = files.model if uses_own else files.head

    async def attempt(snapshots: int) -> PlacementOption:
        return await fit.resized(plain, replace(size, state_snapshots=snapshots))

    try:
        found = await largest(range(_most_snapshots(fit, plain) + 1), attempt, fit.slack)
    except ModelLoadError as error:
        warning = (
            f"The MTP head in {path} cannot draft for {files.model}, which is served without it. "
            f"{error.message.rstrip('.')}. Use a head that was made for this model, or set "
            "`speculation = false`."
        )
        return HeadChoice(plain, "The MTP head cannot be used.", (warning,))
    if found is None:
        return HeadChoice(plain, "The MTP head is left out, since the model needs the room.")
    added = format_size((fit.demand(found) - fit.demand(plain)).total())
    reason = f"The MTP head in {path} drafts. It adds {added} before any growth"
    if snapshots := found.options.state_snapshots:
        reason += f", with {snapshots} more copies of each sequence's state to undo wrong drafts"
    return HeadChoice(found, f"{reason}.")


def _most_snapshots(fit: Fit, candidate: PlacementOption) -> int:
    traits = fit.sizing.traits
    if not traits.rolls_back:
        return 0
    each = traits.state_bytes * candidate.options.max_sequences
    return min(_MOST_SNAPSHOTS, _SNAPSHOT_ALLOWANCE // max(each, 1))
