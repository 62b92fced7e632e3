"""Measures the distance between two runs' logits. docs/selftest.md explains the limits."""

import math
from collections.abc import Sequence
from heapq import nlargest

# The likeliest tokens at one position, with their log-probabilities.
TopLogprobs = dict[str, float]

# More are fetched than are compared, so that a token which has slipped a few places is found.
ALTERNATIVES = 64
_COMPARED = 16

# The limit between devices or batch sizes. Each kernel rounds activations to 8 bits differently.
OTHER_KERNELS = 0.4
# The limit between equal batches, whose KV cells may lie elsewhere and be summed in another order.
SAME_KERNELS = 0.2
# The limit for unquantised weights, which a GPU rounds to half precision at most.
UNQUANTISED = 0.2


def difference(expected: Sequence[TopLogprobs], actual: Sequence[TopLogprobs]) -> float:
    """Return the largest error at any position, so that one wrong KV cell is not averaged away."""
    if len(expected) != len(actual):
        return math.inf
    return max(map(_root_mean_square, expected, actual), default=math.inf)


def _root_mean_square(expected: TopLogprobs, actual: TopLogprobs) -> float:
    # A token that is not listed is at most as likely as the last that is.
    floor = min(actual.values())
    best = nlargest(_COMPARED, expected, key=expected.__getitem__)
    errors = [expected[token] - actual.get(token, floor) for token in best]
    return math.hypot(*errors) / math.sqrt(len(errors))
