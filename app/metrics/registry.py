"""The registry that /metrics renders. Nothing is locked, so use it only from the event loop."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Protocol

from prometheus_client import Metric, ProcessCollector

from app.core.devices import BuildInfo, GpuReading
from app.core.status import ModelStatus
from app.metrics import families
from app.metrics.batches import BatchMetrics
from app.metrics.meters import JobMeter, RequestMeter
from app.metrics.model_metrics import ModelMetrics, TokenCounts
from app.metrics.reloads import ReloadMetrics

MOST_PAIRS = 2048
# Up to this many pairs, each has its series from the start, so that `increase` sees its first use.
_FEW_PAIRS = 256

_ANONYMOUS = "anonymous"
_NO_MODEL = ""
# Error codes whose label differs from their name. A code with no label counts as "invalid".
_REASON_OF_CODE = {
    "invalid_api_key": "unauthorized",
    "insufficient_quota": "forbidden",
    "model_not_allowed": "forbidden",
    "model_not_found": "not_found",
    "request_too_large": "too_large",
    "model_load_failed": "load_failed",
    "worker_failed": "unavailable",
}
_MODEL_REASONS = ("invalid", "overloaded", "unavailable", "load_failed")
_REASONS = (*_MODEL_REASONS, "unauthorized", "forbidden", "not_found", "too_large")


class KeyUsage:
    """Token counts for each pair of an API key and a model.

    It holds only the pairs that have been used, since most keys never use most models.
    """

    def __init__(self) -> None:
        # The least recently used comes first.
        self._pairs: dict[tuple[str, str], TokenCounts] = {}

    def counts(self, key: str, model: str) -> TokenCounts:
        counts = self._pairs[key, model] = self._pairs.pop((key, model), TokenCounts())
        if len(self._pairs) > MOST_PAIRS:
            del self._pairs[next(iter(self._pairs))]
        return counts

    def keep_only(self, keys: Collection[str]) -> None:
        self._pairs = {pair: each for pair, each in self._pairs.items() if pair[0] in keys}

    def among(
        self, keys: Collection[str], models: Collection[str]
    ) -> Mapping[tuple[str, str], TokenCounts]:
        """The counts of the keys and models that are still configured."""
        if len(keys) * len(models) <= _FEW_PAIRS:
            return {pair: self._pairs.get(pair) or TokenCounts() for pair in product(keys, models)}
        return {(k, m): each for (k, m), each in self._pairs.items() if k in keys and m in models}


class Hardware(Protocol):
    """The source of the GPU readings and the build's versions. The pool's devices provide it."""

    @property
    def build(self) -> BuildInfo | None: ...

    async def sample(self) -> None: ...

    def readings(self) -> list[GpuReading]: ...


class Metrics:
    """All of one app's metrics: the counters by model and key, and the gauges read at a scrape."""

    content_type = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(
        self, model_ids: Iterable[str], key_names: Mapping[str, str] | None = None
    ) -> None:
        self.models: dict[str, ModelMetrics] = {}
        self._keys: dict[str, TokenCounts] = {}
        self._key_usage = KeyUsage()
        self._rejections = {(_NO_MODEL, reason): 0 for reason in _REASONS}
        self.set_keys(key_names or {})
        for model in model_ids:
            self.add_model(model)
        self.reloads = ReloadMetrics()
        self.batches = BatchMetrics()
        self._statuses: Callable[[], Sequence[ModelStatus]] = tuple
        self._hardware: Hardware | None = None
        self._process = ProcessCollector(registry=None)

    def add_model(self, model: str) -> ModelMetrics:
        if model not in self.models:
            self.models[model] = ModelMetrics(model)
            self._rejections |= {(model, reason): 0 for reason in _MODEL_REASONS}
        return self.models[model]

    def remove_model(self, model: str) -> None:
        del self.models[model]
        self._rejections = {key: n for key, n in self._rejections.items() if key[0] != model}

    def set_keys(self, names: Mapping[str, str]) -> None:
        """Takes each tenant's name. Counts stay with a tenant, whatever it is called."""
        self._names = {**names, _ANONYMOUS: _ANONYMOUS}
        self._keys = {tenant: self._keys.get(tenant) or TokenCounts() for tenant in self._names}
        self._key_usage.keep_only(self._keys)

    def watch(self, statuses: Callable[[], Sequence[ModelStatus]], hardware: Hardware) -> None:
        """Name the sources of the gauges, which are read at each scrape."""
        self._statuses = statuses
        self._hardware = hardware

    def meter(
        self, model: str, tenant: str, admitted: float, now: float, *, background: bool = False
    ) -> JobMeter:
        key = tenant if tenant in self._keys else _ANONYMOUS
        counts = self._keys[key], self._key_usage.counts(key, model)
        request = RequestMeter(self.models[model], admitted, now, background)
        return JobMeter(self.models[model], counts, request)

    def rejected(self, model: str | None, reason: str | None) -> None:
        """Count a refusal by its reason or error code.

        Unknown models and reasons fall into existing series, so a client cannot create new ones.
        """
        reason = _REASON_OF_CODE.get(reason or "", reason)
        if reason is None or reason not in _REASONS:
            reason = "invalid"
        if model is None or (model, reason) not in self._rejections:
            model = _NO_MODEL
        self._rejections[model, reason] += 1

    def collect(self) -> Iterator[Metric]:
        statuses = self._statuses()
        yield from families.model_counters(list(self.models.values()))
        yield families.rejections(self._rejections)
        yield from families.model_gauges(statuses)
        yield from families.worker_usage(statuses)
        yield from families.pool_gauges(statuses)
        yield from self.reloads.collect()
        yield from self.batches.collect()
        if self._hardware:
            yield from families.gpu_gauges(self._hardware.readings())
            yield families.build_info(self._hardware.build)
        yield from self._process.collect()

    async def scrape(
        self, tenant: str | None = None, models: Collection[str] | None = None
    ) -> bytes:
        if self._hardware:
            await self._hardware.sample()
        return self.render(tenant, models)

    def render(self, tenant: str | None = None, models: Collection[str] | None = None) -> bytes:
        """With a tenant, other keys' series are left out, and with `models` other models' are."""
        names = {key: name for key, name in self._names.items() if tenant in (None, key)}
        shown = {id_: each for id_, each in self.models.items() if models is None or id_ in models}
        pairs = self._key_usage.among(names, shown)
        members = (
            *self.collect(),
            *families.key_counters({name: self._keys[key] for key, name in names.items()}),
            *families.key_model_counters({(names[k], m): each for (k, m), each in pairs.items()}),
        )
        if hidden := self.models.keys() - shown.keys():
            for member in members:
                member.samples = [s for s in member.samples if s.labels.get("model") not in hidden]
        parts = []
        for family in zip(*(model.histograms for model in shown.values()), strict=True):
            parts += [family[0].header, *(histogram.text() for histogram in family)]
        return families.as_text(members) + "".join(parts).encode()
