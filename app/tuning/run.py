"""Tunes one model: runs the search, and stores what is known after each round."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from time import monotonic

from msgspec.structs import replace

from app.config.settings import Settings
from app.core.devices import format_size
from app.core.errors import ConfigError
from app.core.loading import LoadOptions
from app.pool.hardware.devices import Devices
from app.pool.hardware.host import count_cores
from app.pool.loader import load_spec
from app.pool.placement.layout import usable_gpus
from app.pool.planning.placer import Placement, Placer
from app.pool.planning.tuned import (
    blank_tuning,
    computes_on_host,
    is_open,
    plan_changed,
    require_tunable,
)
from app.pool.sources import Sources
from app.pool.workers.spill_folder import spill_store
from app.state.tunings import Changes, Tuning, Tunings, UnusableTuningError, merged
from app.tuning.choices import CHOICES, Situation, races
from app.tuning.quiet import BusyError, Quiet
from app.tuning.search import Search, Trials
from app.tuning.turn import Turn
from app.tuning.workers import Workers

# The share of a card that a desktop and a small model may hold.
_OTHERS_MEMORY = 0.3
# A timing gets a minute, plus this multiple of what the first load and its prefills took.
_PATIENCE = 4


@dataclass
class Tuner:
    """`result` is what this run knows so far, however `run` ends."""

    settings: Settings
    name: str
    sources: Sources
    tunings: Tunings
    say: Callable[[str], None]
    result: Tuning | None = None
    # A whole result from before gives way only to another.
    _replaces_whole: bool = False

    async def run(self, minutes: float | None) -> None:
        started, pool = monotonic(), self.settings.pool
        model, files = self.settings.models[self.name], self.sources.files
        devices, cores = Devices(pool), count_cores(pool.sysfs)
        plan = partial(Placer(devices, pool).plan, files, held={}, draft=self.sources.draft)
        default = await plan(model)
        if default.options.task != "generate":
            raise ConfigError(f"{self.name} does not generate text, so it has no turn to time.")
        seconds = 60 * (minutes or default_minutes(default))
        deadline = started + seconds
        if default.degraded:
            _require_room(devices, usable_gpus(devices.list(), model))
        threads = cores.logical if computes_on_host(default) else min(2, cores.logical)
        quiet = Quiet(devices, default.options.devices, threads)
        await quiet.require()
        self.tunings.prepare()
        begun = self._resumed(blank_tuning(devices, pool, files, model, default))
        # The server's own spilled prefixes must not be pushed out.
        with spill_store(pool.model_copy(update={"spill_dir": None})) as store:
            spec = load_spec(self.sources, model, default)
            turn = Turn(Workers(self.name, spec, store, pool.hang_timeout).start)
            self.say(f"Loading {self.name} to learn its speed.")
            began = monotonic()
            sizes = await turn.scale(default.options, seconds)
            self.say(f"Turns are timed at a depth of {sizes.depth} tokens.")

            async def plan_with(changes: Changes) -> LoadOptions:
                return (await plan_changed(plan, model, default, changes)).options

            patience = _PATIENCE * (monotonic() - began) + 60
            trials = Trials(
                plan_with, turn.time, quiet.require, lambda: deadline - monotonic(), patience,
                self.say,
            )  # fmt: skip
            every = races(Situation(default, cores, sizes), model)
            left = [race for race in every if race.choice in begun.untimed]
            search = Search(trials, left, begun.findings)
            try:
                await search.run(partial(self._record, begun, search))
            finally:
                self._record(begun, search)

    def _resumed(self, blank: Tuning) -> Tuning:
        """A run goes on from one that was cut short, and otherwise starts from the defaults."""
        earlier = None
        with suppress(UnusableTuningError):
            if (earlier := self.tunings.find(blank)) and earlier.untimed:
                require_tunable(earlier)
                if is_open(self.settings.models[self.name], merged(earlier.kept)):
                    self.say(f"Going on from the last run, with {', '.join(earlier.untimed)}.")
                    return earlier
        self._replaces_whole = bool(earlier and not earlier.untimed)
        return replace(blank, untimed=tuple(CHOICES))

    def _record(self, begun: Tuning, search: Search) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        findings, untimed = tuple(search.findings), tuple(search.untimed)
        self.result = replace(begun, measured=now, findings=findings, untimed=untimed)
        if self.is_stored:
            self.tunings.save(self.result)

    @property
    def is_stored(self) -> bool:
        return self.result is not None and not (self.result.untimed and self._replaces_whole)


def default_minutes(default: Placement) -> float:
    """Experts on the host bring more candidates, and slower loads."""
    return 10 if default.expert_layouts else 5


def _require_room(devices: Devices, gpus: Sequence[str]) -> None:
    """A model that is squeezed in beside others would be tuned for the wrong placement."""
    for gpu in devices.list():
        used = gpu.total_bytes - gpu.free_bytes
        if gpu.name in gpus and gpu.type == "gpu" and used > _OTHERS_MEMORY * gpu.total_bytes:
            raise BusyError(
                f"{gpu.name} is busy: other programs hold {format_size(used)}, and the model does "
                "not fit well beside them. Stop them, or use `corral unload` if they are Corral's."
            )
