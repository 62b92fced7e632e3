"""Downloads or converts a source into the cache. This runs in the child process."""

import errno
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from app.config.settings import HubSettings
from app.core.errors import SourceError, UnloadableError
from app.core.loading import ModelFiles
from app.hub import selection, vetting
from app.hub.cache import CONVERTER_VERSION, Cache, CacheEntry, RepoCache, fingerprint
from app.hub.configs import config_files
from app.hub.convert.checkpoint import Checkpoint, is_metadata
from app.hub.convert.conversion import Conversion
from app.hub.convert.upstream.installation import Installation
from app.hub.convert.upstream.staging import CARD
from app.hub.facts import checkpoint_facts
from app.hub.local import folder_state, locate
from app.hub.messages import Converting, Reporter
from app.hub.remote import AnyRepository, Repository, open_repository, safetensors_of
from app.hub.sources import HubSource, LocalSource, list_folder, parse


def pull(text: str, settings: HubSettings, report: Reporter, *, refresh: bool) -> ModelFiles:
    source, cache = parse(text), Cache(settings)
    repo = cache.repo(source)
    try:
        with repo.fetching():
            # Another caller may have done the work while this one waited for the lock.
            if (files := locate(source, cache)) and not refresh:
                return files
            repo.discard_damaged()
            with repo.scratch() as scratch:
                installation = Installation(cache.folder, offline=settings.offline)
                job = _Fetch(source, repo, report, installation, scratch)
                if isinstance(source, HubSource):
                    # Only the Hub itself can say that a cached model has a successor.
                    opening = Repository if files else open_repository
                    repository = opening(source, settings, report)
                    entry = job.with_configs(job.from_hub(repository), repository)
                    job.vet(entry, always=refresh)
                else:
                    entry = job.from_folder(source.path)
                repo.add(entry)
            # A folder's configs are read where they are.
            return locate(source, cache) or repo.files(entry)
    except OSError as error:
        # numpy reports a short write with no error number.
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, None)
        cause = "the disk is full" if full else str(error)
        raise SourceError(
            f"{text} could not be stored in {cache.folder}: {cause}. "
            "Make room or give access there, or set hub.cache_dir."
        ) from error


