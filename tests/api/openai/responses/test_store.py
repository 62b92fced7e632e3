import pytest

from app.api.openai.responses.store import ResponseStore, StoredResponse
from app.core.errors import NotFoundError


def of_size(size):
    return StoredResponse(b"r" * (size - 1), b"i")


def holds(store, owner, response_id):
    try:
        return bool(store.get(owner, response_id))
    except NotFoundError:
        return False


def test_the_least_recently_used_goes_first():
    store = ResponseStore(30)
    for name in "abc":
        store.put("ann", name, of_size(10))
    store.get("ann", "a")
    store.put("ann", "d", of_size(10))
    assert [name for name in "abcd" if holds(store, "ann", name)] == ["a", "c", "d"]


def test_a_busy_owner_cannot_flush_out_a_quiet_one():
    store = ResponseStore(100)
    store.put("quiet", "only", of_size(10))
    for number in range(50):
        assert store.put("busy", str(number), of_size(10))
    assert not store.put("busy", "huge", of_size(95))
    assert holds(store, "quiet", "only")


def test_one_larger_than_the_store_evicts_nothing():
    store = ResponseStore(30)
    store.put("ann", "a", of_size(10))
    assert not store.put("ann", "b", of_size(31))
    assert holds(store, "ann", "a")


def test_deleting_frees_the_room():
    store = ResponseStore(20)
    store.put("ann", "a", of_size(10))
    store.put("ann", "b", of_size(10))
    store.delete("ann", "b")
    store.put("ann", "c", of_size(10))
    assert holds(store, "ann", "a")
    with pytest.raises(NotFoundError):
        store.delete("ann", "b")
