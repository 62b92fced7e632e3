"""The metrics of configuration reloads."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import Metric

from app.metrics.families import family

# Success, and then the codes of the errors with which a reload can be refused.
_OUTCOMES = ("success", "invalid_config", "empty_config", "no_keys_left")


class ReloadMetrics:
    """Counts reloads by outcome, and remembers what the last one left undone."""

    def __init__(self) -> None:
        self._outcomes = dict.fromkeys(_OUTCOMES, 0)
        self._succeeded = True
        self._needs_restart: Sequence[str] = ()

    def applied(self, needs_restart: Sequence[str]) -> None:
        self._outcomes["success"] += 1
        self._succeeded, self._needs_restart = True, needs_restart

    def refused(self, code: str) -> None:
        self._outcomes[code] += 1
        self._succeeded = False

    def collect(self) -> Iterator[Metric]:
        outcomes = (([outcome], count) for outcome, count in self._outcomes.items())
        yield family("config_reloads_total", "Reloads of the configuration.", ["outcome"], outcomes)
        help_text = "0 if the last reload was refused."
        yield family("config_last_reload_successful", help_text, [], [([], self._succeeded)])
        help_text = "1 for each changed setting that waits for a restart."
        pending = (([setting], 1) for setting in self._needs_restart)
        yield family("config_needs_restart", help_text, ["setting"], pending)
