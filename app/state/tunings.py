"""The results of `corral tune`: a small file for each, in the state folder.

They are not in the database. A damaged result may cost only speed, but a damaged database makes a
server refuse every key. And tuning must not migrate the database under a server that is running.
"""

import glob
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

import msgspec
from msgspec import Struct

from app.state.database import StateError

# Keys of a model's table, with their values.
Changes = dict[str, bool | int | float | str]
Outcome = Literal["kept", "lost", "undecided", "failed", "skipped"]


class Finding(Struct, frozen=True):
    """What became of one candidate."""

    choice: str
    changes: Changes
    outcome: Outcome
    # A turn's speed over that with the best settings before it, and the rounds that this is from.
    speedup: float | None = None
    rounds: int = 0
    reason: str = ""
    # The logarithm of each round's speedup, from which a later run goes on.
    gains: tuple[float, ...] = ()


class Tuning(Struct, frozen=True, kw_only=True):
    """All that was measured for one model under one set of conditions."""

    format: Literal[1] = 1
    source: str
    path: str
    # What the timings depend on, by the name that a message gives it.
    conditions: dict[str, str]
    # In ISO 8601.
    measured: str = ""
    findings: tuple[Finding, ...] = ()
    # The choices that there was no time for.
    untimed: tuple[str, ...] = ()

    @property
    def kept(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.outcome == "kept"]


class UnusableTuningError(Exception):
    """The model has a result, but it is stale or damaged. The text says how."""


class Tunings:
    """Reads the folder at every call, so that a running server sees a new result."""

    def __init__(self, state_folder: Path) -> None:
        self.folder = state_folder / "tuning"

    def exist_for(self, path: str) -> bool:
        return bool(self._files(path))

    def find(self, wanted: Tuning) -> Tuning | None:
        """The result for the same model and conditions, or None if the model was never tuned."""
        own, stale = self.file_of(wanted), []
        results = {file: _read(file) for file in self._files(wanted.path)}
        if own in results and not results[own]:
            raise UnusableTuningError(f"{own} is damaged, unreadable or from a later release")
        # Its own file is first, since that is the one which a new run replaces.
        for found in results.pop(own, None), *results.values():
            if found and _is_for(found, wanted.source, wanted.path):
                if found.conditions == wanted.conditions:
                    return found
                stale.append(_differences(found.conditions, wanted.conditions))
        if stale:
            nearest = min(stale, key=len)
            raise UnusableTuningError("; ".join(nearest))
        return None

    def prepare(self) -> None:
        """Raises unless a result can be saved, so that no minutes are spent in vain."""
        with self._writing():
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(exist_ok=True)
            TemporaryFile(dir=self.folder).close()

    def save(self, tuning: Tuning) -> None:
        file = self.file_of(tuning)
        partial = file.with_suffix(f".{os.getpid()}.part")
        self.prepare()
        with self._writing():
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(tuning)))
            partial.replace(file)

    def forget(self, source: str, path: str) -> int:
        """Remove the model's results for any conditions, and count them."""
        found = {file: _read(file) for file in self._files(path)}
        files = [file for file, each in found.items() if not each or _is_for(each, source, path)]
        with self._writing():
            for file in files:
                file.unlink(missing_ok=True)
        return len(files)

    def file_of(self, tuning: Tuning) -> Path:
        facts = json.dumps([os.path.realpath(tuning.path), tuning.conditions], sort_keys=True)
        digest = hashlib.sha256(facts.encode()).hexdigest()[:16]
        return self.folder / f"{_prefix(tuning.path)}{digest}.json"

    def _files(self, path: str) -> list[Path]:
        try:
            return sorted(self.folder.glob(f"{glob.escape(_prefix(path))}*.json"))
        except OSError:
            return []

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StateError(
                f"{self.folder} cannot be written: {error.strerror}. "
                "Make room or give access there, or set server.state_dir."
            ) from None


def spell(changes: Mapping[str, object]) -> str:
    """As a config file would have them."""
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in changes.items())


def merged(findings: Iterable[Finding]) -> Changes:
    return {key: value for finding in findings for key, value in finding.changes.items()}


def _prefix(path: str) -> str:
    """The start of the names of a model's results. A file's name may have only 255 bytes."""
    return f"{Path(path).name[:48]}."


def _read(file: Path) -> Tuning | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=Tuning)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _is_for(tuning: Tuning, source: str, path: str) -> bool:
    """An update from the Hub has another path, and is known by its source."""
    return tuning.source == source or os.path.realpath(tuning.path) == os.path.realpath(path)


def _differences(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    names = (name for name in {**then, **now} if then.get(name) != now.get(name))
    return [f"{name} was {then.get(name)}, and is now {now.get(name)}" for name in names]
