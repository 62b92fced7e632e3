import pytest

from app.pool.pool import share_cores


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
