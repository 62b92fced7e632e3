"""Plans models that have yet to be downloaded, from their headers."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import track

from app.cli.progress import command_hub
from app.config.model import ModelSettings
from app.config.settings import HubSettings, Settings
from app.core.errors import ModelLoadError, SourceError
from app.core.loading import ModelFiles
from app.hub.messages import Variant
from app.hub.sources import HubSource, parse
from app.pool.planning.placer import Placer
from app.pool.planning.pool_plan import PlannedModel, plan_pool
from app.pool.sources import fetch_sources


class Previews:
    """Plans with the files that are on disk, and stand-ins for those that are only on the Hub."""

    def __init__(self, settings: HubSettings, placer: Placer, folder: Path) -> None:
        self._placer = placer
        self._hub = command_hub(settings)
        self._folder = folder
        self._variants: dict[str, Variant] = {}

    def variants(self, source: str) -> list[Variant]:
        """The GGUFs that a Hub source leaves to choose from, or its unconverted safetensors."""
        parsed, is_local = parse(source), self._hub.is_local(source)
        if not isinstance(parsed, HubSource) or (is_local and parsed.selector):
            return []
        try:
            variants = self._hub.preview(source, self._folder, every=True)
        except SourceError as error:
            if not is_local:
                raise
            if not self._hub.is_offline:
                typer.echo(f"warning: only the cached copy is planned. {error.message}", err=True)
            return []
        if variants[0].checkpoint:
            return [] if is_local else variants
        if parsed.selector:
            (self._variants[source],) = variants
            return []
        self._variants |= {_uri(each): each for each in variants}
        return variants

    async def compare(
        self, model: ModelSettings, variants: list[Variant]
    ) -> dict[Variant, PlannedModel]:
        """Plan each variant alone. One that cannot be loaded does not keep the others from it."""
        plans, console = {}, Console(stderr=True)
        hidden = not console.is_terminal
        for variant in track(variants, "Planning", console=console, transient=True, disable=hidden):
            # A cached default is what would be served, even if the repository has moved on.
            is_cached = variant.is_default and self._hub.is_local(model.source)
            own = model if is_cached else model.model_copy(update={"source": _uri(variant)})
            try:
                plans[variant] = await self._plan_alone(own)
            except ModelLoadError as error:
                plans[variant] = PlannedModel(None, False, error.message)
        return plans

    async def plan_each(self, models: Mapping[str, ModelSettings]) -> dict[str, PlannedModel]:
        return {name: await self._plan_alone(model) for name, model in models.items()}

    async def plan_together(self, settings: Settings) -> dict[str, PlannedModel]:
        sources, absent = {}, {}
        for name, model in settings.models.items():
            try:
                sources[name] = fetch_sources(model, self._fetch)
            except ModelLoadError as error:
                absent[name] = PlannedModel(None, False, error.message)
        planned = await plan_pool(self._placer, settings.models, sources, settings.pool.max_models)
        return {name: self._tidied(entry) for name, entry in (planned | absent).items()}

    async def _plan_alone(self, model: ModelSettings) -> PlannedModel:
        found = fetch_sources(model, self._fetch)
        try:
            placement = await self._placer.plan(found.files, model, held={}, draft=found.draft)
        except ModelLoadError as error:
            raise ModelLoadError(self._tidy(error.message)) from None
        return self._tidied(PlannedModel(placement, True, "It is planned alone."))

    def _fetch(self, source: str) -> ModelFiles:
        if not isinstance(parse(source), HubSource) or self._hub.is_local(source):
            return self._hub.fetch(source)
        if source not in self._variants:
            (self._variants[source],) = self._hub.preview(source, self._folder)
        if not (variant := self._variants[source]).files:
            raise SourceError(variant.error or conversion_advice(variant))
        return variant.files

    def _tidied(self, entry: PlannedModel) -> PlannedModel:
        if placement := entry.placement:
            reasons = {choice: self._tidy(reason) for choice, reason in placement.reasons.items()}
            warnings = tuple(map(self._tidy, placement.warnings))
            placement = replace(placement, reasons=reasons, warnings=warnings)
        return PlannedModel(placement, entry.resident, self._tidy(entry.reason))

    def _tidy(self, sentence: str) -> str:
        """Name a stand-in by its place in the repository."""
        return sentence.replace(f"{self._folder}/", "")


def _uri(variant: Variant) -> str:
    return f"hf://{variant.source}"


def conversion_advice(variant: Variant) -> str:
    return (
        f"{variant.source} has {decimal(variant.size)} of safetensors, which can be planned only "
        f"once they are converted. `corral pull {variant.source}` downloads and converts them."
    )
