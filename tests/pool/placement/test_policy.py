import pytest

from app.pool.backoff import Backoff
from app.pool.placement.eviction import Resident, choose_victims, share_cores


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


@pytest.mark.parametrize(
    ("cores", "wanted", "caps"),
    [
        (8, [], []),
        (8, [16], [None]),
        (8, [8, 8], [4, 4]),
        (8, [8, 8, 8], [2, 3, 3]),
        (8, [8, 1], [7, None]),
        (8, [4, 4], [None, None]),
        (2, [2, 2, 2], [1, 1, 1]),
    ],
)
def test_cores_are_shared(cores, wanted, caps):
    assert share_cores(cores, dict(enumerate(wanted))) == dict(enumerate(caps))


def test_backoff_grows_until_it_is_a_loop_and_a_stable_run_resets_it():
    backoff = Backoff()
    seen = []
    for _ in range(5):
        backoff.record(now=100, uptime=1)
        seen.append((backoff.remaining(100), backoff.looping))
    assert seen == [(0, False), (1, False), (2, False), (4, False), (60, True)]
    assert backoff.remaining(161) == 0
    backoff.record(now=500, uptime=300)
    assert (backoff.remaining(500), backoff.looping) == (0, False)
