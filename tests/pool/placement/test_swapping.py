from dataclasses import replace

import pytest

from app.pool.placement.eviction import Resident
from app.pool.placement.swapping import WaitingLoad, swap_time

# Swapping there and back costs 3 + 1 seconds.
LOAD = WaitingLoad(requested=100, turn_began=101, load_seconds=1)
VICTIM = Resident("a", {}, last_used=0, load_seconds=3)


@pytest.mark.parametrize(
    ("victim", "scale", "expected"),
    [
        ({"busy": True}, 1, 121),
        ({"busy": True}, 0.5, 111),
        ({"busy": True}, 0, 101),
        ({"busy": True, "load_seconds": 300}, 1, 161),
        ({"busy": True, "draining": True}, 1, 101),
        ({"last_admitted": 90, "last_served": 105}, 1, 106),
        ({"last_admitted": 100.01, "last_served": 100.02}, 1, 101.02),
        ({"last_admitted": 120, "last_served": 120.5}, 1, 121),
        ({"last_admitted": 104, "last_served": 105}, 0, 101),
        # A lone client, whose last reply ended just before its next request, or just after.
        ({"last_admitted": 90, "last_served": 99.99, "load_seconds": 30}, 1, 101),
        ({"last_admitted": 90, "last_served": 100.01, "load_seconds": 30}, 1, 101),
    ],
)
def test_when_the_victim_goes(victim, scale, expected):
    assert swap_time(LOAD, [replace(VICTIM, **victim)], scale) == pytest.approx(expected)


def test_a_model_that_has_never_loaded_is_taken_to_cost_as_much_as_its_victim():
    assert swap_time(replace(LOAD, load_seconds=None), [replace(VICTIM, busy=True)], 1) == 131
