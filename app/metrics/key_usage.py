"""Token counts for each pair of an API key and a model."""

from collections.abc import Collection, Mapping
from itertools import product

from app.metrics.model_metrics import TokenCounts

MOST_PAIRS = 2048
# Up to this many pairs, each has its series from the start, so that `increase` sees its first use.
_FEW_PAIRS = 256


class KeyUsage:
    """Holds only the pairs that have been used, since most keys never use most models."""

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