@dataclass
class _Fetch:
    """One fetch, which holds its repository's lock. Each `from_*` method gives the new entry."""

    source: HubSource | LocalSource
    repo: RepoCache
    report: Reporter
    installation: Installation
    scratch: Path

    def from_hub(self, repository: AnyRepository) -> CacheEntry:
        names = list(repository.files)
        selector = self.source.selector or self.repo.default(names, self.source.revision)
        chosen = selection.choose(names, selector, repository.name)
        if chosen is None:
            return self._download_and_convert(repository)
        model = self._targets(repository, chosen.parts)
        projector = self._targets(repository, [chosen.projector] if chosen.projector else [])
        head = self._targets(repository, [chosen.head] if chosen.head else [])
        repository.download(model | projector | head, self.report)
        return self._entry(
            repository.name,
            repository.commit,
            selection.selectors(names, chosen.parts[0]),
            list(model.values()),
            next(iter(projector.values()), None),
            head=next(iter(head.values()), None),
        )

    def with_configs(self, entry: CacheEntry, repository: AnyRepository) -> CacheEntry:
        """They are kept apart from the weights, so that a change to one costs no conversion."""
        targets = self._targets(repository, config_files(repository.files))
        repository.download(targets)
        sizes = {str(p.relative_to(self.repo.folder)): p.stat().st_size for p in targets.values()}
        return replace(entry, files=entry.files | sizes, configs=tuple(sizes))

    def vet(self, entry: CacheEntry, *, always: bool) -> None:
        """A first fetch for a load is left to that load, which explains a fault better."""
        files = self.repo.files(entry)
        found = filter(None, (self.repo.find(each, entry.revision) for each in entry.selectors))
        weights = files.model, files.projector
        replaced = next((old for old in found if (old.model, old.projector) != weights), None)
        if (always or replaced) and (fault := vetting.fault(files, replaced)):
            self.repo.reject(entry)
            raise UnloadableError(
                f"{self.source} cannot be loaded as it is published"
                f"{', so the cached copy is kept' if replaced else ''}. "
                f"Name another quantisation or @REVISION. The cause: {fault}"
            )

    def from_folder(self, folder: Path) -> CacheEntry:
        state = folder_state(folder)
        weights = selection.safetensors(list_folder(folder), str(folder))
        conversion = self._plan(Checkpoint(folder, weights), str(folder))
        return self._convert(conversion, str(folder), state, content=state)

    def _download_and_convert(self, repository: AnyRepository) -> CacheEntry:
        weights = safetensors_of(repository)
        metadata = [name for name in repository.files if is_metadata(name)]
        files = [*weights, *metadata]
        originals = self.repo.folder / f"{_content(repository, files)}-originals"

        def get(names: Sequence[str], report: Reporter | None = None) -> None:
            repository.download({name: originals / name for name in names}, report)

        try:
            # The small files come first, so that a refusal costs no large download.
            get(metadata)
            conversion = self._plan(
                Checkpoint(originals, weights), repository.name, repository.pipeline
            )
            extra_files = conversion.converter.extra_files(list(repository.files))

            def get_the_rest() -> None:
                get(extra_files)
                conversion.dry_run()
                get(weights, self.report)

            # An edit of the card is no reason to download the weights again.
            content = _content(repository, [n for n in (*files, *extra_files) if n != CARD])
            entry = self._convert(
                conversion, repository.name, repository.commit, content, get_the_rest
            )
        except SourceError:
            # Weights are kept, so that the next attempt need not download them.
            if not any(any(originals.glob(f"{name}*")) for name in weights):
                shutil.rmtree(originals, ignore_errors=True)
            raise
        shutil.rmtree(originals)
        return entry

    def _plan(self, checkpoint: Checkpoint, origin: str, pipeline: str | None = None) -> Conversion:
        # This refuses an audio model, for which the converters' advice would be of no use.
        checkpoint_facts(checkpoint.folder, origin, pipeline)
        return Conversion(checkpoint, origin, self.source.selector, self.installation, self.scratch)

    def _convert(
        self,
        conversion: Conversion,
        origin: str,
        commit: str,
        content: str,
        get_weights: Callable[[], None] = lambda: None,
    ) -> CacheEntry:
        name, label = Path(origin).name, conversion.quantization
        content = fingerprint(content, CONVERTER_VERSION)
        model = self.repo.folder / f"{content}-{label}" / f"{name}-{label}.gguf"
        projector = None
        if conversion.converter.has_projector:
            projector = self.repo.folder / f"{content}-mmproj" / f"mmproj-{name}-F16.gguf"
        if not model.exists() or (projector and not projector.exists()):
            get_weights()
            self.report(Converting())
            conversion.write(model, projector)
        selectors = [label, ""] if conversion.is_default else [label]
        return self._entry(origin, commit, selectors, [model], projector, CONVERTER_VERSION)

    def _targets(self, repository: AnyRepository, names: Sequence[str]) -> dict[str, Path]:
        folder = self.repo.folder / _content(repository, names)
        return {name: folder / Path(name).name for name in names}

    def _entry(
        self,
        origin: str,
        commit: str,
        selectors: Sequence[str],
        parts: Sequence[Path],
        projector: Path | None,
        converter: int | None = None,
        head: Path | None = None,
    ) -> CacheEntry:
        source, folder = self.source, self.repo.folder
        paths = [*parts, *filter(None, (projector, head))]
        return CacheEntry(
            origin=origin,
            variant=selectors[0],
            selectors=frozenset(selector.casefold() for selector in (*selectors, source.selector)),
            revision=source.revision,
            commit=commit,
            files={str(path.relative_to(folder)): path.stat().st_size for path in paths},
            projector=str(projector.relative_to(folder)) if projector else None,
            head=str(head.relative_to(folder)) if head else None,
            converter=converter,
        )


def _content(repository: AnyRepository, names: Sequence[str]) -> str:
    """Fingerprint these files. Commits that leave them alone agree, so none is fetched twice."""
    return fingerprint([(name, repository.files[name].blob_id) for name in names])
