"""Downloads or converts a source onto its shelf in the cache."""

import errno
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from app.config.settings import HubSettings
from app.core.errors import SourceError
from app.core.loading import ModelFiles
from app.hub import selection
from app.hub.cache import CONVERTER_VERSION, Cache, Entry, Shelf, fingerprint
from app.hub.convert.checkpoint import Checkpoint, is_description
from app.hub.convert.conversion import Conversion
from app.hub.convert.upstream.installation import Installation
from app.hub.convert.upstream.staging import CARD
from app.hub.local import folder_state, locate
from app.hub.messages import Converting, Downloaded, Report
from app.hub.remote import Repository
from app.hub.sources import DEFAULT_REVISION, HubSource, LocalSource, list_folder, parse

Reporter = Callable[[Report], None]


def pull(text: str, settings: HubSettings, report: Reporter, *, refresh: bool) -> ModelFiles:
    source, cache = parse(text), Cache(settings)
    shelf = cache.shelf(source)
    try:
        with shelf.locked():
            # Another caller may have done the work while this one waited for the lock.
            if not refresh and (files := locate(source, cache)):
                return files
            shelf.discard_damaged()
            with shelf.scratch() as scratch:
                installation = Installation(cache.folder, offline=settings.offline)
                job = _Pull(source, shelf, report, installation, scratch)
                if isinstance(source, HubSource):
                    entry = job.from_hub(Repository(source, settings))
                else:
                    entry = job.from_folder(source.path)
                shelf.add(entry)
            return shelf.files(entry)
    except OSError as error:
        # numpy reports a short write with no error number.
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, None)
        cause = "the disk is full" if full else str(error)
        raise SourceError(
            f"{text} could not be stored in {cache.folder}: {cause}. "
            "Make room or give access there, or set hub.cache_dir."
        ) from error


class _Pull:
    def __init__(
        self,
        source: HubSource | LocalSource,
        shelf: Shelf,
        report: Reporter,
        installation: Installation,
        scratch: Path,
    ) -> None:
        self._source = source
        self._shelf = shelf
        self._report = report
        self._installation = installation
        self._scratch = scratch

    def from_hub(self, repository: Repository) -> Entry:
        choice = selection.choose(list(repository.files), self._source.selector, repository.name)
        if choice is None:
            return self._download_and_convert(repository)
        model = self._targets(repository, choice.parts)
        projector = self._targets(repository, [choice.projector] if choice.projector else [])
        repository.download(model | projector, self._progress)

        first, label = choice.parts[0], selection.quantization(choice.parts[0])
        by_label = label and selection.matching(list(repository.files), label) == [first]
        return self._entry(
            repository.name,
            repository.commit,
            [label, first] if by_label else [first],
            list(model.values()),
            next(iter(projector.values()), None),
        )

    def from_folder(self, folder: Path) -> Entry:
        state = folder_state(folder)
        weights = selection.safetensors(list_folder(folder), str(folder))
        conversion = self._plan(Checkpoint(folder, weights), str(folder))
        return self._convert(conversion, str(folder), state, content=state)

    def _download_and_convert(self, repository: Repository) -> Entry:
        weights = selection.safetensors(list(repository.files), repository.name)
        descriptions = [name for name in repository.files if is_description(name)]
        files = [*weights, *descriptions]
        originals = self._shelf.folder / f"{_content(repository, files)}-originals"

        def get(names: Sequence[str], progress: Callable[[int, int], None] | None = None) -> None:
            repository.download({name: originals / name for name in names}, progress)

        try:
            # The small files come first, so that a refusal costs no large download.
            get(descriptions)
            conversion = self._plan(Checkpoint(originals, weights), repository.name)
            supplements = conversion.supplements(list(repository.files))

            def get_the_rest() -> None:
                get(supplements)
                conversion.rehearse()
                get(weights, self._progress)

            # An edit of the card is no reason to download the weights again.
            content = _content(repository, [n for n in (*files, *supplements) if n != CARD])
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

    def _plan(self, checkpoint: Checkpoint, origin: str) -> Conversion:
        selector = self._source.selector
        return Conversion(checkpoint, origin, selector, self._installation, self._scratch)

    def _convert(
        self,
        conversion: Conversion,
        origin: str,
        commit: str,
        content: str,
        get_weights: Callable[[], None] = lambda: None,
    ) -> Entry:
        name, label = Path(origin).name, conversion.quantization
        content = fingerprint(content, CONVERTER_VERSION)
        model = self._shelf.folder / f"{content}-{label}" / f"{name}-{label}.gguf"
        projector = None
        if conversion.has_projector:
            projector = self._shelf.folder / f"{content}-mmproj" / f"mmproj-{name}-F16.gguf"
        if not model.exists() or (projector and not projector.exists()):
            get_weights()
            self._report(Converting())
            conversion.write(model, projector)
        selectors = [label, ""] if conversion.is_default else [label]
        return self._entry(origin, commit, selectors, [model], projector, CONVERTER_VERSION)

    def _targets(self, repository: Repository, names: Sequence[str]) -> dict[str, Path]:
        folder = self._shelf.folder / _content(repository, names)
        return {name: folder / Path(name).name for name in names}

    def _progress(self, done: int, total: int) -> None:
        self._report(Downloaded(done, total))

    def _entry(
        self,
        origin: str,
        commit: str,
        selectors: Sequence[str],
        parts: Sequence[Path],
        projector: Path | None,
        converter: int | None = None,
    ) -> Entry:
        source, shelf = self._source, self._shelf.folder
        paths = [*parts, projector] if projector else parts
        return Entry(
            origin=origin,
            variant=selectors[0],
            selectors=frozenset(selector.casefold() for selector in (*selectors, source.selector)),
            revision=source.revision if isinstance(source, HubSource) else DEFAULT_REVISION,
            commit=commit,
            files={str(path.relative_to(shelf)): path.stat().st_size for path in paths},
            projector=str(projector.relative_to(shelf)) if projector else None,
            converter=converter,
        )


def _content(repository: Repository, names: Sequence[str]) -> str:
    """The same for every commit that leaves these files alone, so none is fetched twice."""
    return fingerprint([(name, repository.files[name].blob) for name in names])
