"""Several models in one plan, each like the made-up model of `test_fit`: 1,345 MB by default."""

from collections import Counter

import pytest

from app.core.devices import total
from app.core.errors import ModelLoadError
from app.pool.placement.growth import grow
from app.pool.placement.packing import OtherModel, share_with
from tests.pool.placement.test_fit import MB, fit_for


def beside(room, **chosen):
    def fit_beside(others):
        left = Counter({"CPU": 10_000, **room})
        left.subtract({device: size / MB for device, size in total(others).items()})
        return fit_for({device: max(size, 0) for device, size in left.items()}, **chosen)

    return fit_beside


def other(room, file_bytes=1000 * MB, **chosen):
    async def examine():
        return beside(room, **chosen)

    return OtherModel(file_bytes, examine)


async def plan(room, others, places=None):
    own = beside(room)
    fit, candidate, names = await share_with(own, await own([]).best(), others, places)
    options = (await grow(fit, candidate)).options
    return names, options.devices, int(options.context)


@pytest.mark.parametrize(
    ("room", "chosen", "expected"),
    [
        ({"A": 3000}, {}, (("other",), ("A",), 49920)),
        ({"A": 3000}, {"context": 32768}, (("other",), ("A",), 67072)),
        ({"A": 2600}, {}, ((), ("A",), 131072)),
        ({"A": 1600}, {"devices": []}, (("other",), ("A",), 60928)),
        ({"A": 1600, "B": 1500}, {}, (("other",), ("A",), 60928)),
    ],
    ids=["equal shares", "what the other leaves", "no room", "it is on the CPU", "a GPU each"],
)
async def test_room_is_kept_for_a_model_that_fits_beside_it(room, chosen, expected):
    assert await plan(room, {"other": other(room, **chosen)}) == expected


async def test_models_are_admitted_in_order_up_to_the_places_there_are():
    room = {"A": 4200}
    others = {name: other(room) for name in "abc"}
    assert (await plan(room, others))[0] == ("a", "b")
    assert (await plan(room, others, places=1))[0] == ("a",)


async def test_a_broken_model_or_a_huge_file_costs_the_others_nothing():
    async def broken():
        raise ModelLoadError("It is damaged.")

    async def never():
        raise AssertionError("Its size rules it out.")

    room = {"A": 3000}
    others = {
        "broken": OtherModel(1, broken),
        "huge": OtherModel(10**12, never),
        "good": other(room),
    }
    assert (await plan(room, others))[0] == ("good",)
