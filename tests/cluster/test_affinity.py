import pytest

from app.cluster.affinity import rank, requested_model
from app.config.model import ModelSettings
from app.pool.names import Names

MODELS = {"a": ModelSettings(source="a.gguf"), "b": ModelSettings(source="b.gguf", aliases=["bee"])}


@pytest.mark.parametrize(
    ("body", "model"),
    [
        (b'{"messages": [{"model": "a"}], "model": "b"}', "b"),
        (b'{"model": "bee"}', "b"),
        (b'{"model": null}', "a"),
        (b'{"model": "unknown"}', ""),
        (b'{"model": 1}', ""),
        (b'{"model": "\xff"}', ""),
        (b'{"x": ' + b"[" * 100_000, ""),
        (b"", ""),
    ],
    ids=["id", "alias", "default", "unknown", "number", "not UTF-8", "deep", "empty"],
)
def test_the_hint_is_a_configured_id_or_nothing(body, model):
    assert requested_model(body, Names(MODELS, None)) == model


def test_holders_come_first_and_then_the_emptiest():
    held = {"crowded": ["b", "c"], "one": ["a", "b"], "empty": [], "two": ["a"]}

    assert rank(held, "a") == [["one", "two"], ["empty"], ["crowded"]]


def test_routers_agree_on_where_a_new_model_goes_and_spread_models_out():
    held = {f"replica {number}": [] for number in range(4)}

    assert rank(held, "a") == rank(dict(reversed(held.items())), "a")
    assert {rank(held, f"model {number}")[1][0] for number in range(40)} == set(held)


def test_any_replica_will_do_without_a_model():
    assert rank({"one": ["a"], "two": []}, "") == [["one", "two"]]
