"""Stands in for a repository's models without downloading them. This runs in the child process.

A stand-in is a sparse file with a GGUF's header and its full length. That is all that llama.cpp
reads to project a load, so a stand-in gets the same plan as the download would.
"""

from pathlib import Path

from msgspec.structs import replace

from app.core.errors import SourceError
from app.hub import selection
from app.hub.configs import config_files
from app.hub.facts import CHECKPOINT_CONFIGS, checkpoint_facts
from app.hub.messages import Variant
from app.hub.remote import AnyRepository, safetensors_of
from app.hub.sources import HubSource


def preview(
    repository: AnyRepository, source: HubSource, selector: str, folder: Path, *, every: bool
) -> list[Variant]:
    """The model that `selector` names, or `every` GGUF with that one marked, smallest first."""
    names, origin = list(repository.files), repository.name
    models = selection.models(names) if every else []
    try:
        chosen = selection.choose(names, selector, origin)
    except SourceError:
        # Where there is no default, or a broken one, the others can still be chosen from.
        if not models:
            raise
        chosen = None
    if not models and not chosen:
        return [_checkpoint(repository, source, folder)]
    default = chosen.parts[0] if chosen else None
    listing, configs = selection.Listing(names), config_files(names)
    variants, wanted = [], set()
    for model in models or filter(None, [default]):
        own = HubSource(source.repository, selection.selectors(names, model)[0], source.revision)
        variant = Variant(str(own), model == default)
        try:
            found = listing.files_of(model, origin)
        except SourceError as error:
            variants.append(replace(variant, error=error.message))
            continue
        wanted.update(found.names)
        size = sum(repository.files[name].size for name in found.names)
        variants.append(replace(variant, size=size, files=found.at(folder.joinpath, configs)))
    repository.download_headers({name: folder / name for name in wanted})
    repository.download({name: folder / name for name in configs})
    return sorted(variants, key=lambda variant: variant.size)


def _checkpoint(repository: AnyRepository, source: HubSource, folder: Path) -> Variant:
    size = sum(repository.files[name].size for name in safetensors_of(repository))
    repository.download({n: folder / n for n in CHECKPOINT_CONFIGS if n in repository.files})
    facts = checkpoint_facts(folder, repository.name, repository.pipeline)
    return Variant(str(source), True, size, checkpoint=facts)
