"""Races each choice's candidates against the best settings so far, in interleaved rounds.

A round loads each once, and the next goes in the opposite order, so that drift favours none. A load
is the unit of evidence, since all that is timed within one shares its luck. Loads are scarce, so
each round goes to the choice that promises most.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import mean, variance

from app.core.errors import CorralError, ModelLoadError
from app.core.loading import LoadOptions
from app.pool.planning.tuned import CostlyChangeError
from app.state.tunings import Changes, Finding, Outcome, merged, spell
from app.tuning.turn import Timing

# A gain is the logarithm of a speedup. A candidate stays in the race while it may reach the first
# of these, and wins once it is surely above the second.
_WORTHWHILE, _SURE = 0.03, 0.01
_MOST_ROUNDS = 12
# The deviation of one round's gain until it has been measured, and the least that is believed.
_ASSUMED_NOISE, _LEAST_NOISE = 0.05, 0.025
# Student's t at 99.8%, by degrees of freedom. It is strict, since every round is another chance.
_T = {1: 159, 2: 15.8, 3: 8.05, 4: 5.95, 5: 5.03, 6: 4.52, 8: 3.99, 10: 3.72, 15: 3.39, 30: 3.12}


class _OutOfTimeError(Exception):
    """The next round would end after the deadline."""


class _LostError(Exception):
    """These settings crashed, hung or computed something else."""


@dataclass(frozen=True)
class Trials:
    """What a search needs of the machine."""

    plan: Callable[[Changes], Awaitable[LoadOptions]]
    time: Callable[[LoadOptions], Awaitable[Timing]]
    # It returns once nothing else uses the devices, or raises.
    require_quiet: Callable[[], Awaitable[None]]
    seconds_left: Callable[[], float]
    # The seconds after which a timing is given up.
    patience: float
    say: Callable[[str], None]


@dataclass(eq=False)
class Candidate:
    """Settings that may be faster."""

    changes: Changes
    # One for each round against the present best.
    gains: list[float] = field(default_factory=list)


@dataclass(eq=False)
class Race:
    """One choice, with the candidates that are still in the running."""

    choice: str
    # The gain that it is expected to bring: a guess at first, and then what its leader may reach.
    promise: float
    candidates: list[Candidate]


class Search:
    """`findings` and `untimed` are true at any moment, so it may be interrupted."""

    def __init__(self, trials: Trials, races: Sequence[Race], earlier: Sequence[Finding]) -> None:
        self._trials = trials
        self._races = races
        self._decided = [each for each in earlier if each.outcome != "undecided"]
        # Every series of rounds that there has been, from which the noise is estimated.
        self._series = [list(each.gains) for each in self._decided]
        self._reference: Timing | None = None
        self._timing_seconds = 0.0
        for finding in earlier:
            self._resume(finding)

    @property
    def untimed(self) -> list[str]:
        return [race.choice for race in self._races if race.candidates]

    @property
    def findings(self) -> list[Finding]:
        racing = ((race, each) for race in self._races for each in race.candidates if each.gains)
        return [*self._decided, *(_finding(race, each, "undecided") for race, each in racing)]

    async def run(self, after_round: Callable[[], None]) -> None:
        with suppress(_OutOfTimeError):
            while races := [race for race in self._races if race.candidates]:
                race = max(races, key=lambda each: each.promise)
                kept = [each for each in self._decided if each.outcome == "kept"]
                try:
                    await self._round(race, merged(kept))
                except (_LostError, CostlyChangeError) as error:
                    self._give_up(kept, str(error))
                after_round()

    def _resume(self, finding: Finding) -> None:
        for race in self._races:
            for each in [each for each in race.candidates if each.changes == finding.changes]:
                if finding.outcome == "undecided":
                    each.gains = list(finding.gains)
                    self._series.append(each.gains)
                else:
                    race.candidates.remove(each)

    async def _round(self, race: Race, kept: Changes) -> None:
        if (len(race.candidates) + 1) * self._timing_seconds > self._trials.seconds_left():
            raise _OutOfTimeError
        await self._trials.require_quiet()
        best = Candidate({})
        options = {best: await self._trials.plan(kept)}
        options |= await self._plan(race, kept, options[best])
        if not (racing := race.candidates):
            return
        number = len(racing[0].gains) + 1
        names = "; ".join(spell(each.changes) for each in racing)
        self._trials.say(f"Round {number} for {race.choice}: {names}")
        # The best is in the middle, where it is nearest in time to the others. But it opens the
        # run, since all later logits are compared with the first ones.
        middle = len(racing) // 2 if self._reference else 0
        order, seconds, failures = [*racing[:middle], best, *racing[middle:]], {}, {}
        for each in order if number % 2 else reversed(order):
            try:
                seconds[each] = await self._time(options[each], is_best=each is best)
            except _LostError as error:
                if each is best:
                    raise
                failures[each] = str(error)
        # Only now is it known that the settings which they share with the best are sound.
        for each, reason in failures.items():
            self._decide(race, each, "failed", reason)
        for each in racing:
            each.gains.append(math.log(seconds[best] / seconds[each]))
            if len(each.gains) == 1:
                self._series.append(each.gains)
        if racing:
            self._judge(race, number)

    async def _plan(
        self, race: Race, kept: Changes, best: LoadOptions
    ) -> dict[Candidate, LoadOptions]:
        """Those that would cost too much, or would change nothing, leave the race."""
        options = {}
        for each in race.candidates.copy():
            try:
                options[each] = await self._trials.plan(kept | each.changes)
            except CostlyChangeError as error:
                self._decide(race, each, "skipped", str(error))
            if options.get(each) == best:
                race.candidates.remove(each)
        return options

    async def _time(self, options: LoadOptions, *, is_best: bool) -> float:
        if (left := self._trials.seconds_left()) <= 0:
            raise _OutOfTimeError
        try:
            async with asyncio.timeout(self._trials.patience):
                timing = await self._trials.time(options)
        except TimeoutError:
            raise _LostError(f"It took over {self._trials.patience:.0f} s.") from None
        except CorralError as error:
            raise _LostError(error.message) from None
        if is_best:
            self._timing_seconds = left - self._trials.seconds_left()
        self._reference = self._reference or timing
        if not timing.agrees_with(self._reference):
            raise _LostError("Its logits differ by more than rounding would.")
        return timing.seconds

    def _judge(self, race: Race, rounds: int) -> None:
        """Take out of the race those whose outcome is known."""
        leader = max(race.candidates, key=lambda each: mean(each.gains))
        lead, has_won = mean(leader.gains), self._is_sure(leader.gains)
        error = max(self._noise()[0], _ASSUMED_NOISE * (rounds == 1)) / math.sqrt(rounds)
        race.promise = lead + error
        for each in race.candidates.copy():
            gain = mean(each.gains)
            is_behind = gain + 1.5 * error < _WORTHWHILE or gain + 3 * error < lead
            if has_won and each is leader:
                self._decide(race, each, "kept")
            elif has_won or is_behind or rounds == _MOST_ROUNDS:
                self._decide(race, each, "lost")
        if has_won:
            self._start_afresh()

    def _is_sure(self, gains: list[float]) -> bool:
        if len(gains) < 2:
            return False
        noise, freedom = self._noise()
        # A few rounds can agree by luck, and one candidate can be more erratic than the rest.
        noise = max(noise, _LEAST_NOISE, math.sqrt(variance(gains)))
        t = _T[max(known for known in _T if known <= freedom)]
        return mean(gains) - t * noise / math.sqrt(len(gains)) > _SURE

    def _noise(self) -> tuple[float, int]:
        """The deviation of a round's gain, pooled over all series, and its degrees of freedom."""
        repeated = [gains for gains in self._series if len(gains) > 1]
        if not (freedom := sum(len(gains) - 1 for gains in repeated)):
            return _ASSUMED_NOISE, 0
        squares = sum(variance(gains) * (len(gains) - 1) for gains in repeated)
        return math.sqrt(squares / freedom), freedom

    def _give_up(self, kept: list[Finding], reason: str) -> None:
        """The best settings have failed, so the latest winner cannot be trusted with a server."""
        if not kept:
            raise ModelLoadError(f"The model fails on its defaults. {reason}") from None
        self._decided.remove(last := kept[-1])
        self._note(Finding(last.choice, last.changes, "failed", reason=reason))
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Settings interact, so a gain over the former best proves nothing."""
        for race in self._races:
            for each in race.candidates:
                each.gains = []

    def _decide(self, race: Race, each: Candidate, outcome: Outcome, reason: str = "") -> None:
        race.candidates.remove(each)
        self._note(_finding(race, each, outcome, reason))

    def _note(self, finding: Finding) -> None:
        self._decided.append(finding)
        detail = finding.reason or f"It was {finding.speedup:.2f} times as fast."
        self._trials.say(f"{spell(finding.changes)}: {finding.outcome}. {detail}")


def _finding(race: Race, candidate: Candidate, outcome: Outcome, reason: str = "") -> Finding:
    gains = tuple(candidate.gains)
    speedup = round(math.exp(mean(gains)), 3) if gains else None
    return Finding(race.choice, candidate.changes, outcome, speedup, len(gains), reason, gains)
