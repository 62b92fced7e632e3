from app.engine.kv.checkpoints import Checkpoints
from tests.engine.kv.test_misses import chat, edited, make_rig, text


def state(size=10):
    return memoryview(bytes(size))


def test_a_full_budget_keeps_anchors_and_thins_out_the_distant_past():
    checkpoints = Checkpoints(60)
    for length in range(100, 5001, 100):
        checkpoints.anchor(0, {300, length})
        checkpoints.add(0, length, state())
    first, *middle, last = sorted(checkpoints.of(0))
    assert (first, last, len(middle)) == (300, 5000, 4)
    assert middle[0] - first > last - middle[-1]


def test_an_idle_conversation_gives_way_to_the_one_in_use():
    checkpoints = Checkpoints(30)
    for slot in (0, 1):
        for length in range(100, 2001, 100):
            checkpoints.anchor(slot, {100, 200, length})
            checkpoints.add(slot, length, state())
    assert len(checkpoints.of(1)) > len(checkpoints.of(0))


def test_a_shared_state_counts_once_and_goes_with_its_last_slot():
    checkpoints = Checkpoints(100)
    checkpoints.add(0, 100, state())
    checkpoints.add(0, 200, state())
    checkpoints.share(0, 1, 150)
    sizes = [checkpoints.bytes]
    for slot in (0, 1):
        checkpoints.close(slot)
        sizes.append(checkpoints.bytes)
    assert sizes == [20, 10, 0]


def test_checkpoints_give_way_when_the_hosts_memory_is_taken():
    checkpoints, held = Checkpoints(60, lambda: room - checkpoints.bytes), []
    for room in (1000, 120, 20):  # noqa: B007
        for _ in range(10):
            checkpoints.add(0, checkpoints.before(0, 10**6) + 100, state())
        held.append(checkpoints.bytes)
    assert held == [60, 30, 10]


def test_checkpoints_take_no_slots():
    rig, messages = make_rig("recurrent"), [text(seed) for seed in range(15)]
    chat(rig, messages)
    assert sum(map(bool, rig.runner.slots)) == 1
    for index in (14, 10, 2):
        changed = [*messages[:index], edited(messages[index])]
        assert chat(rig, changed).usage.cached_tokens == 100 * index


def test_a_long_history_is_not_copied_more_often_than_the_budget_holds():
    rig, copies = make_rig("recurrent", checkpoint_bytes=32), []
    chat(rig, [text(99, 300)])
    save = rig.runner.save_partial
    rig.runner.save_partial = lambda slot: copies.append(slot) or save(slot)
    chat(rig, [text(seed) for seed in range(30)])
    assert 4 <= len(copies) <= 6
