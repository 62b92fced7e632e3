import math

import pytest

from app.selftest.logits import difference

ROW = {f"t{rank}": -rank / 10 for rank in range(64)}


def test_the_worst_position_counts():
    lower = {token: value - 0.5 for token, value in ROW.items()}
    assert difference([ROW] * 100, [ROW] * 99 + [lower]) == pytest.approx(0.5)


def test_tokens_that_left_the_list_count_as_its_last():
    assert difference([ROW], [{"other": -9.0}]) > 7.5


@pytest.mark.parametrize(("expected", "actual"), [([], []), ([ROW], []), ([ROW], [ROW, ROW])])
def test_missing_positions_never_agree(expected, actual):
    assert difference(expected, actual) == math.inf
