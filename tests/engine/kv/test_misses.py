import random

import pytest

from app.core.events import CacheMiss
from app.core.prompt import Boundary, PromptRecord
from app.engine.kv.misses import PromptDigest, PromptHistory
from app.pool.workers.events import PromptLog
from tests.engine.rig import Rig, job
from tests.fakes.runner import FakeRunner

OPENING = [6, 7, 7]
every_memory = pytest.mark.parametrize("memory", ["attention", "sliding_window", "recurrent"])


def text(seed, length=100):
    return random.Random(seed).choices(range(7), k=length)


def edited(message, at=50):
    return [*message[:at], 7, *message[at + 1 :]]


def submit(rig, messages, **fields):
    tokens, boundaries = [], []
    for index, message in enumerate(messages):
        boundaries.append(Boundary(len(tokens), index, is_anchor=index == 1))
        tokens += message
    boundaries.append(Boundary(len(tokens)))
    return rig.submit(tokens + OPENING, job(6, **fields), boundaries=boundaries)


def chat(rig, messages, **fields):
    job_id = submit(rig, messages, **fields)
    rig.drain()
    return rig.end(job_id)


def miss(rig, messages, **fields):
    found = chat(rig, messages, **fields).source.miss
    return found and (found.cause, found.position, found.message)


def make_rig(memory="attention", checkpoint_bytes=1000, cells=4000, **cache):
    runner = FakeRunner(memory, cells=cells, slots=4, batch_tokens=128)
    return Rig(runner, checkpoint_bytes=checkpoint_bytes, **cache)


MESSAGES = [text(seed) for seed in range(6)]


@every_memory
def test_a_conversation_that_grows_or_is_repeated_has_no_miss(memory):
    rig = make_rig(memory)
    assert chat(rig, MESSAGES[:3]).source.miss == CacheMiss("new", 0, None, 303)
    assert [miss(rig, MESSAGES[:count]) for count in (3, 4, 6, 4, 6)] == [None] * 5
    assert miss(rig, [text(9), text(10)]) == ("new", 0, None)


@every_memory
@pytest.mark.parametrize(("index", "at"), [(0, 2), (0, 50), (3, 0), (3, 50), (5, 99)])
def test_an_edit_is_located_and_costs_only_its_message_and_what_follows(memory, index, at):
    rig = make_rig(memory)
    for count in (3, 6):
        chat(rig, MESSAGES[:count])
    messages = [edited(each, at) if n == index else each for n, each in enumerate(MESSAGES)]
    end = chat(rig, messages)
    assert end.source.miss == CacheMiss(
        "changed", 100 * index + at, index, 603 - end.usage.cached_tokens
    )
    assert end.usage.cached_tokens >= 100 * index


@every_memory
def test_a_conversation_that_lost_its_cells_was_evicted(memory):
    rig = make_rig(memory, cells=700)
    chat(rig, MESSAGES[:4])
    chat(rig, [text(9, 600)])
    assert miss(rig, MESSAGES) == ("evicted", 0, None)


def test_a_conversation_from_an_earlier_worker_was_unloaded_once():
    records = [chat(make_rig(), MESSAGES[:4]).prompt_record]
    rig = make_rig(cells=700, earlier_prompts=records)
    assert miss(rig, MESSAGES[:5]) == ("unloaded", 0, None)
    chat(rig, [text(9, 600)])
    assert miss(rig, MESSAGES) == ("evicted", 0, None)


def test_a_change_is_traced_to_its_message_with_nothing_in_the_cache():
    rig = make_rig(earlier_prompts=[chat(make_rig(), MESSAGES).prompt_record])
    assert miss(rig, [MESSAGES[0], edited(MESSAGES[1], 3), *MESSAGES[2:]]) == ("changed", 100, 1)


def test_cells_that_cannot_be_resumed_had_no_checkpoint():
    rig = make_rig("recurrent", checkpoint_bytes=0)
    chat(rig, MESSAGES)
    assert miss(rig, MESSAGES[:4]) == ("no_checkpoint", 0, None)


@pytest.mark.parametrize("other", [{"cache_salt": "theirs"}, {"tenant": "theirs"}])
def test_one_key_learns_nothing_of_anothers_conversations(other):
    rig = make_rig(max_idle=0)
    chat(rig, MESSAGES)
    assert miss(rig, [*MESSAGES[:5], edited(MESSAGES[5])], **other) == ("new", 0, None)


@every_memory
def test_of_equal_prompts_that_arrive_together_only_the_first_is_new(memory):
    rig = make_rig(memory)
    ids = [submit(rig, MESSAGES, n=2) for _ in range(2)]
    rig.drain()
    assert [bool(rig.end(each).source.miss) for each in ids] == [True, False]


def test_a_prompt_that_was_cancelled_half_way_was_not_evicted():
    rig = make_rig()
    job_id = submit(rig, MESSAGES)
    rig.step(2)
    rig.cancel(job_id)
    # The first pass is short, since it takes the part that fills no tile.
    assert miss(rig, MESSAGES) == ("new", 91 + 128, None)


def test_old_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr("app.engine.kv.misses._GENERATION", 200)
    history = PromptHistory()

    def cause(seed):
        digest = PromptDigest.of(text(seed, 500), [], "key")
        history.admit(digest, cached=0, matched=0, reusable=499)
        return digest.source.miss.cause

    assert {cause(seed) for seed in range(20)} == {"new"}
    assert (cause(18), cause(0)) == ("evicted", "new")


@pytest.mark.parametrize(("size", "kept"), [(8, 2048), (2**13, 256)])
def test_the_fronts_log_keeps_only_the_newest_records(size, kept):
    log = PromptLog()
    for index in range(3000):
        log.add(PromptRecord(bytes(size), index))
    assert [record.end for record in log.records] == list(range(3000 - kept, 3000))
