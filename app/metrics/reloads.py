"""The metrics of configuration reloads."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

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
        reloads = CounterMetricFamily(
            "corral_config_reloads_total", "Reloads of the configuration.", labels=["outcome"]
        )
        for outcome, count in self._outcomes.items():
            reloads.add_metric([outcome], count)
        yield reloads
        yield GaugeMetricFamily(
            "corral_config_last_reload_successful",
            "0 if the last reload was refused.",
            self._succeeded,
        )
        pending = GaugeMetricFamily(
            "corral_config_needs_restart",
            "1 for each changed setting that waits for a restart.",
            labels=["setting"],
        )
        for setting in self._needs_restart:
            pending.add_metric([setting], 1)
        yield pending
