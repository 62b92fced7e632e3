import pytest

from app.pool.placement.eviction import Resident, choose_victims


def model(name, last_used, gpu=0, cpu=1, **flags):
    return Resident(name, {"GPU0": gpu, "CPU": cpu}, last_used, **flags)


@pytest.mark.parametrize(
    ("residents", "missing", "max_models", "expected"),
    [
        pytest.param([model("a", 1)], {}, None, "", id="there is room"),
        pytest.param([model("a", 1)], {}, 2, "", id="there is a place"),
        pytest.param([model("a", 2), model("b", 1)], {}, 2, "b", id="least recently used"),
        pytest.param([model("a", 2), model("b", 1, pinned=True)], {}, 2, "a", id="pinned"),
        pytest.param([model("a", 2), model("b", 1, busy=True)], {}, 2, "a", id="idle first"),
        pytest.param(
            [model("a", 2, busy=True, draining=True), model("b", 1, busy=True)], {}, 2, "a",
            id="the choice among busy models is stable",
        ),
        pytest.param(
            [model("a", 1, gpu=4), model("b", 2, gpu=4), model("c", 3, gpu=4)], {"GPU0": 5}, None,
            "ab", id="as many as the memory takes",
        ),
        pytest.param(
            [model("a", 1), model("b", 2, gpu=4)], {"GPU0": 2}, None, "b",
            id="a model on another device stays",
        ),
        pytest.param(
            [model("a", 1, gpu=1), model("b", 2, gpu=8)], {"GPU0": 6}, None, "b",
            id="a small model stays if a large one must go anyway",
        ),
        pytest.param(
            [model("a", 1), model("b", 2, gpu=4)], {"GPU0": 2}, 2, "b",
            id="one eviction frees both memory and a place",
        ),
        pytest.param(
            [model("a", 1), model("b", 2, gpu=4)], {"GPU0": 9}, None, "b",
            id="only those that help, when nothing is enough",
        ),
    ],
)  # fmt: skip
def test_victims(residents, missing, max_models, expected):
    assert "".join(v.id for v in choose_victims(residents, missing, max_models)) == expected


def test_pinned_models_can_take_every_place():
    assert choose_victims([model("a", 1, pinned=True)], {}, 1) is None
