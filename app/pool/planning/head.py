"""Decides whether a model's multi-token-prediction head is loaded, and says why."""

from dataclasses import dataclass

from msgspec.structs import replace

from app.config.model import ModelSettings
from app.core.devices import format_size
from app.core.errors import ModelLoadError
from app.core.loading import HeadSource
from app.core.probing import ModelTraits
from app.pool.placement.fit import Fit, PlacementOption
from app.pool.placement.search import largest
from app.pool.placement.sizing import task_of
from app.pool.sources import Sources


@dataclass(frozen=True)
class HeadChoice:
    """A placement with or without the head, and why. A model that has no head has no reason."""

    candidate: PlacementOption
    reason: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def reasons(self) -> dict[str, str]:
        return {"drafts": self.reason} if self.reason else {}


def _head_source(traits: ModelTraits, model: ModelSettings, sources: Sources) -> HeadSource | None:
    """Where the model's head is, if it has one that could draft."""
    if task_of(traits, model) != "generate" or model.attention == "non_causal":
        return None
    is_named = sources.files.head and model.draft_source and not sources.draft
    if traits.has_head and not is_named:
        return "model_file"
    return "side_file" if sources.files.head else None


def required_head(traits: ModelTraits, model: ModelSettings, sources: Sources) -> HeadSource | None:
    """The head that `mtp_head` asks for, which is placed with the model and before its experts."""
    if not model.mtp_head:
        return None
    if not model.speculation:
        raise ModelLoadError("`mtp_head` contradicts `speculation = false`. Remove one.")
    if not (source := _head_source(traits, model, sources)):
        raise ModelLoadError(
            "`mtp_head` is set, but the model has no MTP head that Corral can run. Remove it, or "
            "name an mtp-*.gguf file in `draft_source`."
        )
    return source


async def add_head(fit: Fit, plain: PlacementOption, sources: Sources) -> HeadChoice:
    """Unless the head is required, `plain` gives up no weights, context or sequence for it."""
    model, files = fit.sizing.model, sources.files
    if not (source := _head_source(fit.sizing.traits, model, sources)):
        return HeadChoice(plain)
    path = files.model if source == "model_file" else files.head
    if model.mtp_head:
        return HeadChoice(plain, f"`mtp_head` is set, so room is made for the head in {path}.")
    if not model.speculation or model.mtp_head is False:
        setting = "mtp_head" if model.speculation else "speculation"
        return HeadChoice(plain, f"`{setting}` is off, so the MTP head is not loaded.")
    size = replace(plain.options, head=source)

    async def attempt(snapshots: int) -> PlacementOption:
        return await fit.resized(plain, replace(size, state_snapshots=snapshots))

    try:
        found = await largest(range(fit.sizing.most_snapshots(size) + 1), attempt, fit.slack)
    except ModelLoadError as error:
        warning = (
            f"The MTP head in {path} cannot draft for {files.model}, which is served without it. "
            f"{error.message.rstrip('.')}. Use a head that was made for this model, or set "
            "`mtp_head = false`."
        )
        return HeadChoice(plain, "The MTP head cannot be used.", (warning,))
    if found is None:
        return HeadChoice(
            plain,
            "The MTP head is left out, since the model needs the room. `mtp_head = true` moves "
            "experts or shortens the context to make room for it.",
        )
    added = format_size((fit.demand(found) - fit.demand(plain)).total())
    reason = f"The MTP head in {path} drafts. It adds {added} before any growth"
    if snapshots := found.options.state_snapshots:
        reason += f", with {snapshots} more copies of each sequence's state to undo wrong drafts"
    return HeadChoice(found, f"{reason}.")
